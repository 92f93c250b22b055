"""Runs a stage of the decoder on a step, replaying a captured pass when it can."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from serve.kernels.protocol import Batch, Kernels, LayerCache
from serve.models.decoder import Decoder, LogitRows
from serve.workers.ragged import Ints, spread
from serve.workers.slots import Slots
from serve.workers.transfer import packed_size, upload


class Forward:
    def __init__(
        self,
        kernels: Kernels,
        decoder: Decoder,
        caches: Sequence[LayerCache],
        slots: Slots,
        residual: Tensor,
        capture_sizes: Sequence[int],
    ) -> None:
        """`residual` has a row for each token of the largest step."""
        self.capture_sizes = capture_sizes
        self._kernels, self._decoder, self._caches, self._slots = kernels, decoder, caches, slots
        self._captured: dict[int, Callable[[], Tensor]] = {}
        # Inputs stay at fixed addresses, which captured passes read.
        self._residual = residual
        self._token_ids = torch.zeros(len(residual), dtype=torch.int32, device=slots.device)
        self._indices = self._token_ids.new_zeros(4 * packed_size(len(residual) + 1))

    def __call__(
        self, slots: Ints, starts: Ints, counts: Ints, draws: Ints | None
    ) -> tuple[Tensor, Ints]:
        """Return hidden states, and where each sequence's rows end. Rows of padding may follow.

        A sequence has rows for at least its last `draws` tokens, or for all if that is None.
        """
        token_slots, positions, tokens = slots, starts, sum(counts.tolist())
        if tokens > len(counts):
            sequences, places = spread(counts)
            token_slots, positions = slots[sequences], starts[sequences] + places
        bucket = bisect_left(self.capture_sizes, tokens)
        decoding = draws is not None and sum(draws.tolist()) == tokens
        any_runs, kept = self._kernels.captures_prompts, counts
        if bucket < len(self.capture_sizes) and (decoding or any_runs):
            runs = counts if any_runs else np.ones(tokens, int)  # so each draft is a sequence
            run = self._replay(self.capture_sizes[bucket], token_slots, positions, runs)
        elif self._decoder.head and draws is not None and not decoding:
            logit_rows, kept = self._last_tokens(token_slots, positions, counts, draws), draws
            run = self._eager(token_slots, positions, counts, logit_rows)
        else:
            run = self._eager(token_slots, positions, counts)
        pipe = self._decoder.mesh.pipe
        if not self._decoder.embedding:
            pipe.receive(self._residual[:tokens])
        hidden = run()
        if not self._decoder.head:
            pipe.send(hidden[:tokens])
        return hidden, kept.cumsum()

    def warm_up(self, tokens: int) -> Tensor:
        """Run so many rows of padding, to compile and capture what a real step will need."""
        none = np.zeros(0, int)
        if tokens in self.capture_sizes:
            return self._replay(tokens, none, none, none)()
        spare = np.full(tokens, self._slots.spare)
        return self._eager(spare, np.zeros(tokens, int), np.ones(tokens, int))()

    def forget_captures(self) -> None:
        self._captured.clear()

    def _replay(
        self, size: int, slots: Ints, positions: Ints, counts: Ints
    ) -> Callable[[], Tensor]:
        """Each row of padding is a sequence, and empty sequences make up their number to `size`."""
        counts = _padded(counts, len(counts) + size - len(slots), 1)
        forward = self._eager(
            _padded(slots, size, self._slots.spare),
            _padded(positions, size, 0),
            _padded(counts, size, 0),
        )
        if size not in self._captured:
            self._captured[size] = self._kernels.capture(forward)
        return self._captured[size]

    def _eager(
        self, slots: Ints, positions: Ints, counts: Ints, logit_rows: LogitRows | None = None
    ) -> Callable[[], Tensor]:
        batch = self._batch(slots, positions, counts, self._token_ids[: len(slots)], self._indices)
        residual = self._residual[: len(slots)]
        batches = [batch] * len(self._caches)
        return partial(
            self._decoder.forward, self._kernels, batches, self._caches, residual, logit_rows
        )

    def _last_tokens(self, slots: Ints, positions: Ints, counts: Ints, kept: Ints) -> LogitRows:
        sequences, places = spread(kept)
        rows = (counts.cumsum() - kept)[sequences] + places
        batch = self._batch(
            slots[rows], positions[rows], kept, self._token_ids.new_empty(len(rows))
        )
        return LogitRows(upload(self._slots.device, rows)[0], batch)

    def _batch(
        self,
        slots: Ints,
        positions: Ints,
        counts: Ints,
        token_ids: Tensor,
        indices: Tensor | None = None,
    ) -> Batch:
        """It is written to `token_ids`, and to `indices` or else to new memory."""
        at_positions, rope_rows, at_slots, query_starts = upload(
            self._slots.device,
            positions,
            positions + self._slots.rope_offsets[slots],
            slots,
            np.concatenate([[0], counts.cumsum()]),
            into=indices,
        )
        # Read on the device, where the previous step may not yet have written them.
        self._slots.read_tokens(at_slots, at_positions, into=token_ids)
        return Batch(
            token_ids, at_positions, rope_rows, at_slots, query_starts, self._slots.block_tables
        )


def _padded(values: Ints, size: int, fill: int) -> Ints:
    return np.append(values, np.full(size - len(values), fill)) if size > len(values) else values
