"""A worker's copy of the running sequences, kept up to date by each step."""

import numpy as np
import torch

from serve.engine.requests import Capacity, Request
from serve.engine.steps import Admission, Step
from serve.models.rope import Rope
from serve.workers.transfer import upload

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


class Slots:
    """One more slot than the engine uses, with one more block, takes the writes of padding rows."""

    def __init__(self, capacity: Capacity, max_length: int, rope: Rope, device: torch.device):
        self.device = device
        self.spare = capacity.max_num_seqs
        count, max_blocks = self.spare + 1, -(-max_length // capacity.block_size)
        self.tokens = torch.empty(count, max_length + 1, dtype=torch.int32, device=device)
        self.block_tables = torch.zeros(count, max_blocks, dtype=torch.int32, device=device)
        self.tokens[self.spare, 0] = 0
        self.block_tables[self.spare, 0] = capacity.num_blocks
        self.rope_offsets = np.zeros(count, np.int32)
        self.settings = np.zeros(count, _SETTINGS)
        self.requests: dict[int, Request] = {}
        self._rope = rope

    def update(self, step: Step) -> None:
        for admission in step.admissions:
            self._admit(admission)
        if step.new_blocks:
            slots, indices, blocks = upload(self.device, *np.reshape(step.new_blocks, (-1, 3)).T)
            self.block_tables[slots, indices] = blocks
        if step.new_tokens:
            slots, positions, tokens = upload(self.device, *np.reshape(step.new_tokens, (-1, 3)).T)
            self.tokens[slots, positions] = tokens

    def _admit(self, admission: Admission) -> None:
        slot, request, params = admission.slot, admission.request, admission.request.params
        tokens = np.array(request.prompt + admission.output)
        self.tokens[slot, : len(tokens)] = upload(self.device, tokens)[0]
        self.requests[slot] = request
        self.rope_offsets[slot] = self._rope.first_row(request.long_rope)
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self.settings[slot] = (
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
