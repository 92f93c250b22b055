"""Agents' requests with random damage, and random output. None may be the server's fault."""

import copy
import json
import random

import pytest

from tests.api.agent_requests import CLAUDE_CODE, CODEX
from tests.api.scripted import call, valid_events

JUNK = [None, True, 0, -1, 2**70, 0.5, float("nan"), "", "a", "\ud800", "\0", "{", "~" * 3000]
JUNK += [[], [[]], [None], ["a"], [{}], {}, {"type": []}, {"type": "\ud800"}, {"\ud800": 1e999}]
OUTPUT = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n", "a🌶", "{", '"', "\\", "}"]
OUTPUT += [call("run", cmd="\ud800"), call("patch", input=1), call("gone"), call("patch")]
OUTPUT += ['<tool_call>{"name": "run", "arguments": ', '{"a": 1e999}}', "[1]}"]
# Each new grammar would start a compiler, and grammars have tests of their own.
LOOSE_TOOLS = [{k: v for k, v in tool.items() if k != "format"} for tool in CODEX["tools"]]
SHARED = {"seed": 1, "temperature": 1, "top_p": 1, "cache_salt": "a", "model": "m", "stop": ["z"]}
REQUESTS = {
    "/v1/responses": CODEX
    | {"tools": LOOSE_TOOLS, "store": True, "metadata": {"a": "b"}, "max_output_tokens": 99}
    | {"previous_response_id": None, "reasoning": {"effort": "low"}},
    "/v1/messages": CLAUDE_CODE
    | {"stop_sequences": ["y"], "tool_choice": {"type": "auto", "name": "run"}}
    | {"thinking": {"type": "enabled", "budget_tokens": 9}},
    "/v1/messages/count_tokens": CLAUDE_CODE,
}


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def damaged(body, rng):
    body = copy.deepcopy(body)
    for _ in range(rng.randrange(3)):
        (parent, key), (other, other_key) = rng.sample(list(places(body)), 2)
        parent[key] = copy.deepcopy(rng.choice([*rng.sample(JUNK, 3), other[other_key]]))
        if rng.random() < 0.2:
            del parent[key]
    return body


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("count", [50, pytest.param(1000, marks=pytest.mark.large)])
def test_any_request_gets_a_valid_reply_or_a_4xx(scripted, path, count):
    rng, statuses = random.Random(count), set()
    for _ in range(count):
        scripted.says("".join(rng.choices(OUTPUT, k=rng.randrange(5))))
        body = damaged(REQUESTS[path] | SHARED | {"stream": rng.random() < 0.5}, rng)
        response = scripted.post(path, body)
        statuses.add(response.status_code)
        assert response.status_code in (200, 400, 404), body
        if response.headers["content-type"].startswith("text/event-stream"):
            last = valid_events(response)[-1]["type"]
            assert last in ("response.completed", "response.incomplete", "message_stop"), body
        else:
            reply = json.loads(response.content, parse_constant=pytest.fail)
            assert bool(reply.get("error")) == response.is_error
    assert statuses >= {200, 400}
