"""How each family differs from Llama, in its config and in its checkpoint's names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True, slots=True)
class Family:
    """A string names the config field that holds the setting; anything else is the setting."""

    architecture: str
    qkv_bias: str | bool = "attention_bias"
    output_bias: str | bool = "attention_bias"
    mlp_bias: str | bool = False
    qk_norm: Literal["head", "row"] | None = None
    window: str | None = None
    multipliers: bool = False  # whether it has Granite's four
    partial_rotary: bool = False
    experts: str | int = 0
    expert_size: str = "intermediate_size"
    shared_expert_size: str | int = 0
    renormalize: str | bool = True
    unsupported: tuple[str, ...] = ()  # config fields that must be unset
    # Parts of tensor names, from the checkpoint's spelling to ours. Applied in order.
    renames: Mapping[str, str] = field(default_factory=dict)


_MISTRAL = Family("MistralForCausalLM", qkv_bias=False, output_bias=False, window="sliding_window")
_QWEN2 = replace(_MISTRAL, architecture="Qwen2ForCausalLM", qkv_bias=True)
_QWEN3 = Family("Qwen3ForCausalLM", qk_norm="head", window="sliding_window")

# By the config's `model_type`.
FAMILIES: Mapping[str, Family] = {
    "llama": Family("LlamaForCausalLM", mlp_bias="mlp_bias"),
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "granite": Family("GraniteForCausalLM", mlp_bias="mlp_bias", multipliers=True),
    "phi3": replace(_MISTRAL, architecture="Phi3ForCausalLM", partial_rotary=True),
    "mixtral": replace(
        _MISTRAL,
        architecture="MixtralForCausalLM",
        experts="num_local_experts",
        renames={
            ".block_sparse_moe.": ".mlp.",
            ".w1.": ".gate_proj.",
            ".w2.": ".down_proj.",
            ".w3.": ".up_proj.",
        },
    ),
    "qwen2_moe": replace(
        _QWEN2,
        architecture="Qwen2MoeForCausalLM",
        qkv_bias="qkv_bias",
        experts="num_experts",
        expert_size="moe_intermediate_size",
        shared_expert_size="shared_expert_intermediate_size",
        renormalize="norm_topk_prob",
    ),
    "qwen3_moe": replace(
        _QWEN3,
        architecture="Qwen3MoeForCausalLM",
        experts="num_experts",
        expert_size="moe_intermediate_size",
        renormalize="norm_topk_prob",
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        qk_norm="row",
        experts="num_experts",
        renormalize="norm_topk_prob",
        unsupported=("clip_qkv",),
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        multipliers=True,
        experts="num_local_experts",
        renames={
            ".block_sparse_moe.": ".mlp.",
            ".input_linear.weight": ".experts.gate_up_proj",
            ".output_linear.weight": ".experts.down_proj",
            ".router.layer.": ".gate.",
            ".router.": ".gate.",
        },
    ),
}
