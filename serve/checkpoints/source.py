"""What loading a model asks of a checkpoint, in whatever format."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from serve.kernels.stored import StoredWeight

FLOAT_TYPES: Mapping[str, torch.dtype] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


class TensorSource(Protocol):
    """A model's tensors by name. It notes which were read, so that none is silently ignored."""

    dtype: torch.dtype  # of most of its floats, which its quantized weights stand for too
    bits: float | None  # that a weight takes on average, if any are quantized

    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a tensor that it contains."""

    def read(self, name: str, *shape: int) -> Tensor:
        """Floats, even of a quantized tensor. They may be a view of the file, so copy them."""

    def matrix(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        """A matrix in the encoding that it has. Its shape is checked, and none of it is read."""

    def expert(self, name: str, index: int, *shape: int, transposed: bool) -> StoredWeight:
        """A `matrix` from a tensor that holds all of a layer's: [experts, outputs, inputs].

        If it is `transposed`, transformers keeps those floats as [experts, inputs, outputs].
        """

    def unmap(self) -> None:
        """Let go of the pages read so far, which would otherwise count as resident memory."""

    def patched_after(self, name: str, other: str) -> bool:
        """Whether `name` comes from a later weight update than `other`."""

    def leave(self, *prefixes: str) -> None:
        """Tensors whose names start so are for other ranks to read."""

    def check_all_read(self) -> None: ...
