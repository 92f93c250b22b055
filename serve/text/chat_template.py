"""From a conversation in OpenAI's shape to the text of a prompt."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from serve.errors import RequestError, StartupError
from serve.text.tokenizer import Message, Tokenizer
from serve.text.tool_formats import tool_format

Tools = Sequence[Mapping[str, Any]]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, replacement: str | None) -> None:
        self._tokenizer = tokenizer
        self._replacement = None if replacement is None else _read_template(replacement)

    def source(self, tools: Tools | None) -> str:
        """A model may have a second template for conversations with tools."""
        return self._replacement or self._tokenizer.chat_template(tools)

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
            adapted["content"] += tool_format(source).write([call["function"] for call in calls])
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
