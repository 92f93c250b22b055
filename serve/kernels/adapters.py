"""What a back end provides for LoRA: products in which each row may have an adapter of its own.

`slots` is [rows], and gives each row's place in the table or else -1. A row with no adapter, or
with one that leaves this weight alone, gets the very bits of the plain kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class LowRank(NamedTuple):
    """The change `up @ down` to a matrix. Both are on the host, in the table's type."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


@dataclass(frozen=True, slots=True)
class TableShape:
    """An embedding counts as a matrix whose inputs are its tokens."""

    slots: int
    max_rank: int
    inputs: int
    outputs: tuple[int, ...]  # of each matrix that is stacked in the weight, before any activation
    dtype: torch.dtype


class AdapterTable(Protocol):
    """A packed weight, and what the adapter in each slot adds to it."""

    def store(self, slot: int, changes: Sequence[LowRank | None]) -> None:
        """One for each stacked matrix. Captured passes see them too."""

    def linear(self, x: Tensor, slots: Tensor) -> Tensor:
        """As the kernel of that name, with the change added before the activation."""

    def logits(self, hidden: Tensor, slots: Tensor) -> Tensor: ...

    def embed(self, token_ids: Tensor, first_id: int, scale: float, slots: Tensor) -> Tensor: ...
