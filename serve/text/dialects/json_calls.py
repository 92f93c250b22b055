"""The parser and the grammar that formats share if a call is `{"name": ..., "arguments": ...}`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from serve.text.conversation import ToolUse
from serve.text.dialects.base import ANY_TEXT, CallDialect, literal
from serve.text.dialects.scanner import Pausing, Scanner
from serve.text.grammar_compiler import Grammar, Part

_END_CALL = "</tool_call>"
_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallDialect):
    """Calls are written as a marker, `begin`, the calls with `separator` between, and `end`.

    Models mix these formats up, so the parser takes the punctuation of any of them.
    """

    markers: tuple[str, ...]  # the usual one first
    begin: str = ""
    separator: str
    end: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # whether a turn may open with a call and no marker

    def tags(self, tools: ToolUse) -> tuple[str, ...]:
        return (*self.markers, _END_CALL) if tools.functions else ()

    def parse(self, scanner: Scanner, tools: ToolUse) -> Pausing[None]:
        markers = self.markers if tools.functions else ()
        if tools.functions and self.bare:
            yield from _parse_calls(scanner, tools, "")
        while marker := (yield from scanner.copy_until(markers, scanner.add_text)):
            if not (yield from _parse_calls(scanner, tools, marker)):
                start = scanner.at
                yield from scanner.accept(marker)
                scanner.add_text(scanner.text[start : scanner.at])

    def grammar(
        self, tools: ToolUse, answer: Grammar | None, tokens: Mapping[str, int]
    ) -> Grammar | None:
        if not (tools.functions and (tools.required or tools.enforced or answer)):
            return answer
        calls = self._after_marker(tools, tokens)
        marker = f'({" | ".join(literal(each, tokens) for each in self.markers)}) " "?'
        if tools.required:
            return Grammar("calls" if self.bare else f"{marker} calls", calls.rules, calls.parts)
        if answer:  # a bare call could not be told from a JSON answer, so it too takes its marker
            start = f"{marker} calls | {answer.start}"
            return Grammar(start, calls.rules + answer.rules, calls.parts + answer.parts)
        # Any text, until a marker: either its token, or spelt out in other tokens.
        leads = ["spelt", *(f"TEXT <[{tokens[each]}]>" for each in self.markers if each in tokens)]
        rules = (
            r"TEXT: /([^{\s](?s:.*))?/" if self.bare else f"TEXT: {ANY_TEXT}",
            f"spelt[lazy]: TEXT ({' | '.join(map(json.dumps, self.markers))})",
        )
        start = f'TEXT | (({" | ".join(leads)}) " "?){"?" if self.bare else ""} calls'
        return Grammar(start, calls.rules + rules, calls.parts)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        objects = (
            json.dumps(
                {"name": call["name"], self.arguments_key: call["arguments"]}, ensure_ascii=False
            )
            for call in calls
        )
        marker = "" if self.bare else self.markers[0]
        return marker + self.begin + self.separator.join(objects) + self.end

    def _after_marker(self, tools: ToolUse, tokens: Mapping[str, int]) -> Grammar:
        parts, choices = [], []
        for index, function in enumerate(tools.functions):
            schema = {"type": "object", **(function.parameters or {"additionalProperties": False})}
            kind: Any = "json" if function.strict else "lenient_json"
            parts.append(Part(f"arguments{index}", kind, json.dumps(schema)))
            head = f'{{"name": "{function.name}", "{self.arguments_key}": '
            choices.append(f'{literal(head, {})} @arguments{index} "}}"')
        begin, separator, end = (literal(s, tokens) for s in (self.begin, self.separator, self.end))
        more = f"({separator} call)*" if tools.parallel else ""
        rules = (f"calls: {begin} call {more} {end}", f"call: {' | '.join(choices)}")
        return Grammar("calls", rules, tuple(parts))


def _parse_calls(scanner: Scanner, tools: ToolUse, marker: str) -> Pausing[bool]:
    """Read a marker and the calls after it. If there are none, read nothing."""
    start, marked = scanner.at, bool(marker)
    if marked:
        yield from scanner.accept(marker)
        yield from scanner.accept("[")
    if not (yield from _parse_call(scanner, tools, marked)):
        scanner.at = start
        return False
    while (yield from scanner.accept(",", ";")) and (
        yield from _parse_call(scanner, tools, marked)
    ):
        pass
    yield from scanner.accept("]")
    yield from scanner.accept(_END_CALL)
    yield from scanner.skip_space()
    return True


def _parse_call(scanner: Scanner, tools: ToolUse, marked: bool) -> Pausing[bool]:
    before = scanner.at
    if not (yield from scanner.accept("{")):
        return False
    start, scanner.at = scanner.at - 1, before
    whole = _Object(start)
    while not (
        (head := _CALL_HEAD.match(scanner.text, start)) or whole.scan(scanner.text) or scanner.ended
    ):
        yield
    name, arguments = (head[1], "") if head else _read_call(scanner.text[start : whole.end])
    if not name or not (marked or any(function.name == name for function in tools.functions)):
        return False
    scanner.open_call(name)
    scanner.add_arguments(arguments)
    if head:
        yield from _copy_object(scanner, _Object(head.end()), scanner.add_arguments)
        if not (yield from scanner.accept(",")):  # or else more fields, such as an id
            yield from scanner.accept("}")
            return True
    yield from _copy_object(scanner, whole, lambda _: None)
    return True


def _copy_object(scanner: Scanner, object_: "_Object", add: Callable[[str], None]) -> Pausing[None]:
    while True:
        start = object_.end
        closed = object_.scan(scanner.text)
        add(scanner.text[start : object_.end])
        scanner.at = object_.end
        if closed or scanner.ended:
            return
        yield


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
