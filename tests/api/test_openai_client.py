"""A real server, driven by the official client."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from serve import SamplingParams
from tests.checkpoints import VOCAB_SIZE, random_prompt

MESSAGES = [{"role": "user", "content": "Hello"}]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def complete(server, **fields):
    return server.client.completions.create(**{"model": server.model, "prompt": "Hello"} | fields)


def chat(server, **fields):
    request = {"model": server.model, "messages": MESSAGES} | fields
    return server.client.chat.completions.create(**request)


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert server.client.models.retrieve(server.model).id == server.model
    assert httpx.get(f"{server.url}/health").status_code == 200


def test_a_completion_is_what_the_python_api_gives(server, llm):
    prompts = ["Hello", "The quick brown"]
    reply = complete(server, prompt=prompts, seed=5, n=2, logprobs=2, max_tokens=20)
    results = llm.generate(
        prompts, SamplingParams(seed=5, n=2, logprobs=2, max_tokens=20, top_k=50)
    )
    outputs = [out for result in results for out in result.outputs]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice, out in zip(reply.choices, outputs, strict=True):
        assert (choice.text, choice.finish_reason) == (out.text, out.finish_reason)
        expected = [e[token].logprob for token, e in zip(out.token_ids, out.logprobs, strict=True)]
        assert choice.logprobs.token_logprobs == expected
    assert reply.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert reply.usage.completion_tokens == sum(len(out.token_ids) for out in outputs)


@pytest.mark.parametrize("stop", [None, ["e", "ab"]])
def test_streamed_completions_equal_whole_ones(server, stop):
    fields = {"seed": 7, "n": 4, "max_tokens": 40, "logprobs": 1, "stop": stop}
    whole = complete(server, **fields)
    *chunks, last = complete(server, **fields, **USAGE)
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [
            o for part in parts for o in part.logprobs.text_offset
        ] == choice.logprobs.text_offset
        reasons = [part.finish_reason for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert len({choice.text for choice in whole.choices}) == 4
    assert (last.choices, last.usage) == ([], whole.usage)
    assert last.usage.prompt_tokens == complete(server).usage.prompt_tokens


def test_streamed_chat_equals_whole_chat(server):
    fields = {"seed": 1, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 3}
    whole = ChatCompletion.model_validate(chat(server, **fields).to_dict())
    *chunks, last = (
        ChatCompletionChunk.model_validate(chunk.to_dict())
        for chunk in chat(server, **fields, **USAGE)
    )
    parts, choice = [chunk.choices[0] for chunk in chunks], whole.choices[0]
    assert parts[0].delta.role == choice.message.role == "assistant"
    assert "".join(part.delta.content or "" for part in parts) == choice.message.content
    assert [t for part in parts for t in part.logprobs.content] == choice.logprobs.content
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {3}
    assert last.usage.completion_tokens == len(choice.logprobs.content)


def test_eight_equal_greedy_requests_at_once_give_equal_texts(server):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: complete(server, temperature=0, max_tokens=90), range(8))
        assert len({reply.choices[0].text for reply in replies}) == 1


def test_a_request_beats_the_models_defaults_even_with_zero(server, llm):
    def served(**extra):
        return complete(server, seed=2, max_tokens=40, extra_body=extra).choices[0].text

    unfiltered = llm.generate("Hello", SamplingParams(seed=2, max_tokens=40))[0].outputs[0].text
    assert served() == served(top_k=50) == served(top_k=None) != served(top_k=0) == unfiltered


def test_usage_counts_cached_tokens(server):
    prompt = random_prompt(40, seed=77)["prompt_token_ids"]
    usages = [complete(server, prompt=prompt).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("length", "max_tokens", "said"),
    [(513, 1, "513 .* 512"), (300, 213, "513 .* 512"), (390, 11, "401 .* 400")],
)
def test_a_request_that_cannot_fit_is_refused_with_both_numbers(
    server, stream, length, max_tokens, said
):
    with pytest.raises(openai.BadRequestError, match=said):
        complete(server, prompt=[5] * length, max_tokens=max_tokens, stream=stream)
    assert complete(server).choices


@pytest.mark.parametrize("token", [VOCAB_SIZE, -1, 2**63])
@pytest.mark.parametrize("field", ["prompt", "stop_token_ids", "logit_bias"])
def test_a_token_id_outside_the_vocabulary_is_refused(server, field, token):
    value = {str(token): 1} if field == "logit_bias" else [token]
    with pytest.raises(openai.BadRequestError) as caught:
        complete(server, extra_body={field: value})
    assert caught.value.param == field


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ('{"prompt": "a", "temperature": NaN}', "temperature"),
        ('{"prompt": "a", "temperature": Infinity}', "temperature"),
        ('{"prompt": "a", "max_tokens": "many"}', "max_tokens"),
        ('{"prompt": "a", "suffix": "b"}', "suffix"),
        ('{"prompt": "\\ud800"}', "prompt"),
        ('{"prompt": "a", "stop": "\\ud800"}', "stop"),
        ('{"prompt": []}', "empty"),
        ("{}", "prompt"),
        ("[]", "JSON object"),
        ("{", "not valid JSON"),
    ],
)
def test_a_bad_body_gets_an_error_in_openais_shape(server, body, said):
    headers = {"Content-Type": "application/json"}
    response = httpx.post(f"{server.url}/v1/completions", content=body, headers=headers)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert said in error["message"]


def test_an_unknown_model_or_route_is_not_found(server):
    with pytest.raises(openai.NotFoundError) as caught:
        chat(server, model="gpt-4")
    assert caught.value.code == "model_not_found"
    assert httpx.get(f"{server.url}/v1/nothing").json()["error"]["message"] == "Not Found"
