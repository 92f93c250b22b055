"""A seeded request's tokens and logprobs are the same bits, whatever else happens."""

from dataclasses import replace

import pytest

from serve import LLM, SamplingParams
from tests.checkpoints import answer, random_prompt, save_model

PROMPT = random_prompt(270)
PARAMS = SamplingParams(
    seed=7,
    temperature=0.9,
    top_p=0.95,
    top_k=100,
    repetition_penalty=1.1,
    frequency_penalty=0.2,
    max_tokens=40,
    ignore_eos=True,
    logprobs=4,
)
OTHERS = [random_prompt(3 + 5 * i, seed=i + 1) for i in range(31)]


@pytest.fixture(scope="module", params=["llama", "qwen2_moe"])
def folder(request, tmp_path_factory):
    experts = {"num_experts": 6, "moe_intermediate_size": 29, "shared_expert_intermediate_size": 53}
    config = experts if request.param == "qwen2_moe" else {}
    return save_model(tmp_path_factory.mktemp("model"), request.param, **config)


@pytest.fixture(scope="module")
def alone(folder):
    return answer(run(LLM(folder)))


def run(llm, before=(), after=(), params=PARAMS):
    others = SamplingParams(max_tokens=70, ignore_eos=True)
    every = [others] * len(before) + [params] + [others] * len(after)
    return llm.generate([*before, PROMPT, *after], every, use_tqdm=False)[len(before)]


def test_among_31_others(folder, alone):
    assert answer(run(LLM(folder), OTHERS[:20], OTHERS[20:])) == alone


@pytest.mark.parametrize(
    "options",
    [{"max_num_batched_tokens": 7}, {"enforce_eager": True}, {"enable_prefix_caching": False}],
    ids=str,
)
def test_with_other_scheduling_options(folder, alone, options):
    assert answer(run(LLM(folder, **options), OTHERS[:3])) == alone


def test_from_a_warm_prefix_cache(folder, alone):
    llm = LLM(folder)
    run(llm)
    result = run(llm)
    assert (result.num_cached_tokens, answer(result)) == (256, alone)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_after_preemption_with_steps_in_flight(folder, alone, depth):
    block_bytes = 16 * 2 * 2 * 2 * (12 * 2 + 4)  # with the scales of int16
    llm = LLM(folder, kv_cache_memory_bytes=22 * block_bytes)
    llm._backend.engine.executor.depth = depth
    assert answer(run(llm, OTHERS[:3])) == alone
    assert llm._backend.engine.scheduler.totals.preemptions > 0


@pytest.mark.parametrize("threads", ["1", "2", "5"])
def test_on_any_number_of_threads(folder, alone, monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    assert answer(run(LLM(folder))) == alone


def test_as_the_first_of_several_samples(folder, alone):
    assert answer(run(LLM(folder), params=replace(PARAMS, n=3)))[:1] == alone


def test_when_the_same_tokens_are_scored_as_a_prompt(folder, alone):
    [(tokens, logprobs, _)] = alone
    whole = {"prompt_token_ids": PROMPT["prompt_token_ids"] + tokens}
    params = SamplingParams(max_tokens=0, prompt_logprobs=4)
    scored = LLM(folder, max_num_batched_tokens=200).generate(whole, params, use_tqdm=False)[0]
    assert scored.prompt_logprobs[-len(tokens) :] == logprobs


@pytest.mark.parametrize("temperature", [0, 0.4])
def test_with_speculation(folder, temperature):
    # Few tokens are likely, so that n-grams recur and some drafts are right.
    bias = dict.fromkeys(range(5, 7), 12)
    params = replace(PARAMS, temperature=temperature, logit_bias=bias, max_tokens=150)
    llm = LLM(folder, speculative_config={"method": "ngram", "prompt_lookup_min": 1})
    assert answer(run(llm, OTHERS[:2], params=params)) == answer(run(LLM(folder), params=params))
    stats = llm._backend.engine.stats
    assert 10 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize(
    "options",
    [{"quantization": "int8"}, {"quantization": "int4", "kv_cache_dtype": "int8"}],
    ids=str,
)
def test_when_quantized(folder, alone, options):
    quantized = answer(run(LLM(folder, **options)))
    crowded = LLM(folder, max_num_batched_tokens=29, **options)
    assert answer(run(crowded, OTHERS[:20], OTHERS[20:])) == quantized != alone
