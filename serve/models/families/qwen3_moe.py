"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one."""

from serve.models.config_reader import Family, ModelConfig, read_model, read_norm
from serve.models.families.qwen2_moe import read_qwen_feed_forward
from serve.models.families.qwen3 import read_qwen3_attention
from serve.models.spec import LayerSpec, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return read_model(config, _read_layer)


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    attention = read_qwen3_attention(config, index)
    return LayerSpec(attention, read_qwen_feed_forward(config, index), read_norm(config))


FAMILY = Family("Qwen3MoeForCausalLM", read)
