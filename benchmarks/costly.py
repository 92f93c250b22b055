"""Requests that are cheap to send and costly to serve, for isolation.py and soak.py.

Each kind is a function from a scale to bodies that are sent at once. Token ids are SmolLM2's.
"""

import asyncio
import json
import math
import random
import resource
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing

import h11

STRAY_BYTE = 111  # a token that is the tail of a character
HALF_SENT = (
    b"",
    b"POST /v1/completions HTTP/1.1\r\nHost: loc",
    b'POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"prompt":',
)


def scaled(size: int, scale: float) -> int:
    return math.ceil(size * scale)


def tokens(count: int) -> list[int]:
    """New ones each time, or the prefix cache would do the work."""
    return random.choices(range(300, 40_000), k=count)


def encoded(**body: object) -> list[bytes]:
    return [json.dumps({"max_tokens": 1, "ignore_eos": True} | body).encode()]


def logit_bias(scale: float, prompts: int = 1, n: int = 16) -> list[bytes]:
    return encoded(
        prompt=[tokens(2) for _ in range(scaled(prompts, scale))],
        n=min(n, scaled(n, scale)),
        logit_bias=dict.fromkeys(range(48_000), 1),
        max_tokens=4,
    )


def echo(scale: float) -> list[bytes]:
    n = min(128, scaled(128, scale))
    return encoded(prompt=tokens(scaled(500, scale)), echo=True, logprobs=20, n=n)


def schemas(scale: float) -> list[bytes]:
    bodies = []
    for _ in range(scaled(100, scale)):
        schema = {"type": "object", "properties": {uuid.uuid4().hex: {"type": "integer"}}}
        bodies += encoded(prompt=tokens(2), structured_outputs={"json": schema}, ignore_eos=False)
    return bodies


def nested(scale: float) -> list[bytes]:
    # A decoder that took this for UTF-8 would see a quote in U+2200, and a string after it.
    depth = scaled(500, max(scale, 1))
    return [f'{{"prompt": "\u2200", "x": {"[" * depth}{"]" * depth}}}'.encode("utf-16")]


COSTLY: dict[str, Callable[[float], list[bytes]]] = {
    "logit-bias": logit_bias,
    "logit-bias-wide": lambda scale: logit_bias(scale, prompts=8, n=128),
    "echo": echo,
    "prompt-logprobs": lambda scale: encoded(
        prompt=tokens(scaled(8000, scale)), prompt_logprobs=20
    ),
    "stray-bytes": lambda scale: encoded(
        prompt=tokens(2), max_tokens=scaled(4000, scale), logit_bias={STRAY_BYTE: 100}
    ),
    "prompts": lambda scale: encoded(prompt=[tokens(2) for _ in range(scaled(2000, scale))]),
    "schemas": schemas,
    "huge-prompt": lambda scale: encoded(prompt="word " * scaled(1_600_000, scale)),
    "nested": nested,
}
REFUSED = {"huge-prompt", "nested"}  # at any size; the others are within the limits at a size of 1


async def post(port: int, body: bytes, path: str = "/v1/completions") -> int:
    """Returns the status. The reply is read to its end and thrown away, which costs little."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        http, status = h11.Connection(h11.CLIENT), 0
        headers = {"Host": "localhost", "Content-Type": "application/json"}
        headers["Content-Length"] = str(len(body))
        writer.write(http.send(h11.Request(method="POST", target=path, headers=[*headers.items()])))
        writer.write(body)
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(2**20))
            elif isinstance(event, h11.Response):
                status = event.status_code
        writer.transport.abort()  # the rest of a refused body need not go
        return status


@asynccontextmanager
async def silent_connections(port: int, count: int) -> AsyncIterator[list[asyncio.StreamReader]]:
    """They send nothing, half of the headers or half of a body."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, max(soft, count + 2048)), hard))
    async with AsyncExitStack() as stack:
        readers = []
        for index in range(count):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            stack.callback(writer.close)
            writer.write(HALF_SENT[index % len(HALF_SENT)])
            readers.append(reader)
        yield readers
