"""Kimi K2: a call's id, which is `functions.name:index`, and then JSON, between tokens."""

import re

from serve.text.dialects.base import Call, CallDialect
from serve.text.dialects.rules import Rules, spelt
from serve.text.dialects.scanner import Pausing, Scanner


class _CallsById(CallDialect):
    """Calls whose names are part of their ids."""

    def call_id(self, given: str, name: str, index: int) -> str:
        return f"functions.{name}:{index}"

    def _parse_name(self, scanner: Scanner) -> Pausing[str]:
        return re.sub(r"^functions\.|:\d+$", "", (yield from super()._parse_name(scanner)))

    def _head_grammar(self, rules: Rules, name: str) -> str:
        head, neck = rules.literal(self.head), rules.literal(self.neck)
        return f"{head} {spelt(f'functions.{name}:')} /[0-9]{{1,6}}/ {neck}"

    def _write_head(self, call: Call) -> str:
        return self.head + call.id + self.neck


CALLS = _CallsById(
    names=("kimi_k2",),
    signs=("<|tool_calls_section_begin|>",),
    markers=("<|tool_calls_section_begin|>",),
    head="<|tool_call_begin|>",
    neck="<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    separator="",
    end="<|tool_calls_section_end|>",
)
