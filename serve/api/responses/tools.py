"""The tools of a request for a response, and the choice among them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from serve.api.bodies import Items, Schema, ToolName, by_type, text_as
from serve.sampling_params import StructuredOutputsParams
from serve.text.conversation import Function, ToolUse


class FunctionTool(Schema):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def function(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


class TextFormat(Schema):
    type: Literal["text"]


class GrammarFormat(Schema):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Schema):
    """A tool whose input is text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Annotated[TextFormat | GrammarFormat, by_type()] = TextFormat(type="text")

    def function(self) -> Function:
        grammar = None
        match self.format:
            case GrammarFormat(syntax="regex", definition=definition):
                grammar = StructuredOutputsParams(regex=definition)
            case GrammarFormat(definition=definition):
                grammar = StructuredOutputsParams(grammar=definition)
        return Function(self.name, self.description, freeform=True, grammar=grammar)


class Namespace(Schema):
    """A group of tools, such as those of one MCP server. Each of their names repeats its own."""

    type: Literal["namespace"]
    name: Annotated[ToolName, Field(max_length=256)]
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, by_type()]]


# The other types are hosted tools, or are defined by OpenAI's own prompts.
Tool = Annotated[FunctionTool | CustomTool | Namespace, by_type()]


class Mode(Schema):
    type: Literal["none", "auto", "required"]


class NamedTool(Schema):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedTool] = Field(min_length=1)


ToolChoice = Annotated[
    Mode | NamedTool | AllowedTools, by_type(), text_as(lambda mode: {"type": mode})
]


def qualified(namespace: str | None, name: str) -> str:
    """The one name by which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flattened(tools: Iterable[Tool]) -> Iterator[tuple[str | None, FunctionTool | CustomTool]]:
    """Each tool, after the name of its namespace."""
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from ((tool.name, member) for member in tool.tools)
        else:
            yield None, tool


def functions(tools: Iterable[Tool]) -> list[Function]:
    return [
        replace(tool.function(), name=qualified(namespace, tool.name))
        for namespace, tool in flattened(tools)
    ]


def tool_use(offered: Sequence[Function], choice: ToolChoice, parallel: bool) -> ToolUse:
    match choice:
        case NamedTool():
            names, required, parallel = [qualified(choice.namespace, choice.name)], True, False
        case AllowedTools():
            names = [qualified(tool.namespace, tool.name) for tool in choice.tools]
            required = choice.mode == "required"
        case Mode():
            names = [] if choice.type == "none" else [function.name for function in offered]
            required = choice.type == "required"
    return ToolUse.among(offered, names, required, parallel)
