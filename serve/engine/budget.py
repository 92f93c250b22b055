"""How many tokens the next step may compute."""

from itertools import islice

from serve.engine.plan import Plan
from serve.engine.scheduler import Scheduler

_SLACK = 2.2  # prompts may add this many times a step's usual duration to it
_LEAST_ALLOWANCE = 4


def even_share(scheduler: Scheduler, in_flight: int, depth: int) -> int:
    """For a pipeline, where a large microbatch would keep the other stages waiting."""
    ready = sum(max(0, len(each.tokens) - each.computed) for each in scheduler.running.values())
    free_slots = scheduler.kv.capacity.max_num_seqs - len(scheduler.running)
    ready += sum(len(each.tokens) for each in islice(scheduler.waiting, free_slots))
    return -(-(in_flight + ready) // depth)


class Pacer:
    """Keeps a long prompt from freezing the streams beside it, by timing the steps.

    Prompts always get as many tokens as streams do, so a stale measurement cannot starve them.
    Each short prompt in the queue earns an allowance too, so that a burst is not drawn out.
    """

    def __init__(self) -> None:
        self._usual = 0.0  # seconds for a step without prompt tokens
        self._allowance = 4.0 * _LEAST_ALLOWANCE  # prompt tokens in a step

    def limit(self, scheduler: Scheduler) -> int | None:
        streams = sum(
            len(each.tokens) > len(each.request.prompt) and each.computed + 1 >= len(each.tokens)
            for each in scheduler.running.values()
        )
        if not streams or not self._usual:
            return None
        most = scheduler.kv.capacity.max_num_batched_tokens
        short = sum(len(each.tokens) <= most for each in islice(scheduler.waiting, most))
        return streams + max(streams, _LEAST_ALLOWANCE, int(self._allowance)) * max(1, short)

    def record(self, plan: Plan, seconds: float) -> None:
        step = plan.step
        drafted = sum(map(len, step.drafts.values()))
        prompt_tokens = sum(step.counts) - len(step.sampled) - drafted
        if not prompt_tokens:
            self._usual += (seconds - self._usual) * (0.2 if self._usual else 1)
        elif self._usual and len(step.sampled) > len(step.admissions):
            added = max(seconds - self._usual, 1e-6)
            affordable = prompt_tokens * _SLACK * self._usual / added
            # A step that left its allowance unspent says little, unless it was too slow.
            if not plan.budget or affordable < prompt_tokens:
                self._allowance = min(affordable, 1.5 * prompt_tokens)
