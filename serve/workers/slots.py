"""A worker's copy of the running sequences, kept up to date by each step."""

import numpy as np
import torch
from torch import Tensor

from serve.engine.requests import Capacity
from serve.engine.steps import NewSequence, Step
from serve.models.rope import Context
from serve.workers.transfer import indexable, packed_size, upload


class Slots:
    """The tokens and block tables of each running sequence, on the device.

    One more slot than the engine uses, with one more block, takes the writes of padding rows.
    """

    def __init__(self, capacity: Capacity, max_length: int, context: Context, device: torch.device):
        self.device = device
        self.spare = capacity.max_num_seqs
        count, max_blocks = self.spare + 1, packed_size(capacity.blocks_for(max_length))
        self.tokens = torch.empty(count, max_length + 1, dtype=torch.int32, device=device)
        self.tokens[self.spare] = 0
        shape = len(capacity.windows), count, max_blocks  # a table for each cache group
        self.block_tables = torch.zeros(shape, dtype=torch.int32, device=device)
        self.block_tables[:, self.spare, 0] = capacity.num_blocks
        self.rope_offsets = np.zeros(count, np.int32)
        self._context = context

    def update(self, step: Step) -> None:
        for admission in step.admissions:
            self._admit(admission)
        if step.new_blocks:
            slots, entries, blocks = np.reshape(step.new_blocks, (-1, 3)).T
            indices, groups = np.divmod(entries, len(self.block_tables))
            _put(self.block_tables, *upload(self.device, groups, slots, indices, blocks))
        if step.new_tokens:
            _put(self.tokens, *upload(self.device, *np.reshape(step.new_tokens, (-1, 3)).T))

    def read_tokens(self, slots: Tensor, positions: Tensor, into: Tensor) -> None:
        table, rows, columns, tokens = indexable(self.tokens, slots, positions, into)
        tokens[:] = table[rows, columns]

    def write_drawn(self, slots: Tensor, positions: Tensor, drawn: Tensor) -> None:
        """A failed draw is written as 0, since its sequence may be in the next step already."""
        table, rows, columns, tokens = indexable(self.tokens, slots, positions, drawn)
        table[rows, columns] = tokens.clip(min=0)

    def _admit(self, admission: NewSequence) -> None:
        slot, request = admission.slot, admission.request
        tokens = np.array(request.prompt + admission.output)
        self.tokens[slot, : len(tokens)] = upload(self.device, tokens)[0]
        self.rope_offsets[slot] = self._context.first_row(request.long_rope)


def _put(*operands: Tensor) -> None:
    table, *indices, values = indexable(*operands)
    table[tuple(indices)] = values
