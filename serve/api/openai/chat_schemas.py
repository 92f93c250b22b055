"""The parts of a request that describe a conversation and its tools."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, model_validator

from serve.errors import RequestError
from serve.text.frontend import Frontend
from serve.text.turn import Function, ToolUse

T = TypeVar("T")
# Bodies are checked on the event loop, where an error for each of a million items would stall it.
Items = Annotated[list[T], Field(fail_fast=True)]


class Schema(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class ChatMessage(Schema, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[dict[str, Any]] = ""


class FunctionDefinition(Schema):
    name: str = Field(pattern=r'^[^"\\\x00-\x1f]+$')  # it stands in JSON with no escapes
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Schema):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1)


class AllowedToolChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | Tool | AllowedToolChoice


class Conversation(Schema):
    messages: Items[ChatMessage]
    tools: Items[Tool] = Field(default_factory=list)
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def render(self, frontend: Frontend) -> tuple[str, str]:
        """The prompt, and the template that made it."""
        tools = [
            {"type": "function", "function": tool.function.model_dump(exclude_defaults=True)}
            for tool in self.tools
        ]
        source = frontend.chat_template.source(tools or None)
        prompt = frontend.chat_template.render(
            [message.model_dump() for message in self.messages],
            tools=tools,
            chat_template_kwargs=self._variables(source) | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        return prompt, source

    def _variables(self, source: str) -> dict[str, Any]:
        """The fields that only a template can honour."""
        variables: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if effort := self.reasoning_effort:
            if "enable_thinking" in source:
                variables["enable_thinking"] = effort != "none"
            if "reasoning_effort" in source or (
                "enable_thinking" not in source and (effort != "none" or "think>" in source)
            ):
                variables["reasoning_effort"] = effort
        for name in variables:
            if name not in source:
                raise RequestError(f"This model's chat template does not take {name}.", name)
        return variables


def tool_use(tools: Sequence[Tool], choice: ToolChoice, parallel: bool) -> ToolUse:
    offered = {tool.function.name: tool.function for tool in tools}
    if len(offered) < len(tools):
        raise RequestError("Two of the tools have the same name.", "tools")
    match choice:
        case "none":
            return ToolUse()
        case Tool():
            chosen, required, parallel = [choice], True, False
        case AllowedToolChoice(allowed_tools=allowed):
            chosen, required = allowed.tools, allowed.mode == "required"
        case _:
            chosen, required = list(tools), choice == "required"
    if required and not chosen:
        raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    functions = []
    for name in dict.fromkeys(tool.function.name for tool in chosen):
        if name not in offered:
            raise RequestError(f"tool_choice names {name!r:.80}, but no tool does.", "tool_choice")
        functions.append(Function(name, offered[name].parameters, offered[name].strict))
    enforced = len(functions) < len(tools) or any(function.strict for function in functions)
    return ToolUse(tuple(functions), required, enforced, parallel)
