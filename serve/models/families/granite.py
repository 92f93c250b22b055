"""Granite: Llama with four constant multipliers."""

from serve.models.config_reader import (
    Family,
    ModelConfig,
    read_attention,
    read_mlp,
    read_model,
    read_norm,
)
from serve.models.layers.attention import AttentionSpec
from serve.models.spec import LayerSpec, ModelSpec, Multipliers


def read(config: ModelConfig) -> ModelSpec:
    return read_model(config, _read_layer, read_multipliers(config))


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    mlp = read_mlp(config, bias=config.mlp_bias)
    return LayerSpec(read_granite_attention(config, index), mlp, read_norm(config))


def read_granite_attention(config: ModelConfig, index: int) -> AttentionSpec:
    bias, scale = config.attention_bias, config.attention_multiplier
    return read_attention(config, index, qkv_bias=bias, output_bias=bias, scale=scale)


def read_multipliers(config: ModelConfig) -> Multipliers:
    return Multipliers(
        embedding=float(config.embedding_multiplier),
        residual=float(config.residual_multiplier),
        logits=1 / config.logits_scaling,
    )


FAMILY = Family("GraniteForCausalLM", read)
