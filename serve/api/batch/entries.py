"""The requests of an input file: OpenAI's batch lines, bare request bodies, or plain prompts."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from serve.api.batch.lines import read_lines
from serve.api.nesting import check_nesting
from serve.errors import RequestError, StartupError

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
EMBEDDING_URL, SCORE_URLS = "/v1/embeddings", ("/score", "/v1/score")
_URLS = CHAT_URL, COMPLETION_URL, EMBEDDING_URL, *SCORE_URLS, "/v1/rerank", "/v2/rerank", "/rerank"

_HEAD_LINES = 16  # that tell what kind of file it is
_BARE_KEYS = ("prompt", "messages")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_OBJECT = re.compile(r"\{\s*[\"']")
# An array, or an object that is spread over several lines.
_JSON_DOCUMENT = re.compile(r"[\[{]$|\[\s*[{\"]")


@dataclass(frozen=True, slots=True)
class Entry:
    """One line of the input: a request, or the reason why it is none."""

    line: int
    custom_id: str | int
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    @property
    def digest(self) -> str:
        """Says what was asked, however it was spelled. Output files store it: never change it."""
        text = json.dumps([self.url, self.body], sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()


def read_entries(path: Path, defaults: Mapping[str, Any], chat: bool) -> Iterator[Entry]:
    """`defaults` fill the fields that a line leaves out. With `chat`, a prompt is a message."""
    lines = read_lines(path)
    head = list(itertools.islice(lines, _HEAD_LINES))
    if not head:
        raise StartupError(f"{path} has no requests in it.")
    holds_json = _holds_json(path, [text for _, text in head])
    # Blank lines are not counted, so that adding or removing them changes no id.
    for position, (line, text) in enumerate(itertools.chain(head, lines), 1):
        custom_id: str | int = f"request-{position}"
        try:
            _check_encoding(text)
            fields = _parse(text) if holds_json else {"prompt": text}
            custom_id = _custom_id(fields.pop("custom_id", None), custom_id)
            url, body = _bare(fields, chat) if fields.keys() & _BARE_KEYS else _unwrap(fields)
            if body.get("stream"):
                raise RequestError("A batch cannot stream. Remove the stream field.")
            unset = {name: value for name, value in defaults.items() if body.get(name) is None}
            yield Entry(line, custom_id, url, body | unset)
        except RequestError as error:
            yield Entry(line, custom_id, problem=str(error))


def _holds_json(path: Path, head: list[str]) -> bool:
    """Files that would be misread as one prompt a line are refused."""
    suffix, first, second = path.suffix.lower(), head[0], head[:2][-1]
    if "\0" in "".join(head)[:4096]:
        raise StartupError(f"{path} is not a text file. Unpack it, or export it as JSONL.")
    if suffix in _TABLE_SUFFIXES:
        raise StartupError(f"{path} is a table. Give JSONL, or a .txt file with one prompt a line.")
    merely_a_bad_line = first != "[" and second.startswith("{") and second.endswith("}")
    if _JSON_DOCUMENT.match(first) and not merely_a_bad_line:
        program = ".[]" if first[0] == "[" else "."
        raise StartupError(
            f"{path} must have one JSON object on each line. Convert it with: jq -c '{program}'"
        )
    return suffix in _JSON_SUFFIXES or any(map(_JSON_OBJECT.match, (first, second)))


def _check_encoding(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"Character {error.start + 1:,} is not valid Unicode. Save the file as UTF-8."
        ) from None


def _parse(text: str) -> dict[str, Any]:
    check_nesting(text.encode())
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise RequestError(f"Not valid JSON: {reason} at column {error.colno:,}.") from None
    except ValueError:
        raise RequestError("A number has too many digits.") from None
    if not isinstance(value, dict):
        raise RequestError('Expected a JSON object, such as {"prompt": "Hello"}.')
    return value


def _custom_id(stated: object, default: str | int) -> str | int:
    if stated is None:
        return default
    if isinstance(stated, bool) or not isinstance(stated, str | int):
        raise RequestError("custom_id must be a string or an integer.")
    return stated


def _unwrap(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A line in OpenAI's batch format, or the bare body of a request to embed."""
    if not fields.keys() & {"url", "body"}:
        if "input" in fields:
            return EMBEDDING_URL, fields
        raise RequestError("A line needs a prompt, or messages, or an input, or a url and a body.")
    if fields.get("method") not in (None, "POST", "post"):
        raise RequestError("method must be POST.")
    if fields.get("url") not in _URLS:
        raise RequestError(f"url must be one of {', '.join(_URLS)}.")
    if not isinstance(fields.get("body"), dict):
        raise RequestError("body must be a JSON object.")
    return fields["url"], fields["body"]


def _bare(body: dict[str, Any], chat: bool) -> tuple[str, dict[str, Any]]:
    has_prompt, has_messages = (body.get(name) is not None for name in _BARE_KEYS)
    if has_prompt == has_messages:
        raise RequestError("A line needs either a prompt or messages.")
    if has_prompt and chat:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    return CHAT_URL if has_messages or chat else COMPLETION_URL, body
