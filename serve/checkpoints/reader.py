"""Reads tensors from safetensors or PyTorch files."""

import errno
import logging
import os
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from serve.checkpoints.schemes import Scheme
from serve.checkpoints.source import FLOAT_TYPES
from serve.checkpoints.weight_files import WeightFile, WeightFiles
from serve.errors import StartupError, explained
from serve.kernels.stored import StoredWeight

logger = logging.getLogger(__name__)

_LAYER_WEIGHT = re.compile(r"model\.layers\..*\.(weight|bias)")
# Faults of the machine, and not of the file. PyTorch passes them on only as text.
_SYSTEM_FAULTS = [os.strerror(n) for n in (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM)]


class Checkpoint:
    """The tensors in some files, with parts of their names replaced in the order of `renames`.

    Each of `patches` replaces some tensors of the files before it.
    """

    bits: float | None = None

    def __init__(self, weights: WeightFiles, renames: Mapping[str, str]) -> None:
        files, patches = weights.files, weights.patches
        self._patches = patches
        self._readers: dict[WeightFile, Callable[[str], Tensor]] = {}
        self._places: dict[str, tuple[WeightFile, str]] = {}  # by our name: the file, and its own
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

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensor(name).shape)

    def raw(self, name: str) -> Tensor:
        """A view of the file, of any type and shape. The tensor then counts as read."""
        if name not in self._places:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        self._unread.discard(name)
        return self._tensor(name)

    def read(self, name: str, *shape: int) -> Tensor:
        tensor, stored = self.raw(name), self._places[name][1]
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
        return tensor

    def matrix(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        return StoredWeight.of(self.read(name, outputs, inputs))

    def expert(self, name: str, index: int, *shape: int, transposed: bool) -> StoredWeight:
        experts, outputs, inputs = shape
        if transposed:
            return StoredWeight.of(self.read(name, experts, inputs, outputs)[index].T)
        return StoredWeight.of(self.read(name, *shape)[index])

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
        """What trainers leave behind is skipped, unless it shows that the config is wrong."""
        left = sorted(name for name in self._unread if ".rotary_emb." not in name)
        if wrong := left if self._patches else list(filter(_LAYER_WEIGHT.fullmatch, left)):
            raise StartupError(
                f"The checkpoint has {len(wrong):,} tensor(s) that config.json gives no use for, "
                f"such as {self._places[wrong[0]][1]}."
            )
        if left:
            example = self._places[left[0]][1]
            logger.warning(
                "Skipped %d tensor(s) outside the model, such as %r.", len(left), example
            )

    def _tensor(self, name: str) -> Tensor:
        file, stored = self._places[name]
        if file not in self._readers:
            _, self._readers[file] = _open(file)
        return self._readers[file](stored)


class FiniteCheckpoint(Checkpoint):
    """A checkpoint that refuses a tensor unless all its values are numbers in `held_as`."""

    def __init__(
        self, weights: WeightFiles, renames: Mapping[str, str], held_as: torch.dtype
    ) -> None:
        super().__init__(weights, renames)
        self._held_as = held_as

    def read(self, name: str, *shape: int) -> Tensor:
        first_time = name in self._unread
        tensor = super().read(name, *shape)
        if first_time and not torch.stack(tensor.aminmax()).to(self._held_as).isfinite().all():
            raise StartupError(f"The tensor {name} holds NaN or infinity, as {self._held_as}.")
        return tensor


def open_checkpoint(
    weights: WeightFiles,
    renames: Mapping[str, str],
    scheme: Scheme | None,
    finite_as: torch.dtype | None,
) -> Checkpoint:
    if finite_as:
        return FiniteCheckpoint(weights, renames, finite_as)
    return Checkpoint(weights, renames)


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for theirs, ours in renames.items():
        name = name.replace(theirs, ours)
    return name


def _mappable(file: WeightFile) -> bool:
    return file.name.endswith(".safetensors") or zipfile.is_zipfile(file)


def _open(file: WeightFile) -> tuple[list[str], Callable[[str], Tensor]]:
    with explained(f"Cannot read {file}"):  # safetensors calls any file that it cannot open missing
        os.close(os.open(file, os.O_RDONLY))
    try:
        if file.name.endswith(".safetensors"):
            handle = safe_open(file.path, framework="pt")
            return list(handle.keys()), handle.get_tensor
        tensors = torch.load(file.path, map_location="cpu", weights_only=True, mmap=_mappable(file))
    except pickle.UnpicklingError:
        tensors = None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        reason = str(error).partition("\n")[0]
        if any(fault in reason for fault in _SYSTEM_FAULTS):
            raise StartupError(f"Cannot read {file}: {reason}.") from None
        raise StartupError(
            f"{file} is truncated or damaged ({reason}). Delete it and download it again."
        ) from None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise StartupError(f"{file} is damaged or holds more than tensors, so it was not loaded.")
    return list(tensors), lambda name: tensors[name].detach()
