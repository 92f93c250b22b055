"""Places below the KV pool where evicted blocks wait. Each drops its least recently used."""

from collections import OrderedDict
from typing import Protocol


class Tier(Protocol):
    """A bounded store of blocks' contents, by key.

    No method raises: a block that cannot be kept or read back is a miss, and is forgotten.
    """

    lasting: bool  # whether it outlives the process
    max_blocks: int

    def __contains__(self, key: bytes) -> bool:
        """Quick, and safe to call from any thread."""

    def get(self, key: bytes) -> bytes | None: ...

    def put(self, key: bytes, contents: bytes) -> None: ...

    def clear(self) -> None: ...


class MemoryTier:
    """Keeps blocks in host memory."""

    lasting = False

    def __init__(self, max_bytes: int, block_bytes: int) -> None:
        self.max_blocks = max_bytes // block_bytes
        self._blocks: OrderedDict[bytes, bytes] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def get(self, key: bytes) -> bytes | None:
        if key in self._blocks:
            self._blocks.move_to_end(key)
        return self._blocks.get(key)

    def put(self, key: bytes, contents: bytes) -> None:
        self._blocks[key] = contents
        if len(self._blocks) > self.max_blocks:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
