"""The body of /v1/responses, as a conversation. Hints such as `include` go unread."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from serve.api.bodies import Items, Schema
from serve.api.encoding import STREAMED, Encoded, Json, Pieces
from serve.api.jobs import Job, Origin
from serve.api.responses.items import Input, messages_of, output_messages
from serve.api.responses.reply import ResponseReply
from serve.api.responses.store import ResponseStore, StoredResponse
from serve.api.responses.tools import Mode, Tool, ToolChoice, functions, tool_use
from serve.api.sampling import SamplingFields
from serve.errors import RequestError
from serve.sampling_params import SamplingParams, StructuredOutputsParams
from serve.text.conversation import Conversation
from serve.text.frontend import Frontend

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "conversation": (),
    "moderation": (),
    "prompt": (),
    "top_logprobs": (0,),
}
_LOGPROBS = "message.output_text.logprobs"


class OutputFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class TextOptions(Schema):
    format: OutputFormat = OutputFormat()


class Reasoning(Schema):
    effort: str | float | None = None  # a number is on a scale that no template knows


class ResponsesRequest(SamplingFields):
    """A request for the next turn of a conversation, which may begin in a stored response."""

    unsupported = _UNSUPPORTED

    input: Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = Mode(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    include: Items[str] = Field(default_factory=list)
    store: bool = True
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    _responses: ResponseStore

    def using(self, responses: ResponseStore) -> Self:
        """Give it the store of its sender's key."""
        self._responses = responses
        return self

    def formats(self) -> Mapping[str, StructuredOutputsParams | None]:
        wanted = self.text.format
        if wanted.type == "json_object":
            return {"text": StructuredOutputsParams(json_object=True)}
        if wanted.type == "text":
            return {}
        if wanted.definition is None:
            raise RequestError("text.format has no schema.", "text")
        return {"text": StructuredOutputsParams(json=wanted.definition)}

    def job(self, frontend: Frontend, origin: Origin) -> Job:
        if _LOGPROBS in self.include:
            raise RequestError(f"{_LOGPROBS} is not supported. Use chat for logprobs.", "include")
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        params = self.sampling_params(frontend.default_params, max_tokens=limit)
        previous = self.previous_response_id
        earlier = self._responses.history(previous) if previous else []
        added = messages_of(self.input, self._responses)
        conversation = self._conversation(earlier, added)
        tools = tool_use(conversation.tools, self.tool_choice, self.parallel_tool_calls)
        prompt, turn = frontend.chat_template.render_conversation(conversation, tools)
        stored = self.store and self._responses.max_bytes > 0
        reply = ResponseReply(
            origin,
            turn,
            self.stream,
            tokenizer=frontend.tokenizer,
            tools=self.tools,
            echo=self._echo(params, stored),
            keep=partial(_keep, self._responses, [*earlier, _lines(added)]) if stored else None,
        )
        return Job(
            prompts=[prompt],
            params=params,
            reply=reply,
            must_fit=False,
            turn=turn,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )

    def _conversation(self, earlier: Pieces, added: list[Json]) -> Conversation:
        """Instructions hold for one response, so they are no part of its history."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        history = [json.loads(line) for piece in earlier for line in piece.splitlines()]
        if not (system or history or added):
            raise RequestError("input is empty.", "input")
        return Conversation(
            messages=system + history + added,
            tools=functions(self.tools),
            reasoning_effort=self._effort,
            template_variables=self.chat_template_kwargs,
        )

    @property
    def _effort(self) -> str | None:
        return self.reasoning.effort if isinstance(self.reasoning.effort, str) else None

    def _echo(self, params: SamplingParams, stored: bool) -> dict[str, Encoded]:
        """The fields that a response repeats from its request."""
        choice, wanted = self.tool_choice, self.text.format
        described = None if wanted.type == "json_schema" else {"type"}
        fields: Json = {
            "instructions": self.instructions and STREAMED.string(self.instructions),
            "previous_response_id": self.previous_response_id,
            "tool_choice": choice.type if isinstance(choice, Mode) else choice.model_dump(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": wanted.model_dump(by_alias=True, include=described)},
            "reasoning": {"effort": self._effort, "summary": None},
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            "store": stored,
            "metadata": self.metadata,
        }
        try:
            fields["tools"] = STREAMED.array(tool.model_dump() for tool in self.tools)
            return {name: Encoded(STREAMED.encode(value)) for name, value in fields.items()}
        except ValueError as error:  # Python reads NaN, which is not JSON
            raise RequestError(f"A schema is not JSON: {error}.", "tools") from None


def _lines(messages: Sequence[Json]) -> bytes:
    """A line for each, so that no one call of the encoder or the parser takes long."""
    return "".join(f"{json.dumps(message)}\n" for message in messages).encode()


def _keep(
    store: ResponseStore, history: Pieces, response_id: str, body: Pieces, items: Sequence[bytes]
) -> None:
    output = _lines(output_messages(items))
    store.add(response_id, StoredResponse(body, items, [*history, output]))
