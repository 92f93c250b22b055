"""A tiny config of every family, with its options on. test_families.py runs every row."""

from typing import NamedTuple

import torch
import transformers

from tests.checkpoints import VOCAB_SIZE, save_model


class Case(NamedTuple):
    """`config` is what differs from `SHAPE`, or holds that in `text_config` if it is multimodal."""

    family: str
    config: dict
    novel: bool = False  # if it has a kind of layer of its own, the default suite tests more of it
    prompt_length: int = 90  # well beyond every window

    def save(self, folder, dtype=torch.float32, **save):
        return save_model(folder, self.family, dtype, save, **self.config)


# The oldest transformers that is supported ignores gpt-oss's limit, MiniMax's `rotary_dim` and the
# groups in Granite 4's gated norm. So it is no oracle for those options.
OLDEST_ORACLE = transformers.__version__.startswith("5.17.")

GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 29}
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "moe_intermediate_size": 29,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
GEMMA = {"pad_token_id": 0, "head_dim": 20, "sliding_window": 19, "final_logit_softcapping": 4.0}
GEMMA3 = GEMMA | {
    "query_pre_attn_scalar": 30,
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
GEMMA4 = GEMMA | {"global_head_dim": 40, "layer_types": ["sliding_attention", "full_attention"]}
ENCODER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
QWEN_VL = {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]},
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "out_hidden_size": 72,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 0.8,
}
LATENT = GROUPED_EXPERTS | {
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 29,
    "kv_lora_rank": 38,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 14,
    "v_head_dim": 18,
}
LLAMA4 = {
    "head_dim": 20,
    "num_hidden_layers": 3,
    "no_rope_layers": [1, 0, 1],
    "attention_chunk_size": 21,
    "floor_scale": 13,
    "attn_scale": 0.4,
    "num_local_experts": 5,
    "intermediate_size": 29,
    "intermediate_size_mlp": 53,
}
MINISTRAL3 = {"head_dim": 20, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}
TINY_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "patch_size": 2,
}

LONG = 520  # tokens, over which a recurrent layer's errors would add up
ROOMY = {"max_position_embeddings": 1024}
DELTA_RULE = ROOMY | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 19,
}
QWEN3_5_EXPERTS = DELTA_RULE | QWEN_EXPERTS | {"shared_expert_intermediate_size": 53}
GRANITE_4 = {
    **GRANITE,
    **ROOMY,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 11,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 53,
}
NEMOTRON = {
    **GROUPED_EXPERTS,
    **ROOMY,
    "head_dim": 20,
    "mamba_num_heads": 6,
    "mamba_head_dim": 13,
    "n_groups": 3,
    "ssm_state_size": 11,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 53,
}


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


CASES = {
    "llama 2": Case("llama", heads(2, 2, 128)),
    "llama, tied, with biases": Case(
        "llama",
        heads(6, 2, 80, True)
        | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": Case("mistral", heads(4, 1, 96, True) | {"sliding_window": 19}),
    "qwen2": Case("qwen2", heads(7, 1, 16) | QWEN_WINDOW),
    "qwen3": Case("qwen3", heads(5, 1, 128, True) | QWEN_WINDOW),
    "granite": Case("granite", heads(2, 1, 80) | GRANITE | {"tie_word_embeddings": True}),
    "phi3": Case("phi3", heads(2, 1, 96) | {"sliding_window": 19}),
    "phi3, partly rotated": Case(
        "phi3",
        heads(2, 2, 128)
        | {"original_max_position_embeddings": 32}
        | {"rope_parameters": longrope(48) | {"partial_rotary_factor": 0.75}},
    ),
    "mixtral": Case(
        "mixtral", heads(6, 1, 80, True) | {"num_local_experts": 5, "sliding_window": 19}
    ),
    "qwen2_moe": Case(
        "qwen2_moe",
        QWEN_EXPERTS
        | QWEN_WINDOW
        | {"shared_expert_intermediate_size": 53, "mlp_only_layers": [0]},
    ),
    "qwen3_moe": Case(
        "qwen3_moe",
        heads(4, 2, 96, True)
        | QWEN_EXPERTS
        | {"norm_topk_prob": True, "decoder_sparse_step": 2, "num_hidden_layers": 4},
    ),
    "olmoe": Case("olmoe", {"num_experts": 9, "num_experts_per_tok": 4}),
    "granitemoe": Case("granitemoe", GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "qwen3_vl": Case(
        "qwen3_vl",
        {"text_config": QWEN_VL, "vision_config": QWEN_VISION, "tie_word_embeddings": True},
    ),
    "qwen3_vl_moe": Case(
        "qwen3_vl_moe", {"text_config": QWEN_VL | QWEN_EXPERTS, "vision_config": QWEN_VISION}
    ),
    "gemma2": Case(
        "gemma2",
        GEMMA | {"query_pre_attn_scalar": 7, "attn_logit_softcapping": 3.0, "attention_bias": True},
    ),
    "gemma3_text": Case("gemma3_text", GEMMA3 | {"tie_word_embeddings": False}),
    "gemma3": Case(
        "gemma3",
        {
            "text_config": GEMMA3 | {"final_logit_softcapping": None},
            "vision_config": ENCODER | {"image_size": 4, "patch_size": 2},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4_text, with per-layer embeddings and shared KV": Case(
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 13, "vocab_size_per_layer_input": VOCAB_SIZE + 5}
        | {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_bias": True},
        novel=True,
    ),
    "gemma4, with experts and keys as values": Case(
        "gemma4",
        {
            "text_config": GEMMA4
            | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
            | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 29},
            "vision_config": ENCODER | {"num_key_value_heads": 1, "position_embedding_size": 4},
            "audio_config": ENCODER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
        },
        novel=True,
    ),
    "gemma4_unified": Case(
        "gemma4_unified",
        {
            "text_config": GEMMA4,
            "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2},
        },
    ),
    "gpt_oss": Case(
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 19, "intermediate_size": 72}  # square, as the real ones
        | {"num_local_experts": 5, "num_experts_per_tok": 2}
        | {"swiglu_limit": 7.0 if OLDEST_ORACLE else 1.5},
        novel=True,
    ),
    "glm4_moe": Case(
        "glm4_moe",
        GROUPED_EXPERTS | {"head_dim": 20, "attention_bias": True, "use_qk_norm": True},
        novel=True,
    ),
    "glm4_moe, ungrouped": Case(
        "glm4_moe",
        GROUPED_EXPERTS
        | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "first_k_dense_replace": 0},
    ),
    "deepseek_v3": Case("deepseek_v3", LATENT | {"rope_parameters": YARN}, novel=True),
    "deepseek_v3, plain queries": Case(
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "kimi_k25": Case(
        "kimi_k25",
        {"text_config": LATENT, "vision_config": TINY_VISION}
        | {"projection_hidden_size": 8, "tie_word_embeddings": False},
    ),
    "glm4_moe_lite": Case(
        "glm4_moe_lite", LATENT | {"attention_bias": True, "mlp_layer_types": ["sparse", "dense"]}
    ),
    "ministral3": Case("ministral3", MINISTRAL3 | {"sliding_window": 19}),
    "mistral3": Case(
        "mistral3",
        {"text_config": MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": TINY_VISION},
    ),
    "mistral3, as Mistral Small": Case(
        "mistral3",
        {"text_config": {"model_type": "mistral"}, "vision_config": TINY_VISION}
        | {"tie_word_embeddings": False},
    ),
    "smollm3": Case(
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 19}
        | {"attention_bias": True, "mlp_bias": True},
    ),
    "olmo3": Case(
        "olmo3",
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 19}
        | {"attention_bias": True, "rope_scaling": YARN | {"attention_factor": 1.2}},
    ),
    "llama4_text": Case(
        "llama4_text",
        LLAMA4
        | {"interleave_moe_layer_step": 2, "num_experts_per_tok": 2, "attention_bias": True}
        | {"rope_parameters": YARN},
        novel=True,
    ),
    "llama4": Case(
        "llama4",
        {
            "text_config": LLAMA4 | {"use_qk_norm": False, "attn_temperature_tuning": False},
            "vision_config": TINY_VISION
            | {"image_size": 4, "vision_output_dim": 8}
            | {"projector_input_dim": 8, "projector_output_dim": 8},
        },
    ),
    "minimax_m2": Case(
        "minimax_m2",
        {"num_local_experts": 7, "num_experts_per_tok": 3, "head_dim": 24, "rotary_dim": 8}
        | ({"partial_rotary_factor": 8 / 24} if OLDEST_ORACLE else {}),
    ),
    "qwen3_5": Case(
        "qwen3_5",
        {"text_config": DELTA_RULE, "vision_config": QWEN_VISION, "tie_word_embeddings": True},
        novel=True,
        prompt_length=LONG,
    ),
    "qwen3_5_moe": Case(
        "qwen3_5_moe",
        {"text_config": QWEN3_5_EXPERTS, "vision_config": QWEN_VISION},
        prompt_length=LONG,
    ),
    "qwen3_5_text": Case(
        "qwen3_5_text", DELTA_RULE | {"attention_bias": True, "linear_conv_kernel_dim": 2}
    ),
    "qwen3_5_moe_text": Case("qwen3_5_moe_text", QWEN3_5_EXPERTS | {"linear_num_key_heads": 1}),
    "qwen3_next": Case(
        "qwen3_next",
        QWEN3_5_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
        prompt_length=LONG,
    ),
    "granitemoehybrid": Case(
        "granitemoehybrid",
        GRANITE_4 | {"num_local_experts": 6, "num_experts_per_tok": 3, "tie_word_embeddings": True},
        prompt_length=LONG,
    ),
    "granitemoehybrid, dense, with RoPE and biases": Case(
        "granitemoehybrid",
        GRANITE_4
        | {"num_local_experts": 0, "position_embedding_type": "rope", "attention_bias": True}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False}
        | {"mamba_n_groups": 1 if OLDEST_ORACLE else 2},
    ),
    "nemotron_h": Case(
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M-M*EM"},
        novel=True,
        prompt_length=LONG,
    ),
    "nemotron_h, with latent experts": Case(
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "*ME", "moe_latent_size": 21, "use_bias": True},
    ),
    "lfm2": Case(
        "lfm2",
        ROOMY | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 24},
        novel=True,
        prompt_length=LONG,
    ),
    "lfm2, with biases and no attention": Case(
        "lfm2",
        {"full_attn_idxs": [], "conv_bias": True, "conv_L_cache": 5, "use_cache": False}
        | {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": False},
    ),
}
