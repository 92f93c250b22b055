"""The queue of sequences that are not running."""

import heapq
from bisect import insort
from collections.abc import Callable, Iterator
from typing import NamedTuple

from serve.engine.sequence import Sequence


class _Entry(NamedTuple):
    """A sequence in the queue, behind the fields that order it."""

    round: int
    follows_another: bool  # of its caller's; within a round, callers who are new to it go first
    arrival: float
    id: int
    sequence: Sequence


class _Level:
    """The sequences of one priority. Each round admits one sequence of each caller."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []  # a heap; below its top it may hold some that have left
        self.round = 0  # of the last to be admitted
        self._last_rounds: dict[int, int] = {}  # of each caller who has an entry

    def push(self, sequence: Sequence) -> None:
        request, round_ = sequence.request, 0  # one that has run before has had its turn
        follows = not sequence.run and request.caller in self._last_rounds
        if not sequence.run:
            round_ = max(self.round, self._last_rounds.get(request.caller, 0)) + 1
            self._last_rounds[request.caller] = round_
        heapq.heappush(
            self.entries, _Entry(round_, follows, sequence.arrival, request.id, sequence)
        )

    def pop(self) -> None:
        self._forget(heapq.heappop(self.entries))

    def remove(self, sequence: Sequence) -> None:
        """From anywhere. One that may be queued again must leave no entry behind."""
        self._forget(next(entry for entry in self.entries if entry.sequence is sequence))
        self.entries = [entry for entry in self.entries if entry.sequence is not sequence]
        heapq.heapify(self.entries)

    def _forget(self, entry: _Entry) -> None:
        if self._last_rounds.get(caller := entry.sequence.request.caller) == entry.round:
            del self._last_rounds[caller]


class WaitingQueue:
    """Orders sequences by priority. Within one, callers take turns, and each keeps its own order.

    A preempted sequence goes ahead of those of its priority that have not started.
    """

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._levels: dict[float, _Level] = {}
        self._priorities: list[float] = []  # of the levels, sorted

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences.values())

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.id] = sequence
        if sequence.priority not in self._levels:
            self._levels[sequence.priority] = _Level()
            insort(self._priorities, sequence.priority)
        self._levels[sequence.priority].push(sequence)

    def first(self) -> Sequence:
        return self._levels[self._priorities[0]].entries[0].sequence

    def first_of(self, wanted: Callable[[Sequence], bool]) -> Sequence | None:
        for priority in self._priorities:
            entries = filter(self._is_waiting, self._levels[priority].entries)
            if first := min((entry for entry in entries if wanted(entry.sequence)), default=None):
                return first.sequence
        return None

    @property
    def has_less_urgent(self) -> bool:
        """Whether some wait behind `first` because of their priority."""
        return len(self._levels) > 1

    def longest_outranked(self) -> Sequence:
        """Of those who would be next but for their priority, the one that arrived first."""
        heads = (self._levels[priority].entries[0] for priority in self._priorities[1:])
        return min(heads, key=lambda entry: entry.arrival).sequence

    def take(self, sequence: Sequence) -> None:
        """Remove one that is to run. If it is the first of its priority, its turn has come."""
        level = self._levels[sequence.priority]
        if level.entries[0].sequence is sequence:
            level.round = max(level.round, level.entries[0].round)
        else:
            level.remove(sequence)
        self.discard(sequence.request.id)

    def discard(self, request_id: int) -> None:
        if not (sequence := self._sequences.pop(request_id, None)):
            return
        level = self._levels[sequence.priority]
        while level.entries and not self._is_waiting(level.entries[0]):
            level.pop()
        if not level.entries:
            del self._levels[sequence.priority]
            self._priorities.remove(sequence.priority)

    def _is_waiting(self, entry: _Entry) -> bool:
        return self._sequences.get(entry.id) is entry.sequence
