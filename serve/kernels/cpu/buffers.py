"""Memory for kernels' results that is reused but never given back.

Reuse keeps activations in cache and spares them page faults. Never giving it back keeps every
address in a recorded step valid.
"""

import math
import weakref
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64


class BufferPool:
    """Lends out aligned buffers, in sizes that are powers of two."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)
        # A weak reference calls back only if it outlives its referent.
        self._leases: dict[int, weakref.ref[NDArray[np.float32]]] = {}

    def empty(self, *shape: int) -> NDArray[np.float32]:
        """An array whose memory returns when its last view is dropped."""
        count = math.prod(shape)
        capacity = 4 << max(count - 1, 0).bit_length()
        free = self._free[capacity]
        memory = free.pop() if free else _allocate(capacity)
        lease = np.frombuffer(memory, np.float32, count)
        self._leases[id(memory)] = weakref.ref(lease, lambda _: free.append(memory))
        return lease.reshape(shape)


def _allocate(size: int) -> memoryview:
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    return padded[start : start + size].data
