"""Qwen3.5 with routed experts and a shared one in every layer."""

from dataclasses import replace

from serve.models.config_reader import ModelConfig, read_mixture
from serve.models.families import qwen3_5_text
from serve.models.families.qwen3_next import read_qwen_hybrid
from serve.models.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    inner_size, shared_size = config.moe_intermediate_size, config.shared_expert_intermediate_size
    mixture = read_mixture(config, config.num_experts, inner_size, shared_size=shared_size)
    return read_qwen_hybrid(config, [mixture] * config.num_hidden_layers)


FAMILY = replace(qwen3_5_text.FAMILY, architecture="Qwen3_5MoeForCausalLM", read=read)
