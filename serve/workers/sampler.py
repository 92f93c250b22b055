"""From hidden states to tokens and logprobs, for a whole step at once.

Sampling keeps no state: the noise is a hash of the seed and the position, so a token comes out
the same whenever and wherever it is drawn. Logprobs are the model's own, before any adjustment.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve.engine.requests import TokenLogprobs
from serve.kernels.protocol import Draws, Kernels
from serve.models.decoder import Decoder
from serve.sampling_params import MAX_LOGPROBS
from serve.workers.adjustments import add_biases, apply_masks, penalize
from serve.workers.ragged import Ints
from serve.workers.slots import Slots
from serve.workers.transfer import download, upload

_SCORED_AT_ONCE = 128  # rows of prompt logits; bounds the memory that prompt logprobs take

Sampled = Callable[[], tuple[list[int], dict[int, TokenLogprobs]]]


class Sampler:
    """Its methods only start work on the device, and return a function that waits for it."""

    def __init__(self, kernels: Kernels, decoder: Decoder, slots: Slots) -> None:
        self._decoder, self._kernels, self._slots = decoder, kernels, slots

    def sample(
        self, hidden: Tensor, rows: Ints, slots: Ints, lengths: Ints, masks: dict[int, bytes]
    ) -> Sampled:
        """Draw the token that follows each of `rows`, and append it to its slot."""
        if not len(rows):
            return lambda: ([], {})
        chosen, device = self._slots.select(slots), self._slots.device
        if chosen.greedy:
            (positions,), keys = upload(device, lengths), chosen.no_noise
        else:
            positions, keys = upload(device, lengths, noise_keys(chosen.settings["seed"], lengths))
        if len(rows) < hidden.shape[0]:
            hidden = hidden.index_select(0, *upload(device, rows))
        logits, asking = self._logits(hidden), chosen.asking
        unadjusted = logits.index_select(0, chosen.at_asking) if len(asking) else logits
        for some, adjust in (chosen.biased, add_biases), (chosen.penalized, penalize):
            if len(some):
                adjust(logits, self._slots, some, slots[some], lengths[some])
        if masks:
            apply_masks(logits, masks)

        temperatures, top_ks, top_ps, min_ps = chosen.filters
        drawn = self._kernels.sample(logits, Draws(temperatures, top_ks, top_ps, min_ps, keys))
        self._slots.write_drawn(chosen.at_slots, positions, drawn)
        get_drawn = download([drawn])
        if not len(asking):
            return lambda: (get_drawn()[0], {})
        counts = chosen.settings["logprobs"][asking].tolist()
        get_logprobs = self._logprobs(unadjusted, drawn[chosen.at_asking].clamp(min=0), counts)
        return lambda: (get_drawn()[0], dict(zip(asking.tolist(), get_logprobs(), strict=True)))

    def score(self, hidden: Tensor, slot: int, start: int) -> Callable[[], list[TokenLogprobs]]:
        """The logprobs of the prompt tokens that follow `hidden`, which begins at `start`."""
        request = self._slots.requests[slot]
        targets = self._slots.tokens[slot, start + 1 : len(request.prompt)][: len(hidden)]
        count = request.params.prompt_logprobs or 0
        parts = [
            self._logprobs(self._logits(rows), ids.clone(), [count] * len(ids))
            for rows, ids in zip(
                hidden[: len(targets)].split(_SCORED_AT_ONCE),
                targets.split(_SCORED_AT_ONCE),
                strict=True,
            )
        ]
        return lambda: [entry for part in parts for entry in part()]

    def warm_up(self, hidden: Tensor, rows: int) -> None:
        """Take the memory, and compile the kernels, of the costliest step of that many rows."""
        spare = self._slots.spare
        for count in 0, MAX_LOGPROBS:
            self._slots.set_costliest(spare, count)
            masks = dict.fromkeys(range(rows), b"\1")
            self.sample(hidden, np.arange(rows), np.full(rows, spare), np.ones(rows, int), masks)
            scored = hidden[:_SCORED_AT_ONCE]
            ids = self._slots.tokens.new_zeros(len(scored))
            self._logprobs(self._logits(scored), ids, [count])

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._decoder.logits(self._kernels, hidden)

    def _logprobs(
        self, logits: Tensor, tokens: Tensor, counts: list[int]
    ) -> Callable[[], list[TokenLogprobs]]:
        top = self._kernels.logprobs(logits, tokens, min(max(counts), logits.shape[1]))
        # Whatever the logits were, the result must survive as strict JSON.
        finite = torch.nan_to_num(top.logprobs, nan=-9999.0, neginf=-9999.0)
        wait = download([top.token_ids, finite, top.ranks])
        return lambda: [
            TokenLogprobs(ids[: 1 + count], values[: 1 + count], rank)
            for count, ids, values, rank in zip(counts, *wait(), strict=True)
        ]


def noise_keys(seeds: NDArray[Any], positions: Ints) -> NDArray[np.int32]:
    """[rows, 2]: the halves of SplitMix64's output number `position` from `seed`."""
    x = seeds + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return (x ^ x >> 31).view(np.int32).reshape(-1, 2)
