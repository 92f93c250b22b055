"""Weights on the device, in floats or in 8 or 4 bits, and how a kernel reads a tile of them.

Quantized weights lie in bundles of 2 or 4 groups. A bundle has a 16-bit word for each place in a
group, which holds that place's code of every group, and one word that holds all their scales. So a
shift and a mask give a whole group where a tensor core wants it, and no code moves between threads.
"""

from collections.abc import Iterable
from dataclasses import astuple
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from serve.kernels.activation import Activation
from serve.kernels.protocol import Weight
from serve.kernels.quantization import GROUP_SIZE, Quantized
from serve.kernels.stored import whole

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
GROUP = tl.constexpr(GROUP_SIZE)


class PackedWeight(NamedTuple):
    """One weight, or those of several experts end to end. Kernels take it as one argument."""

    elements: Tensor  # [rows, inputs] of floats, or [rows, bundles * GROUP_SIZE] of int16
    scales: Tensor | None  # [rows, bundles]: each 2 float16 as an int32, or 4 as an int64
    bias: Tensor | None  # [rows]
    inputs: tl.constexpr
    outputs: tl.constexpr  # of one weight, which has twice as many rows if it is gated
    # The fields of its `Activation`. The function is "" if it has none.
    function: tl.constexpr
    gated: tl.constexpr
    alpha: tl.constexpr
    limit: tl.constexpr


def pack(
    weights: Iterable[Weight],
    bias: Tensor | None,
    activation: Activation | None,
    device: torch.device,
) -> PackedWeight:
    """Each weight goes to the device before the next is read, so the host never holds them all."""
    elements, scales = [], []
    for weight in map(whole, weights):
        if isinstance(weight, Quantized):
            rows, inputs = weight.codes.shape
            elements.append(_bundle_codes(weight.codes.to(device), weight.bits))
            scales.append(_bundle_scales(weight.scales.to(device), weight.bits))
        else:
            rows, inputs = weight.shape
            elements.append(weight.to(device, copy=True))
    function, gated, alpha, limit = astuple(activation) if activation else ("", False, 0.0, 0.0)
    return PackedWeight(
        _joined(elements),
        _joined(scales) if scales else None,
        None if bias is None else bias.to(device, copy=True),
        *map(tl.constexpr, (inputs, rows // 2 if gated else rows, function, gated, alpha, limit)),
    )


def bundle_size(weight: PackedWeight) -> int:
    """The inputs in a bundle, or 0 if the weight is not quantized."""
    return 0 if weight.scales is None else weight.scales.itemsize // 2 * GROUP_SIZE


def _joined(parts: list[Tensor]) -> Tensor:
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).contiguous()


def _bundle_codes(codes: Tensor, bits: int) -> Tensor:
    """Codes are stored with an offset, which makes them unsigned."""
    groups = 16 // bits
    codes = functional.pad(codes, (0, -codes.shape[1] % (groups * GROUP_SIZE)))
    unsigned = (codes.view(torch.uint8) + 2 ** (bits - 1)).unflatten(1, (-1, groups, GROUP_SIZE))
    if bits == 4:
        unsigned = unsigned[:, :, 0::2] | unsigned[:, :, 1::2] << 4
    return unsigned.transpose(2, 3).flatten(1).contiguous().view(torch.int16)


def _bundle_scales(scales: Tensor, bits: int) -> Tensor:
    padded = functional.pad(scales, (0, -scales.shape[1] % (16 // bits)))
    return padded.contiguous().view(torch.int32 if bits == 8 else torch.int64)


@triton.jit
def load_floats(weight, rows, live, inputs):
    """Rows are 64-bit and [rows, 1], and inputs are [1, inputs]. Beyond the edges it gives 0."""
    cells = weight.elements + rows * weight.inputs + inputs
    return tl.load(cells, live & (inputs < weight.inputs), 0)


@triton.jit
def load_bundle(weight, rows, live, bundle, places):
    """The words at some places of a bundle, and its scales. Rows that are not live weigh 0."""
    SIZE: tl.constexpr = weight.scales.dtype.element_ty.primitive_bitwidth // 16 * GROUP
    index = rows * ((weight.inputs + SIZE - 1) // SIZE) + bundle
    words = tl.load(weight.elements + index * GROUP + places, live, 0)
    return words.to(tl.uint16, bitcast=True), tl.load(weight.scales + index, live, 0)


@triton.jit
def dequantize(bundle, group, DTYPE: tl.constexpr):
    """One group of a bundle. Each code is set into the low digits of a power of two, which is
    then subtracted, since converting an integer to a float is several times slower."""
    words, scales = bundle
    BITS: tl.constexpr = 256 // scales.dtype.primitive_bitwidth
    scale = (scales >> 16 * group).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if BITS == 8 or DTYPE.primitive_bitwidth == 32:
        digits = words.to(tl.int32) >> BITS * group & (1 << BITS) - 1 | 0x4B000000
        codes = digits.to(tl.float32, bitcast=True) - (2.0**23 + (1 << BITS - 1))
        weights = (codes * scale).to(DTYPE)
    else:  # two at a time, in 16 bits
        MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
        digits = _set_nibbles(words, 4 * group, DTYPE.exponent_bias + MANTISSA << MANTISSA)
        codes = digits.to(DTYPE, bitcast=True) - ((1 << MANTISSA) + 8.0)
        weights = codes * scale.to(DTYPE)
    return weights


@triton.jit
def _set_nibbles(words, SHIFT: tl.constexpr, POWER: tl.constexpr):
    if INTERPRETED:
        digits = words >> SHIFT & 15 | POWER
    else:  # the same for both halves of a register, which the compiler would take apart
        digits = tl.inline_asm_elementwise(
            "{ .reg .b32 t; shr.u32 t, $1, $2; lop3.b32 $0, t, 0x000F000F, $4, 0xEA; }",
            "=r,r,r,r,r",
            [words, tl.full(words.shape, SHIFT, tl.int32), tl.full(words.shape, POWER, tl.uint16)],
            tl.uint16, is_pure=True, pack=2,
        )  # fmt: skip
    return digits


@triton.jit
def load_exactly(weight, rows, live, inputs):
    """`load_floats` for any weight and any inputs, in float32."""
    if weight.scales is None:
        weights = load_floats(weight, rows, live, inputs).to(tl.float32)
    else:
        GROUPS: tl.constexpr = weight.scales.dtype.element_ty.primitive_bitwidth // 16
        live &= inputs < weight.inputs
        bundle = load_bundle(weight, rows, live, inputs // (GROUPS * GROUP), inputs % GROUP)
        weights = dequantize(bundle, inputs // GROUP % GROUPS, tl.float32)
    return weights
