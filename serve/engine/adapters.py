"""Shares out the workers' few places for adapters among the running sequences."""

from collections import Counter

from serve.checkpoints.adapters import Adapter
from serve.engine.steps import NO_ADAPTER


class AdapterSlots:
    """An adapter keeps its slot until nobody uses it and another needs one, the stalest first."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[str, int] = {}  # by digest, in the order of their last release
        self._users: Counter[int] = Counter()

    def has_room_for(self, adapter: Adapter | None) -> bool:
        return not adapter or self._find(adapter) is not None

    def acquire(self, adapter: Adapter | None) -> int:
        if not adapter:
            return NO_ADAPTER
        slot = self._find(adapter)
        assert slot is not None
        if adapter.digest not in self._slots:
            self._slots = {digest: held for digest, held in self._slots.items() if held != slot}
            self._slots[adapter.digest] = slot
        self._users[slot] += 1
        return slot

    def release(self, adapter: Adapter | None) -> None:
        if adapter:
            slot = self._slots[adapter.digest] = self._slots.pop(adapter.digest)
            self._users[slot] -= 1

    def _find(self, adapter: Adapter) -> int | None:
        if adapter.digest in self._slots:
            return self._slots[adapter.digest]
        if len(self._slots) < self._count:
            return len(self._slots)
        return next((slot for slot in self._slots.values() if not self._users[slot]), None)
