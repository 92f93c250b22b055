"""The logits that a token was drawn from, for logprobs after temperature and filters."""

import torch
from torch import Tensor

_SORTED_AT_ONCE = 16  # rows; bounds the memory
_WEIGHT_UNITS = 2**40  # integers add up to the same in any order, and so in any batch


def processed_logits(
    logits: Tensor, drawn: Tensor, settings: list[Tensor], filtered: bool
) -> Tensor:
    """Logits over their temperature, and -inf where the filters of `Draws` ruled a token out.

    `settings` is each row's temperature, top_k, top_p and min_p. Greedy rows stay as they are.
    """
    temperatures = settings[0][:, None]
    scaled = logits / torch.where(temperatures > 0, temperatures, 1.0)
    if not filtered:
        return scaled
    pieces = zip(*(each.split(_SORTED_AT_ONCE) for each in (logits, *settings)), strict=True)
    least = torch.cat([_least_kept(*piece) for piece in pieces])
    # At the very edge the sampling kernel may round the other way, and what it drew was kept.
    least = torch.minimum(least, logits.gather(1, drawn[:, None].long()))
    return scaled.masked_fill_((logits < least) & (temperatures > 0), -torch.inf)


def _least_kept(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor
) -> Tensor:
    """[rows, 1]: the smallest logit that passes all three filters."""
    ranked, vocabulary = logits.sort(dim=1, descending=True).values, logits.shape[1]
    top_ks = torch.where(top_ks > 0, top_ks.clamp(max=vocabulary), vocabulary)[:, None].long()
    weights = ((ranked.double() - ranked[:, :1]) / temperatures[:, None]).exp().nan_to_num(0)
    in_top_k = ranked >= ranked.gather(1, top_ks - 1)
    totals = (weights * in_top_k * _WEIGHT_UNITS).long().cumsum(dim=1)
    nucleus = 1 + (totals < top_ps[:, None].double() * totals[:, -1:]).sum(dim=1, keepdim=True)
    kept = torch.where(top_ps[:, None] < 1, torch.minimum(nucleus, top_ks), top_ks)
    kept = torch.minimum(kept, (weights >= min_ps[:, None]).sum(dim=1, keepdim=True))
    return ranked.gather(1, kept.clamp(min=1) - 1)
