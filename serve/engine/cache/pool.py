"""KV blocks: who holds each one, what is in it, and which to give up next."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    """Counts the holders of each block, finds blocks by key, and evicts the least recently used.

    A block that nobody holds keeps its key, and so its contents, until its memory is needed.
    Nothing is stored for a block before its first use, so a pool of any size starts at once.
    """

    def __init__(self, num_blocks: int, on_eviction: Callable[[bytes, int], None]) -> None:
        self.num_blocks = num_blocks
        self._on_eviction = on_eviction
        self._holders: list[int] = []  # a count for each block used so far
        self._empty: list[int] = []  # free, with nothing worth keeping
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but keyed, oldest first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders) + len(self._empty) + len(self._evictable)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def evictable(self) -> list[tuple[bytes, int]]:
        """The keys and blocks that are kept only as a cache, oldest first."""
        return [(self._keys[block], block) for block in self._evictable]

    def hold(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._holders[block] += 1

    def allocate(self) -> int:
        """Prefer memory that is already resident, then untouched memory, and evict last."""
        if self._empty:
            block = self._empty.pop()
        elif len(self._holders) < self.num_blocks:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            self._on_eviction(self._keys[block], block)
            self._forget(block)
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Let others find a full block. Of two with the same contents, the first is kept."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def discard(self, key: bytes) -> None:
        """Empty the block that has this key, if there is one and nobody holds it."""
        if (block := self.find(key)) is not None:
            self.hold(block)
            self.release(block, keep=False)

    def release(self, block: int, keep: bool) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if keep and block in self._keys:
            self._evictable[block] = None
        else:
            self._forget(block)
            self._empty.append(block)

    def _forget(self, block: int) -> None:
        if key := self._keys.pop(block, None):
            del self._by_key[key]
