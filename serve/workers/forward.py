"""Runs the decoder on a step, replaying a captured pass when every sequence has one token."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from serve.kernels.protocol import Batch, LayerCache
from serve.models.decoder import Decoder
from serve.workers.ragged import Ints, spread
from serve.workers.slots import Slots
from serve.workers.transfer import packed_size, upload


class Forward:
    def __init__(
        self,
        decoder: Decoder,
        caches: Sequence[LayerCache],
        slots: Slots,
        max_tokens: int,
        capture_sizes: Sequence[int],
    ) -> None:
        self._decoder, self._caches, self._slots = decoder, caches, slots
        self._sizes = capture_sizes
        self._captured: dict[int, Callable[[], Tensor]] = {}
        # Inputs stay at fixed addresses, which captured passes read.
        rows = max([max_tokens, *capture_sizes]) + 1
        self._token_ids = torch.zeros(rows, dtype=torch.int32, device=slots.device)
        self._indices = self._token_ids.new_zeros(4 * packed_size(rows))

    def __call__(self, slots: Ints, starts: Ints, counts: Ints) -> Tensor:
        """Return the hidden state of each token. Rows of padding may follow."""
        bucket = bisect_left(self._sizes, len(slots))
        if bucket == len(self._sizes) or (counts > 1).any():
            return self._decoder.forward(self._stage(slots, starts, counts), self._caches)
        size = self._sizes[bucket]
        batch = self._stage(
            _padded(slots, size, self._slots.spare), _padded(starts, size, 0), np.ones(size, int)
        )
        if size not in self._captured:
            forward = partial(self._decoder.forward, batch, self._caches)
            self._captured[size] = self._decoder.kernels.capture(forward)
        return self._captured[size]()

    def _stage(self, slots: Ints, starts: Ints, counts: Ints) -> Batch:
        sequences, places = spread(counts)
        token_slots, token_positions = slots[sequences], starts[sequences] + places
        positions, rope_rows, rows, query_starts = upload(
            self._slots.device,
            token_positions,
            token_positions + self._slots.rope_offsets[token_slots],
            token_slots,
            np.concatenate([[0], np.cumsum(counts)]),
            into=self._indices,
        )
        # Read on the device, where the previous step may not yet have written them.
        token_ids = self._token_ids[: len(places)].copy_(self._slots.tokens[rows, positions])
        return Batch(token_ids, positions, rope_rows, rows, query_starts, self._slots.block_tables)


def _padded(values: Ints, size: int, fill: int) -> Ints:
    return np.concatenate([values, np.full(size - len(values), fill)])
