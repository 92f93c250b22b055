"""Reads a rank's slice of each tensor, and hands it to the back end in the chosen precision."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from serve.checkpoints.source import TensorSource
from serve.kernels.protocol import Experts, Linear, Weight
from serve.kernels.quantization import quantize
from serve.models.sharding import Share


class Packer(Protocol):
    """The part of a back end that loading needs."""

    device: torch.device

    def pack_linear(self, weight: Weight, bias: Tensor | None, gated: bool = False) -> Linear: ...

    def pack_experts(self, gate_ups: Iterable[Weight], downs: Iterable[Weight]) -> Experts: ...


@dataclass(frozen=True, slots=True)
class Matrix:
    """Tensors that share their input, stacked. `rows` gives each one's name, and our part."""

    prefix: str
    rows: Mapping[str, Share]
    columns: Share
    fused: str = ""  # their name if the checkpoint stores them as one


@dataclass(frozen=True, slots=True)
class Weights:
    source: TensorSource
    packer: Packer
    dtype: torch.dtype
    bits: int | None

    def linear(self, matrix: Matrix, bias: bool = False, gated: bool = False) -> Linear:
        offsets = self._stacked(matrix, "bias") if bias else None
        if matrix.columns.start:  # the ranks' products are summed, so only the first adds the bias
            offsets = None
        weight = self._stacked(matrix, "weight", matrix.columns.size)
        return self.packer.pack_linear(self._converted(weight, matrix), offsets, gated)

    def expert(self, matrix: Matrix, index: int, count: int) -> Weight:
        """From a tensor of its own, or from one that holds all `count` experts."""
        if (name := f"{matrix.prefix}.{matrix.fused}") in self.source:
            sizes = [share.size for share in matrix.rows.values()]
            parts = self.source.read(name, count, sum(sizes), matrix.columns.size)[index]
            weight = _join(parts.split(sizes), matrix)
        else:
            own = Matrix(f"{matrix.prefix}.{index}", matrix.rows, matrix.columns)
            weight = self._stacked(own, "weight", matrix.columns.size)
        return self._converted(weight, matrix)

    def vector(self, name: str, size: int) -> Tensor:
        return self.source.read(name, size).to(self.packer.device, torch.float32, copy=True)

    def _stacked(self, matrix: Matrix, kind: str, *inputs: int) -> Tensor:
        sizes = {
            f"{matrix.prefix}.{name}.{kind}".lstrip("."): s.size for name, s in matrix.rows.items()
        }
        if (fused := f"{matrix.prefix}.{matrix.fused}.{kind}") in self.source:
            whole = self.source.read(fused, sum(sizes.values()), *inputs)
            return _join(whole.split(list(sizes.values())), matrix)
        return _join([self.source.read(n, size, *inputs) for n, size in sizes.items()], matrix)

    def _converted(self, weight: Tensor, matrix: Matrix) -> Weight:
        weight = weight[:, matrix.columns.indices].to(self.dtype).contiguous()
        return quantize(weight, self.bits) if self.bits else weight


def _join(tensors: Iterable[Tensor], matrix: Matrix) -> Tensor:
    parts = [t[share.indices] for t, share in zip(tensors, matrix.rows.values(), strict=True)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
