"""From a model's description to a loader, for real or as a rehearsal."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from serve.checkpoints.dummy import DummyWeights
from serve.checkpoints.reader import Checkpoint, FiniteCheckpoint
from serve.checkpoints.source import FLOAT_TYPES, TensorSource
from serve.kernels.protocol import Weight
from serve.models.description import ModelDescription
from serve.models.families import FAMILIES
from serve.models.loader import Loader
from serve.models.mesh import Mesh
from serve.models.weights import Packer, Weights

_BITS = {"int8": 8, "int4": 4, None: None}


def open_weights(
    model: ModelDescription, packer: Packer, dtype: str, quantization: str | None
) -> Weights:
    source = _open(model, Checkpoint)
    return Weights(source, packer, FLOAT_TYPES.get(dtype, source.dtype), _BITS[quantization])


def validate_weights(model: ModelDescription, mesh: Mesh, dtype: str, whole_experts: bool) -> None:
    """Raise if this rank could not load these weights, or if some are not numbers in `dtype`."""
    source = _open(model, partial(FiniteCheckpoint, held_as=FLOAT_TYPES[dtype]))
    Loader(model.spec, Weights(source, _Discard(), source.dtype, None), mesh, whole_experts).load(1)


def _open(model: ModelDescription, kind: Callable[..., Checkpoint]) -> TensorSource:
    files, patches = model.weights.files, model.weights.patches
    if not files and not patches:
        return DummyWeights(FLOAT_TYPES.get(model.spec.dtype, torch.float32))
    renames = FAMILIES[model.spec.family].renames
    return kind(model.weights, renames)


class _Discard:
    device = torch.device("cpu")

    def pack_linear(self, weight: Weight, bias: Tensor | None, gated: bool = False) -> None:
        pass

    def pack_experts(self, gate_ups: Iterable[Weight], downs: Iterable[Weight]) -> None:
        for _ in chain(gate_ups, downs):  # they are read as they are taken
            pass
