"""What a large body or reply costs the event loop, with made-up outputs in place of an engine."""

import asyncio
import json
import shutil
import sys
import threading
from collections import Counter

import httpx
import pytest
from fastapi import FastAPI

from serve.api import bodies, encoding, jobs, turns
from serve.api.anthropic.routes import anthropic_routes
from serve.api.errors import handle_errors
from serve.api.middleware import LimitBody
from serve.api.openai import chat, completions, replies
from serve.api.openai.routes import openai_routes
from serve.api.responses.routes import responses_routes
from serve.config import Config
from serve.engine.requests import Capacity
from serve.fingerprint import Fingerprint
from serve.models.description import describe_model
from serve.outputs import CompletionOutput, Logprob, RequestOutput
from serve.text.frontend import Frontend
from serve.text.tokenizer import Tokenizer

CONTEXT = 2**17
HELLO = [{"role": "user", "content": "Hello"}]
ECHO = {"prompt": [5] * 500, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
SCORED = {"prompt": [5] * 8000, "prompt_logprobs": 20, "max_tokens": 1}
TOP_20 = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
TOP = {token: Logprob(-token / 7, token - 4, f"é{token}") for token in range(5, 26)}
FEW_CALLS = 20_000


class Server:
    """The routes, over a tracker for which every token is 5 and every position has `TOP`."""

    def __init__(self, model):
        self.model, self.started, self.closed = model, [], 0
        app = FastAPI()
        handle_errors(app)
        app.include_router(openai_routes(model, self))
        app.include_router(anthropic_routes(model, self))
        app.include_router(responses_routes(model, self, [], 2**26))
        self.app = LimitBody(app, 2**23)
        self.calls = self.most_calls = 0  # on the event loop, between two of its polls

    async def stream(self, generations):
        self.started += generations
        try:
            for index, generation in enumerate(generations):
                [request, *_] = generation.requests
                length = min(request.max_tokens, 3000)
                step = 1 if request.params.seed == 1 else length  # seed 1 comes a token at a time
                for end in range(step, length + 1, step):
                    await asyncio.sleep(0)
                    yield index, made_up(request, step, end == length)
        finally:
            self.closed += 1

    def post(self, body, path=None, content=None):
        async def post():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(self.app)) as client:
                url = f"http://test{path}"
                return await client.post(url, content=content, headers=headers)

        path = path or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        content, headers = content or json.dumps(body), {"Content-Type": "application/json"}
        self.calls = self.most_calls = 0
        sys.setprofile(self._count)
        try:
            return asyncio.run(post())
        finally:
            sys.setprofile(None)

    def _count(self, frame, event, _):
        if event == "call" and frame.f_code.co_name == "select":
            self.calls = 0
        elif event in ("call", "c_call"):
            self.calls += 1
            self.most_calls = max(self.most_calls, self.calls)


def made_up(request, count, last):
    params, reason = request.params, "length" if last else None
    logprobs = None if params.logprobs is None else [TOP] * count
    scores = None if params.prompt_logprobs is None else [None] + [TOP] * (len(request.prompt) - 1)
    outputs = [
        CompletionOutput(index, "a" * count, [5] * count, None, logprobs, reason, None, [])
        for index in range(params.n)
    ]
    return RequestOutput("0", None, request.prompt, scores, outputs, last, 0)


def events(response):
    *chunks, done, _ = response.content.split(b"\n\n")
    assert done == b"data: [DONE]"
    return [chunk.removeprefix(b"data: ") for chunk in chunks]


@pytest.fixture(scope="module")
def warm_server(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("long") / "tiny")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    config = Config(str(folder))
    capacity = Capacity(CONTEXT // 16, 16, 4, 64)
    model = describe_model(config)
    frontend = Frontend(config, model, Tokenizer(folder), capacity)
    server = Server(jobs.ServedModel(frontend, Fingerprint(config, model, capacity, []), ["m"]))
    for stream in (False, True):  # FastAPI and anyio set themselves up on first use
        server.post({"messages": HELLO, "max_tokens": 1, "stream": stream})
    return server


@pytest.fixture
def server(warm_server):
    warm_server.started, warm_server.closed = [], 0
    return warm_server


@pytest.fixture
def encoded(monkeypatch):
    """The length of what each call of the JSON encoder made."""
    lengths = []
    for encoder in (encoding.WHOLE, encoding.STREAMED):

        def dumps(value, real=encoder._dumps):
            lengths.append(len(text := real(value)))
            return text

        monkeypatch.setattr(encoder, "_dumps", dumps)
    return lengths


def threads_of(monkeypatch, owner, name):
    """Counts the calls of a function, by whether they were on the event loop."""
    real, counts = getattr(owner, name), Counter()

    def counted(*arguments):
        counts["loop" if threading.current_thread() is threading.main_thread() else "thread"] += 1
        return real(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return counts


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_is_built_once_for_128_samples_and_off_the_loop(
    server, encoded, monkeypatch, stream
):
    positions = threads_of(monkeypatch, completions, "ranked")
    response = server.post(ECHO | {"stream": stream})
    assert positions == {"thread": 499 + 128}
    assert server.most_calls < FEW_CALLS
    assert sum(encoded) < len(response.content) / 30
    assert max(encoded) < 50_000
    choice = json.loads(events(response)[-1] if stream else response.content)["choices"][-1]
    top = {each.decoded_token: each.logprob for each in TOP.values()}
    assert (choice["index"], choice["logprobs"]["top_logprobs"]) == (127, [None] + [top] * 500)


@pytest.mark.parametrize("stream", [False, True])
def test_8000_scored_tokens_are_encoded_in_pieces_and_off_the_loop(server, encoded, stream):
    response = server.post(SCORED | {"stream": stream})
    assert server.most_calls < FEW_CALLS
    assert max(encoded) < len(response.content) / 100
    [choice] = json.loads(events(response)[0] if stream else response.content)["choices"]
    assert len(choice["prompt_logprobs"]) == 8000
    assert choice["prompt_logprobs"][-1]["7"] == {"logprob": -1, "rank": 3, "decoded_token": "é7"}
    assert stream or int(response.headers["content-length"]) == len(response.content)
    assert response.content.isascii() == stream


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (None, {"messages": HELLO * 5000, "max_tokens": 1}),
        (None, TOP_20 | {"max_tokens": 1000}),
        (None, {"prompt": [5] * 100_000, "return_token_ids": True}),
        ("/tokenize", {"prompt": "a b" * 20_000, "return_token_strs": True}),
        ("/detokenize", {"tokens": [5] * 400_000}),
    ],
    ids=["messages", "logprobs", "ids", "tokenize", "detokenize"],
)
def test_the_loop_does_little_for_any_large_request(server, encoded, path, body):
    assert server.post(body, path).json().keys() & {"choices", "tokens", "prompt"}
    assert server.most_calls < FEW_CALLS
    assert max(encoded) < 100_000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_the_loop_does_little_for_an_agents_large_request(
    server, encoded, monkeypatch, path, stream
):
    written = threads_of(monkeypatch, turns.PartsReply, "events" if stream else "body")
    kind = "function" if path == "/v1/responses" else "custom"
    tools = [{"type": kind, "name": f"t{i}", "description": "a" * 9} for i in range(300)]
    history = {"input" if path == "/v1/responses" else "messages": HELLO * 5000}
    fields = {"tools": tools, "tool_choice": {"type": "none"}, "max_tokens": 3000, "stream": stream}
    assert b"a" * 3000 in server.post(history | fields, path).content
    assert server.most_calls < FEW_CALLS
    assert max(encoded) < 10_000
    assert written == {"thread": 1}


def test_a_large_body_is_parsed_once_and_in_a_thread(server, monkeypatch):
    parsed = threads_of(monkeypatch, bodies, "parse_body")
    monkeypatch.setattr("starlette.requests.json", None)
    assert server.post({"prompt": [5] * 100_000}).status_code == 200
    assert parsed == {"thread": 1}


def test_an_ordinary_stream_takes_no_thread_for_its_tokens(server, monkeypatch):
    written = threads_of(monkeypatch, replies.ChoicesReply, "events")
    fields = {"max_tokens": 50, "seed": 1, "logprobs": True, "top_logprobs": 5, "stream": True}
    assert len(events(server.post({"messages": HELLO} | fields))) == 1 + 50
    assert written == {"loop": 50}


@pytest.mark.parametrize(
    ("body", "entries"),
    [
        (ECHO | {"prompt": [5] * 8000}, 128 * (8000 * 22 + 21)),
        (SCORED | {"n": 128}, 128 * 8000 * 21),
        ({"prompt": [[5] * 80_000] * 2, "return_token_ids": True, "n": 128}, 2 * 128 * 80_000),
        (TOP_20 | {"n": 16, "max_tokens": 60_000}, 16 * 60_000 * 21),
    ],
    ids=["echo", "prompt_logprobs", "ids", "chat"],
)
def test_too_large_a_reply_is_refused_before_it_runs(server, body, entries):
    response = server.post(body)
    assert (response.status_code, server.started) == (400, [])
    assert f"{entries:,} logprobs" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [[5] * 4096] * 128, "echo": True, "logprobs": 10, "max_tokens": 1},
        {"prompt": [[5] * 2048] * 32, "n": 16, "logprobs": 1, "max_tokens": 16_384},
    ],
    ids=["lm-eval", "rollouts"],
)
def test_large_evaluations_and_rollouts_are_admitted(server, fields):
    request = completions.CompletionRequest(**fields, return_token_ids=True)
    generations, _ = asyncio.run(server.model.prepare(request))
    assert {each.requests[0].max_tokens for each in generations} == {fields["max_tokens"]}


def test_a_chat_with_no_max_tokens_gets_as_many_as_its_reply_can_hold(server):
    request = chat.ChatRequest(**TOP_20, n=16)
    [generation], _ = asyncio.run(server.model.prepare(request))
    assert generation.requests[0].max_tokens == jobs.MAX_REPLY_ENTRIES // (16 * 21)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [2, 2000], ids=["on the loop", "in a thread"])
def test_a_reply_that_cannot_be_built_ends_its_own_request(
    server, monkeypatch, caplog, stream, length
):
    body = {"prompt": "a", "logprobs": 0, "max_tokens": length, "stream": stream}
    with monkeypatch.context() as patch:
        patch.setattr(completions, "ranked", lambda _: 1 / 0)
        response = server.post(body)
    error = json.loads(events(response)[-1] if stream else response.content)["error"]
    assert (response.status_code, error["type"]) == (200 if stream else 500, "server_error")
    assert server.closed == 1
    assert "ZeroDivisionError" in caplog.text
    assert b'"finish_reason":"length"' in server.post(body).content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("depth", "status"), [(64, 200), (501, 400)])
def test_nesting_is_limited_in_any_encoding(server, encoding, depth, status):
    """One byte of U+2200 is a quote's in UTF-16, and both of U+5B5B are brackets'."""
    nested = "[" * (depth - 1) + "]" * (depth - 1)
    text = f'{{"prompt": "\u2200 {chr(0x5B5B) * 40}", "y": "\\\\", "x": {nested}}}'
    response = server.post({}, content=text.encode(encoding))
    assert response.status_code == status
    assert status == 200 or "501 levels" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (json.dumps({"prompt": "a", "x": [[]] * 300_000}), "300,004 arrays, objects and keys"),
        (json.dumps(dict.fromkeys(range(300_000), ":")), "300,001 arrays, objects and keys"),
        (json.dumps({"prompt": "a"} | dict.fromkeys(range(1000))), "1,001 fields"),
        (b'{"prompt": "caf\xe9"}', "not valid utf-8"),
        (f'{{"prompt": "a", "seed": {"1" * 5000}}}', "too many digits"),
        (json.dumps({"prompt": [5] * 9000, "n": "many"}), "n: Input should be"),
    ],
    ids=range(6),
)
def test_a_body_that_cannot_be_read_is_refused_with_the_cause(server, content, said):
    response = server.post({}, content=content)
    assert response.status_code == 400
    assert said in response.json()["error"]["message"]
