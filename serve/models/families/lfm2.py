"""LFM2: gated short convolutions, and a few layers of attention."""

from serve.models.config_reader import Family, ModelConfig, read_attention, read_model
from serve.models.layers.attention import QKNormSpec
from serve.models.layers.mlp import MLPSpec
from serve.models.layers.short_convolution import ShortConvolutionSpec
from serve.models.spec import LayerSpec, MixerSpec, ModelSpec, NormSpec


def read(config: ModelConfig) -> ModelSpec:
    return read_model(config, _read_layer, norm=NormSpec(float(config.norm_eps)))


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    mlp = MLPSpec(_inner_size(config))
    return LayerSpec(_read_mixer(config, index), mlp, NormSpec(float(config.norm_eps)))


def _read_mixer(config: ModelConfig, index: int) -> MixerSpec:
    if config.layer_types[index] == "conv":
        return ShortConvolutionSpec(config.hidden_size, config.conv_L_cache, config.conv_bias)
    return read_attention(config, index, qk_norm=QKNormSpec(float(config.norm_eps)))


def _inner_size(config: ModelConfig) -> int:
    size: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return size
    unit: int = config.block_multiple_of
    return -(-int(config.block_ffn_dim_multiplier * (2 * size // 3)) // unit) * unit


FAMILY = Family(
    "Lfm2ForCausalLM",
    read,
    renames={
        ".embedding_norm.": ".norm.",
        ".operator_norm.": ".input_layernorm.",
        ".ffn_norm.": ".post_attention_layernorm.",
        ".self_attn.out_proj.": ".self_attn.o_proj.",
        ".q_layernorm.": ".q_norm.",
        ".k_layernorm.": ".k_norm.",
        ".feed_forward.w1.": ".mlp.gate_proj.",
        ".feed_forward.w3.": ".mlp.up_proj.",
        ".feed_forward.w2.": ".mlp.down_proj.",
    },
)
