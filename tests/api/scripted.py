"""The whole app in this process, over a model that writes what the test tells it to."""

import json
from dataclasses import replace
from types import SimpleNamespace

import anthropic
import openai
import pydantic
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from starlette.testclient import TestClient

from serve.api.app import App, AppOptions
from serve.api.connections import ConnectionLimit
from serve.config import Config
from serve.engine.requests import Capacity, Update
from serve.fingerprint import Fingerprint
from serve.models.description import describe_model
from serve.text.frontend import Frontend
from serve.text.tokenizer import Tokenizer
from tests.checkpoints import EOS

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
KEYS = ("first", "second")
EVENT_TYPES = {
    "/v1/responses": pydantic.TypeAdapter(ResponseStreamEvent),
    "/v1/messages": pydantic.TypeAdapter(RawMessageStreamEvent),
}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def sent_events(response):
    """The data of each event, which must be named for its type."""
    assert response.status_code == 200, response.text
    events = []
    for event in response.text.split("\n\n")[:-1]:
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def valid_events(response):
    """The clients themselves build their types without checking them."""
    events = sent_events(response)
    for event in events:
        EVENT_TYPES[response.url.path].validate_python(event)
    return events


class ScriptedServer:
    """Every request is answered with `script`, and then fails with `failure` if that is set."""

    model = "m"

    def __init__(self, folder):
        config = Config(str(folder), chat_template=TEMPLATE)
        description, capacity = describe_model(config), Capacity(128, 16, 4, 64)
        self.frontend = Frontend(config, description, Tokenizer(folder), capacity)
        self.fingerprint = Fingerprint(config, description, capacity, [])
        self.observers = []
        self.restart()

    def restart(self, **options):
        self.options, usual = options, AppOptions([self.model], KEYS, [], 2**18, 8, False, 2**20)
        app = App(replace(usual, **options), ConnectionLimit(1000))
        parts = {"frontend": self.frontend, "fingerprint": self.fingerprint, "tracker": self}
        app.add_model(SimpleNamespace(**parts, adapters=None))
        app.stop_waiting()
        self.http = TestClient(app, base_url="http://127.0.0.1")
        options = {"api_key": KEYS[0], "max_retries": 0, "http_client": self.http}
        self.client = openai.OpenAI(base_url="http://127.0.0.1/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url="http://127.0.0.1", timeout=60, **options)

    def says(self, script, failure=None):
        self.script, self.failure = script, failure

    def post(self, path, body, key=KEYS[0], **headers):
        headers |= {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        return self.http.post(path, content=json.dumps(body), headers=headers)

    async def stream(self, generations):
        [generation] = generations
        [self.request] = generation.requests
        tokenizer = self.frontend.tokenizer
        self.prompt = tokenizer.decode(self.request.prompt)
        tokens = tokenizer.encode(self.script, False) + ([] if self.failure else [EOS])
        limit = self.request.max_tokens
        for count, token in enumerate(tokens[:limit], 1):
            reason = "stop" if token == EOS else "length" if count == limit else None
            generation.apply(Update(self.request.id, [token], reason, 0))
            if generation.finished or generation.output_kind == "delta":
                yield 0, generation.output()
            if generation.finished:
                return
        if self.failure:
            raise self.failure
        generation.apply(Update(self.request.id, [], "length", 0))
        yield 0, generation.output()
