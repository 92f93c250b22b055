"""Which of a sequence's blocks a cache group still needs.

A cache group is a set of layers with one block table and one policy. The manager releases what a
policy leaves behind, and resumes from a prefix if every group has all but that.
"""

import sys
from dataclasses import dataclass
from typing import Protocol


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
