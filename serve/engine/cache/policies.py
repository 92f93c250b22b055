"""Which of a sequence's blocks a cache group still needs.

A cache group is a set of layers with one block table and one policy. The manager releases what a
policy leaves behind, and resumes from a prefix if every group has all but that. Recurrent layers
have no blocks: their policy says at which positions to keep a snapshot to resume from.
"""

import sys
from dataclasses import dataclass
from typing import Protocol

_REWRITTEN_TOKENS = 16  # at a prompt's end, which a chat template may render otherwise next turn


class Policy(Protocol):
    def behind(self, position: int) -> range:
        """The indices of the blocks that no token from `position` on reads. It only ever grows."""

    def most_held(self, count: int) -> int:
        """The most blocks that a sequence needs at once, if it goes `count` blocks at a time."""


@dataclass(frozen=True, slots=True)
class Full:
    """For layers that attend to every earlier token."""

    def behind(self, position: int) -> range:
        return range(0)

    def most_held(self, count: int) -> int:
        return sys.maxsize


@dataclass(frozen=True, slots=True)
class Window:
    """For layers that attend to the last `size` tokens, and to those in the first few blocks."""

    size: int
    pinned_blocks: int
    block_size: int

    def behind(self, position: int) -> range:
        return range(self.pinned_blocks, (position - self.size + 1) // self.block_size)

    def most_held(self, count: int) -> int:
        return self.pinned_blocks + -(-(self.size - 1) // self.block_size) + count


@dataclass(frozen=True, slots=True)
class State:
    """For recurrent layers, which can resume only from a snapshot at the end of a block.

    Snapshots are large, so they are taken only where a later prompt is likely to branch off.
    """

    block_size: int

    def branches(self, start: int, known: int, prompt_length: int) -> set[int]:
        """Where a prompt that resumes at `start` leaves a `known` prefix, and near its end."""
        near_end = self._near_end(prompt_length)
        positions = {near_end} if near_end > start else set()
        if start + self._margin < known < near_end:
            positions.add(known)
        return positions

    def is_latest(self, position: int, reached: int, prompt_length: int) -> bool:
        """Whether a sequence that has `reached` so far may yet stop in the block that starts here.

        The end of a prompt has a snapshot already.
        """
        return (
            position % self.block_size == 0
            and position > max(0, reached - self.block_size)
            and not self._near_end(prompt_length) < position <= prompt_length
        )

    @property
    def _margin(self) -> int:
        return -(-_REWRITTEN_TOKENS // self.block_size) * self.block_size

    def _near_end(self, prompt_length: int) -> int:
        return prompt_length // self.block_size * self.block_size - self._margin
