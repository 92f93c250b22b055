"""What a request returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """How likely the model found one token at one position."""

    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


# For one position: the token that stands there, and then the likeliest ones.
Logprobs = dict[int, Logprob]


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    """One sample of a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token id that ended it
    # Each version of the weights, and its first token's index.
    weight_versions: list[tuple[str, int]]


@dataclass(frozen=True, slots=True)
class RoutedOutput(CompletionOutput):
    """The last output of a sample whose routed experts were asked for."""

    # For each token of the prompt and of the sample but the last: [layers, top_k] of int32.
    routed_experts: list[bytes]


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """A prompt and its samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


@dataclass(frozen=True, slots=True)
class PooledOutput(RequestOutput):
    """What the engine made of a text that was pooled. It has no samples."""

    vector: bytes | None  # of float32, before any normalising; None if it was cut short


@dataclass(frozen=True, slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True, slots=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, slots=True)
class EmbeddingRequestOutput:
    """A text and its embedding."""

    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True, slots=True)
class ScoringRequestOutput:
    """A pair of texts and its score."""

    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True
