"""Whole models on the Triton kernels: on the GPU if there is one, and otherwise interpreted."""

import pytest

from serve import LLM, SamplingParams
from tests.checkpoints import answer, random_prompt, save_model
from tests.kernels.devices import DEVICE, hasten_interpreter

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 29}
MODELS = {
    "dense": ("qwen3", {"head_dim": 24}),
    "windowed": ("mistral", {"sliding_window": 19}),
    "experts": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 53}),
}
# Three, so that a decode step is padded to four. The first spans splits under the interpreter.
PROMPTS = [random_prompt(length, seed=length) for length in (140, 3, 21)]
SMALL = {"kv_cache_memory_bytes": 2**20, "max_num_seqs": 4}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    hasten_interpreter()
    family, config = MODELS[request.param]
    return save_model(tmp_path_factory.mktemp("model"), family, **config)


def generate(folder, prompts, params, **options):
    with LLM(folder, **{"device": DEVICE, "kernels": "triton"} | SMALL | options) as llm:
        return llm.generate(prompts, params, use_tqdm=False)


def test_tokens_and_logprobs_are_the_reference_s(folder):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=2)
    actual, expected = (
        generate(folder, PROMPTS, params, kv_cache_dtype="float32", **options)
        for options in ({"max_num_batched_tokens": 150}, {"device": "cpu", "kernels": "reference"})
    )
    for [ours], [theirs] in ((a.outputs, b.outputs) for a, b in zip(actual, expected, strict=True)):
        assert ours.token_ids == theirs.token_ids
        for got, wanted in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert got.keys() == wanted.keys()
            assert max(abs(got[id_].logprob - wanted[id_].logprob) for id_ in got) < 1e-3


def test_batch_invariant_gives_the_same_bits_alone_chunked_in_a_crowd_and_as_a_prompt(folder):
    params = SamplingParams(seed=7, top_k=50, top_p=0.9, max_tokens=4, ignore_eos=True, logprobs=2)
    options = {"batch_invariant": True, "dtype": "float16"}
    [alone] = generate(folder, PROMPTS[0], params, **options)
    crowd = generate(folder, PROMPTS[::-1], params, max_num_batched_tokens=100, **options)
    assert answer(crowd[-1]) == answer(alone)

    [(tokens, logprobs, _)] = answer(alone)
    whole = {"prompt_token_ids": alone.prompt_token_ids + tokens}
    [scored] = generate(folder, whole, SamplingParams(max_tokens=0, prompt_logprobs=2), **options)
    assert scored.prompt_logprobs[-len(tokens) :] == logprobs
