"""Qwen3-Next: three layers of the gated delta rule to each of gated attention, and experts."""

from dataclasses import replace

from serve.models.config_reader import (
    Family,
    ModelConfig,
    read_attention,
    read_model,
    require_silu,
)
from serve.models.families.qwen2_moe import read_qwen_feed_forward
from serve.models.layers.attention import QKNormSpec
from serve.models.layers.recurrent import DeltaRuleSpec
from serve.models.spec import FeedForwardSpec, LayerSpec, MixerSpec, ModelSpec, NormSpec


def read(config: ModelConfig) -> ModelSpec:
    shared_size, layers = config.shared_expert_intermediate_size, range(config.num_hidden_layers)
    feed_forwards = [read_qwen_feed_forward(config, index, shared_size) for index in layers]
    return read_qwen_hybrid(config, feed_forwards, interleaved=True)


def read_qwen_hybrid(
    config: ModelConfig, feed_forwards: list[FeedForwardSpec], interleaved: bool = False
) -> ModelSpec:
    norm = NormSpec(float(config.rms_norm_eps), offset=1.0)
    layers = tuple(
        LayerSpec(_read_mixer(config, index, norm, interleaved), feed_forward, norm)
        for index, feed_forward in enumerate(feed_forwards)
    )
    return read_model(config, layers, norm=norm)


def _read_mixer(config: ModelConfig, index: int, norm: NormSpec, interleaved: bool) -> MixerSpec:
    if config.layer_types[index] == "linear_attention":
        require_silu(config, "hidden_act")
        return DeltaRuleSpec(
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            epsilon=norm.epsilon,
            interleaved=interleaved,
        )
    bias, qk_norm = config.attention_bias, QKNormSpec(norm.epsilon, offset=norm.offset)
    attention = read_attention(
        config, index, qkv_bias=bias, output_bias=bias, qk_norm=qk_norm, partial_rotary=True
    )
    return replace(attention, gated=True)


FAMILY = Family("Qwen3NextForCausalLM", read, skipped=("mtp.",))
