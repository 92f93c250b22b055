"""Gives sequences their KV blocks, sharing those whose prefix is the same."""

from array import array
from hashlib import sha256

from serve.engine.block_pool import BlockPool
from serve.engine.sequence import Sequence


class KVManager:
    """Only full blocks are shared and only unfilled ones are written, so none is ever copied."""

    def __init__(self, num_blocks: int, block_size: int, keep_released: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._keep_released = keep_released

    def admit(self, sequence: Sequence) -> bool:
        """Give it blocks for all its present tokens and skip the cached ones, or do nothing."""
        cached = self._cached_prefix(sequence)
        missing = self._blocks_for(len(sequence.tokens)) - len(cached)
        if missing + sum(not self.pool.holders(block) for block in cached) > self.pool.num_free:
            return False
        for block in cached:  # held first, or allocating could evict them
            self.pool.hold(block)
        sequence.blocks = cached + [self.pool.allocate() for _ in range(missing)]
        sequence.num_published = len(cached)
        sequence.computed = len(cached) * self.block_size
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Give it one more block, if one is free."""
        if not self.pool.num_free:
            return False
        sequence.blocks.append(self.pool.allocate())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer the blocks that its scheduled tokens fill, as far as those tokens are known.

        They can be shared at once: steps run in order, and a step writes all KV before it reads.
        """
        full = min(sequence.computed, len(sequence.tokens)) // self.block_size
        while sequence.num_published < full:
            index = sequence.num_published
            self.pool.publish(sequence.blocks[index], self._key(sequence, index))
            sequence.num_published += 1

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # a tail is no use without its head: evict it first
            self.pool.release(block, self._keep_released)
        sequence.blocks = []

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        blocks = []
        for index in range(sequence.reusable_tokens // self.block_size):
            block = self.pool.find(self._key(sequence, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A hash of the salt and of every token up to the block's end. Asked for in order."""
        keys = sequence.block_keys
        if index == len(keys):
            parent = keys[-1] if keys else sha256(b"salt" + sequence.request.cache_salt).digest()
            tokens = sequence.tokens[index * self.block_size : (index + 1) * self.block_size]
            keys.append(sha256(parent + array("i", tokens).tobytes()).digest())
        return keys[index]
