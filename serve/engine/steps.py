"""What passes between the engine and its workers.

A running sequence holds one slot on the workers, which keep its tokens, parameters and block
table. So a step names slots and positions, and carries only what has changed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from serve.engine.requests import Capacity, Request, TokenLogprobs

NO_TOKEN = -1  # sampled from logits that were not finite


@dataclass(frozen=True, slots=True)
class Admission:
    slot: int
    request: Request
    output: list[int]  # what it had generated before it was preempted


@dataclass(frozen=True, slots=True)
class Step:
    admissions: list[Admission] = field(default_factory=list)
    # Flat triples of (slot, index in its block table, block).
    new_blocks: list[int] = field(default_factory=list)
    # One entry for each sequence: compute `count` tokens from position `start`.
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    # Indices into those entries. A sampled token stays in its slot for the next step to read.
    sampled: list[int] = field(default_factory=list)
    scored: list[int] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)  # by entry; see `Constraint`


@dataclass(frozen=True, slots=True)
class StepResult:
    token_ids: list[int]  # one for each of `Step.sampled`
    logprobs: dict[int, TokenLogprobs]  # by index into `token_ids`, for those who asked
    # For each of `Step.scored`, the prompt tokens that follow its computed positions.
    prompt_logprobs: list[list[TokenLogprobs]]


class Executor(Protocol):
    """Runs steps in the order that they were submitted."""

    capacity: Capacity
    depth: int  # how many steps it is worth having in flight

    def submit(self, step: Step) -> Callable[[], StepResult]:
        """Start a step, and return a function that waits for its result."""
