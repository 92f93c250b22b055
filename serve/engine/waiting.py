"""The queue of sequences that are not running."""

import heapq
from collections.abc import Iterator

from serve.engine.sequence import Sequence


class WaitingQueue:
    """By priority, then by arrival. A preempted sequence goes back to the place that it had."""

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._order: list[tuple[int, float, int]] = []  # a heap; it may name ids that have left

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences.values())

    def add(self, sequence: Sequence) -> None:
        request = sequence.request
        self._sequences[request.id] = sequence
        heapq.heappush(self._order, (request.priority, sequence.arrival, request.id))

    def first(self) -> Sequence:
        return self._sequences[self._order[0][-1]]

    def discard(self, request_id: int) -> None:
        self._sequences.pop(request_id, None)
        while self._order and self._order[0][-1] not in self._sequences:
            heapq.heappop(self._order)
