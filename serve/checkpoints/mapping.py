"""Files of weights as memory, which stops counting as ours once it has been read."""

import mmap
import os
import sys
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from serve.checkpoints.weight_files import WeightFile
from serve.errors import explained

# Linux refuses a writable map that is larger than memory, unless it need reserve nothing for it.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_maps: WeakSet[mmap.mmap] = WeakSet()


def map_file(file: WeightFile) -> NDArray[np.uint8]:
    """The bytes of a file that is not empty. Never write them, although PyTorch insists on it."""
    with explained(f"Cannot read {file}"):
        descriptor = os.open(file, os.O_RDONLY)
        try:
            memory = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE)
        finally:
            os.close(descriptor)
    _maps.add(memory)
    return np.frombuffer(memory, np.uint8)


def release_pages() -> None:
    """Leave all that `map_file` has read to the system's cache. Views of it stay valid."""
    for memory in list(_maps):
        memory.madvise(mmap.MADV_DONTNEED)
