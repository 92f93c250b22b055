"""Splits an assistant's turn into reasoning, content and tool calls, as its text arrives.

The parser is a generator that pauses wherever the text so far cannot settle what comes next, so
the result does not depend on how the text is split. What fails to be a call stays content.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from serve.text.stop_strings import partial_start
from serve.text.turn import END_CALL, END_THINK, THINK, Turn

T = TypeVar("T")
Pausing = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


@dataclass(slots=True)
class CallDelta:
    name: str | None = None  # only in a call's first delta
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: dict[int, CallDelta] = field(default_factory=dict)  # by their place in the turn


class TurnParser:
    def __init__(self, turn: Turn) -> None:
        self.num_calls = 0
        self._turn = turn
        self._text, self._at, self._ended = "", 0, False
        self._delta = Delta()
        self._steps = self._parse()

    def feed(self, text: str, last: bool) -> Delta:
        """Return what this text settles."""
        self._text += text
        self._ended, self._delta = last, Delta()
        next(self._steps, None)
        return self._delta

    def _parse(self) -> Pausing[None]:
        turn = self._turn
        if turn.in_thought or (yield from self._accept(THINK)):
            yield from self._skip_space()
            if (yield from self._copy_until([END_THINK], self._add_reasoning)):
                yield from self._accept(END_THINK)
                yield from self._skip_space()
        markers = turn.format.markers if turn.tools.functions else ()
        if turn.tools.functions and turn.format.bare:
            yield from self._calls("")
        while marker := (yield from self._copy_until(markers, self._add_content)):
            if not (yield from self._calls(marker)):
                start = self._at
                yield from self._accept(marker)
                self._add_content(self._text[start : self._at])

    def _calls(self, marker: str) -> Pausing[bool]:
        """Read a marker and the calls after it. If there are none, read nothing."""
        start = self._at
        if marker:
            yield from self._accept(marker)
            yield from self._accept("[")
        if not (yield from self._call(marked=bool(marker))):
            self._at = start
            return False
        while (yield from self._accept(",", ";")) and (yield from self._call(bool(marker))):
            pass
        yield from self._accept("]")
        yield from self._accept(END_CALL)
        yield from self._skip_space()
        return True

    def _call(self, marked: bool) -> Pausing[bool]:
        before = self._at
        if not (yield from self._accept("{")):
            return False
        start, self._at = self._at - 1, before
        whole = _Object(start)
        while not (
            (head := _CALL_HEAD.match(self._text, start)) or whole.scan(self._text) or self._ended
        ):
            yield
        name, arguments = (head[1], "") if head else _read_call(self._text[start : whole.end])
        if not name or not (marked or any(f.name == name for f in self._turn.tools.functions)):
            return False
        self.num_calls += 1
        self._add_call(name, arguments)
        if head:
            yield from self._copy_object(_Object(head.end()), lambda s: self._add_call(None, s))
            if not (yield from self._accept(",")):  # or else more fields, such as an id
                yield from self._accept("}")
                return True
        yield from self._copy_object(whole, lambda _: None)
        return True

    def _accept(self, *literals: str) -> Pausing[bool]:
        """Read white space and one of the literals, if that is what comes next."""
        start = self._at
        yield from self._skip_space()
        for literal in literals:
            while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
                if self._ended or not literal.startswith(ahead):
                    break
                yield
            else:
                self._at += len(literal)
                return True
        self._at = start
        return False

    def _skip_space(self) -> Pausing[None]:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or self._ended:
                return
            yield

    def _copy_until(self, markers: Sequence[str], add: Callable[[str], None]) -> Pausing[str]:
        """Copy up to a marker and the white space before it. Return it, or "" at the end."""
        while True:
            rest = self._text[self._at :]
            found = [(rest.find(marker), marker) for marker in markers if marker in rest]
            end, marker = min(found, default=(len(rest), ""))
            if markers and not (marker or self._ended):
                end = min(partial_start(rest, each) for each in markers)
            settled = rest[:end].rstrip() if marker or (markers and not self._ended) else rest
            add(settled)
            self._at += len(settled)
            if marker or self._ended:
                return marker
            yield

    def _copy_object(self, scanner: "_Object", add: Callable[[str], None]) -> Pausing[None]:
        while True:
            start = scanner.end
            closed = scanner.scan(self._text)
            add(self._text[start : scanner.end])
            self._at = scanner.end
            if closed or self._ended:
                return
            yield

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_content(self, text: str) -> None:
        self._delta.content += text

    def _add_call(self, name: str | None, arguments: str) -> None:
        if (name or arguments) and (self.num_calls == 1 or self._turn.tools.parallel):
            self._delta.calls.setdefault(self.num_calls - 1, CallDelta(name)).arguments += arguments


class _Object:
    """Finds the end of a JSON object in a text that is still growing."""

    def __init__(self, start: int) -> None:
        self.end = start  # of what has been scanned
        self._depth = 0
        self._closed = self._in_string = self._escaped = False

    def scan(self, text: str) -> bool:
        """Return whether it has closed."""
        while not self._closed and self.end < len(text):
            character = text[self.end]
            self.end += 1
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                self._closed = not self._depth
        return self._closed


def _read_call(text: str) -> tuple[str, str]:
    """The name and arguments of a call that is not in the usual order, or else no name."""
    try:
        call = json.loads(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and name.isprintable() and isinstance(arguments, dict):
            return name, json.dumps(arguments)
    except (ValueError, RecursionError):
        pass
    return "", ""
