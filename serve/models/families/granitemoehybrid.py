"""Granite 4: Mamba-2 and attention, and an MLP that may have routed experts beside it."""

from dataclasses import replace

from serve.models.config_reader import (
    Family,
    ModelConfig,
    read_activation,
    read_attention,
    read_mixture,
    read_model,
    read_norm,
    require_silu,
    require_unlimited_steps,
)
from serve.models.families import granitemoe
from serve.models.families.granite import read_multipliers
from serve.models.layers.mixture import SHARED
from serve.models.layers.mlp import MLPSpec
from serve.models.layers.recurrent import MambaSpec
from serve.models.spec import FeedForwardSpec, LayerSpec, MixerSpec, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return read_model(config, _read_layer, read_multipliers(config))


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    return LayerSpec(_read_mixer(config, index), _read_feed_forward(config), read_norm(config))


def _read_mixer(config: ModelConfig, index: int) -> MixerSpec:
    if config.layer_types[index] == "linear_attention":
        require_silu(config, "hidden_act")
        require_unlimited_steps(config)
        return MambaSpec(
            heads=config.mamba_n_heads,
            key_heads=config.mamba_n_groups,
            key_size=config.mamba_d_state,
            value_size=config.mamba_d_head,
            taps=config.mamba_d_conv,
            epsilon=float(config.rms_norm_eps),
            convolution_bias=bool(config.mamba_conv_bias),
            bias=bool(config.mamba_proj_bias),
        )
    bias, scale = config.attention_bias, config.attention_multiplier
    rope = config.position_embedding_type == "rope"
    return read_attention(config, index, qkv_bias=bias, output_bias=bias, scale=scale, rope=rope)


def _read_feed_forward(config: ModelConfig) -> FeedForwardSpec:
    size, experts = config.shared_intermediate_size, config.num_local_experts
    if not experts:
        return MLPSpec(size, activation=read_activation(config.hidden_act), name=SHARED)
    mixture = read_mixture(config, experts, config.intermediate_size, shared_size=size)
    return replace(mixture, shared_gate=False)


FAMILY = Family(
    "GraniteMoeHybridForCausalLM",
    read,
    renames={
        ".shared_mlp.input_linear.": f".{SHARED}.gate_up_proj.",
        ".shared_mlp.output_linear.": f".{SHARED}.down_proj.",
        **granitemoe.FAMILY.renames,
    },
)
