"""Tool calls and structured output from a real server, through the official client's helpers."""

import asyncio
import json
import re
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from tests.api.tools import TOOLS

MESSAGES = [{"role": "user", "content": "Hello"}]
THINK, END_THINK = 331, 332
# A random model would otherwise think for as long as it may.
BRIEF = {"seed": 0, "max_tokens": 300, "logit_bias": {THINK: -100, END_THINK: 3}}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


class Home(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


@pytest.fixture
def server(agent_server):
    return agent_server


def ask(server, **fields):
    return {"model": server.model, "messages": MESSAGES} | BRIEF | fields


def test_parse_gives_a_pydantic_model_after_a_thought(server):
    thought = {"logit_bias": {END_THINK: -100}, "thinking_token_budget": 9}
    request = ask(server, response_format=Home, reasoning_effort="high", extra_body=thought)
    message = server.client.chat.completions.parse(**request).choices[0].message
    assert message.parsed == Home.model_validate_json(message.content)
    assert message.reasoning == message.reasoning_content != ""


def test_the_async_client_parses_whole_and_streamed_alike(server):
    async def both():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            request = ask(server, response_format=Home, n=3)
            async with client.chat.completions.stream(**request) as stream:
                return await asyncio.gather(
                    client.chat.completions.parse(**request), stream.get_final_completion()
                )

    whole, streamed = ([c.message.parsed for c in reply.choices] for reply in asyncio.run(both()))
    assert whole == streamed
    assert all(isinstance(home, Home) for home in whole)


def test_streamed_choices_open_in_order_before_any_speaks(server):
    chunks = server.client.chat.completions.create(**ask(server, n=3), stream=True)
    deltas = [
        (each.index, each.delta.role, each.delta.content) for c in chunks for each in c.choices
    ]
    assert deltas[:3] == [(index, "assistant", None) for index in range(3)]
    assert not any(role for _, role, _ in deltas[3:])


def test_a_streamed_tool_call_goes_round(server):
    tools = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Home)]
    named = {"type": "function", "function": {"name": "Pet"}}
    with server.client.chat.completions.stream(**ask(server, tools=tools, tool_choice=named)) as s:
        pieces = [e for e in s if e.type == "tool_calls.function.arguments.delta"]
        [choice] = s.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Pet)
    assert len(pieces) > 2

    messages = [
        *MESSAGES,
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Fed"},
    ]
    request = ask(server, messages=messages, tools=tools, max_tokens=4, stream=True)
    first, *_ = server.client.chat.completions.create(
        **request, extra_body={"return_token_ids": True}
    )
    prompt = httpx.post(f"{server.url}/detokenize", json={"tokens": first.prompt_token_ids})
    written = json.dumps({"name": "Pet", "arguments": json.loads(call.function.arguments)})
    assert f"<tool_call>{written}</tool_call>\ntool:Fed" in prompt.json()["prompt"]


def test_content_may_be_strings_and_thinking_parts(scripted):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    messages = [
        {"role": "user", "content": ["a", "b"]},
        {"role": "assistant", "content": [thought, {"type": "text", "text": "c"}]},
    ]
    scripted.post("/v1/chat/completions", {"messages": messages}).raise_for_status()
    assert scripted.prompt == "user:a\nb\nassistant:<think>Hm</think>c\nassistant:"


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("regex", '[ab]{3}\n"'), ("lark", 'start: /[ab]{3}/ LF "\\""\n%import common.LF')],
)
def test_a_custom_tools_input_follows_its_grammar(server, syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    response = server.client.responses.create(
        model=server.model,
        input="Hello",
        tools=[{"type": "custom", "name": "write", "format": grammar}],
        tool_choice={"type": "custom", "name": "write"},
        extra_body=BRIEF,
    )
    assert re.fullmatch('[ab]{3}\n"', response.output[-1].input)


def test_required_calls_may_be_several(server):
    request = ask(server, tools=TOOLS, tool_choice="required", n=8)
    for parallel in (True, False):
        reply = server.client.chat.completions.create(**request, parallel_tool_calls=parallel)
        counts = {len(choice.message.tool_calls) for choice in reply.choices}
        assert min(counts) >= 1
        assert (max(counts) > 1) == parallel


def test_logprobs_under_a_grammar_are_strict_json(server):
    body = {"prompt": "a", "logprobs": 5, "top_k": 1, "structured_outputs": {"regex": "b{4}"}}
    response = httpx.post(f"{server.url}/v1/completions", json=body)
    [choice] = json.loads(response.text, parse_constant=pytest.fail)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"][-1]) == ("bbbb", "</s>")


def test_a_bad_grammar_is_a_400_and_a_neighbours_stream_goes_on(server):
    create = server.client.completions.create
    fields = {"model": server.model, "prompt": "a", "seed": 1, "max_tokens": 400}
    fields["extra_body"] = {"structured_outputs": {"regex": "[a-z]{300}"}}
    neighbour = create(**fields, stream=True)
    text = next(neighbour).choices[0].text
    for bad in ({"json": {"type": "nope"}}, {"json": {"$ref": "#/gone"}}, {"regex": "("}):
        with pytest.raises(openai.BadRequestError, match="cannot be used"):
            create(**fields | {"extra_body": {"structured_outputs": bad}}, stream=True)
    assert text + "".join(c.choices[0].text for c in neighbour) == create(**fields).choices[0].text
