"""Weights on the device, in floats or in 8 or 4 bits, and how a kernel reads a tile of them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from serve.kernels.protocol import Weight
from serve.kernels.quantization import GROUP_SIZE, Quantized

_GROUP = tl.constexpr(GROUP_SIZE)


class Matrix(NamedTuple):
    """One weight, or those of several experts end to end. Kernels take it as one argument."""

    elements: Tensor  # [rows, inputs] of floats or int8, or [rows, inputs / 2] of uint8
    scales: Tensor | None  # [rows, groups] if quantized, and then the last group is filled out
    bias: Tensor | None  # [rows]
    inputs: tl.constexpr
    outputs: tl.constexpr  # of one weight, which has twice as many rows if it is gated
    gated: tl.constexpr


def pack(
    weights: Iterable[Weight], bias: Tensor | None, gated: bool, device: torch.device
) -> Matrix:
    """Each weight goes to the device before the next is read, so the host never holds them all."""
    elements, scales = [], []
    for weight in weights:
        if isinstance(weight, Quantized):
            rows, inputs = weight.codes.shape
            elements.append(_pack_codes(weight).to(device, copy=True))
            scales.append(weight.scales.to(device, copy=True))
        else:
            rows, inputs = weight.shape
            elements.append(weight.to(device, copy=True))
    return Matrix(
        _joined(elements),
        _joined(scales) if scales else None,
        None if bias is None else bias.to(device, copy=True),
        *map(tl.constexpr, (inputs, rows // 2 if gated else rows, gated)),
    )


def _joined(parts: list[Tensor]) -> Tensor:
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).contiguous()


def _pack_codes(weight: Quantized) -> Tensor:
    codes = functional.pad(weight.codes, (0, -weight.codes.shape[1] % GROUP_SIZE))
    if weight.bits == 8:
        return codes
    nibbles = (codes + 8).view(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


@triton.jit
def load_weights(matrix, rows, live, start, DEPTH: tl.constexpr):
    """[rows, DEPTH] from input `start` on, with 0 beyond the edges. `rows` are 64-bit."""
    rows, live = rows[:, None], live[:, None]
    if matrix.scales is None:
        weights = _load_columns(matrix.elements, rows, live, start, matrix.inputs, DEPTH)
    else:
        GROUPS: tl.constexpr = (matrix.inputs + _GROUP - 1) // _GROUP
        WIDTH: tl.constexpr = GROUPS * _GROUP
        if matrix.elements.dtype.element_ty == tl.uint8:
            pairs = _load_columns(matrix.elements, rows, live, start // 2, WIDTH // 2, DEPTH // 2)
            codes = tl.join(pairs & 15, pairs >> 4).to(tl.float32) - 8
        else:
            codes = _load_columns(matrix.elements, rows, live, start, WIDTH, DEPTH).to(tl.float32)
        scales = _load_columns(matrix.scales, rows, live, start // _GROUP, GROUPS, DEPTH // _GROUP)
        groups = tl.reshape(codes, (rows.shape[0], DEPTH // _GROUP, _GROUP))
        weights = tl.reshape(groups * scales.to(tl.float32)[:, :, None], (rows.shape[0], DEPTH))
    return weights


@triton.jit
def _load_columns(table, rows, live, start, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    columns = tl.multiple_of(start, COUNT) + tl.arange(0, COUNT)[None, :]
    return tl.load(table + rows * WIDTH + columns, live & (columns < WIDTH), 0)
