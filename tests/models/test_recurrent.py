"""What the families with recurrent layers need beyond the tests that every family gets."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from serve import LLM
from serve.errors import StartupError
from serve.kernels.quantization import quantize
from serve.models.families import read_spec
from tests.checkpoints import (
    answer,
    assert_matches_oracle,
    load_oracle,
    random_prompt,
    save_model,
    tiny_config,
)
from tests.models.cases import CASES
from tests.models.test_families import GREEDY, SAMPLED
from tests.models.test_sharding import expected_scores, on_every_rank, score

GROUPS_AND_BIASES = "granitemoehybrid, dense, with RoPE and biases"


@pytest.mark.parametrize(
    ("name", "changes", "ranks"),
    [
        ("qwen3_next", {}, 2),
        ("qwen3_next", {"linear_num_key_heads": 1}, 4),
        (GROUPS_AND_BIASES, {}, 2),
        (GROUPS_AND_BIASES, {"mamba_n_groups": 1}, 3),
        ("lfm2, with biases and no attention", {}, 5),
    ],
)
def test_any_split_matches_transformers_and_divides_the_state(tmp_path, name, changes, ranks):
    expected = expected_scores(
        save_model(tmp_path, CASES[name].family, **CASES[name].config | changes)
    )
    assert on_every_rank(tmp_path, ranks, lambda engine, _: score(engine)) == [expected] * ranks
    mixer = read_spec(tmp_path).layers[0].mixer
    assert mixer.cache_need(0, ranks).size < 0.6 * mixer.cache_need(0, 1).size


def test_more_ranks_than_groups_are_refused(tmp_path):
    family, config, *_ = CASES[GROUPS_AND_BIASES]
    folder = save_model(tmp_path, family, **config | {"mamba_n_groups": 2})
    with pytest.raises(StartupError, match="has 2 groups of recurrent heads"):
        LLM(folder, tensor_parallel_size=3)


@pytest.mark.parametrize("name", ["qwen3_5_text", GROUPS_AND_BIASES, "lfm2"])
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.large)])
def test_quantization_spares_the_steps_and_keeps_the_same_answer(tmp_path, name, bits):
    folder, prompt, quantization = CASES[name].save(tmp_path), random_prompt(40), f"int{bits}"
    oracle = load_oracle(folder)
    for tensor, weight in oracle.named_parameters():
        if weight.ndim == 2 and not tensor.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            rows = -oracle.config.mamba_n_heads if "mamba.in_proj" in tensor else None
            kept = 8 if weight is oracle.lm_head.weight else bits
            weight.data[:rows] = quantize(weight.data[:rows], kept).dequantize()
    llm = LLM(folder, quantization=quantization, kernels="reference", kv_cache_dtype="float32")
    assert_matches_oracle(oracle, llm.generate(prompt, GREEDY, use_tqdm=False)[0])

    [alone] = LLM(folder, quantization=quantization).generate(prompt, SAMPLED, use_tqdm=False)
    llm = LLM(folder, quantization=quantization, max_num_batched_tokens=11)
    crowded = llm.generate([random_prompt(7, 1), prompt], SAMPLED, use_tqdm=False)[1]
    assert answer(crowded) == answer(alone)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("qwen3_5_moe", "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
        ("qwen3_next", "model.layers.0.mlp.experts.0.up_proj.weight"),
        ("nemotron_h", "backbone.layers.4.mixer.experts.0.up_proj.weight"),
    ],
)
@pytest.mark.parametrize("as_published", [True, pytest.param(False, marks=pytest.mark.large)])
def test_both_layouts_load_beside_layers_that_predict_further_tokens(
    tmp_path, name, published, as_published
):
    expected = expected_scores(CASES[name].save(tmp_path, save_original_format=as_published))
    tensors = load_file(tmp_path / "model.safetensors")
    assert published in tensors or not as_published
    save_file(tensors | {"mtp.layers.0.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    assert on_every_rank(tmp_path, 1, lambda engine, _: score(engine)) == [expected]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_next", {"linear_num_key_heads": 4}, "4 key heads .* do not divide its 6 heads"),
        ("qwen3_next", {"linear_conv_kernel_dim": 0}, "must be positive"),
        ("qwen3_5_text", {"hidden_act": "relu2"}, "hidden_act 'relu2' is not supported"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act 'gelu'"),
        ("nemotron_h", {"hybrid_override_pattern": "M-E"}, "Block 2 is 'moe'"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache is 1"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(tmp_path, name, changes, message):
    tiny_config(CASES[name].family, **CASES[name].config | changes).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=message):
        read_spec(tmp_path)
