"""Copies KV blocks between the device and plain bytes."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from serve.workers.transfer import host_buffer, record_event, upload

_BYTES_AT_ONCE = 2**25  # bounds the device memory that a copy takes


class Blocks:
    """Reads and writes the cache's blocks, each of which is one row of all of `tensors`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._device = tensors, tensors[0].device
        self._widths = [tensor.shape[1] for tensor in tensors]
        self.block_bytes = sum(self._widths)

    def read(self, blocks: Sequence[int]) -> Callable[[], list[bytes]]:
        """Start copying, and return a function that waits."""
        copies = []
        for some in self._batches(blocks):
            index = upload(self._device, np.array(some))[0]
            rows = torch.cat([tensor.index_select(0, index) for tensor in self._tensors], dim=1)
            copies.append(rows.to("cpu", non_blocking=True))
        wait = record_event(self._device) if copies else lambda: None

        def contents() -> list[bytes]:
            wait()
            return [row.tobytes() for copy in copies for row in copy.numpy()]

        return contents

    def write(self, contents: Mapping[int, bytes]) -> None:
        for some in self._batches(list(contents)):
            staging = host_buffer(self._device, torch.uint8, len(some), self.block_bytes)
            for row, block in zip(staging.numpy(), some, strict=True):
                row[:] = np.frombuffer(contents[block], np.uint8)
            parts = staging.to(self._device, non_blocking=True).split(self._widths, dim=1)
            index = upload(self._device, np.array(some))[0].long()
            for tensor, part in zip(self._tensors, parts, strict=True):
                tensor.index_copy_(0, index, part)

    def _batches(self, blocks: Sequence[int]) -> Iterator[Sequence[int]]:
        size = max(1, _BYTES_AT_ONCE // self.block_bytes)
        return (blocks[start : start + size] for start in range(0, len(blocks), size))
