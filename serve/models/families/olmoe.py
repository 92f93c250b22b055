"""OLMoE: experts, and norms of the queries and keys that span all heads."""

from serve.errors import StartupError
from serve.models.config_reader import (
    Family,
    ModelConfig,
    read_attention,
    read_mixture,
    read_model,
    read_norm,
)
from serve.models.layers.attention import QKNormSpec
from serve.models.spec import LayerSpec, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    if config.clip_qkv is not None:
        raise StartupError("The config option clip_qkv is not supported.")
    return read_model(config, _read_layer)


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    norm, bias = read_norm(config), config.attention_bias
    qk_norm = QKNormSpec(norm.epsilon, per_head=False)
    attention = read_attention(config, index, qkv_bias=bias, output_bias=bias, qk_norm=qk_norm)
    mixture = read_mixture(
        config, config.num_experts, config.intermediate_size, renormalize=config.norm_topk_prob
    )
    return LayerSpec(attention, mixture, norm)


FAMILY = Family("OlmoeForCausalLM", read)
