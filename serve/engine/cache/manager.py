"""Gives sequences their KV blocks, sharing those whose prefix is the same."""

import sys
from array import array
from hashlib import sha256

from serve.engine.cache.offload import Offload
from serve.engine.cache.pool import BlockPool
from serve.engine.requests import Capacity
from serve.engine.sequence import NO_BLOCK, Sequence


class KVManager:
    """Only full blocks are shared and only unfilled ones are written, so none is ever copied."""

    def __init__(self, capacity: Capacity, keep_released: bool, offload: Offload) -> None:
        self.capacity, self.offload = capacity, offload
        self.pool = BlockPool(capacity.num_blocks, offload.evict)
        self._keep_released = keep_released
        # A sequence needs its first blocks and those in its window. Without a window, all of them.
        self._sink_blocks = self._most_held = sys.maxsize
        self._window = capacity.window or 1
        if capacity.window:
            self._sink_blocks = capacity.blocks_for(capacity.pinned)
            reach = capacity.blocks_for(capacity.window + capacity.max_num_batched_tokens)
            self._most_held = min(self._sink_blocks + reach + 1, capacity.num_blocks)

    def admit(self, sequence: Sequence) -> bool:
        """Give it blocks for its present tokens and skip the cached ones, or do nothing."""
        pool, count = self.pool, self._count_cached(sequence)
        behind = self._behind(count * self.capacity.block_size)
        keys = {i: sequence.block_keys[i] for i in range(count) if i not in behind}
        found = {i: block for i, key in keys.items() if (block := pool.find(key)) is not None}
        held = min(self.capacity.blocks_for(len(sequence.tokens)) - len(behind), self._most_held)
        if held - sum(pool.holders(block) > 0 for block in found.values()) > pool.num_free:
            return False
        if not self.offload.fetch([key for i, key in keys.items() if i not in found]):
            return False

        for block in found.values():  # held first, or allocating could evict them
            pool.hold(block)
        for i in keys.keys() - found.keys():
            found[i] = pool.allocate()
            self.offload.restore(keys[i], found[i])
            pool.publish(found[i], keys[i])
        sequence.blocks = [found.get(i, NO_BLOCK) for i in range(count)]
        sequence.blocks += [pool.allocate() for _ in range(held - len(found))]
        sequence.num_published = count
        sequence.computed = count * self.capacity.block_size
        return True

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Like `extend`, once it has given back the blocks that it has left behind."""
        if sequence.computed + count <= len(sequence.blocks) * self.capacity.block_size:
            return count
        for index in reversed(self._behind(sequence.computed)):
            if sequence.blocks[index] == NO_BLOCK:
                break
            self.pool.release(sequence.blocks[index], self._keep_released)
            sequence.blocks[index] = NO_BLOCK
        return self.extend(sequence, count)

    def extend(self, sequence: Sequence, count: int) -> int:
        """Find room for up to `count` more tokens in free blocks, and return for how many."""
        missing = self.capacity.blocks_for(sequence.computed + count) - len(sequence.blocks)
        sequence.blocks += [self.pool.allocate() for _ in range(min(missing, self.pool.num_free))]
        return min(count, len(sequence.blocks) * self.capacity.block_size - sequence.computed)

    def publish(self, sequence: Sequence) -> None:
        """Offer the blocks that its scheduled tokens fill, as far as those tokens are known.

        They can be shared at once: steps run in order, and a step writes all KV before it reads.
        """
        full = min(sequence.computed, len(sequence.tokens)) // self.capacity.block_size
        for index in range(sequence.num_published, full):
            key = self._key(sequence, index)
            if sequence.blocks[index] != NO_BLOCK:
                self.pool.publish(sequence.blocks[index], key)
            sequence.num_published += 1

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # a tail is no use without its head: evict it first
            if block != NO_BLOCK:
                self.pool.release(block, self._keep_released)
        sequence.blocks = []

    def _behind(self, position: int) -> range:
        """The indices of the blocks that no token from `position` on attends to."""
        return range(self._sink_blocks, (position - self._window + 1) // self.capacity.block_size)

    def _count_cached(self, sequence: Sequence) -> int:
        """The most leading blocks that it can skip, because all that it needs of them is there."""
        count = last_missing = 0
        for index in range(sequence.reusable_tokens // self.capacity.block_size):
            key = self._key(sequence, index)
            if self.pool.find(key) is None and key not in self.offload:
                if index < self._sink_blocks:
                    break
                last_missing = index + 1
            elif last_missing <= max(0, self._behind((index + 1) * self.capacity.block_size).stop):
                count = index + 1
        return count

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A hash of the salt and of every token up to the block's end. Asked for in order."""
        keys, size = sequence.block_keys, self.capacity.block_size
        if index == len(keys):
            parent = keys[-1] if keys else sha256(b"salt" + sequence.request.cache_salt).digest()
            tokens = sequence.tokens[index * size : (index + 1) * size]
            keys.append(sha256(parent + array("i", tokens).tobytes()).digest())
        return keys[index]
