"""What sets one layer's attention apart, as its kernels are told. Importing it needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class QKVOptions:
    """How a token's row of [queries; keys; values] is laid out, and what is done to its heads.

    A norm is the weight of an RMSNorm, over each stretch that is as long as it: a head, or all.
    A row of `rope` is n cosines and n sines. They turn element i of each head with element
    i + n + `still_pairs`, and leave the others. All tensors are float32.
    """

    rope: Tensor | None
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    value_norm: Tensor | None = None  # always over a head
    epsilon: float = 0.0
    still_pairs: int = 0
    query_scales: Tensor | None = None  # [positions]
    query_tail: int = 0  # elements after each query head, which are passed on as they are
    kv_parts: int = 2  # with 1 the keys as they come are the values too; with 0 nothing is cached


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    """Which positions a query sees, and how it weighs them.

    It sees those up to its own that are among the last `window` and in its own `chunk`, and the
    first `pinned` besides. A block that lies in between may have passed to another sequence.
    """

    scale: float  # of the scores
    window: int | None = None
    pinned: int = 0
    chunk: int | None = None
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads], float32: the score of one more key, whose value is 0
    gated: bool = False  # each query head has a tail, whose sigmoid multiplies its result
