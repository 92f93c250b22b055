"""What a request returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


# For one position: the token that stands there, and then the likeliest ones.
Logprobs = dict[int, Logprob]


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token id that ended it
    weight_versions: list[
        tuple[str, int]
    ]  # each version of the weights, and its first token's index


@dataclass(frozen=True, slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
