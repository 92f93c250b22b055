"""/v1/responses through the official client, with scripted output."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response

from serve.api.responses import store
from serve.errors import EngineError
from tests.api.agent_requests import CODEX
from tests.api.scripted import KEYS, call, valid_events
from tests.api.tools import FIND, NOW

PATH = "/v1/responses"
TOOLS = [{"type": "function"} | tool for tool in (FIND, NOW)]
TURN = f"<think>Hm 🌶</think>One moment.{call('find', id=42)}{call('now')}"


@pytest.fixture
def server(scripted):
    return scripted


def create(server, text="Hi", **fields):
    reply = server.client.responses.create(model="m", input=text, **fields)
    return Response.model_validate(reply.to_dict())


def stream(server, **fields):
    events = valid_events(server.post(PATH, {"input": "Hi", "stream": True} | fields))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def summary(response):
    return [
        (item.type, item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def test_a_turn_is_the_same_items_whole_and_through_the_stream_helper(server):
    server.says(TURN)
    whole = create(server, tools=TOOLS)
    with server.client.responses.stream(model="m", input="Hi", tools=TOOLS) as events:
        streamed = events.get_final_response()
    assert summary(whole) == summary(streamed)
    assert summary(whole) == [
        ("reasoning", "Hm 🌶"),
        ("message", "One moment."),
        ("function_call", "find", {"id": 42}),
        ("function_call", "now", {}),
    ]
    assert whole.usage == streamed.usage
    thought = server.frontend.tokenizer.encode("Hm 🌶", False)
    assert whole.usage.output_tokens_details.reasoning_tokens == len(thought)
    assert len({item.call_id for item in whole.output[2:]}) == 2


def test_a_stream_has_every_event_in_order_and_its_deltas_add_up(server):
    server.says(TURN)
    events = stream(server, tools=TOOLS)

    def item(name, has_part):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind for kind, _ in groupby(e["type"].removeprefix("response.") for e in events)] == [
        *("created", "in_progress"),
        *item("reasoning_text", True),
        *item("output_text", True),
        *item("function_call_arguments", False) * 2,
        "completed",
    ]
    output = events[-1]["response"]["output"]
    assert output == [e["item"] for e in events if e["type"] == "response.output_item.done"]
    for index, each in enumerate(output):
        deltas = [e for e in events if "delta" in e and e["output_index"] == index]
        whole = each.get("arguments") or each["content"][0]["text"]
        assert "".join(e["delta"] for e in deltas) == whole
        assert {e["item_id"] for e in deltas} == {each["id"]}


def test_a_response_that_is_cut_short_is_incomplete(server):
    server.says("A long answer")
    last = stream(server, max_output_tokens=2)[-1]
    for response in create(server, max_output_tokens=2).to_dict(), last["response"]:
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert last["type"] == "response.incomplete"


@pytest.mark.parametrize("text", ["", "Half"])
def test_a_failure_ends_the_stream_as_a_failed_response(server, text):
    server.says(text, EngineError("A worker died."))
    first, *_, last = stream(server)
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["message"] == "A worker died."


def test_a_request_shaped_like_codexs_reaches_the_prompt_in_full(server):
    server.says(call("mcp__notes__read", page=1))
    [item] = stream(server, **CODEX)[-1]["response"]["output"]
    assert (item["type"], item["namespace"], item["name"]) == (
        "function_call",
        "mcp__notes__",
        "read",
    )
    assert server.prompt.startswith("run patch mcp__notes__read system:Be brief.")
    for text in (
        "No network.",
        "Add a line.",
        f"<think>Look first.</think>Looking.{call('run', cmd='ls')}\ntool:a.txt",
        call("patch", input="+a\n") + "\ntool:Bad patch\nassistant:",
    ):
        assert text in server.prompt


def test_a_custom_tool_gets_its_text_as_it_is(server):
    text = '*** Begin\n+a "b"\n*** End'
    server.says(call("patch", input=text))
    events = stream(server, **CODEX)
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    [item] = events[-1]["response"]["output"]
    assert (item["type"], item["input"], "".join(deltas)) == ("custom_tool_call", text, text)


def test_history_reads_the_same_sent_whole_by_reference_or_by_previous_id(server):
    server.says(TURN)
    first = create(server, tools=TOOLS, instructions="Once.")
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "Done"}
        for item in first.output[2:]
    ]
    asked = {"role": "user", "content": "Hi"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = set()
    for items, previous in [
        ([asked, *first.output, *results], None),
        ([asked, *references, *results], None),
        (results, first.id),
    ]:
        create(server, items, tools=TOOLS, previous_response_id=previous)
        prompts.add(server.prompt)
    assert prompts == {f"find now user:Hi\nassistant:{TURN}\ntool:Done\ntool:Done\nassistant:"}


def test_a_response_can_be_retrieved_until_it_is_deleted_and_its_successors_go_on(server):
    responses = server.client.responses
    sent = stream(server, metadata={"a": "b"})[-1]["response"]
    assert responses.retrieve(sent["id"]).to_dict() == sent
    second = create(server, "More", previous_response_id=sent["id"])
    responses.delete(sent["id"])
    for gone in sent["id"], create(server, store=False).id:
        for action in responses.retrieve, responses.delete:
            with pytest.raises(openai.NotFoundError):
                action(gone)
        with pytest.raises(openai.BadRequestError) as caught:
            create(server, previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"
    create(server, "End", previous_response_id=second.id)
    assert server.prompt.startswith("user:Hi\nassistant:Fine.\nuser:More\nassistant:Fine.\n")


def test_a_key_can_neither_reach_nor_push_out_another_keys_responses(server):
    server.restart(response_store_bytes=100_000)
    mine, other = create(server), server.client.with_options(api_key=KEYS[1]).responses
    for action in other.retrieve, other.delete:
        with pytest.raises(openai.NotFoundError):
            action(mine.id)
    reference = {"type": "item_reference", "id": mine.output[0].id}
    for fields in {"input": "Hi", "previous_response_id": mine.id}, {"input": [reference]}:
        with pytest.raises(openai.BadRequestError, match="not among the stored"):
            other.create(model="m", **fields)
    padding = {"pad": "a" * 10_000}
    theirs = [other.create(model="m", input="Hi", metadata=padding).id for _ in range(10)]
    kept = [server.http.get(f"{PATH}/{id_}", headers={"x-api-key": KEYS[1]}) for id_ in theirs]
    assert [each.status_code for each in (kept[0], kept[-1])] == [404, 200]
    assert sum(len(each.content) for each in kept if each.is_success) <= 50_000
    assert server.client.responses.retrieve(mine.id).id == mine.id


def test_a_small_request_cannot_recall_without_bound(server, monkeypatch):
    monkeypatch.setattr(store, "MAX_RECALLED_BYTES", 1000)
    first = create(server, "a" * 1000)
    reference = {"type": "item_reference", "id": first.output[0].id}
    create(server, [reference])
    for fields in {"text": [reference] * 9}, {"previous_response_id": first.id}:
        with pytest.raises(openai.BadRequestError, match="over 1,000 bytes"):
            create(server, **fields)


def test_with_the_store_off_nothing_is_kept_and_the_reply_says_so(server):
    server.restart(response_store_bytes=0)
    response = create(server, store=True)
    assert response.store is False
    with pytest.raises(openai.BadRequestError, match="keeps none"):
        create(server, previous_response_id=response.id)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "'mcp'"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"tool_choice": {"type": "function", "name": "gone"}}, "'gone'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call'"),
        ({"input": []}, "empty"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, said):
    response = server.post(PATH, {"input": "Hi"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, next(iter(fields)))
    assert said in error["message"]
