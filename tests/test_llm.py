import logging
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from serve import LLM, SamplingParams
from tests.checkpoints import (
    BOS,
    EOS,
    VOCAB_SIZE,
    answer,
    load_oracle,
    oracle_logprobs,
    random_prompt,
)

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def complete(llm, prompt="Hello there", **params):
    return llm.generate(prompt, replace(GREEDY, **params), use_tqdm=False)[0].outputs[0]


def test_results_keep_their_order_and_each_prompt_its_parameters(llm, capsys):
    prompts = ["Hello", {"prompt_token_ids": [5, 6]}, {"prompt": "The fox"}]
    results = llm.generate(prompts, [replace(GREEDY, max_tokens=n) for n in (9, 1, 4)])
    assert [len(result.outputs[0].token_ids) for result in results] == [9, 1, 4]
    assert [result.prompt for result in results] == ["Hello", None, "The fox"]
    assert results[0].prompt_token_ids[0] == BOS
    assert results[1].prompt_token_ids == [5, 6]
    assert "3/3" in capsys.readouterr().err


def test_chat_prompts_are_the_templates_tokens_with_one_bos(llm, tiny):
    messages = [{"role": "system", "content": "Be\nbrief"}, {"role": "user", "content": "Hi"}]
    expected = AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        messages, add_generation_prompt=True
    )["input_ids"]
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    results = llm.chat(
        [messages, [{"role": "system", "content": parts}, messages[1]]], use_tqdm=False
    )
    assert [result.prompt_token_ids for result in results] == [expected, expected]
    assert expected.count(BOS) == 1


def test_penalties_and_bias_follow_their_definitions(tiny):
    prompt, oracle = random_prompt(30), load_oracle(tiny)
    bias = {7: 3.0, 9: -100.0}
    out = complete(
        LLM(tiny, kv_cache_dtype="float32"),
        prompt,
        max_tokens=60,
        repetition_penalty=0.7,
        frequency_penalty=0.4,
        presence_penalty=-0.6,
        logit_bias=bias,
        logprobs=0,
    )
    tokens = prompt["prompt_token_ids"] + out.token_ids
    with torch.inference_mode():
        rows = oracle(torch.tensor([tokens])).logits[0, 29:-1].tolist()
    for index, logits in enumerate(rows):
        for token, amount in bias.items():
            logits[token] += amount
        for token in set(tokens[: 30 + index]):
            logits[token] *= 1 / 0.7 if logits[token] > 0 else 0.7
        for token, count in Counter(out.token_ids[:index]).items():
            logits[token] -= 0.4 * count - 0.6
        assert out.token_ids[index] == logits.index(max(logits))
    assert max(Counter(out.token_ids).values()) > 2
    raw = oracle_logprobs(oracle, tokens)[range(29, 89), out.token_ids].sum()
    assert out.cumulative_logprob == pytest.approx(float(raw), abs=1e-2)


def test_eos_ends_the_output_unless_ignored_or_too_early(llm):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 8}
    out = complete(llm, **eager, ignore_eos=False)
    assert (out.token_ids, out.text, out.finish_reason, out.stop_reason) == (
        [EOS],
        "",
        "stop",
        None,
    )
    assert complete(llm, **eager).token_ids == [EOS] * 8
    assert complete(llm, **eager, skip_special_tokens=False).text == "</s>" * 8
    assert complete(llm, **eager, ignore_eos=False, min_tokens=3).token_ids.index(EOS) == 3


@pytest.mark.parametrize("token", [40, 41])
def test_any_eos_of_the_generation_config_stops_and_ignore_eos_lifts_all(edited, token):
    llm = LLM(edited("generation_config.json", eos_token_id=[40, 41]))
    assert complete(llm, logit_bias={token: 100}, ignore_eos=False).token_ids == [token]
    assert complete(llm, logit_bias={token: 100}).finish_reason == "length"


def test_a_stop_token_is_reported_and_left_out_of_the_text(llm):
    out = complete(llm, logit_bias={40: 100}, stop_token_ids=[40])
    assert (out.token_ids, out.text, out.stop_reason) == ([40], "", 40)


def test_a_stop_string_cuts_the_text_and_ends_the_sequence(llm, tiny):
    letter = AutoTokenizer.from_pretrained(tiny).convert_tokens_to_ids("a")
    out = complete(llm, logit_bias={letter: 100}, stop="aaa", min_tokens=4, max_tokens=400)
    assert (out.text, len(out.token_ids), out.stop_reason) == ("aa", 5, "aaa")


def test_the_models_sampling_defaults_are_logged_used_and_can_be_turned_off(edited, caplog):
    folder = edited("generation_config.json", do_sample=True, temperature=0.6, top_k=1)
    with caplog.at_level(logging.INFO, "serve"):
        llm = LLM(folder)
    assert "temperature=0.6, top_k=1" in caplog.text
    out = llm.generate("Hello there", use_tqdm=False)[0].outputs[0]
    assert out.token_ids == complete(llm, max_tokens=16, ignore_eos=False).token_ids
    assert LLM(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()


@pytest.mark.parametrize("params", [{"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-9}])
def test_tiny_settings_act_as_greedy(llm, params):
    assert complete(llm, **params) == complete(llm)


def test_seeded_samples_differ_from_each_other_and_repeat(llm):
    def sample(seed):
        params = SamplingParams(n=4, seed=seed, ignore_eos=True)
        outputs = llm.generate("Hello", params, use_tqdm=False)[0].outputs
        return [tuple(out.token_ids) for out in outputs]

    assert sample(7) == sample(7)
    assert len({*sample(7), *sample(8), *sample(None), *sample(None)}) == 16


def test_with_prefix_caching_off_only_one_prompts_samples_share(tiny):
    llm = LLM(tiny, enable_prefix_caching=False, kv_cache_memory_bytes=12 * 3072)
    params = SamplingParams(n=4, max_tokens=8, ignore_eos=True)
    results = llm.generate([random_prompt(129)] * 2, params, use_tqdm=False)
    assert [result.num_cached_tokens for result in results] == [0, 0]
    assert llm._backend.engine.scheduler.totals.preemptions == 0


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"temperature": -1},
        {"top_p": 0},
        {"n": 0},
        {"n": 1.5},
        {"max_tokens": -1},
        {"min_tokens": 17},
        {"logprobs": 21},
        {"seed": 2**64},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop_token_ids": ["a"]},
        {"logit_bias": {1: math.nan}},
    ],
    ids=str,
)
def test_bad_parameters_are_refused_by_name(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)


@pytest.mark.parametrize(
    ("prompt", "said"),
    [
        ({"prompt_token_ids": [VOCAB_SIZE]}, "0 to 330"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [1.5]}, "integer"),
        ({"text": "Hello"}, "A prompt is"),
        (7, "A prompt is"),
        ("\ud800", "surrogate"),
        (random_prompt(513), "513 tokens but the context holds 512"),
    ],
    ids=range(7),
)
def test_a_bad_prompt_is_refused_by_its_place(llm, prompt, said):
    with pytest.raises(ValueError, match=f"Prompt 1: .*{said}"):
        llm.generate(["Hello", prompt])


def test_the_output_ends_where_the_context_does(llm):
    out = complete(llm, random_prompt(509))
    assert (len(out.token_ids), out.finish_reason) == (3, "length")


def test_a_request_larger_than_the_pool_is_refused_and_one_that_just_fits_runs(tiny):
    llm = LLM(tiny, kv_cache_dtype="float16", kv_cache_memory_bytes=4 * 3072)
    with pytest.raises(ValueError, match=r"needs 65 tokens.*holds 64"):
        complete(llm, random_prompt(41))
    assert len(complete(llm, random_prompt(40)).token_ids) == 24
    assert len(complete(llm, random_prompt(30), max_tokens=None).token_ids) == 34


def test_a_request_whose_logits_are_not_finite_fails_alone(edited, llm):
    file = edited() / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, file)
    good = random_prompt(33)
    bad = {"prompt_token_ids": [*good["prompt_token_ids"][:32], 0]}
    params = replace(GREEDY, logprobs=1, logit_bias={0: -100})
    failed, passed = LLM(file.parent).generate([bad, good], params, use_tqdm=False)
    assert failed.outputs[0].finish_reason == "error"
    assert passed.num_cached_tokens == 32
    assert answer(passed) == answer(llm.generate(good, params, use_tqdm=False)[0])


def test_an_interrupted_call_leaves_no_half_written_cache(tiny, llm, monkeypatch):
    def interrupt(step):
        raise KeyboardInterrupt

    interrupted, prompt = LLM(tiny), random_prompt(50)
    with monkeypatch.context() as patch:
        patch.setattr(interrupted._backend.engine.executor, "submit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            complete(interrupted, prompt)
    assert complete(interrupted, prompt) == complete(llm, prompt)


def test_wrong_options_are_refused_by_name(tiny):
    with pytest.raises(TypeError, match="Did you mean max_model_len"):
        LLM(tiny, max_model_length=9)
    for options in [{"dtype": "int3"}, {"block_size": 0}, {"max_model_len": 513}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            LLM(tiny, **options)
    for size in (100, 2**60):
        with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
            LLM(tiny, kv_cache_memory_bytes=size)
