"""The queue of sequences that are not running."""

import heapq
from bisect import insort
from collections.abc import Iterator
from typing import NamedTuple

from serve.engine.sequence import Sequence


class _Place(NamedTuple):
    round: int
    follows_another: bool  # of its caller's; within a round, callers who are new to it go first
    arrival: float
    id: int
    sequence: Sequence


class _Line:
    """The sequences of one priority. Each round admits one sequence of each caller."""

    def __init__(self) -> None:
        self.places: list[_Place] = []  # a heap; below its top it may hold some that have left
        self.round = 0  # of the last to be admitted
        self._last_rounds: dict[int, int] = {}  # of each caller who has a place

    def push(self, sequence: Sequence) -> None:
        request, round_ = sequence.request, 0  # one that has run before has had its turn
        follows = not sequence.run and request.caller in self._last_rounds
        if not sequence.run:
            round_ = max(self.round, self._last_rounds.get(request.caller, 0)) + 1
            self._last_rounds[request.caller] = round_
        heapq.heappush(self.places, _Place(round_, follows, sequence.arrival, request.id, sequence))

    def pop(self) -> None:
        place = heapq.heappop(self.places)
        if self._last_rounds.get(caller := place.sequence.request.caller) == place.round:
            del self._last_rounds[caller]


class WaitingQueue:
    """Orders sequences by priority. Within one, callers take turns, and each keeps its own order.

    A preempted sequence goes ahead of those of its priority that have not started.
    """

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._lines: dict[float, _Line] = {}
        self._priorities: list[float] = []  # of the lines, sorted

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences.values())

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.id] = sequence
        if sequence.priority not in self._lines:
            self._lines[sequence.priority] = _Line()
            insort(self._priorities, sequence.priority)
        self._lines[sequence.priority].push(sequence)

    def first(self) -> Sequence:
        return self._lines[self._priorities[0]].places[0].sequence

    @property
    def has_less_urgent(self) -> bool:
        """Whether some wait behind `first` because of their priority."""
        return len(self._lines) > 1

    def longest_outranked(self) -> Sequence:
        """Of those who would be next but for their priority, the one that arrived first."""
        heads = (self._lines[priority].places[0] for priority in self._priorities[1:])
        return min(heads, key=lambda place: place.arrival).sequence

    def take(self, sequence: Sequence) -> None:
        """Remove the first of some priority, whose turn it is."""
        line = self._lines[sequence.priority]
        line.round = max(line.round, line.places[0].round)
        self.discard(sequence.request.id)

    def discard(self, request_id: int) -> None:
        if not (sequence := self._sequences.pop(request_id, None)):
            return
        line = self._lines[sequence.priority]
        while line.places and self._sequences.get(line.places[0].id) is not line.places[0].sequence:
            line.pop()
        if not line.places:
            del self._lines[sequence.priority]
            self._priorities.remove(sequence.priority)
