"""Index arithmetic for runs of different lengths laid end to end."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For each element: which run it is in, and its place there. [2, 1] -> [0, 0, 1], [0, 1, 0]."""
    runs = np.arange(len(counts)).repeat(counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]
