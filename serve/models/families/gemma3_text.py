"""Gemma 3: Gemma 2 with a QK norm for its cap on scores, and another RoPE in windowed layers."""

from serve.models.config_reader import Family, ModelConfig
from serve.models.families.gemma2 import (
    read_gemma,
    read_gemma_attention,
    read_gemma_layer,
    read_gemma_norm,
)
from serve.models.layers.attention import QKNormSpec
from serve.models.spec import LayerSpec, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return read_gemma(config, _read_layer, read_gemma_norm(config))


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    scale, norm = config.query_pre_attn_scalar**-0.5, read_gemma_norm(config)
    qk_norm = QKNormSpec(norm.epsilon, offset=norm.offset)
    return read_gemma_layer(config, read_gemma_attention(config, index, scale, qk_norm))


FAMILY = Family("Gemma3ForCausalLM", read)
