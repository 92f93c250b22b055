"""What passes between the engine and those who send it work."""

from dataclasses import dataclass
from typing import NamedTuple

from serve.outputs import FinishReason
from serve.sampling_params import SamplingParams


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate, already checked. A prompt with n samples is n of these."""

    id: int
    prompt: list[int]
    params: SamplingParams
    seed: int  # 64 bits, unsigned
    max_tokens: int
    stop_token_ids: frozenset[int]
    score_prompt: bool  # whether to return the prompt's logprobs
    long_rope: bool  # see `Rope.is_long`
    cache_salt: bytes  # blocks are shared only between requests with the same salt


class TokenLogprobs(NamedTuple):
    token_ids: list[int]  # the token at this position, then the likeliest in order
    logprobs: list[float]
    rank: int  # of the first


class Update(NamedTuple):
    """What one step added to one sequence."""

    id: int
    token_ids: list[int]
    finish_reason: FinishReason | None
    num_cached_tokens: int
    logprobs: list[TokenLogprobs] | None = None  # one for each token
    prompt_logprobs: list[TokenLogprobs] | None = None  # all of them, with the first token


@dataclass(frozen=True, slots=True)
class Capacity:
    """What an engine can hold, known once its model is loaded."""

    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int

    @property
    def tokens(self) -> int:
        return self.num_blocks * self.block_size
