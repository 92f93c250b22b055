"""What an assistant's turn may hold: a thought, then an answer or tool calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from serve.errors import RequestError
from serve.text.grammar_compiler import Grammar, Part
from serve.text.tool_formats import PLAIN, ToolFormat, tool_format

THINK, END_THINK = "<think>", "</think>"
END_CALL = "</tool_call>"
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    parameters: Mapping[str, Any] | None = None
    strict: bool = False  # whether a schema that cannot be enforced in full is refused


@dataclass(frozen=True, slots=True)
class ToolUse:
    functions: tuple[Function, ...] = ()  # those that may be called
    required: bool = False
    enforced: bool = False  # whether calls that are not required must follow their schemas too
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Turn:
    tools: ToolUse
    format: ToolFormat
    may_think: bool = False  # whether a grammar leaves room for a thought
    in_thought: bool = False  # whether the prompt has opened one

    @classmethod
    def after(cls, prompt: str, chat_template: str, tools: ToolUse) -> Self:
        found, ending = tool_format(chat_template), prompt.rstrip()
        if found is PLAIN and tools.functions and not tools.required:
            raise RequestError(
                'tool_choice "auto" needs a chat template in the Hermes, Llama 3, Mistral or '
                'Granite tool format, and this one is not. Use "required", "none" or a name.',
                "tool_choice",
            )
        thinks = THINK in chat_template or END_THINK in chat_template
        may_think = thinks and not ending.endswith(END_THINK)
        return cls(tools, found, may_think, in_thought=may_think and ending.endswith(THINK))

    @property
    def tags(self) -> tuple[str, ...]:
        """What a parser must see, even where it is a special token."""
        return THINK, END_THINK, *((*self.format.markers, END_CALL) if self.tools.functions else ())

    def grammar(self, answer: Grammar | None, tokens: Mapping[str, int]) -> Grammar | None:
        """For the whole turn, if anything constrains it. `tokens` has the tags that are tokens."""
        tools, body = self.tools, answer
        if tools.functions and (tools.required or tools.enforced or answer):
            body = self._calls_or(answer, tokens)
        if body is None or not self.may_think:
            return body
        if END_THINK in tokens:
            rule = f"thought: {_ANY_TEXT} <[{tokens[END_THINK]}]>"
        else:
            rule = f'thought[lazy]: {_ANY_TEXT} "{END_THINK}"'
        thought = r"thought /\n{0,2}/"
        if not self.in_thought:
            thought = f"({_literal(THINK, tokens)} {thought})?"
        return Grammar(f"{thought} ({body.start})", (*body.rules, rule), body.parts)

    def _calls_or(self, answer: Grammar | None, tokens: Mapping[str, int]) -> Grammar:
        form, calls = self.format, self._calls(tokens)
        marker = f'({" | ".join(_literal(each, tokens) for each in form.markers)}) " "?'
        if self.tools.required:
            return Grammar("calls" if form.bare else f"{marker} calls", calls.rules, calls.parts)
        if answer:  # a bare call could not be told from a JSON answer, so it too takes its marker
            start = f"{marker} calls | {answer.start}"
            return Grammar(start, calls.rules + answer.rules, calls.parts + answer.parts)
        # Any text, until a marker: either its token, or spelt out in other tokens.
        leads = ["spelt", *(f"TEXT <[{tokens[each]}]>" for each in form.markers if each in tokens)]
        rules = (
            r"TEXT: /([^{\s](?s:.*))?/" if form.bare else f"TEXT: {_ANY_TEXT}",
            f"spelt[lazy]: TEXT ({' | '.join(map(json.dumps, form.markers))})",
        )
        start = f'TEXT | (({" | ".join(leads)}) " "?){"?" if form.bare else ""} calls'
        return Grammar(start, calls.rules + rules, calls.parts)

    def _calls(self, tokens: Mapping[str, int]) -> Grammar:
        """All that follows the first marker."""
        form, parts, choices = self.format, [], []
        for index, function in enumerate(self.tools.functions):
            schema = {"type": "object", **(function.parameters or {"additionalProperties": False})}
            kind: Any = "json" if function.strict else "lenient_json"
            parts.append(Part(f"arguments{index}", kind, json.dumps(schema)))
            head = f'{{"name": "{function.name}", "{form.arguments_key}": '
            choices.append(f'{_literal(head, {})} @arguments{index} "}}"')
        begin, separator, end = (
            _literal(s, tokens) for s in (form.begin, form.separator, form.end)
        )
        more = f"({separator} call)*" if self.tools.parallel else ""
        rules = (f"calls: {begin} call {more} {end}", f"call: {' | '.join(choices)}")
        return Grammar("calls", rules, tuple(parts))


def _literal(text: str, tokens: Mapping[str, int]) -> str:
    """Text in Lark. llguidance keeps added tokens apart from text, so they go by their ids."""
    pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
    return " ".join(
        f"<[{tokens[piece]}]>" if piece in tokens else json.dumps(piece, ensure_ascii=False)
        for piece in pieces
        if piece
    )
