"""Whole models on the Triton kernels: on the GPU if there is one, and otherwise interpreted."""

import pytest
import torch

from serve import LLM, SamplingParams
from tests.checkpoints import REAL_MODEL, answer, load_oracle, random_prompt, save_model
from tests.kernels.devices import (
    DEVICE,
    ON_GPU,
    hasten_interpreter,
    teach_interpreter_bfloat16,
)

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 29}
MODELS = {
    "dense": ("qwen3", {"head_dim": 24}),
    "windowed": ("mistral", {"sliding_window": 19}),
    "experts": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 53}),
    "recurrent": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"], "head_dim": 24}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 10},
    ),
}
SLOW = {} if ON_GPU else {"recurrent": pytest.mark.large}  # the interpreter goes token by token
# Three, so that a decode step is padded to four. The first spans splits under the interpreter.
PROMPTS = [random_prompt(length, seed=length) for length in (140, 3, 21)]
SMALL = {"kv_cache_memory_bytes": 2**20, "max_num_seqs": 4}


@pytest.fixture(scope="module", params=[pytest.param(m, marks=SLOW.get(m, [])) for m in MODELS])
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


@pytest.mark.skipif(ON_GPU, reason="test_cuda.py has real graphs")
def test_replayed_launches_follow_new_inputs(folder, monkeypatch):
    from serve.kernels.triton import TritonKernels
    from tests.kernels.recorded_graphs import RecordedGraphs

    prompts = [random_prompt(length, seed=length) for length in (23, 3, 9)]
    params = [SamplingParams(seed=n, max_tokens=n, ignore_eos=True, logprobs=2) for n in (3, 5, 2)]
    sizes = {True: [4], False: [14]}
    monkeypatch.setattr(TritonKernels, "capture_sizes", lambda _, most, decoding: sizes[decoding])
    eager = generate(folder, prompts, params, max_num_batched_tokens=14)

    graphs, captured = RecordedGraphs(), []

    def capture(kernels, forward):
        captured.append(forward)
        return graphs.capture(forward)

    monkeypatch.setattr(TritonKernels, "capture", capture)
    replayed = generate(folder, prompts, params, max_num_batched_tokens=14)
    assert list(map(answer, replayed)) == list(map(answer, eager))
    assert (len(captured), graphs.replays >= 6) == (2, True)


def test_a_bfloat16_model_is_as_close_to_float32_as_transformers_in_bfloat16(tmp_path, monkeypatch):
    """On a GPU it runs as it would be served, with cuBLAS and graphs, and at real widths."""
    from serve.kernels.triton import TritonKernels

    hasten_interpreter()
    teach_interpreter_bfloat16()
    monkeypatch.setattr(TritonKernels, "activation_dtype", lambda _, weights: weights)
    wide = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    wide |= {"head_dim": 128, "num_hidden_layers": 8, "max_position_embeddings": 4096}
    folder = save_model(tmp_path, "qwen3", torch.bfloat16, **wide if ON_GPU else {"head_dim": 24})
    prompts = [random_prompt(n, seed=n) for n in ((3000, 700, 3, 21) if ON_GPU else (60, 3))]
    params = SamplingParams(
        temperature=0,
        max_tokens=64 if ON_GPU else 4,
        ignore_eos=True,
        logprobs=0,
        prompt_logprobs=0,
    )
    results = generate(folder, prompts, params, kv_cache_memory_bytes=2**28 if ON_GPU else 2**20)

    exact, errors = load_oracle(folder).to(DEVICE), []
    rounded = load_oracle(folder, torch.bfloat16).to(DEVICE)
    for result in results:
        [output] = result.outputs
        tokens = result.prompt_token_ids + output.token_ids
        entries = zip(tokens[1:], result.prompt_logprobs[1:] + output.logprobs, strict=True)
        ours = torch.tensor([entry[token].logprob for token, entry in entries])
        truth, theirs = (logprobs_of(oracle, tokens) for oracle in (exact, rounded))
        errors.append(torch.stack([ours - truth, theirs - truth]).abs())
    ours, theirs = torch.cat(errors, dim=1).mean(dim=1).tolist()
    print(f"mean error of a logprob: {ours:.4f}, and {theirs:.4f} in transformers")
    assert theirs / 10 < ours < 1.25 * theirs  # far less, and it did not run in bfloat16


@torch.inference_mode()
def logprobs_of(oracle, tokens):
    ids = torch.tensor([tokens], device=oracle.device)
    every = oracle(ids[:, :-1]).logits[0].float().log_softmax(dim=-1)
    return every.gather(1, ids[:, 1:].T)[:, 0].cpu()


@pytest.mark.large
def test_the_server_answers_a_real_chat_with_the_greedy_text_of_transformers():
    from transformers import AutoTokenizer

    from tests.server import running_server

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer, count = AutoTokenizer.from_pretrained(REAL_MODEL), 7
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = load_oracle(REAL_MODEL).generate(**prompt, do_sample=False, max_new_tokens=count)
    flags = "--device", DEVICE, "--kernels", "triton", "--step-timeout", "3000"
    with running_server(REAL_MODEL, *flags) as server:
        reply = server.client.chat.completions.create(
            model=REAL_MODEL, messages=messages, temperature=0, max_tokens=count, timeout=3000
        )
        assert "Running on triton" in server.log.read_text()
    print(reply.choices[0].message.content)
    assert reply.choices[0].message.content == tokenizer.decode(tokens[0, -count:])
