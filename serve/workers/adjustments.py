"""Changes to the logits before a draw: logit_bias, min_tokens, the penalties and grammars.

Each touches only the logits concerned, in one batch, and reads the history from the device.
"""

import math

import numpy as np
import torch
from torch import Tensor

from serve.workers.ragged import Ints, spread
from serve.workers.slots import Slots
from serve.workers.transfer import upload


def add_biases(logits: Tensor, table: Slots, rows: Ints, slots: Ints, lengths: Ints) -> None:
    cells: list[tuple[int, int]] = []
    amounts: list[float] = []
    for row, slot, length in zip(rows.tolist(), slots.tolist(), lengths.tolist(), strict=True):
        request = table.requests[slot]
        biases = dict(request.params.logit_bias or {})
        if length - len(request.prompt) < request.params.min_tokens:
            biases |= dict.fromkeys(request.stop_token_ids, -math.inf)
        cells += [(row, token) for token in biases]
        amounts += biases.values()
    if cells:
        at_rows, at_tokens, values = upload(table.device, *np.array(cells).T, np.array(amounts))
        logits[at_rows, at_tokens] += values


def penalize(logits: Tensor, table: Slots, rows: Ints, slots: Ints, lengths: Ints) -> None:
    """Repetition counts the prompt and the output; frequency and presence, the output alone."""
    settings = table.settings[slots]
    owners, places = spread(lengths)
    at_rows, at_slots, positions, owner, generated, penalties = upload(
        table.device,
        rows[owners],
        slots[owners],
        places,
        owners,
        (places >= settings["prompt_length"][owners]).astype(np.float32),
        settings["penalties"],
    )
    tokens = table.tokens[at_slots, positions]
    cells = owner.long() * logits.shape[1] + tokens
    tally = logits.new_empty(len(rows) * logits.shape[1]).index_fill_(0, cells, 0)
    counts = tally.index_add_(0, cells, generated)[cells]

    repetition, frequency, presence = penalties[owner].unbind(dim=1)
    values = logits[at_rows, tokens]
    values = torch.where(values > 0, values / repetition, values * repetition)
    # A repeated token is written several times, each time with the same value.
    logits[at_rows, tokens] = values - frequency * counts - presence * (counts > 0)


def apply_masks(logits: Tensor, masks: dict[int, bytes]) -> None:
    vocab_size = logits.shape[1]
    size = 4 * -(-vocab_size // 32)
    joined = b"".join(mask[:size].ljust(size, b"\0") for mask in masks.values())
    rows, words, bits = upload(
        logits.device,
        np.array(list(masks)),
        np.frombuffer(joined, "<i4").reshape(len(masks), -1, 1),
        np.int32(1) << np.arange(32, dtype=np.int32),
    )
    banned = (words & bits == 0).flatten(1)[:, :vocab_size]
    logits[rows] = logits[rows].masked_fill_(banned, -math.inf)
