"""Chat, Responses and Messages on one real server, through the official clients' stream helpers."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

import anthropic
import openai
import pydantic
import pytest

from tests.api.agent_requests import CLAUDE_CODE, CODEX
from tests.api.scripted import valid_events
from tests.api.tools import FIND, NOW

BLOCK = 16


@dataclass
class Turn:
    thought: str
    text: str
    calls: list
    prompt_tokens: int
    output_tokens: int
    seed: int
    fingerprint: str
    cached_tokens: int = field(compare=False)


class Agent:
    """Keeps a history, and answers each call. `ask` makes one request."""

    def __init__(self, server, **extra):
        self.server, self.extra = server, extra
        self.history = [{"role": "user", "content": "Hello"}]


class ChatAgent(Agent):
    def ask(self, must_call, **extra):
        with self.server.client.chat.completions.stream(
            model=self.server.model,
            messages=[{"role": "system", "content": "Be brief."}, *self.history],
            tools=[{"type": "function", "function": tool} for tool in (FIND, NOW)],
            tool_choice={"type": "function", "function": {"name": "find"}} if must_call else "auto",
            max_tokens=200 if must_call else 30,
            reasoning_effort="high",
            stream_options={"include_usage": True},
            extra_body=self.extra | extra,
        ) as stream:
            stream.until_done()  # which would raise at the length limit if it parsed the reply
            reply = stream.current_completion_snapshot
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        results = [{"role": "tool", "tool_call_id": c.id, "content": "Found"} for c in calls]
        self.history += [message, *results]
        return Turn(
            getattr(message, "reasoning", ""),
            message.content or "",
            [(c.function.name, json.loads(c.function.arguments)) for c in calls],
            *(usage.prompt_tokens, usage.completion_tokens, reply.seed, reply.system_fingerprint),
            usage.prompt_tokens_details.cached_tokens,
        )


class ResponsesAgent(Agent):
    previous = None

    def ask(self, must_call, **extra):
        with self.server.client.responses.stream(
            model=self.server.model,
            instructions="Be brief.",
            input=self.history,
            previous_response_id=self.previous,
            tools=[{"type": "function"} | tool for tool in (FIND, NOW)],
            tool_choice={"type": "function", "name": "find"} if must_call else "auto",
            max_output_tokens=200 if must_call else 30,
            reasoning={"effort": "high"},
            extra_body=self.extra | extra,
        ) as stream:
            reply = list(stream)[-1].response
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        result = {"type": "function_call_output", "output": "Found"}
        self.previous, self.history = reply.id, [result | {"call_id": c.call_id} for c in calls]
        return Turn(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(c.name, json.loads(c.arguments)) for c in calls],
            *(usage.input_tokens, usage.output_tokens, reply.seed, reply.system_fingerprint),
            usage.input_tokens_details.cached_tokens,
        )


class MessagesAgent(Agent):
    def ask(self, must_call, **extra):
        find = {"name": "find", "description": FIND["description"]}
        with self.server.anthropic.messages.stream(
            model=self.server.model,
            system="Be brief.",
            messages=self.history,
            tools=[find | {"input_schema": FIND["parameters"]}, NOW],
            tool_choice={"type": "tool", "name": "find"} if must_call else {"type": "auto"},
            max_tokens=200 if must_call else 30,
            output_config={"effort": "high"},
            thinking={"type": "enabled", "budget_tokens": self.extra["thinking_token_budget"]},
            extra_body=self.extra | {"thinking_token_budget": None} | extra,
        ) as stream:
            reply = stream.get_final_message()
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Found"} for c in calls]
        self.history += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(c.name, c.input) for c in calls],
            usage.input_tokens + usage.cache_read_input_tokens,
            *(usage.output_tokens, reply.seed, reply.system_fingerprint),
            usage.cache_read_input_tokens,
        )


AGENTS = ChatAgent, ResponsesAgent, MessagesAgent


@pytest.fixture
def server(agent_server):
    return agent_server


def test_ten_turns_are_the_same_through_each_api_and_come_from_the_cache(server):
    loops = []
    for kind in AGENTS:
        agent = kind(server, thinking_token_budget=5, seed=3, cache_salt=kind.__name__)
        turns = [agent.ask(must_call=index < 10) for index in range(11)]
        assert turns[0].cached_tokens == 0
        for before, turn in pairwise(turns):
            assert turn.cached_tokens >= before.prompt_tokens // BLOCK * BLOCK
        loops.append(turns)
    assert loops[0] == loops[1] == loops[2]
    assert all(turn.thought and len(turn.calls) == 1 for turn in loops[0][:10])
    assert loops[0][-1].text


@pytest.mark.parametrize("kind", AGENTS)
def test_a_replys_seed_gives_it_again(server, kind):
    def ask(**extra):
        return kind(server, thinking_token_budget=5).ask(must_call=False, **extra)

    first, second = ask(), ask()
    assert first.fingerprint == second.fingerprint is not None
    assert (first.thought, first.text) != (second.thought, second.text)
    assert ask(seed=first.seed) == first


def test_prompts_with_no_seed_get_one_each(server):
    def complete(prompt, **fields):
        body = {"prompt": prompt, "n": 2, "min_tokens": 16, "return_token_ids": True}
        return server.post(json=body | fields).json()

    reply = complete(["Hi", "Hi"])
    samples = [choice["token_ids"] for choice in reply["choices"]]
    assert (reply["seed"], len(set(map(tuple, samples)))) == (None, 4)
    again = complete("Hi", seed=reply["choices"][3]["seed"])
    assert [choice["token_ids"] for choice in again["choices"]] == samples[2:]


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/responses", CODEX), ("/v1/messages", CLAUDE_CODE)]
)
def test_coding_agents_get_valid_streams_and_count_in_the_metrics(server, path, body):
    before = server.metric("generation_tokens_total")
    last = valid_events(server.post(path, json=body | {"max_tokens": 40, "seed": 1}))[-2:]
    usage = last[0].get("usage") or last[1]["response"]["usage"]
    assert server.metric("generation_tokens_total") - before == usage["output_tokens"] > 0


class Count(pydantic.BaseModel):
    even: bool


def test_both_clients_parse_structured_output(server):
    asked = {"model": server.model, "extra_body": {"seed": 1, "thinking_token_budget": 3}}
    response = server.client.responses.parse(input="Hi", text_format=Count, **asked)
    messages = [{"role": "user", "content": "Hi"}]
    message = server.anthropic.messages.parse(
        messages=messages, max_tokens=999, output_format=Count, **asked
    )
    assert isinstance(response.output_parsed, Count)
    assert isinstance(message.parsed_output, Count)


@pytest.mark.parametrize("parallel", [False, True])
def test_any_tool_means_one_call_or_more(server, parallel):
    counts = set()
    for seed in range(6):
        message = server.anthropic.messages.create(
            model=server.model,
            messages=[{"role": "user", "content": "Hi"}],
            tools=[NOW],
            tool_choice={"type": "any", "disable_parallel_tool_use": not parallel},
            max_tokens=999,
            extra_body={"seed": seed, "thinking_token_budget": 3},
        )
        counts.add(sum(block.type == "tool_use" for block in message.content))
    assert (min(counts) >= 1, max(counts) > 1) == (True, parallel)


@pytest.mark.parametrize("length", [5000, 50_000], ids=["counted", "too long to count"])
def test_each_client_can_tell_that_a_prompt_is_too_long(server, length):
    asked = {"model": server.model, "messages": [{"role": "user", "content": "~" * length}]}
    for create in (
        lambda: server.client.chat.completions.create(**asked),
        lambda: server.client.responses.create(model=server.model, input=asked["messages"]),
    ):
        with pytest.raises(
            openai.BadRequestError, match="maximum context length is 4096"
        ) as caught:
            create()
        assert caught.value.code == "context_length_exceeded"
        assert caught.value.code in caught.value.body["message"]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        server.anthropic.messages.create(**asked, max_tokens=9)
