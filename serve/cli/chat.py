"""Chat with a running server in the terminal."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from serve.cli.api_keys import KEY_VARIABLES, api_keys
from serve.errors import RequestError

if TYPE_CHECKING:
    from serve.cli.chat_client import ChatClient

# A model's output could otherwise move the cursor, retitle the window or fill the clipboard.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    add("--api-key", metavar="KEY", help=f"default: ${KEY_VARIABLES[0]}")
    add("--model-name", metavar="NAME", help="default: the server's first model")
    add("--system-prompt", metavar="TEXT", help="starts each conversation")
    add("-q", "--quick", metavar="MESSAGE", help="print the reply to one message, and exit")
    add("--max-tokens", type=int, metavar="N", help="most tokens in a reply")
    add("--temperature", type=float, metavar="T", help="default: the server's")


def run(arguments: argparse.Namespace) -> None:
    from serve.cli.chat_client import ChatClient  # the other commands need not wait for httpx2

    keys = api_keys(None if arguments.api_key is None else [arguments.api_key])
    system = arguments.system_prompt
    opening = [{"role": "system", "content": system}] if system else []
    with closing(ChatClient(arguments.url, keys[0] if keys else None)) as client:
        fields = {
            "model": arguments.model_name or client.first_model(),
            "max_tokens": arguments.max_tokens,
            "temperature": arguments.temperature,
        }
        if arguments.quick is None:
            _converse(client, fields, opening)
        else:
            _take_turn(client, fields, opening, arguments.quick)


def _converse(client: "ChatClient", fields: dict[str, Any], opening: list[dict[str, str]]) -> None:
    history, interactive = opening, sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        _note(f"{fields['model']}. Ctrl-C stops a reply, /clear starts anew, Ctrl-D quits.\n")
    for line in _lines("> " if interactive else ""):
        if line == "/clear":
            history = opening
            continue
        try:
            history = _take_turn(client, fields, history, line)
        except RequestError as error:
            if not interactive:
                raise
            _note(f"{error}\n")


def _lines(prompt: str) -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input(prompt).strip():
                yield line


def _take_turn(
    client: "ChatClient", fields: dict[str, Any], history: list[dict[str, str]], message: str
) -> list[dict[str, str]]:
    """Print the reply as it comes, and return the history with both turns."""
    asked, reply = [*history, {"role": "user", "content": message}], ""
    with suppress(KeyboardInterrupt), closing(client.stream(asked, fields)) as pieces:
        for piece in pieces:
            _note(piece.reasoning)
            print(_printable(piece.content), end="", flush=True)
            reply += piece.content
    print(flush=True)
    return [*asked, {"role": "assistant", "content": reply}]


def _note(text: str) -> None:
    """For all but the replies, which alone go to standard output."""
    if text:
        form = "\x1b[2m{}\x1b[0m" if sys.stderr.isatty() else "{}"
        print(form.format(_printable(text)), end="", file=sys.stderr, flush=True)


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)
