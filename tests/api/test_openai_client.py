"""A real server, driven by the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import httpx
import openai
import pytest
import transformers
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from serve import SamplingParams
from serve.api.openai.chat import ChatRequest
from tests.api.tools import TOOLS
from tests.checkpoints import EOS, VOCAB_SIZE, load_oracle, oracle_logprobs, random_prompt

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
    assert server.client.models.retrieve(server.model).max_model_len == 400  # of a context of 512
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
    usages += [complete(server, prompt=prompt, extra_body={"cache_salt": s}).usage for s in "aba"]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32, 0, 0, 32]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_as_transformers_does(server, tiny, max_tokens):
    prompts, oracle = [[1, 5, 9], [1, 7], [4]], load_oracle(tiny)
    fields = {"echo": True, "logprobs": 1, "logit_bias": {EOS: 100}}
    reply = complete(server, prompt=prompts, max_tokens=max_tokens, **fields)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        tokens, scores = prompt + [EOS] * max_tokens, choice.logprobs
        rows = oracle_logprobs(oracle, tokens)[:-1]
        expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=True)]
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(expected, abs=1e-2)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx(rows.amax(dim=1).tolist(), abs=1e-2)
        assert len(scores.tokens) == len(scores.text_offset) == len(tokens)
        assert choice.to_dict()["prompt_logprobs"] is None


def test_echo_streams_the_prompt_first_with_offsets_into_the_text(server):
    fields = {"prompt": "Hello 访 fox", "echo": True, "logprobs": 0, "n": 2, "seed": 3}
    chunks = [chunk.choices[0] for chunk in complete(server, **fields, stream=True)]
    for choice in complete(server, **fields).choices:
        parts, scores = [part for part in chunks if part.index == choice.index], choice.logprobs
        assert "".join(part.text for part in parts) == choice.text
        assert [x for part in parts for x in part.logprobs.token_logprobs] == scores.token_logprobs
        assert choice.text.startswith(fields["prompt"])
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith(("<s>", "</s>", "bytes:")) or choice.text.startswith(
                token, offset
            )


def test_a_long_echo_has_the_python_apis_logprobs_in_every_choice(server, llm):
    prompt = random_prompt(150)
    [result] = llm.generate(prompt, SamplingParams(prompt_logprobs=3, max_tokens=1))
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    expected = [None, *(entry[token].logprob for token, entry in pairs)]
    fields = {"prompt": result.prompt_token_ids, "echo": True, "logprobs": 3, "n": 2, "seed": 1}
    fields |= {"max_tokens": 70, "extra_body": {"ignore_eos": True}}
    chunks = [chunk.choices[0] for chunk in complete(server, **fields, stream=True)]
    for choice in complete(server, **fields).choices:
        assert choice.logprobs.token_logprobs[:150] == expected
        parts = [part.logprobs.to_dict() for part in chunks if part.index == choice.index]
        for name, column in choice.logprobs.to_dict().items():
            assert len(column) == 220
            assert [item for part in parts for item in part[name]] == column


def test_token_ids_and_prompt_logprobs_are_returned_on_request(server, llm):
    extra = {"return_token_ids": True, "prompt_logprobs": 1}
    params = SamplingParams(temperature=0, max_tokens=9, prompt_logprobs=1)
    [result] = llm.chat(MESSAGES, params)
    fields = {"temperature": 0, "max_tokens": 9, "extra_body": extra}
    whole, chunks = chat(server, **fields), list(chat(server, **fields, stream=True))
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == result.prompt_token_ids
    streamed = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    assert whole.choices[0].token_ids == streamed == result.outputs[0].token_ids
    last = result.prompt_token_ids[-1]
    assert (
        whole.prompt_logprobs[-1][str(last)]["logprob"] == result.prompt_logprobs[-1][last].logprob
    )


def test_the_bytes_of_chat_tokens_join_into_the_content(server):
    extra = {"structured_outputs": {"choice": ["访问🌶"]}}
    [choice] = chat(server, logprobs=True, extra_body=extra).choices
    joined = b"".join(bytes(token.bytes) for token in choice.logprobs.content[:-1])
    assert joined.decode() == choice.message.content == "访问🌶"


def test_every_alternative_has_a_key_of_its_own(server):
    """The tiny model's likeliest tokens are often parts of characters."""
    fields = {"logprobs": 20, "temperature": 0, "max_tokens": 9, "extra_body": {"min_tokens": 9}}
    scores = complete(server, **fields).choices[0].logprobs
    assert [len(top) for top in scores.top_logprobs] == [20] * 9
    assert [top[t] for t, top in zip(scores.tokens, scores.top_logprobs, strict=True)] == (
        scores.token_logprobs
    )
    assert sum(key.startswith("bytes:\\x") for key in scores.top_logprobs[0]) > 1


def test_what_was_not_asked_for_is_null_as_in_vllm(server):
    [choice], reply = complete(server).choices, chat(server, max_tokens=1)
    for each in choice, reply:
        assert each.prompt_logprobs is each.prompt_token_ids is None
    assert choice.token_ids is reply.choices[0].token_ids is None


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "[7]"'},
        {"json_schema": {"const": [7]}},
        {"response_format": {"type": "json_object", "schema": {"const": [7]}}},
        {"response_format": {"type": "json_schema", "schema": {"const": [7]}}},
    ],
)
def test_llama_cpps_constraints_are_enforced(server, fields):
    assert json.loads(chat(server, extra_body=fields).choices[0].message.content) == [7]


def test_hints_change_nothing(server):
    hints = {"store": True, "verbosity": "low", "stream_options": {"include_obfuscation": True}}
    plain, hinted = (chat(server, seed=1, max_tokens=9, extra_body=each) for each in ({}, hints))
    assert hinted.choices == plain.choices


@pytest.mark.parametrize(("limit", "kept"), [(5, 5), (-1, 397)])
def test_truncation_keeps_the_end_of_the_prompt(server, limit, kept):
    prompt = random_prompt(600)["prompt_token_ids"]
    extra = {"truncate_prompt_tokens": limit, "return_token_ids": True}
    [choice] = complete(server, prompt=prompt, max_tokens=3, extra_body=extra).choices
    assert choice.prompt_token_ids == prompt[-kept:]


def test_usage_can_run_with_the_stream(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"return_token_ids": True}
    *chunks, last = complete(server, stream=True, stream_options=options, extra_body=extra)
    counts = accumulate(len(chunk.choices[0].token_ids) for chunk in chunks)
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(counts)
    assert last.usage == chunks[-1].usage


def test_a_tiny_temperature_or_top_p_is_greedy(server):
    cases = [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 1e-9}]
    assert len({complete(server, **case).choices[0].text for case in cases}) == 1


def test_null_is_absent_in_every_optional_field(server):
    given = {
        "messages": [MESSAGES[0] | {"name": None, "tool_calls": None}],
        "seed": 4,
        "max_tokens": 9,
    }
    nulls = dict.fromkeys([*CompletionCreateParamsBase.__annotations__, *ChatRequest.model_fields])
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=nulls | given).json()
    assert reply["choices"] == chat(server, seed=4, max_tokens=9).to_dict()["choices"]


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "a"},
        {"grammar": "a", "json_schema": {}},
        {"modalities": ["audio"]},
        {"functions": [{"name": "f"}]},
        {"guided_json": {}},
        {"echo": True},
        {"documents": [{"text": "a"}]},
        {"top_logprobs": 21, "logprobs": True},
        {"priority": 2**63},
        {"truncate_prompt_tokens": 0},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
        {"structured_outputs": {"structural_tag": "a"}},
        {"chat_template_kwargs": {"chat_template": "a"}},
        {"continue_final_message": True, "add_generation_prompt": True},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "other"}}, "tools": TOOLS},
        {"tools": TOOLS * 2},
        {"tools": [{"type": "custom", "custom": {"name": "a"}}]},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]},
        {"messages": [{"role": "assistant", "audio": {"id": "a"}}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, fields):
    response = httpx.post(f"{server.url}/v1/chat/completions", json={"messages": MESSAGES} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


def test_tokenize_and_detokenize_agree_with_transformers(server, tiny):
    def post(route, **body):
        return httpx.post(f"{server.url}/{route}", json=body).json()

    oracle, text = transformers.AutoTokenizer.from_pretrained(tiny), "Hello 🌶"
    ids = oracle.encode(text)
    assert post("tokenize", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 400,
        "tokens": ids,
        "token_strs": oracle.convert_ids_to_tokens(ids),
    }
    assert post("tokenize", prompt=text, add_special_tokens=False)["tokens"] == ids[1:]
    chat_ids = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert post("tokenize", messages=MESSAGES)["tokens"] == chat_ids
    assert post("detokenize", tokens=ids) == {"prompt": oracle.decode(ids)}
    assert post("detokenize", tokens=[-1])["error"]["param"] == "tokens"
    assert post("tokenize")["error"]["param"] == "prompt"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("length", "max_tokens", "said"),
    [(513, 1, "513 .* 512"), (300, 213, "513 .* 512"), (390, 11, "401 .* 400")],
)
def test_a_request_that_cannot_fit_is_refused_with_both_numbers(
    server, stream, length, max_tokens, said
):
    with pytest.raises(openai.BadRequestError, match=said) as caught:
        complete(server, prompt=[5] * length, max_tokens=max_tokens, stream=stream)
    assert caught.value.code == "context_length_exceeded"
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
    said = httpx.get(f"{server.url}/v1/nothing").json()["error"]["message"]
    for path, methods in httpx.get(f"{server.url}/openapi.json").json()["paths"].items():
        assert all(f"{method.upper()} {path}" in said for method in methods)
    assert "POST /v1/messages," in said
