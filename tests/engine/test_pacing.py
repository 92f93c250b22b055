"""The real engine and pacer on a virtual clock, over executors with all kinds of costs."""

import random
from dataclasses import dataclass
from itertools import pairwise, product
from statistics import median

import pytest

from serve.core.engine_core import _CPU_TOKENS, _GPU_TOKENS
from serve.engine.budget import Pacer
from serve.engine.loop import Engine
from serve.engine.requests import Capacity
from serve.engine.steps import StepResult
from tests.engine.fake_executor import make_request

STREAMS = 4


@dataclass
class Machine:
    """An executor that only takes time, in milliseconds. Its device runs beside its host."""

    decode: float  # on the device, for any step
    device_fixed: float = 0  # these four are added by a step with prompt tokens
    host_fixed: float = 0
    device_token: float = 0
    host_token: float = 0
    depth: int = 1
    tokens: tuple = _GPU_TOKENS
    noise: float = 0
    slowdown: float = 0  # of a token, for each one before it
    stages = 1

    def __post_init__(self):
        self.capacity = Capacity(10**6, 16, 16, self.tokens.most, self.tokens.cheap)
        self.now = self._device_free = 0.0
        self._rng = random.Random(0)

    def submit(self, step):
        tokens = sum(step.counts) - len(step.sampled)
        work = tokens * (1 + self.slowdown * step.starts[-1])
        luck = 1 + self._rng.uniform(-self.noise, self.noise)
        began = self.now
        self.now += luck * (bool(tokens) * self.host_fixed + work * self.host_token)
        device = self.decode + bool(tokens) * self.device_fixed + work * self.device_token
        done = self._device_free = max(max(self._device_free, began) + luck * device, self.now)

        def wait():
            self.now = max(self.now, done)
            return StepResult([0] * len(step.sampled), {}, [])

        return wait


@pytest.fixture
def serve_prompts(monkeypatch):
    def serve(machine, length, pacer, count=1):
        """For each prompt beside some streams: its wait for a token, and their gaps meanwhile."""
        monkeypatch.setattr("time.monotonic", lambda: machine.now / 1000)
        engine, results = Engine(machine, False, pacer=pacer), []
        for id_ in range(STREAMS):
            engine.add(make_request(id_, [1], max_tokens=10**6))
        for id_ in range(STREAMS, STREAMS + count):
            for _ in range(10):
                engine.step()
            engine.add(make_request(id_, [2] * length, max_tokens=1))
            times, ids = [machine.now], []
            while id_ not in ids:
                ids = [update.id for update in engine.step()]
                assert ids[:STREAMS] == list(range(STREAMS))
                times.append(machine.now)
            results.append((times[-1] - times[0], [b - a for a, b in pairwise(times)]))
        return results

    return serve


def compare(serve_prompts, length=2000, count=1, **costs):
    """For the last prompt: how many times longer pacing makes it wait, and the streams' gaps."""
    machine = Machine(**costs)
    paced, gaps = serve_prompts(machine, length, Pacer(machine.tokens.paced), count)[-1]
    unpaced, _ = serve_prompts(Machine(**costs), length, None)[-1]
    return paced / unpaced, gaps


@pytest.mark.parametrize(("depth", "device_token"), list(product([1, 2], [0, 0.001, 0.003, 0.01])))
def test_the_very_first_prompt_is_not_starved_by_a_slow_host(serve_prompts, depth, device_token):
    costs = {"decode": 1.6, "host_fixed": 12, "device_token": device_token, "depth": depth}
    assert compare(serve_prompts, **costs)[0] < 5


@pytest.mark.parametrize("tokens", [_CPU_TOKENS, _GPU_TOKENS], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("depth", "fixed_on", "token_on"), list(product([1, 2], ["host", "device"], ["host", "device"]))
)
def test_neither_prompts_nor_streams_suffer_whatever_the_costs(
    serve_prompts, tokens, depth, fixed_on, token_on
):
    for fixed, token in product([0, 0.5, 2, 4, 8, 30, 300], [0.0001, 0.003, 0.03, 0.2]):
        costs = {f"{fixed_on}_fixed": fixed, f"{token_on}_token": token, "depth": depth}
        slowdown, gaps = compare(serve_prompts, count=3, decode=1, tokens=tokens, **costs)
        assert slowdown < 5, costs
        at_the_floor = 1 + fixed + token * tokens.paced
        bound = max(3.2, 1 + 2 * fixed, at_the_floor)
        assert median(gaps) < 1.1 * bound, costs
        # With two in flight the host hides the device's time, so one doubling may be too many.
        assert max(gaps) < (1.1 if depth == 1 else 2) * bound, costs


@pytest.mark.parametrize(("noise", "slowdown"), list(product([0, 0.2], [0, 0.002])))
def test_a_cpu_keeps_its_streams_at_a_third_of_their_speed_as_tokens_grow_dearer(
    serve_prompts, noise, slowdown
):
    costs = {"tokens": _CPU_TOKENS, "noise": noise, "slowdown": slowdown}
    ratio, gaps = compare(serve_prompts, 4000, decode=20, device_token=0.5, **costs)
    assert 2.5 < median(gaps) / 20 < 3.5
    assert max(gaps) / 20 < 3.5 + 10 * noise
    assert ratio < 2


def test_a_step_is_charged_its_own_submit_and_not_the_next(serve_prompts):
    charges = []

    class Spy(Pacer):
        def completed(self, plan, seconds):
            charges.append((max(plan.step.counts) > 1, round(1000 * seconds, 3)))

    serve_prompts(Machine(decode=1.6, host_fixed=12, depth=2), 100, Spy())
    assert charges[-1] == (True, 12)
    assert max(seconds for mixed, seconds in charges if not mixed) == 1.6


@pytest.mark.parametrize(("callers", "takes_long"), [(1, False), (128, True)])
def test_only_a_burst_of_callers_lengthens_a_step(monkeypatch, callers, takes_long):
    machine = Machine(decode=20, device_token=2, tokens=_CPU_TOKENS)
    monkeypatch.setattr("time.monotonic", lambda: machine.now / 1000)
    engine = Engine(machine, False, pacer=Pacer(_CPU_TOKENS.paced))
    engine.add(make_request(0, [1], max_tokens=10**6))
    for _ in range(10):
        engine.step()
    for id_ in range(1, 129):
        engine.add(make_request(id_, [2] * 500, max_tokens=1, caller=1 + id_ % callers))
    times = [machine.now]
    for _ in range(20):
        engine.step()
        times.append(machine.now)
    assert (max(b - a for a, b in pairwise(times)) > 5 * machine.decode) == takes_long
