"""A worker's copy of the running sequences, kept up to date by each step."""

import numpy as np
import torch
from torch import Tensor

from serve.engine.requests import Capacity
from serve.engine.steps import NewSequence, Step
from serve.models.rope import Rope
from serve.workers.transfer import indexable, upload


class Slots:
    """One more slot than the engine uses, with one more block, takes the writes of padding rows."""

    def __init__(self, capacity: Capacity, max_length: int, rope: Rope, device: torch.device):
        self.device = device
        self.spare = capacity.max_num_seqs
        count, max_blocks = self.spare + 1, -(-max_length // capacity.block_size)
        self.tokens = torch.empty(count, max_length + 1, dtype=torch.int32, device=device)
        self.block_tables = torch.zeros(count, max_blocks, dtype=torch.int32, device=device)
        self.tokens[self.spare] = 0
        self.block_tables[self.spare, 0] = capacity.num_blocks
        self.rope_offsets = np.zeros(count, np.int32)
        self._rope = rope

    def update(self, step: Step) -> None:
        for admission in step.admissions:
            self._admit(admission)
        if step.new_blocks:
            slots, indices, blocks = upload(self.device, *np.reshape(step.new_blocks, (-1, 3)).T)
            _put(self.block_tables, slots, indices, blocks)
        if step.new_tokens:
            slots, positions, tokens = upload(self.device, *np.reshape(step.new_tokens, (-1, 3)).T)
            _put(self.tokens, slots, positions, tokens)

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
        self.rope_offsets[slot] = self._rope.first_row(request.long_rope)


def _put(*operands: Tensor) -> None:
    table, rows, columns, values = indexable(*operands)
    table[rows, columns] = values
