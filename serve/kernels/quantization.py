"""Weights as small integers, with a scale for each group of inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

GROUP_SIZE = 32
_PIECE = 1 << 17  # weights converted at a time, so that their float32 copy stays in cache


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight is its code times its group's scale. The last group may be short.

    A back end may also round the activations that meet such a weight, each row on its own, to no
    fewer than 8 bits with a scale for each group.
    """

    codes: Tensor  # [outputs, inputs], int8: -127 to 127 at 8 bits, -8 to 7 at 4
    scales: Tensor  # [outputs, ceil(inputs / GROUP_SIZE)], float16
    bits: int
    dtype: torch.dtype = torch.float32  # of the weight that it stands for

    def dequantize(self) -> Tensor:
        """The weight in float32, which holds it exactly."""
        scales = self.scales.float().repeat_interleave(GROUP_SIZE, dim=1)
        return self.codes * scales[:, : self.codes.shape[1]]


def quantize(weight: Tensor, bits: int) -> Quantized:
    """Round a host weight of [outputs, inputs] to 8 or 4 bits. Rows do not affect each other."""
    if bits not in (4, 8):
        raise ValueError(f"Weights can be quantized to 8 or 4 bits, not {bits}.")
    outputs, inputs = weight.shape
    padding = -inputs % GROUP_SIZE
    codes = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, (inputs + padding) // GROUP_SIZE, dtype=torch.float16)
    step = max(1, _PIECE // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        groups = functional.pad(weight[rows].float(), (0, padding)).unflatten(1, (-1, GROUP_SIZE))
        rounded, scales[rows] = _to_8_bits(groups) if bits == 8 else _to_4_bits(groups)
        codes[rows] = rounded.flatten(1)[:, :inputs]
    return Quantized(codes, scales, bits, weight.dtype)


def _to_8_bits(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(dim=-1) / 127).half()
    return _round(groups, scales, -127, 127), scales


def _to_4_bits(groups: Tensor) -> tuple[Tensor, Tensor]:
    # The scale takes the sign that gives the largest weight the code -8, which has no opposite.
    low, high = groups.amin(dim=-1), groups.amax(dim=-1)
    scales = (torch.where(high > -low, high, low) / -8).half()
    return _round(groups, scales, -8, 7), scales


def _round(groups: Tensor, scales: Tensor, lowest: int, highest: int) -> Tensor:
    inverses = scales.float().reciprocal_().nan_to_num_(0, 0, 0)
    return (groups * inverses[..., None]).round_().clamp_(lowest, highest)
