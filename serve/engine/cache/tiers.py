"""Places below the KV pool where evicted blocks wait. Each drops its least recently used."""

from collections import OrderedDict
from typing import Protocol


class Tier(Protocol):
    """A bounded store of the contents of blocks and snapshots, by key.

    No method raises: a block that cannot be kept or read back is a miss, and is forgotten.
    """

    lasting: bool  # whether it outlives the process
    max_bytes: int

    def __contains__(self, key: bytes) -> bool:
        """Quick, and safe to call from any thread."""

    def get(self, key: bytes) -> bytes | None: ...

    def put(self, key: bytes, contents: bytes) -> None: ...

    def clear(self) -> None: ...


class MemoryTier:
    """Keeps blocks in host memory."""

    lasting = False

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._total = max_bytes, 0
        self._blocks: OrderedDict[bytes, bytes] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def get(self, key: bytes) -> bytes | None:
        if key in self._blocks:
            self._blocks.move_to_end(key)
        return self._blocks.get(key)

    def put(self, key: bytes, contents: bytes) -> None:
        if key in self._blocks or _size(key, contents) > self.max_bytes:
            return
        self._blocks[key] = contents
        self._total += _size(key, contents)
        while self._total > self.max_bytes:
            self._total -= _size(*self._blocks.popitem(last=False))

    def clear(self) -> None:
        self._blocks.clear()
        self._total = 0


def _size(key: bytes, contents: bytes) -> int:
    return len(key) + len(contents)
