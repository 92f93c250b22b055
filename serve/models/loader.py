"""Turns a checkpoint's tensors into what one rank's kernels take."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Protocol, Self

import torch
from torch import Tensor

from serve.checkpoints.dummy import DummyWeights
from serve.checkpoints.reader import Checkpoint, FiniteCheckpoint
from serve.checkpoints.source import FLOAT_TYPES, TensorSource
from serve.config import Config
from serve.kernels.protocol import Experts, Linear, Norm, QKNorm, Weight
from serve.kernels.quantization import quantize
from serve.models.description import ModelDescription
from serve.models.families import FAMILIES
from serve.models.mesh import Mesh
from serve.models.rope import Rope
from serve.models.sharding import Projection, Share, split_features
from serve.models.spec import NormSpec

_BITS = {"int8": 8, "int4": 4, None: None}


class Packer(Protocol):
    """The part of a back end that loading needs."""

    device: torch.device

    def pack_linear(self, weight: Weight, bias: Tensor | None, gated: bool = False) -> Linear: ...

    def pack_experts(self, gate_ups: Iterable[Weight], downs: Iterable[Weight]) -> Experts: ...


class Loader:
    """Reads a rank's slice of each tensor, and packs it in the chosen precision.

    The parts of the model say which tensors they are made of, and how those are split.
    """

    def __init__(
        self,
        model: ModelDescription,
        config: Config,
        mesh: Mesh,
        packer: Packer,
        dtype: str,
        source: TensorSource | None = None,
    ) -> None:
        """A `dtype` of "auto" is that of the checkpoint."""
        self.mesh, self.source = mesh, source or _open(model)
        self.hidden = Share.whole(model.spec.hidden_size)
        self.expert_parallel = config.enable_expert_parallel
        self.dtype = FLOAT_TYPES.get(dtype, self.source.dtype)
        self.bits = _BITS[config.quantization]
        self._model, self._packer = model, packer
        self._rope_tables: dict[Rope, Tensor] = {}

    @classmethod
    def dry_run(cls, model: ModelDescription, config: Config, mesh: Mesh, dtype: str) -> Self:
        """A loader that keeps nothing, and refuses values that are not finite in `dtype`."""
        source = _open(model, finite_as=FLOAT_TYPES[dtype])
        model, config = replace(model, max_length=1), replace(config, quantization=None)
        return cls(model, config, mesh, _Discard(), "auto", source)

    def share(self, features: int) -> Share:
        """This rank's part of a dimension that may be cut anywhere."""
        return split_features(features, self.mesh.rank, self.mesh.size)

    def linear(
        self, projection: Projection, *, bias: bool = False, gated: bool = False, min_bits: int = 0
    ) -> Linear:
        """Quantization leaves each weight at least `min_bits`. With 16, weights stay floats."""
        offsets = self._stacked(projection, "bias") if bias else None
        if projection.columns.start:  # the ranks' products are summed, so only the first adds it
            offsets = None
        weight = self._stacked(projection, "weight", projection.columns.size)
        return self._packer.pack_linear(self._convert(weight, projection, min_bits), offsets, gated)

    def experts(
        self, gate_up: Projection, down: Projection, held: Sequence[int], count: int
    ) -> tuple[Experts, Tensor]:
        """Those `held` of `count` experts, and each one's index among them or else -1."""
        self.source.unmap()
        experts = self._packer.pack_experts(
            (self._expert(gate_up, index, count) for index in held),
            (self._expert(down, index, count) for index in held),
        )
        self.source.leave(*(f"{down.prefix}.{i}." for i in range(count) if i not in held))
        placement = torch.full([count], -1, dtype=torch.int32)
        placement[list(held)] = torch.arange(len(held), dtype=torch.int32)
        return experts, placement.to(self._packer.device)

    def norm(self, prefix: str, spec: NormSpec, scale: float = 1.0) -> Norm:
        return Norm(self._vector(f"{prefix}.weight", self.hidden.size) * scale, spec.epsilon)

    def qk_norm(self, prefix: str, query_size: int, key_size: int, epsilon: float) -> QKNorm:
        query = self._vector(f"{prefix}.q_norm.weight", query_size)
        return QKNorm(query, self._vector(f"{prefix}.k_norm.weight", key_size), epsilon)

    def rope_table(self, rope: Rope) -> Tensor:
        """Layers that rotate alike share one table."""
        if rope not in self._rope_tables:
            table = rope.table(self._model.max_length, self._model.spec.context.short_length)
            self._rope_tables[rope] = torch.from_numpy(table).to(self._packer.device)
        return self._rope_tables[rope]

    def _vector(self, name: str, size: int) -> Tensor:
        return self.source.read(name, size).to(self._packer.device, torch.float32, copy=True)

    def _expert(self, projection: Projection, index: int, count: int) -> Weight:
        """From tensors of its own, or from one that holds all `count` experts."""
        if (name := f"{projection.prefix}.{projection.fused}") in self.source:
            sizes = [share.size for share in projection.rows.values()]
            parts = self.source.read(name, count, sum(sizes), projection.columns.size)[index]
            weight = _join_rows(parts.split(sizes), projection)
        else:
            own = Projection(f"{projection.prefix}.{index}", projection.rows, projection.columns)
            weight = self._stacked(own, "weight", projection.columns.size)
        return self._convert(weight, projection)

    def _stacked(self, projection: Projection, suffix: str, *inputs: int) -> Tensor:
        prefix, source = projection.prefix, self.source
        sizes = {f"{prefix}.{n}.{suffix}".lstrip("."): s.size for n, s in projection.rows.items()}
        if (fused := f"{prefix}.{projection.fused}.{suffix}") in source:
            whole = source.read(fused, sum(sizes.values()), *inputs)
            return _join_rows(whole.split(list(sizes.values())), projection)
        return _join_rows([source.read(n, size, *inputs) for n, size in sizes.items()], projection)

    def _convert(self, weight: Tensor, projection: Projection, min_bits: int = 0) -> Weight:
        weight = weight[:, projection.columns.indices].to(self.dtype).contiguous()
        return quantize(weight, max(self.bits, min_bits)) if self.bits and min_bits < 16 else weight


class _Discard:
    """A packer that keeps nothing."""

    device = torch.device("cpu")

    def pack_linear(self, weight: Weight, bias: Tensor | None, gated: bool = False) -> Linear:
        return Linear(None)

    def pack_experts(self, gate_ups: Iterable[Weight], downs: Iterable[Weight]) -> Experts:
        for _ in chain(gate_ups, downs):  # they are read as they are taken
            pass
        return Experts(None)


def _open(model: ModelDescription, finite_as: torch.dtype | None = None) -> TensorSource:
    weights, renames = model.weights, FAMILIES[model.spec.family].renames
    if not weights.files and not weights.patches:
        return DummyWeights(FLOAT_TYPES.get(model.spec.dtype, torch.float32))
    if finite_as:
        return FiniteCheckpoint(weights, renames, finite_as)
    return Checkpoint(weights, renames)


def _join_rows(tensors: Iterable[Tensor], projection: Projection) -> Tensor:
    parts = [t[share.indices] for t, share in zip(tensors, projection.rows.values(), strict=True)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
