"""Tensors by name: from safetensors or PyTorch files, or made up for benchmarks."""

import pickle
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from serve.errors import StartupError

FLOAT_TYPES: Mapping[str, torch.dtype] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


class TensorSource(Protocol):
    dtype: torch.dtype  # of most of its weights

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor may be a view of the file, so copy what is to be kept."""

    def unmap(self) -> None:
        """Let go of the pages read so far, which would otherwise count as resident memory."""

    def patched_after(self, name: str, other: str) -> bool: ...

    def leave(self, *prefixes: str) -> None:
        """Tensors whose names start so are for other ranks to read."""

    def check_all_read(self) -> None: ...


class Checkpoint:
    """Each of `patches` replaces some tensors of the files before it."""

    def __init__(self, files: list[Path], patches: list[Path], renames: Mapping[str, str]) -> None:
        self._patches = patches
        self._readers: dict[Path, Callable[[str], Tensor]] = {}
        self._places: dict[str, tuple[Path, str]] = {}  # our name -> the file, and its name there
        sizes: Counter[torch.dtype] = Counter()
        for file in files + patches:
            names, reader = _open(file)
            for stored in names:
                tensor = reader(stored)
                sizes[tensor.dtype] += tensor.numel()
                self._places[_renamed(stored, renames)] = file, stored
        # A patch may fuse what the files keep apart, so only the newest must be used up.
        newest = patches[-1:] or files
        self._unread = {name for name, (file, _) in self._places.items() if file in newest}
        self.dtype = max(FLOAT_TYPES.values(), key=sizes.__getitem__)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._places:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        file, stored = self._places[name]
        if file not in self._readers:
            _, self._readers[file] = _open(file)
        tensor = self._readers[file](stored)
        if tensor.dtype not in FLOAT_TYPES.values():
            raise StartupError(
                f"The tensor {stored} is {tensor.dtype}. Only {', '.join(FLOAT_TYPES)} "
                "checkpoints are supported."
            )
        if tensor.shape != shape:
            raise StartupError(
                f"The tensor {stored} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        self._unread.discard(name)
        return tensor

    def unmap(self) -> None:
        # A file in PyTorch's old format cannot be mapped, and would be read whole again.
        self._readers = {file: r for file, r in self._readers.items() if not _mappable(file)}

    def patched_after(self, name: str, other: str) -> bool:
        ages = {file: age for age, file in enumerate(self._patches, 1)}
        return ages.get(self._places[name][0], 0) > ages.get(self._places[other][0], 0)

    def leave(self, *prefixes: str) -> None:
        if prefixes:
            self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def check_all_read(self) -> None:
        # Older checkpoints store RoPE's frequencies, which follow from the config.
        if left := sorted(name for name in self._unread if not name.endswith(".inv_freq")):
            raise StartupError(
                f"The checkpoint has {len(left):,} tensor(s) that config.json gives no use for, "
                f"such as {self._places[left[0]][1]}."
            )


class RandomWeights:
    """The same weights on every run and rank, cut from one pool of noise to be quick."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._noise = torch.empty(0, dtype=dtype)

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape, dtype=self.dtype)
        period, count = 1_000_003, torch.Size(shape).numel()  # a prime, so that rows differ
        if len(self._noise) < count + period:
            noise = 0.02 * torch.randn(period, generator=torch.Generator().manual_seed(0))
            self._noise = noise.to(self.dtype).repeat(count // period + 2)
        start = zlib.crc32(name.encode()) % period
        return self._noise[start : start + count].view(shape)

    def unmap(self) -> None:
        pass

    def patched_after(self, name: str, other: str) -> bool:
        return False

    def leave(self, *prefixes: str) -> None:
        pass

    def check_all_read(self) -> None:
        pass


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for theirs, ours in renames.items():
        name = name.replace(theirs, ours)
    return name


def _mappable(file: Path) -> bool:
    return file.suffix == ".safetensors" or zipfile.is_zipfile(file)


def _open(file: Path) -> tuple[list[str], Callable[[str], Tensor]]:
    try:
        if file.suffix == ".safetensors":
            handle = safe_open(file, framework="pt")
            return list(handle.keys()), handle.get_tensor
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=_mappable(file))
    except pickle.UnpicklingError:
        tensors = None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(
            f"{file} is truncated or damaged ({reason}). Delete it and download it again."
        ) from None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise StartupError(f"{file} is damaged or holds more than tensors, so it was not loaded.")
    return list(tensors), lambda name: tensors[name].detach()
