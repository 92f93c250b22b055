"""The engine's record of one sequence. Nothing about it lives only on a worker."""

from dataclasses import dataclass, field

from serve.engine.requests import Constraint, Request, TokenLogprobs

NO_SLOT = -1


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then the output so far
    max_length: int
    constraint: Constraint | None
    computed: int = 0  # positions whose KV is written, or will be by a step in flight
    pending: int = 0  # tokens that steps in flight are sampling
    slot: int = NO_SLOT
    run: int = 0  # counts the times it has stopped running, to tell stale results
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)
    num_published: int = 0  # leading blocks that others may share
    num_cached_tokens: int | None = None  # at its first admission
    prompt_logprobs: list[TokenLogprobs] | None = None  # so far; None if not wanted, or delivered

    @classmethod
    def start(cls, request: Request, constraint: Constraint | None) -> "Sequence":
        max_length = len(request.prompt) + request.max_tokens
        scores: list[TokenLogprobs] | None = [] if request.score_prompt else None
        return cls(request, list(request.prompt), max_length, constraint, prompt_logprobs=scores)

    @property
    def reusable_tokens(self) -> int:
        """How many leading tokens may come from the cache, since their logits are not needed."""
        return len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)
