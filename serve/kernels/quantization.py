"""Weights as small codes, with scales for each few inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

GROUP_SIZE = 32
_PIECE = 1 << 17  # weights converted at a time, so that their float32 copy stays in cache


# What codes stand for. Integers stand for themselves, and e4m3 codes are the bytes of FP8.
Values = Literal["integers", "iq4", "e2m1", "e4m3"]
CODEBOOKS: Mapping[Values, Sequence[float]] = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "e2m1": (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6),
}


@dataclass(frozen=True, slots=True)
class Quantized:
    """A matrix as codes: weight = gain * (scale * step * value(code) + offset * offset_step).

    A `block` of consecutive inputs shares a scale and an offset, and a `group` shares their steps.
    A gain or step that is absent is 1, and an offset 0. A row's last block and group may be short.

    Integers are signed, but for those of fewer than 8 bits in a weight with offsets: these count
    from 0, as the files have them, since moving their zero into the offset would round it.

    A back end may also round the activations that meet such a weight, each row on its own, to no
    fewer than 8 bits with a scale for each 32.
    """

    codes: Tensor  # [outputs, inputs], int8: integers of `bits`, or a codebook's 0 to 15
    scales: Tensor  # [outputs, blocks], floats
    bits: int
    dtype: torch.dtype = torch.float32  # of the weight that it stands for
    values: Values = "integers"
    block: int = GROUP_SIZE
    offsets: Tensor | None = None  # [outputs, blocks], floats
    group: int = GROUP_SIZE
    steps: Tensor | None = None  # [outputs, groups], int8
    offset_steps: Tensor | None = None  # [outputs, groups], int8
    order: Tensor | None = None  # [inputs], int32: the input that each column meets, if not its own
    gains: Tensor | None = None  # [outputs], float32

    @property
    def signed(self) -> bool:
        """Whether the codes lie on both sides of zero."""
        return self.bits == 8 or (self.values == "integers" and self.offsets is None)

    def dequantize(self) -> Tensor:
        """The weight in float32, with each column at its input."""
        if self.values == "e4m3":
            weight = self.codes.view(torch.float8_e4m3fn).float()
        elif self.values in CODEBOOKS:
            weight = torch.tensor(CODEBOOKS[self.values], dtype=torch.float32)[self.codes.int()]
        else:
            weight = self.codes.float()
        weight *= self._for_each_code(self.scales, self.steps)
        if self.offsets is not None:
            weight += self._for_each_code(self.offsets, self.offset_steps)
        if self.gains is not None:
            weight *= self.gains[:, None]
        return weight if self.order is None else weight[:, self.order.argsort()]

    def _for_each_code(self, factors: Tensor, steps: Tensor | None) -> Tensor:
        inputs = self.codes.shape[1]
        factors = factors.float().repeat_interleave(self.block, 1)[:, :inputs]
        if steps is None:
            return factors
        return factors * steps.repeat_interleave(self.group, 1)[:, :inputs]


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
