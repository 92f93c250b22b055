"""From a conversation in OpenAI's shape to the text of a prompt."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from serve.errors import RequestError, StartupError
from serve.text.conversation import Conversation, Function
from serve.text.dialects import call_dialect, thought_dialect
from serve.text.dialects.base import ThoughtDialect
from serve.text.tokenizer import Message, Tokenizer

Tools = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """The model's chat template or the user's replacement, and what each needs of its input."""

    def __init__(self, tokenizer: Tokenizer, replacement: str | None) -> None:
        self._tokenizer = tokenizer
        self._replacement = None if replacement is None else _read_template(replacement)

    def source(self, tools: Tools | None) -> str:
        """A model may have a second template for conversations with tools."""
        return self._replacement or self._tokenizer.chat_template(tools)

    @property
    def thoughts(self) -> ThoughtDialect:
        """The format of thoughts, for a prompt that comes with no turn."""
        try:
            return thought_dialect(self.source(None))
        except RequestError:  # there is no template
            return thought_dialect("")

    def render_conversation(self, conversation: Conversation) -> tuple[str, str]:
        """The prompt, and the source of the template that made it."""
        tools = list(map(_tool, conversation.tools))
        source = self.source(tools or None)
        prompt = self.render(
            conversation.messages,
            tools=tools,
            chat_template_kwargs=_variables(conversation, source),
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
        )
        return prompt, source

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt has its special tokens already, so add none."""
        source = self.source(tools or None)
        if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise RequestError("messages must be one or more objects with a role.", "messages")
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "add_generation_prompt and continue_final_message cannot both be true.",
                "continue_final_message",
            )
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        return self._tokenizer.apply_chat_template(
            [_adapt(message, source) for message in messages],
            chat_template_kwargs or {},
            chat_template=source,
            tools=tools or None,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )


def _read_template(text_or_path: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    text = text_or_path
    try:
        if os.path.isfile(text_or_path) or "{" not in text_or_path:
            text = Path(text_or_path).read_text(encoding="utf-8-sig")
        render_jinja_template(conversations=[], chat_template=text)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"chat_template is neither Jinja nor a file of it: {error}") from None
    except TemplateSyntaxError as error:
        raise StartupError(f"In chat_template, line {error.lineno}: {error.message}") from None
    return text


def _tool(function: Function) -> dict[str, Any]:
    """As templates list it, with only the fields that were given."""
    fields = {
        "name": function.name,
        "description": function.description,
        "parameters": function.parameters,
        "strict": function.strict or None,
    }
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def _variables(conversation: Conversation, source: str) -> dict[str, Any]:
    """What only a template can honour is refused if this one does not."""
    variables: dict[str, Any] = {}
    if conversation.documents:
        variables["documents"] = conversation.documents
    if effort := conversation.reasoning_effort:
        switched, thinks = "enable_thinking" in source, thought_dialect(source).shows_in(source)
        if switched:
            variables["enable_thinking"] = effort != "none"
        if "reasoning_effort" in source or (not switched and (effort != "none" or thinks)):
            variables["reasoning_effort"] = effort
    for name in variables:
        if name not in source:
            raise RequestError(f"This model's chat template does not take {name}.", name)
    return {**variables, **conversation.template_variables}


def _adapt(message: Message, source: str) -> dict[str, Any]:
    """The message as this template expects it."""
    adapted = {key: value for key, value in message.items() if value not in (None, [])}
    if "audio" in adapted:
        raise RequestError("Only text content is supported, not 'audio'.", "messages")
    adapted["content"] = _text_of(message.get("content") or message.get("refusal"))
    if adapted["role"] == "developer" and "developer" not in source:
        adapted["role"] = "system"
    if adapted["role"] == "function":
        adapted["role"] = "tool"
    if "reasoning" in adapted:
        adapted.setdefault("reasoning_content", adapted["reasoning"])
    if "function_call" in adapted:
        adapted.setdefault("tool_calls", [{"function": adapted.pop("function_call")}])
    if "tool_calls" in adapted:
        calls = adapted["tool_calls"] = _with_parsed_arguments(adapted["tool_calls"])
        if "tool_calls" not in source:  # it would show the results and leave out the calls
            adapted["content"] += call_dialect(source).write([call["function"] for call in calls])
    return adapted


def _with_parsed_arguments(calls: Any) -> list[dict[str, Any]]:
    """OpenAI's arguments are JSON text, but templates take objects."""
    parsed = []
    try:
        for call in calls:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            parsed.append({**call, "function": {"name": name, "arguments": arguments}})
    except (LookupError, TypeError, ValueError, RecursionError):
        raise RequestError(
            "Each of tool_calls needs a function with a name, and arguments that are valid JSON.",
            "messages",
        ) from None
    return parsed


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    parts: Sequence[Any] = content if isinstance(content, Sequence) else [content]
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise RequestError(f"Only text content is supported, not {kind!r:.80}.", "messages")
        texts.append(part[kind])
    return "\n".join(texts)
