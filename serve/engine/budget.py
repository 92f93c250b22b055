"""How many tokens the next step may compute."""

from collections import deque
from itertools import islice

from serve.engine.plan import Plan
from serve.engine.scheduler import Scheduler
from serve.engine.steps import Step

_SLACK = 2.2  # prompts may add this many times a step's usual duration to it
_PROBE_INTERVAL = 32  # steps that spend their allowance


def even_share(scheduler: Scheduler, in_flight: int, depth: int) -> int:
    """For a pipeline, where a large microbatch would keep the other stages waiting."""
    ready = sum(max(0, len(each.tokens) - each.computed) for each in scheduler.running.values())
    free_slots = scheduler.kv.capacity.max_num_seqs - len(scheduler.running)
    ready += sum(len(each.tokens) for each in islice(scheduler.waiting, free_slots))
    return -(-(in_flight + ready) // depth)


class Pacer:
    """Keeps a long prompt from freezing the streams beside it, by timing the steps.

    Prompt tokens add a fixed cost to a step, such as that of running it uncaptured, and a cost for
    each token. Fewer tokens save only the second, so they are never cut to cost less than the
    first. Steps of one size cannot tell the two apart, so now and then a very small one probes.
    """

    def __init__(self, least: int = 4) -> None:
        """However slow the steps are, prompts get `least` tokens of each that is not a probe."""
        self._least, self._probe_tokens = least, least // 2
        self._allowance = 4 * least  # prompt tokens in a step
        self._usual = 0.0  # seconds for a step without prompt tokens
        self._probes: deque[float] = deque(maxlen=3)  # the seconds that each added to that
        self._until_probe = 0

    def limit(self, scheduler: Scheduler) -> int | None:
        """The next step's budget, if there are streams to protect.

        Prompts get as many tokens as streams do, so a stale measurement cannot starve them.
        Each caller who waits with a short prompt earns an allowance, so that a burst is not drawn
        out. One caller's many prompts or samples earn only one.
        """
        streams = sum(
            len(each.tokens) > len(each.request.prompt) and each.computed + 1 >= len(each.tokens)
            for each in scheduler.running.values()
        )
        if not streams or not self._usual:
            return None
        if self._until_probe <= 0:
            return streams + self._probe_tokens
        most = scheduler.kv.capacity.max_num_batched_tokens
        waiting = islice(scheduler.waiting, most)
        callers = {each.request.caller for each in waiting if len(each.tokens) <= most}
        return streams + max(streams, self._least, self._allowance) * max(1, len(callers))

    def submitted(self, plan: Plan) -> None:
        if not plan.budget and (tokens := _prompt_tokens(plan.step)):
            is_probe = tokens <= self._probe_tokens
            self._until_probe = _PROBE_INTERVAL if is_probe else self._until_probe - 1

    def completed(self, plan: Plan, seconds: float) -> None:
        tokens, added = _prompt_tokens(plan.step), max(seconds - self._usual, 1e-6)
        beside_streams = self._usual and len(plan.step.sampled) > len(plan.step.admissions)
        if not tokens:
            self._usual += (seconds - self._usual) * (0.2 if self._usual else 1)
        elif beside_streams and tokens <= self._probe_tokens:
            self._probes.append(added)
        elif beside_streams:
            # Scaling by the whole cost overshoots no line, even if the host's time hides its slope.
            scale = max(_SLACK * self._usual, 2 * self._fixed_cost(tokens, added)) / added
            # A step that left its allowance unspent says little, unless it was too slow.
            if not plan.budget or scale < 1:
                self._allowance = int(tokens * min(scale, 2))

    def _fixed_cost(self, tokens: int, added: float) -> float:
        """Where the line through a step and the quickest recent probe meets zero tokens."""
        probe = min(added, *self._probes) if self._probes else 0
        return probe - self._probe_tokens * (added - probe) / (tokens - self._probe_tokens)


def _prompt_tokens(step: Step) -> int:
    return sum(step.counts) - len(step.sampled) - sum(map(len, step.drafts.values()))
