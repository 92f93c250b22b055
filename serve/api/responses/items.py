"""The items of a response's input, and the messages that they come to."""

import json
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from serve.api.bodies import Items, Schema, by_type, text_as
from serve.api.encoding import Json
from serve.api.responses.store import ResponseStore, check_recalled
from serve.api.responses.tools import qualified
from serve.api.turns import Part, as_messages


class TextPart(Schema):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Texts = Annotated[
    Items[Annotated[TextPart | RefusalPart, by_type()]],
    text_as(lambda text: [{"type": "text", "text": text}]),
]


class MessageItem(Schema):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts

    def entry(self) -> Part | Json:
        text = _joined(self.content)
        if self.role == "assistant":
            return Part("text", [text])
        return {"role": self.role, "content": text}


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: Texts = Field(default_factory=list)
    summary: Texts = Field(default_factory=list)

    def entry(self) -> Part:
        return Part("thought", [_joined(self.content or self.summary)])


class CallItem(Schema):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"  # of a function
    input: str = ""  # of a custom tool

    def entry(self) -> Part:
        custom = self.type == "custom_tool_call"
        arguments = json.dumps({"input": self.input}) if custom else self.arguments
        return Part("call", [arguments], qualified(self.namespace, self.name), self.call_id)


class CallOutputItem(Schema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Texts

    def entry(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _joined(self.output)}


class ItemReference(Schema):
    type: Literal["item_reference"]
    id: str


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem | ItemReference, by_type("message")
]
Input = Annotated[Items[Item], text_as(lambda text: [{"role": "user", "content": text}])]
_OUTPUT_ITEM: TypeAdapter[MessageItem | ReasoningItem | CallItem] = TypeAdapter(
    MessageItem | ReasoningItem | CallItem
)


def messages_of(items: Iterable[Item], store: ResponseStore) -> list[Json]:
    entries, referenced = [], 0
    for item in items:
        if isinstance(item, ItemReference):
            stored = store.item(item.id)
            referenced += len(stored)
            check_recalled(referenced, "input")
            item = _OUTPUT_ITEM.validate_json(stored)
        entries.append(item.entry())
    return as_messages(entries)


def output_messages(items: Iterable[bytes]) -> list[Json]:
    """A response's output reads as it would if the client had sent it back."""
    return as_messages(_OUTPUT_ITEM.validate_json(item).entry() for item in items)


def _joined(parts: Iterable[TextPart | RefusalPart]) -> str:
    return "\n".join(part.text for part in parts)
