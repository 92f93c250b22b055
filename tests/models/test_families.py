"""Every family and RoPE type against transformers, through chunked prefill and decode."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from serve import LLM, SamplingParams
from serve.models import families
from serve.models.families import llama
from tests.checkpoints import (
    SHAPE,
    answer,
    assert_matches_oracle,
    load_oracle,
    random_prompt,
    save_model,
)

GREEDY = SamplingParams(
    temperature=0, max_tokens=12, ignore_eos=True, logprobs=3, prompt_logprobs=3
)
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 29}


def heads(query, kv, size, own_size=False):
    shape = {"num_attention_heads": query, "num_key_value_heads": kv}
    return shape | ({"head_dim": size} if own_size else {"hidden_size": query * size})


def longrope(pairs):
    return {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1 + 0.05 * i for i in range(pairs)],
        "long_factor": [1 + 0.7 * i for i in range(pairs)],
    }


FAMILIES = {
    "llama 2": ("llama", heads(2, 2, 128)),
    "llama, tied, with biases": (
        "llama",
        heads(6, 2, 80, True)
        | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", heads(4, 1, 96, True) | {"sliding_window": 19}),
    "qwen2": ("qwen2", heads(7, 1, 16) | QWEN_WINDOW),
    "qwen3": ("qwen3", heads(5, 1, 128, True) | QWEN_WINDOW),
    "granite": ("granite", heads(2, 1, 80) | GRANITE | {"tie_word_embeddings": True}),
    "phi3": ("phi3", heads(2, 1, 96) | {"sliding_window": 19}),
    "phi3, partly rotated": (
        "phi3",
        heads(2, 2, 128)
        | {"original_max_position_embeddings": 32}
        | {"rope_parameters": longrope(48) | {"partial_rotary_factor": 0.75}},
    ),
    "mixtral": ("mixtral", heads(6, 1, 80, True) | {"num_local_experts": 5, "sliding_window": 19}),
    "qwen2_moe": (
        "qwen2_moe",
        QWEN_EXPERTS
        | QWEN_WINDOW
        | {"shared_expert_intermediate_size": 53, "mlp_only_layers": [0]},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        heads(4, 2, 96, True)
        | QWEN_EXPERTS
        | {"norm_topk_prob": True, "decoder_sparse_step": 2, "num_hidden_layers": 4},
    ),
    "olmoe": ("olmoe", {"num_experts": 9, "num_experts_per_tok": 4}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}),
}

ORIGINAL = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
ROPES = {
    "default": {"rope_type": "default", "rope_theta": 500.0},
    "linear": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0},
    "llama3": ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ORIGINAL | {"rope_type": "yarn"},
    "yarn, tuned": ORIGINAL
    | {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}
    | {"mscale": 0.7, "mscale_all_dim": 1.3},
    "yarn, own amplitude": ORIGINAL | {"rope_type": "yarn", "attention_factor": 0.8},
    "longrope": ORIGINAL | longrope(6),
}


def check(folder, back_ends=("reference", "cpu"), lengths=(90, 9)):
    prompts = [random_prompt(length, seed=length) for length in lengths]
    for kernels in back_ends:
        with LLM(
            folder, kernels=kernels, kv_cache_dtype="float32", max_num_batched_tokens=23
        ) as llm:
            for result in llm.generate(prompts, GREEDY, use_tqdm=False):
                # Loaded each time, since transformers' LongRoPE keeps state between calls.
                assert_matches_oracle(load_oracle(folder), result)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_matches_transformers(tmp_path, name):
    family, config = FAMILIES[name]
    check(save_model(tmp_path, family, **config))


def test_heads_their_size_and_rope_may_differ_by_layer(tmp_path, monkeypatch):
    """The oracle is a Llama whose second attention comes from another Llama."""
    fields = SHAPE | heads(3, 3, 40, True) | {"rope_parameters": dict(ROPES["linear"])}
    other = transformers.LlamaConfig(**fields, attn_implementation="sdpa")
    oracle, rotary = load_oracle(save_model(tmp_path)), LlamaRotaryEmbedding(other)
    oracle.model.layers[1].self_attn = attention = LlamaAttention(other, layer_idx=1)
    for weight in attention.parameters():
        weight.data.normal_(0, 1.5 * weight.shape[-1] ** -0.5)
    oracle.save_pretrained(tmp_path)

    def rotate_its_own_way(_, args, kwargs):
        angles = rotary(kwargs["hidden_states"], kwargs["position_ids"])
        return args, kwargs | {"position_embeddings": angles}

    def read(config):
        spec = llama.read(config)
        return replace(spec, layers=(spec.layers[0], llama.read(other).layers[1]))

    attention.register_forward_pre_hook(rotate_its_own_way, with_kwargs=True)
    monkeypatch.setitem(families.FAMILIES, "llama", replace(llama.FAMILY, read=read))
    with LLM(tmp_path, kv_cache_dtype="float32", max_num_batched_tokens=23) as llm:
        assert_matches_oracle(oracle, llm.generate(random_prompt(50), GREEDY, use_tqdm=False)[0])


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe"])
def test_experts_load_in_the_layout_that_transformers_holds_in_memory(tmp_path, name):
    family, config = FAMILIES[name]
    save_model(tmp_path, family, save={"save_original_format": False}, **config)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    check(tmp_path, ["cpu"])


@pytest.mark.parametrize("spelling", [4, 5])
@pytest.mark.parametrize("name", ROPES)
def test_rope_type_matches_transformers(tmp_path, name, spelling):
    save_model(tmp_path, rope_parameters=dict(ROPES[name]))
    if spelling == 4:
        config = json.loads((tmp_path / "config.json").read_text())
        rope = config.pop("rope_parameters")
        config["torch_dtype"], config["rope_theta"] = config.pop("dtype"), rope.pop("rope_theta")
        rope["type"] = rope.pop("rope_type")
        config["rope_scaling"] = None if name == "default" else rope
        (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path)


def test_longrope_requests_on_either_side_of_the_original_context_share_no_blocks(tmp_path):
    save_model(tmp_path, rope_parameters=dict(ROPES["longrope"]))
    check(tmp_path, ["cpu"], lengths=(53, 54))  # the last position fed is 63, and then 64
    prompt = random_prompt(40)
    short, long = (SamplingParams(seed=1, max_tokens=n, logprobs=0) for n in (4, 60))
    expected = LLM(tmp_path).generate(prompt, long, use_tqdm=False)[0]
    llm = LLM(tmp_path)
    llm.generate(prompt, short, use_tqdm=False)
    for cached in (0, 32):
        result = llm.generate(prompt, long, use_tqdm=False)[0]
        assert (result.num_cached_tokens, answer(result)) == (cached, answer(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sharded_16_bit_checkpoints_match_transformers(tmp_path, dtype):
    save_model(tmp_path, dtype=dtype, save={"max_shard_size": "60KB"})
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check(tmp_path)
