"""Two model shapes under a server's load, beside transformers: `make gpu-serve`.

Requests arrive at random, with prompts and outputs of 100 to 1,024 tokens and Qwen3's default
sampling, and one of them has 32,000 tokens. The engine is paced as it is behind the server.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from benchmarks.gpu.parts import Part, argument_parser, python, run
from serve import SamplingParams
from serve.bench.ceilings import measure_ceilings
from serve.bench.workload import Workload
from serve.config import Config
from serve.core.commands import EngineState
from serve.core.engine_core import EngineCore
from serve.engine.requests import Request
from serve.kernels.selection import select_kernels
from serve.models.description import describe_model
from serve.models.mesh import Mesh
from serve.workers.worker import Worker
from tests.kernels.shapes import QWEN3_SAMPLING, SHAPES, save_config

RATES = {"Qwen3-0.6B": 64, "Llama-3.1-8B": 16}  # requests a second: about what an H100 can take
VARIANTS = {
    "default": {},
    "invariant": {"batch_invariant": True},
    "int4": {"quantization": "int4"},
    "transformers": None,
}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 1000}
LOAD_SECONDS = 40  # after which what has been generated is counted


class Arrival(NamedTuple):
    seconds: float
    prompt: list[int]
    output_len: int


# Takes a request and its number; and waits for a step, giving each request's tokens so far.
Submit, Poll = Callable[[int, Arrival], None], Callable[[], Iterable[tuple[int, int]]]


def crowd(rate: float, tiny: bool) -> list[Arrival]:
    count, length, longest = (4, 8, 50) if tiny else (256, 562, 32_000)
    sessions = Workload(count, length, length, range_ratio=462.5 / 562, seed=0).sessions(1000)
    chance = random.Random(0)
    times = itertools.accumulate(chance.expovariate(rate) for _ in sessions)
    arrivals = [Arrival(at, *message) for at, [message] in zip(times, sessions, strict=True)]
    long = chance.choices(range(1000), k=longest)
    arrivals[count // 4] = arrivals[count // 4]._replace(prompt=long)
    return arrivals


def serve(arrivals: list[Arrival], submit: Submit, poll: Poll) -> tuple[float, list[float]]:
    """Output tokens a second, and the seconds to each first token that came."""
    waiting, made, firsts = deque(enumerate(arrivals)), {}, {}
    wanted, began = sum(each.output_len for each in arrivals), time.perf_counter()
    while sum(made.values()) < wanted and (now := time.perf_counter() - began) < LOAD_SECONDS:
        while waiting and waiting[0][1].seconds <= now:
            submit(*waiting.popleft())
        for index, count in poll():
            made[index] = count
            firsts.setdefault(index, time.perf_counter() - began - arrivals[index].seconds)
    return sum(made.values()) / (time.perf_counter() - began), list(firsts.values())


def report(arrivals: list[Arrival], submit: Submit, poll: Poll) -> None:
    with busy_share():
        rate, firsts = serve(arrivals, submit, poll)
    quantiles = statistics.quantiles(firsts, n=100, method="inclusive")
    print(
        f"{len(arrivals)} requests, of which {len(firsts)} began: {rate:,.0f} tokens/s. "
        f"First token: median {1e3 * quantiles[49]:,.0f} ms, p99 {1e3 * quantiles[98]:,.0f} ms"
    )


@contextmanager
def busy_share() -> Iterator[None]:
    """Prints the share of time in which a kernel was running, as the driver samples it."""
    if not torch.cuda.is_available():
        yield
        return
    card = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"
    with subprocess.Popen(["nvidia-smi", f"--id={card}", *query], stdout=subprocess.PIPE) as watch:
        try:
            yield
        finally:
            watch.terminate()
        samples = [int(each) for each in watch.communicate()[0].split() if each.isdigit()]
    print(f"device busy: {statistics.mean(samples):.0f}%" if samples else "device busy: unknown")


def run_lockstep(folder: str, arrivals: list[Arrival], options: dict) -> None:
    config, began = Config(folder, load_format="dummy", **options), time.perf_counter()
    model, kernels = describe_model(config), select_kernels(config, torch.get_num_threads())
    bandwidth = measure_ceilings(kernels.device, kernels.activation_dtype(torch.bfloat16))
    worker = Worker(config, kernels, Mesh())
    engine = EngineCore(config, EngineState(model), worker, streaming=True).engine
    print(f"{kernels.name}: ready after {time.perf_counter() - began:.0f} s")
    params, made = SamplingParams(**QWEN3_SAMPLING), {}

    def submit(index: int, arrival: Arrival) -> None:
        made[index], (_, prompt, length) = 0, arrival
        engine.add(Request(index, prompt, params, index, length, frozenset(), False, False, b""))

    def poll() -> Iterator[tuple[int, int]]:
        for update in engine.step() if engine.busy else ():
            if update.error:
                raise AssertionError(update.error)
            made[update.id] += len(update.token_ids)
            yield update.id, made[update.id]

    rate, _ = serve([Arrival(0, [1] * 100, arrivals[0].output_len)], submit, poll)
    spec = model.spec  # a step reads one row of an embedding that is not the head
    weights = spec.num_weights - (not spec.tied_embeddings) * spec.vocab_size * spec.hidden_size
    share = f", {2 * weights * rate / bandwidth.bytes_per_second:.0%} of bandwidth"
    print(f"one stream: {rate:,.0f} tokens/s{'' if config.quantization else share}")
    if not config.quantization:
        report(arrivals, submit, poll)


def run_transformers(folder: str, arrivals: list[Arrival]) -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        shape = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).eval()
    sampling = transformers.GenerationConfig(do_sample=True, eos_token_id=-1, **QWEN3_SAMPLING)
    small = {} if model.device.type == "cuda" else {"num_blocks": 16, "max_batch_tokens": 64}
    batching = transformers.ContinuousBatchingConfig(**small)  # or it takes most of the memory
    with model.continuous_batching_context_manager(
        sampling, continuous_batching_config=batching
    ) as manager:
        manager.add_request([1] * 8, "warm-up", 4)
        manager.get_result(timeout=LOAD_SECONDS)

        def submit(index: int, arrival: Arrival) -> None:
            manager.add_request(arrival.prompt, str(index), arrival.output_len, streaming=True)

        def poll() -> Iterator[tuple[int, int]]:
            if result := manager.get_result(timeout=0.005):
                if result.error:
                    raise AssertionError(result.error)
                yield int(result.request_id), len(result.generated_tokens)

        report(arrivals, submit, poll)
        for index in range(len(arrivals)):
            manager.cancel_request(str(index))


def stages(options: argparse.Namespace) -> Iterator[list[Part]]:
    """The most wanted come first, in case time runs out."""
    for variant, shape in itertools.product(VARIANTS, SHAPES):
        if (variant, shape) != ("int4", "Qwen3-0.6B"):
            flags = "--run", shape, variant, *["--tiny"] * options.tiny
            yield [Part(f"{shape} {variant}", python("benchmarks.gpu.serve", *flags), 130)]


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--run", nargs=2, metavar=("SHAPE", "VARIANT"), help="in this process")
    options = parser.parse_args()
    if not options.run:
        sys.exit(run(stages(options), options))
    shape, variant = options.run
    with tempfile.TemporaryDirectory() as temporary:
        folder = save_config(Path(temporary), shape, **TINY if options.tiny else {})
        arrivals = crowd(RATES[shape], options.tiny)
        if (changes := VARIANTS[variant]) is None:
            run_transformers(folder, arrivals)
        else:
            run_lockstep(folder, arrivals, changes)
