"""Tensors that are made up, to run a model of which there is only a config."""

import zlib

import torch
from torch import Tensor

from serve.kernels.stored import StoredWeight


class DummyWeights:
    """Random weights, the same on every run and rank, cut from one pool of noise to be quick."""

    bits: float | None = None

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._noise = torch.empty(0, dtype=dtype)

    def __contains__(self, name: str) -> bool:
        return False

    def shape(self, name: str) -> tuple[int, ...]:
        raise KeyError(name)

    def read(self, name: str, *shape: int) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape, dtype=self.dtype)
        period, count = 1_000_003, torch.Size(shape).numel()  # a prime, so that rows differ
        if len(self._noise) < count + period:
            noise = 0.02 * torch.randn(period, generator=torch.Generator().manual_seed(0))
            self._noise = noise.to(self.dtype).repeat(count // period + 2)
        start = zlib.crc32(name.encode()) % period
        return self._noise[start : start + count].view(shape)

    def matrix(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        return StoredWeight.of(self.read(name, outputs, inputs))

    def expert(self, name: str, index: int, *shape: int, transposed: bool) -> StoredWeight:
        raise KeyError(name)

    def unmap(self) -> None:
        pass

    def patched_after(self, name: str, other: str) -> bool:
        return False

    def leave(self, *prefixes: str) -> None:
        pass

    def check_all_read(self) -> None:
        pass
