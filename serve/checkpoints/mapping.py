"""Files of weights as memory, which stops counting as ours once it has been read."""

import mmap
import os
import sys
from collections import deque
from contextlib import suppress
from typing import NamedTuple
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from serve.checkpoints.weight_files import WeightFile
from serve.errors import explained

Bytes = NDArray[np.uint8]

# Linux refuses a writable map that is larger than memory, unless it need reserve nothing for it.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_FAULT_AROUND = 2 << 20  # reading one byte may map pages as far away as this


class _Loan(NamedTuple):
    """A part of a file whose pages may be mapped, or yet will be while its view lives."""

    memory: ref[mmap.mmap]
    view: ref[Bytes]
    start: int
    stop: int


# Releasing whole files would walk the page tables of all that was ever read, every time.
_loans: deque[_Loan] = deque()


class MappedFile:
    """A file that is not empty. Never write its bytes, although PyTorch insists that one can."""

    def __init__(self, file: WeightFile) -> None:
        with explained(f"Cannot read {file}"):
            descriptor = os.open(file, os.O_RDONLY)
            try:
                self._memory = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE)
            finally:
                os.close(descriptor)

    def __len__(self) -> int:
        return len(self._memory)

    def __getitem__(self, span: slice) -> Bytes:
        """Ask for little and drop it soon: `release_pages` pays for each view that is alive."""
        start, stop, _ = span.indices(len(self))
        view = np.frombuffer(self._memory, np.uint8, stop - start, start)
        _loans.append(_Loan(ref(self._memory), ref(view), start, stop))
        return view


def release_pages() -> None:
    """Leave all that was read to the system's cache. Views stay valid, in any thread."""
    with suppress(IndexError):  # another thread is releasing them too
        for _ in range(len(_loans)):
            loan = _loans.popleft()
            if loan.view() is not None:
                _loans.append(loan)
            if (memory := loan.memory()) is not None:
                start = max(0, loan.start // _FAULT_AROUND - 1) * _FAULT_AROUND
                memory.madvise(mmap.MADV_DONTNEED, start, loan.stop + _FAULT_AROUND - start)
