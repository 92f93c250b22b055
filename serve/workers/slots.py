"""A worker's copy of the running sequences, kept up to date by each step."""

import numpy as np
import torch
from torch import Tensor

from serve.engine.requests import Capacity, Request
from serve.engine.steps import NewSequence, Step
from serve.models.rope import Rope
from serve.workers.ragged import Ints
from serve.workers.transfer import indexable, upload

_GREEDY_BELOW = 1e-5
NO_LOGPROBS = -1

# What sampling needs to know of each slot, as columns that a step can pick rows from at once.
_SETTINGS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("seed", np.uint64),
        ("logprobs", np.int32),
        ("prompt_length", np.int32),
        ("penalties", np.float32, 3),  # repetition, frequency, presence
        ("penalized", np.bool_),
        ("biased", np.bool_),
    ]
)


class Selection:
    """The settings of the slots that a step samples, one row for each draw."""

    def __init__(self, table: "Slots", slots: Ints) -> None:
        settings = self.settings = table.settings[slots]
        self.key = slots.tobytes()
        self.greedy = not settings["temperature"].any()
        # The rows that want logprobs, and those whose logits are adjusted.
        self.asking = (settings["logprobs"] != NO_LOGPROBS).nonzero()[0]
        self.biased = settings["biased"].nonzero()[0]
        self.penalized = settings["penalized"].nonzero()[0]
        self.at_slots, self.at_asking, self.no_noise, *self.filters = upload(
            table.device,
            slots,
            self.asking,
            np.zeros((len(slots), 2), np.int32),
            *(settings[name] for name in ("temperature", "top_k", "top_p", "min_p")),
        )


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
        self.settings = np.zeros(count, _SETTINGS)
        self.requests: dict[int, Request] = {}
        self._rope = rope
        self._selection: Selection | None = None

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

    def select(self, slots: Ints) -> Selection:
        """Most steps sample the same slots as the one before."""
        if not self._selection or self._selection.key != slots.tobytes():
            self._selection = Selection(self, slots)
        return self._selection

    def set_costliest(self, slot: int, logprobs: int) -> None:
        """Give a slot the settings that take the most memory and kernels."""
        self._set(slot, (1, 0, 0.9, 0, 0, logprobs, 0, (1, 0, 0.1), True, False))

    def _set(self, slot: int, settings: tuple[object, ...]) -> None:
        self.settings[slot] = settings
        self._selection = None

    def _admit(self, admission: NewSequence) -> None:
        slot, request, params = admission.slot, admission.request, admission.request.params
        tokens = np.array(request.prompt + admission.output)
        self.tokens[slot, : len(tokens)] = upload(self.device, tokens)[0]
        self.requests[slot] = request
        self.rope_offsets[slot] = self._rope.first_row(request.long_rope)
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        settings = (
            0 if params.temperature < _GREEDY_BELOW else params.temperature,
            params.top_k,
            params.top_p,
            params.min_p,
            request.seed,
            NO_LOGPROBS if params.logprobs is None else params.logprobs,
            len(request.prompt),
            penalties,
            penalties != (1, 0, 0),
            bool(params.logit_bias or params.min_tokens),
        )
        self._set(slot, settings)


def _put(*operands: Tensor) -> None:
    table, rows, columns, values = indexable(*operands)
    table[rows, columns] = values
