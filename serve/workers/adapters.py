"""Tells the kernels which adapter each row of a step has."""

from collections.abc import Iterable

import numpy as np
import torch

from serve.engine.steps import NO_ADAPTER, NewSequence
from serve.kernels.protocol import Kernels
from serve.models.adapters import AdapterBank
from serve.workers.ragged import Ints
from serve.workers.transfer import packed_size, upload


class RowAdapters:
    """Gives kernels that adapt each row as its sequence asks. With no bank, they are the plain."""

    def __init__(self, kernels: Kernels, bank: AdapterBank | None, slots: int, rows: int) -> None:
        """There are so many `slots` of sequences, and a step has at most so many `rows`."""
        self._kernels, self._bank = kernels, bank
        self._of_slots = np.full(slots, NO_ADAPTER, np.int32)
        self._staged = torch.empty(packed_size(rows), dtype=torch.int32, device=kernels.device)

    def admit(self, admissions: Iterable[NewSequence]) -> None:
        for each in admissions:
            self._of_slots[each.slot] = each.adapter_slot
            if self._bank and each.request.adapter:
                self._bank.load(each.adapter_slot, each.request.adapter)

    def stage(self, slots: Ints) -> None:
        """Write those of a step's rows to a fixed address, which captured passes read."""
        if self._bank:
            upload(self._kernels.device, self._of_slots[slots], into=self._staged)

    def staged(self, rows: int) -> Kernels:
        return self._bank.kernels(self._staged[:rows]) if self._bank else self._kernels

    def of(self, slots: Ints) -> Kernels:
        """For rows that are not captured."""
        if not self._bank:
            return self._kernels
        return self._bank.kernels(*upload(self._kernels.device, self._of_slots[slots]))
