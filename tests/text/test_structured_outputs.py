"""Constrained output from a random model, judged by jsonschema and re."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import psutil
import pytest
from llguidance import LLTokenizer

from serve import LLM, SamplingParams, StructuredOutputsParams
from serve.config import Config
from serve.engine.requests import Capacity
from serve.errors import OverloadedError, RequestError
from serve.models.description import describe_model
from serve.text import frontend as frontend_module
from serve.text import grammar_compiler
from serve.text.frontend import Frontend
from serve.text.grammar import Grammars, read_vocabulary
from serve.text.tokenizer import Tokenizer
from tests.checkpoints import EOS, VOCAB_SIZE, answer


def record(**properties):
    shape = {"type": "object", "additionalProperties": False, "required": list(properties)}
    return shape | {"properties": properties}


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = record(kids={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2})
SCHEMAS = [
    record(name=TEXT, age=INTEGER | {"minimum": 0, "maximum": 120}),
    record(a=record(b=record(c={"type": "boolean"})), d={"type": "null"}),
    record(**{'访问 "🌶"': TEXT | {"maxLength": 3}}),
    record(kind={"const": None}, tag={"enum": ["x", 1, [2], {"y": 3}]}),
    {"type": "object", "properties": {"a": TEXT, "b": INTEGER}, "additionalProperties": False},
    {"type": "object", "additionalProperties": INTEGER},
    {"type": "object"},
    {"type": "array", "items": INTEGER | {"multipleOf": 7}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [TEXT, INTEGER], "items": False, "minItems": 2},
    {"type": "array", "items": record(x={"type": ["number", "null"]}), "minItems": 1},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25},
    INTEGER | {"minimum": -300, "maximum": -7},
    TEXT | {"minLength": 4, "maxLength": 6},
    TEXT | {"pattern": "^[A-Z]{2}-[0-9]{3}$"},
    TEXT | {"format": "uuid"},
    TEXT | {"format": "ipv4"},
    {"anyOf": [record(cat=TEXT), record(dog=INTEGER)]},
    {"oneOf": [TEXT, INTEGER]},
    {"allOf": [INTEGER | {"minimum": 5}, {"maximum": 50}]},
    {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def generate(llm, wanted, **params):
    params = SamplingParams(
        **{"seed": 0, "max_tokens": 150} | params,
        structured_outputs=StructuredOutputsParams(**wanted),
    )
    return llm.generate("Hello", params, use_tqdm=False)[0].outputs


def test_two_hundred_samples_over_varied_schemas_all_validate(llm, tokenizer):
    closers = dict.fromkeys([EOS, *(tokenizer.encode(c, False)[0] for c in '"]}')], 3)
    finished = 0
    for schema in SCHEMAS:
        for out in generate(llm, {"json": schema}, n=10, logit_bias=closers):
            assert out.finish_reason == "stop" or len(out.token_ids) == 150
            if out.finish_reason == "stop":
                checker = jsonschema.FormatChecker()
                jsonschema.validate(json.loads(out.text), schema, format_checker=checker)
                finished += 1
    assert finished >= 180


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"[a-c]{3}/[0-9]+é"}, r"[a-c]{3}/[0-9]+é"),
        ({"choice": ["yes", "yes no", '🌶"\n', ""]}, 'yes|yes no|🌶"\n|'),
        ({"grammar": 'root ::= ("ab" | "c") [0-9]'}, "(ab|c)[0-9]"),
        ({"grammar": r'root ::= "\u00e9\u0022\U0001F336" [\u03b1-\u03c9]'}, 'é"🌶[\u03b1-\u03c9]'),
        ({"grammar": r'root ::= "\[\\u0041\]" [\[\]\u005e]'}, r"\[\\u0041\][\[\]^]"),
        ({"grammar": 'start: "(" N ("+" N)? ")"\nN: /[1-3]/'}, r"\([1-3](\+[1-3])?\)"),
    ],
)
def test_regexes_choices_and_grammars_are_followed(llm, wanted, pattern):
    outputs = generate(llm, wanted, n=8)
    assert all(re.fullmatch(pattern, out.text) for out in outputs)
    assert len({out.text for out in outputs}) > 1


def test_a_model_that_loves_white_space_still_finishes(llm, tokenizer):
    spaces = {tokenizer.encode(c, False)[0]: 100 for c in " \n\t\r"}
    [out] = generate(llm, {"json": record(a={"const": 1})}, logit_bias=spaces, max_tokens=400)
    assert (json.loads(out.text), out.finish_reason) == ({"a": 1}, "stop")


def test_a_stop_token_is_allowed_only_once_the_text_is_complete(llm):
    [out] = generate(llm, {"regex": "a{5}"}, stop_token_ids=[0], logit_bias={0: 100})
    assert (out.text, out.stop_reason) == ("aaaaa", 0)


def test_a_constrained_chat_is_the_same_alone_and_among_others(llm):
    wanted = StructuredOutputsParams(json=SCHEMAS[0])
    params = SamplingParams(seed=1, max_tokens=40, logprobs=0, structured_outputs=wanted)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "JSON:"}]
    [alone] = llm.chat(chat, params, continue_final_message=True)
    crowd = llm.chat([chat] * 3, [SamplingParams(), params, params], continue_final_message=True)
    assert alone.prompt.endswith("JSON:")
    assert answer(alone) == answer(crowd[1]) == answer(crowd[2])


def chain(length):
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(length))
    return f'start: r0\n{rules}r{length}: "b"'


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({"json": {"type": "nope"}}, "nope"),
        ({"json": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json": {"$ref": "#"}}, "no text satisfies"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": "{"}, "cannot be used"),
        ({"json": "[]"}, "cannot be used"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": chain(20_000)}, "too deeply nested"),  # it overflows llguidance's stack
        ({"choice": []}, "list of strings"),
        ({"choice": "yes"}, "list of strings"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({}, "exactly one"),
    ],
    ids=range(15),
)
def test_a_bad_grammar_is_refused_with_its_cause(llm, wanted, said):
    with pytest.raises(RequestError, match=said):
        generate(llm, wanted)


@pytest.mark.parametrize("name", ["ignore_eos", "min_tokens"])
def test_options_that_fight_the_grammars_end_are_refused(llm, name):
    with pytest.raises(RequestError, match=name):
        generate(llm, {"regex": "a"}, **{name: 1})


@pytest.fixture
def frontend(tiny, tokenizer):
    config = Config(str(tiny))
    frontend = Frontend(config, describe_model(config), tokenizer, Capacity(32, 16, 4, 64))
    yield frontend
    frontend.close()


def admit(frontend, **wanted):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**wanted))
    return frontend.prepare("Hello", params).requests[0]


def test_a_costly_grammar_is_stopped_and_no_process_is_left(frontend, monkeypatch):
    before = set(psutil.Process().children())
    monkeypatch.setattr(grammar_compiler, "CPU_SECONDS", 0.1)
    with pytest.raises(RequestError, match=r"over 0\.1 seconds"):
        admit(frontend, json={"enum": [f"{i}{i}" for i in range(300_000)]})
    assert admit(frontend, regex="a").grammar
    frontend.close()
    assert set(psutil.Process().children()) <= before


def test_many_schemas_wait_for_a_few_processes_while_plain_requests_pass(
    tiny, tokenizer, monkeypatch
):
    monkeypatch.setattr(frontend_module, "MAX_QUEUED_GRAMMARS", 100)
    config = Config(str(tiny), max_num_seqs=4)
    frontend = Frontend(config, describe_model(config), tokenizer, Capacity(32, 16, 4, 64))
    processes, go_on, run = set(), threading.Event(), grammar_compiler._TrialProcess.run

    def held(process, grammar):
        processes.add(process)
        assert go_on.wait(60)
        return run(process, grammar)

    def prepare(schema=None):
        params = SamplingParams(structured_outputs=schema and StructuredOutputsParams(json=schema))
        return asyncio.ensure_future(frontend.prepare_async(["Hello"], params))

    async def scenario():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        waiting = [prepare({"const": number}) for number in [*range(100), 0]]
        with pytest.raises(OverloadedError, match="100 schemas"):
            await prepare({"const": 100})
        assert not (await prepare())[0].requests[0].grammar
        assert not any(each.done() for each in waiting)
        waiting.pop().cancel()  # it shares the first one's compilation
        go_on.set()
        return await asyncio.gather(*waiting)

    monkeypatch.setattr(grammar_compiler._TrialProcess, "run", held)
    prepared = asyncio.run(asyncio.wait_for(scenario(), 60))
    frontend.close()
    assert len({generation.requests[0].grammar for [generation] in prepared}) == 100
    assert len(processes) == 2


def test_a_constraint_resumes_from_any_output_and_fails_with_an_empty_mask(
    frontend, tiny, tokenizer
):
    grammars, request = Grammars(describe_model(Config(str(tiny)))), admit(frontend, regex="ab")
    a, b = (tokenizer.encode(letter, False)[0] for letter in "ab")
    assert int.from_bytes(grammars.constraint(request).allowed([a, b]), "little") == 1 << EOS
    assert not any(grammars.constraint(request).allowed([b]))
    assert not any(grammars.constraint(replace(request, grammar="nonsense")).allowed([]))


def test_end_tokens_may_be_missing_from_tokenizer_json(edited):
    end = {"content": "<|end|>", "special": True}
    folder = edited("tokenizer_config.json", added_tokens_decoder={VOCAB_SIZE: end})
    ends = {"eos_token_id": [VOCAB_SIZE, VOCAB_SIZE + 1]}  # no file has an entry for the second
    (folder / "generation_config.json").write_text(json.dumps(ends))
    assert LLTokenizer(*read_vocabulary(folder, VOCAB_SIZE + 8)).eos_tokens == Tokenizer(
        folder
    ).encode("<|end|>", False)


def test_a_grammar_needs_a_tokenizer(edited):
    folder = edited()
    (folder / "tokenizer.json").unlink()
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
    with pytest.raises(RequestError, match="no tokenizer"):
        LLM(folder).generate({"prompt_token_ids": [5]}, params)
