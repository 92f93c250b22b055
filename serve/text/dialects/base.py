"""What every dialect provides. Wherever `tokens` is given, it has the tags that are tokens."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from serve.text.conversation import ToolUse
from serve.text.dialects.scanner import Pausing, Scanner
from serve.text.grammar_compiler import Grammar

ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A model's way of writing part of a turn, which its chat template gives away."""

    signs: tuple[str, ...]  # any of these in a template
    rank: int = 0  # of those that show in one template, the lowest counts

    def shows_in(self, chat_template: str) -> bool:
        return any(sign in chat_template for sign in self.signs)


class ThoughtDialect(Dialect, ABC):
    """The format of the thought with which a turn may open."""

    begin: str
    end: str

    @property
    @abstractmethod
    def tags(self) -> tuple[str, ...]:
        """What `parse` must see, even where it is a special token."""

    @abstractmethod
    def is_opened_by(self, prompt: str) -> bool: ...

    @abstractmethod
    def is_closed_by(self, prompt: str) -> bool: ...

    @abstractmethod
    def parse(self, scanner: Scanner, opened: bool) -> Pausing[None]:
        """Read the thought, if there is one."""

    @abstractmethod
    def grammar(self, rest: Grammar, opened: bool, tokens: Mapping[str, int]) -> Grammar:
        """A free thought, and then the rest of the turn."""


class CallDialect(Dialect, ABC):
    """The format of tool calls, and so of all that follows a turn's opening thought."""

    def check(self, tools: ToolUse) -> None:
        """Refuse a use of tools that this format cannot serve."""

    @abstractmethod
    def tags(self, tools: ToolUse) -> tuple[str, ...]:
        """What `parse` must see, even where it is a special token."""

    @abstractmethod
    def parse(self, scanner: Scanner, tools: ToolUse) -> Pausing[None]:
        """Read to the end of the turn. What fails to be a call stays text."""

    @abstractmethod
    def grammar(
        self, tools: ToolUse, answer: Grammar | None, tokens: Mapping[str, int]
    ) -> Grammar | None:
        """Calls or the answer, if anything constrains either."""

    @abstractmethod
    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Earlier calls, each a name and arguments, for a template that would leave them out."""


def literal(text: str, tokens: Mapping[str, int]) -> str:
    """Text in Lark. llguidance keeps added tokens apart from text, so they go by their ids."""
    pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
    return " ".join(
        f"<[{tokens[piece]}]>" if piece in tokens else json.dumps(piece, ensure_ascii=False)
        for piece in pieces
        if piece
    )
