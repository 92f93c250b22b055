"""The fields that describe a conversation and its tools, and their neutral form."""

from typing import Any, Literal

from pydantic import Field

from serve.api.bodies import Items, Schema, ToolName
from serve.text.conversation import Conversation, Function, ToolUse


class ChatMessage(Schema, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[str | dict[str, Any]] = ""


class FunctionDefinition(Schema):
    name: ToolName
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


class ConversationFields(Schema):
    """The fields that reach the chat template."""

    messages: Items[ChatMessage]
    tools: Items[Tool] = Field(default_factory=list)
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        return Conversation(
            messages=[message.model_dump() for message in self.messages],
            tools=[Function(**dict(tool.function)) for tool in self.tools],
            documents=self.documents,
            reasoning_effort=self.reasoning_effort,
            template_variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


def tool_use(conversation: Conversation, choice: ToolChoice, parallel: bool) -> ToolUse:
    match choice:
        case "none":
            names, required = [], False
        case Tool():
            names, required, parallel = [choice.function.name], True, False
        case AllowedToolChoice(allowed_tools=allowed):
            names = [tool.function.name for tool in allowed.tools]
            required = allowed.mode == "required"
        case _:
            names, required = [tool.name for tool in conversation.tools], choice == "required"
    return ToolUse.among(conversation.tools, names, required, parallel)
