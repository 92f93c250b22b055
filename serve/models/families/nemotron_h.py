"""Nemotron-H and Nemotron 3: blocks of Mamba-2, of attention without RoPE, of an MLP or of experts.

A mixer's block and the feed-forward's block after it, if there is one, are one layer here.
"""

from serve.errors import StartupError
from serve.models.config_reader import (
    Family,
    ModelConfig,
    read_activation,
    read_attention,
    read_grouped_router,
    read_model,
    require_silu,
    require_unlimited_steps,
)
from serve.models.layers.mixture import MixtureSpec
from serve.models.layers.mlp import MLPSpec
from serve.models.layers.recurrent import MambaSpec
from serve.models.rope import Context
from serve.models.spec import FeedForwardSpec, LayerSpec, MixerSpec, ModelSpec, NormSpec


def read(config: ModelConfig) -> ModelSpec:
    norm = NormSpec(float(config.layer_norm_epsilon))
    layers: list[LayerSpec] = []
    for index, kind in enumerate(config.layers_block_type):
        if kind not in ("mlp", "moe"):
            layers.append(LayerSpec(_read_mixer(config, index), None, norm))
        elif layers and not layers[-1].feed_forward:
            feed_forward = _read_feed_forward(config, kind)
            layers[-1] = LayerSpec(layers[-1].mixer, feed_forward, norm, numbered_apart=True)
        else:
            raise StartupError(f"Block {index} is {kind!r}, which must follow Mamba or attention.")
    context = Context(config.max_position_embeddings)
    return read_model(config, tuple(layers), norm=norm, context=context)


def _read_mixer(config: ModelConfig, index: int) -> MixerSpec:
    if config.layers_block_type[index] == "full_attention":
        return read_attention(config, index, rope=False)
    require_silu(config, "mamba_hidden_act")
    require_unlimited_steps(config)
    return MambaSpec(
        heads=config.mamba_num_heads,
        key_heads=config.n_groups,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        taps=config.conv_kernel,
        epsilon=float(config.layer_norm_epsilon),
        convolution_bias=config.use_conv_bias,
        bias=config.use_bias,
    )


def _read_feed_forward(config: ModelConfig, kind: str) -> FeedForwardSpec:
    activation = read_activation(config.mlp_hidden_act, gated=False)
    if kind == "mlp":
        return MLPSpec(config.intermediate_size, config.mlp_bias, activation)
    return MixtureSpec(
        config.n_routed_experts,
        config.moe_intermediate_size,
        read_grouped_router(config),
        MLPSpec(config.moe_shared_expert_intermediate_size, config.mlp_bias, activation),
        activation=activation,
        latent_size=config.moe_latent_size or 0,
    )


# Whatever a block holds, its checkpoint calls that the mixer.
_ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
_MAMBA = "in_proj", "conv1d", "dt_bias", "A_log", "D", "out_proj"

FAMILY = Family(
    "NemotronHForCausalLM",
    read,
    renames={
        "backbone.": "model.",
        ".embeddings.": ".embed_tokens.",
        ".norm.": ".input_layernorm.",
        ".mixer.input_layernorm.": ".mamba.norm.",
        ".norm_f.": ".norm.",
        **{f".mixer.{name}": f".self_attn.{name}" for name in _ATTENTION},
        **{f".mixer.{name}": f".mamba.{name}" for name in _MAMBA},
        ".mixer.": ".mlp.",
        ".shared_experts.": ".shared_expert.",
    },
    skipped=("mtp.",),
)
