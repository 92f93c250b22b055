"""The ways in which models write tool calls. Each call is `{"name": ..., "arguments": {...}}`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """Calls are written as a marker, `begin`, the calls with `separator` between, and `end`."""

    markers: tuple[str, ...]  # the usual one first
    begin: str
    separator: str
    end: str
    arguments_key: str = "arguments"
    bare: bool = False  # whether a turn may open with a call and no marker

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        objects = (
            json.dumps(
                {"name": call["name"], self.arguments_key: call["arguments"]}, ensure_ascii=False
            )
            for call in calls
        )
        marker = "" if self.bare else self.markers[0]
        return marker + self.begin + self.separator.join(objects) + self.end


HERMES = ToolFormat(("<tool_call>",), "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
GRANITE = ToolFormat(("<|tool_call|>", "<tool_call>"), "[", ", ", "]")
MISTRAL = ToolFormat(("[TOOL_CALLS]",), "[", ", ", "]")
LLAMA = ToolFormat(("<|python_tag|>",), "", "; ", "", arguments_key="parameters", bare=True)
# For a model with no format that we know. Only a grammar will make it write this.
PLAIN = ToolFormat((), "", "; ", "", bare=True)

# What gives a chat template's format away. The first to be found counts.
_SIGNS = (
    ("<function=", PLAIN),  # XML inside Hermes' tags
    ("<arg_key>", PLAIN),
    ("[ARGS]", PLAIN),  # Mistral's marker, with the name outside the JSON
    ("<|tool_call|>", GRANITE),
    ("<tool_call>", HERMES),
    ("[TOOL_CALLS]", MISTRAL),
    ("ipython", LLAMA),
)


def tool_format(chat_template: str) -> ToolFormat:
    return next((found for sign, found in _SIGNS if sign in chat_template), PLAIN)
