"""Weights as small integers, with a scale for each group of inputs."""

from dataclasses import dataclass

from torch import Tensor

GROUP_SIZE = 32


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight is its code times its group's scale. The last group may be short."""

    codes: Tensor  # [outputs, inputs], int8: -127 to 127 at 8 bits, -8 to 7 at 4
    scales: Tensor  # [outputs, ceil(inputs / GROUP_SIZE)], float16
    bits: int
