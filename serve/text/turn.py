"""An assistant's turn: what it may hold, its grammar, and the parser of its text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from serve.outputs import FinishReason
from serve.text.conversation import ToolUse, TurnEnd, TurnEvent
from serve.text.dialects import call_dialect, thought_dialect
from serve.text.dialects.base import CallDialect, ThoughtDialect
from serve.text.dialects.scanner import Pausing, Scanner
from serve.text.grammar_compiler import Grammar
from serve.text.thought_tracker import ThoughtTracker


@dataclass(frozen=True, slots=True)
class Turn:
    """What the model may write next, and in which dialects: a thought, then an answer or calls."""

    tools: ToolUse
    calls: CallDialect
    thoughts: ThoughtDialect
    may_think: bool = False  # whether a grammar leaves room for a thought
    in_thought: bool = False  # whether the prompt has opened one

    @classmethod
    def after(cls, prompt: str, chat_template: str, tools: ToolUse) -> Self:
        calls, thoughts = call_dialect(chat_template), thought_dialect(chat_template)
        calls.check(tools)
        may_think = thoughts.shows_in(chat_template) and not thoughts.is_closed_by(prompt)
        return cls(tools, calls, thoughts, may_think, may_think and thoughts.is_opened_by(prompt))

    @property
    def tags(self) -> tuple[str, ...]:
        """What a parser must see, even where it is a special token."""
        return *self.thoughts.tags, *self.calls.tags(self.tools)

    def thought_tracker(self) -> ThoughtTracker | None:
        begin, end = self.thoughts.begin, self.thoughts.end
        return ThoughtTracker(begin, end, self.in_thought) if self.may_think else None

    def grammar(self, answer: Grammar | None, tokens: Mapping[str, int]) -> Grammar | None:
        """For the whole turn, if anything constrains it. `tokens` has the tags that are tokens."""
        body = self.calls.grammar(self.tools, answer, tokens)
        if body is None or not self.may_think:
            return body
        return self.thoughts.grammar(body, self.in_thought, tokens)


class TurnParser:
    """Turns the text of one turn into events as it arrives, the same however it is split."""

    def __init__(self, turn: Turn) -> None:
        self._scanner = Scanner(turn.tools.parallel)
        self._steps = _parse(turn, self._scanner)

    @property
    def backlog(self) -> int:
        """The characters that are held back, which the next `feed` may have to read again."""
        return len(self._scanner.text) - self._scanner.at

    def feed(self, text: str, finish_reason: FinishReason | None = None) -> list[TurnEvent]:
        """Return what this text settles. With a `finish_reason`, it is the last."""
        scanner = self._scanner
        scanner.text += text
        scanner.ended, scanner.events = finish_reason is not None, []
        next(self._steps, None)
        if finish_reason:
            called = finish_reason == "stop" and scanner.num_calls
            scanner.events.append(TurnEnd("calls" if called else finish_reason))
        return scanner.events


def _parse(turn: Turn, scanner: Scanner) -> Pausing[None]:
    yield from turn.thoughts.parse(scanner, turn.in_thought)
    yield from turn.calls.parse(scanner, turn.tools)
