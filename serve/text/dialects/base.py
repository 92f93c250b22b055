"""What every format of calls shares: where calls stand in a turn, and what surrounds each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from serve.text.conversation import Function, ToolUse
from serve.text.dialects.arguments import ArgumentFormat, JsonArguments, ToolRules
from serve.text.dialects.rules import ANY_TEXT, Rules, either, spelt
from serve.text.dialects.scanner import MalformedError, Pausing, Scanner, pieces
from serve.text.dialects.writer import EventWriter

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_NAME = re.compile(r'[^\n<>"\[{(`]*')
_PLAUSIBLE_NAME = re.compile(r"[\w.:/-]+")


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect:
    """A model's way of writing part of a turn."""

    names: tuple[str, ...]  # vLLM's, for the option that chooses it
    signs: tuple[str, ...] = ()  # all of these in what a template renders give it away


def tags_in(*punctuation: str) -> tuple[str, ...]:
    """What in it may be a token, and a special one, which a parser must still see."""
    return tuple(_TAG.findall(" ".join(punctuation)))


@dataclass(frozen=True, kw_only=True, eq=False)
class CallDialect(Dialect):
    """A format of tool calls, and so of all that follows a turn's opening thought.

    Calls are a marker, `begin`, the calls with `separator` between them, and `end`. With no
    separator, each call has its own marker. A call is `head`, its name, `neck`, its arguments and
    `tail`. A model may leave out any newline of these.
    """

    markers: tuple[str, ...]  # the usual one first
    bare: bool = False  # whether a turn may open with calls and no marker
    head_opens: bool = False  # whether the model tends to forget its marker after some text
    gap: str = ""  # before a marker that follows text or a call
    begin: str = ""
    head: str = ""
    neck: str = ""
    arguments: ArgumentFormat = field(default_factory=JsonArguments)
    tail: str = ""
    separator: str | None = None
    end: str = ""
    stops: tuple[str, ...] = ()  # tags with which a model ends a turn, listed as such or not

    @property
    def opening(self) -> str:
        """The first thing that `write` writes."""
        return pieces(self.begin + self.head)[0][0] if self.bare else self.markers[0]

    def tags(self, tools: ToolUse) -> tuple[str, ...]:
        around = self.begin, self.head, self.neck, self.tail, self.end, self.arguments.punctuation
        return tags_in(*self.markers, *around) if tools.functions else ()

    def parse(self, scanner: Scanner, out: EventWriter, dropped: Sequence[str]) -> Pausing[None]:
        """Read to the end of the turn, leaving out the `dropped` tags."""
        markers = self.markers if out.functions else ()
        if markers and self.bare and not out.in_thought:
            yield from self._parse_calls(scanner, out, "")
        # A grammar would take such a call for text, and so not enforce it.
        heads = pieces(self.head) if markers and self.head_opens and not out.enforced else []
        while tag := (yield from scanner.copy_until((*markers, *heads, *dropped), out.add_text)):
            if tag in heads:
                scanner.put_back(tag)
            if tag not in dropped:
                yield from self._parse_calls(scanner, out, tag if tag in markers else "")

    def grammar(self, rules: Rules, tools: ToolUse, answer: str | None) -> str | None:
        """Calls or the answer, if anything constrains either."""
        if not (tools.functions and (tools.required or tools.enforced or answer)):
            return answer
        marker = either(*map(rules.literal, self.markers)) + ' " "?'
        calls = self._calls_grammar(rules, tools, marker)
        marked = f'"\\n"? {marker} {calls}'
        if tools.required:
            return calls if self.bare else marked
        if answer:  # a bare call could not be told from a JSON answer, so it too takes its marker
            return either(marked, answer)
        # Any text, until a marker: either its token, or spelt out in other tokens.
        opening = re.escape(self.opening)
        text = rules.terminal(rf"/([^{opening}\s](?s:.*))?/" if self.bare else ANY_TEXT)
        leads = [f"{text} {rules.literal(each)}" for each in self.markers if each in rules.tokens]
        leads.append(rules.rule(f"{text} {either(*map(spelt, self.markers))}", "[lazy]"))
        return either(text, f'({either(*leads)} " "?){"?" * self.bare} {calls}')

    def write(self, calls: Sequence[Call]) -> str:
        """As the model would, for a template that leaves calls out or to recognise one."""
        bodies = [
            self._write_head(c) + self.arguments.write(c.arguments) + self.tail for c in calls
        ]
        groups = bodies if self.separator is None else [self.separator.join(bodies)]
        marker = "" if self.bare else self.markers[0]
        return self.gap.join(marker + self.begin + group + self.end for group in groups)

    def preamble(self, text: str) -> str:
        """Text as it is written before calls."""
        return text and text + self.gap

    def call_id(self, given: str, name: str, index: int) -> str:
        """The id that the model knows for a conversation's call with this index."""
        return given

    def _parse_calls(self, scanner: Scanner, out: EventWriter, marker: str) -> Pausing[None]:
        """Read the calls after a marker. What fails to be one stays text."""
        scanner.mark()
        try:
            yield from self._parse_begin(scanner, bool(marker))
            more, marked = True, bool(marker)
            while more:
                yield from self._parse_call(scanner, out, marked)
                out.close_call()
                yield from scanner.skip(self.tail)
                marker, _ = "", scanner.mark()
                more = yield from self._parse_separator(scanner)
            yield from scanner.skip(self.end)
            if scanner.starved:  # the turn was cut inside a tag
                yield from scanner.read_exactly(scanner.unread)
        except MalformedError:
            yield from abandon_call(scanner, out, marker)

    def _parse_begin(self, scanner: Scanner, marked: bool) -> Pausing[None]:
        return scanner.expect(self.begin)

    def _parse_call(self, scanner: Scanner, out: EventWriter, marked: bool) -> Pausing[None]:
        yield from scanner.expect(self.head)
        yield from scanner.read_space()
        name = yield from self._parse_name(scanner)
        yield from scanner.expect(self.neck)
        function = open_call(out, name, marked)
        yield from self.arguments.parse(scanner, function, out.add_arguments)

    def _parse_name(self, scanner: Scanner) -> Pausing[str]:
        return (yield from scanner.read_run(_NAME)).strip()

    def _parse_separator(self, scanner: Scanner) -> Pausing[bool]:
        """Return whether another call follows under the same marker."""
        if separator := pieces(self.separator or ""):
            return bool((yield from scanner.accept(*separator)))
        return bool((yield from scanner.peek(*pieces(self.head)[:1])))

    def _calls_grammar(self, rules: Rules, tools: ToolUse, marker: str) -> str:
        choices = [
            f"{self._head_grammar(rules, f.name)} {self.arguments.grammar(ToolRules(rules, f))}"
            for f in tools.functions
        ]
        call = rules.rule(f"{either(*choices)} {self._tail_grammar(rules)}")
        begin, end = rules.punctuation(self.begin), rules.punctuation(self.end)
        if self.separator is None:
            between = f"{end} {rules.punctuation(self.gap)} {marker} {begin}"
        else:
            between = rules.punctuation(self.separator)
        more = f"({between} {call})*" if tools.parallel else ""
        return rules.rule(f"{begin} {call} {more} {end} {rules.punctuation(self.gap)}")

    def _head_grammar(self, rules: Rules, name: str) -> str:
        return f"{rules.punctuation(self.head)} {spelt(name)} {rules.punctuation(self.neck)}"

    def _tail_grammar(self, rules: Rules) -> str:
        return rules.punctuation(self.tail)

    def _write_head(self, call: Call) -> str:
        return self.head + call.name + self.neck


def open_call(out: EventWriter, name: str, marked: bool) -> Function:
    """A call of a tool that was not offered is the client's to refuse, if it is clearly a call."""
    if name not in out.functions and not (marked and _PLAUSIBLE_NAME.fullmatch(name)):
        raise MalformedError
    out.open_call(name)
    return out.functions.get(name) or Function(name, parameters={"type": "object"})


def abandon_call(scanner: Scanner, out: EventWriter, marker: str) -> Pausing[None]:
    """A call that was cut short stays as far as it came. Any other that failed is text."""
    if out.in_call and scanner.starved and out.finish_reason != "stop":
        out.close_call()
        yield from scanner.read_exactly(scanner.unread)
    else:
        out.withdraw_call()
        out.add_text(marker + scanner.mark())
