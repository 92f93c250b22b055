"""The steps from which dialects build their parsers.

A parser is a generator that pauses wherever the text so far cannot settle what comes next, so its
result does not depend on how the text is split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from serve.text.conversation import CallDelta, TextDelta, ThoughtDelta, TurnEvent
from serve.text.stop_strings import partial_start

T = TypeVar("T")
Pausing = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Scanner:
    """A place in the growing text of a turn, and the events found since it last grew."""

    def __init__(self, parallel_calls: bool) -> None:
        self.text, self.at, self.ended = "", 0, False
        self.events: list[TurnEvent] = []
        self.num_calls = 0
        self._parallel_calls = parallel_calls

    def accept(self, *literals: str) -> Pausing[bool]:
        """Read white space and one of the literals, if that is what comes next."""
        start = self.at
        yield from self.skip_space()
        for literal in literals:
            while (ahead := self.text[self.at : self.at + len(literal)]) != literal:
                if self.ended or not literal.startswith(ahead):
                    break
                yield
            else:
                self.at += len(literal)
                return True
        self.at = start
        return False

    def skip_space(self) -> Pausing[None]:
        while True:
            space = _SPACE.match(self.text, self.at)
            self.at = space.end() if space else self.at
            if self.at < len(self.text) or self.ended:
                return
            yield

    def copy_until(self, markers: Sequence[str], add: Callable[[str], None]) -> Pausing[str]:
        """Copy up to a marker and the white space before it. Return it, or "" at the end."""
        while True:
            rest = self.text[self.at :]
            found = [(rest.find(marker), marker) for marker in markers if marker in rest]
            end, marker = min(found, default=(len(rest), ""))
            if markers and not (marker or self.ended):
                end = min(partial_start(rest, each) for each in markers)
            settled = rest[:end].rstrip() if marker or (markers and not self.ended) else rest
            add(settled)
            self.at += len(settled)
            if marker or self.ended:
                return marker
            yield

    def add_thought(self, text: str) -> None:
        if text:
            self.events.append(ThoughtDelta(text))

    def add_text(self, text: str) -> None:
        if text:
            self.events.append(TextDelta(text))

    def open_call(self, name: str) -> None:
        self.num_calls += 1
        self._add_to_call(name, "")

    def add_arguments(self, text: str) -> None:
        if text:
            self._add_to_call(None, text)

    def _add_to_call(self, name: str | None, arguments: str) -> None:
        if self.num_calls == 1 or self._parallel_calls:
            self.events.append(CallDelta(self.num_calls - 1, name, arguments))
