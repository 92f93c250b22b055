"""What families are written with: readers for the config fields that most of them share.

Each refuses a setting that the decoder would get wrong.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from serve.errors import StartupError
from serve.models.layers.attention import AttentionSpec, QKNormSpec
from serve.models.layers.mixture import MixtureSpec, RouterSpec
from serve.models.layers.mlp import MLPSpec
from serve.models.rope import read_context, read_rope
from serve.models.spec import LayerSpec, ModelSpec, Multipliers, NormSpec

ModelConfig: TypeAlias = Any  # transformers' class for one family, each with fields of its own


@dataclass(frozen=True, slots=True)
class Family:
    """The models of one `model_type`: how to read their config, and their tensors' names."""

    architecture: str
    read: Callable[[ModelConfig], ModelSpec]
    # Parts of tensor names, from the checkpoint's spelling to Llama's. Applied in order.
    renames: Mapping[str, str] = field(default_factory=dict)


def transformers_config(stated: dict[str, Any]) -> ModelConfig:
    """transformers' own class, which fills in the family's defaults and older spellings."""
    from transformers import CONFIG_MAPPING  # not before the quick refusals, as it takes seconds

    return CONFIG_MAPPING[stated["model_type"]].from_dict(stated)


def read_model(
    config: ModelConfig,
    read_layer: Callable[[ModelConfig, int], LayerSpec],
    multipliers: Multipliers | None = None,
) -> ModelSpec:
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(read_layer(config, index) for index in range(config.num_hidden_layers)),
        final_norm=read_norm(config),
        tied_embeddings=config.tie_word_embeddings,
        multipliers=multipliers or Multipliers(),
        context=read_context(config.rope_parameters, config.max_position_embeddings),
        dtype=str(config.dtype or "float32").removeprefix("torch."),
    )


def read_norm(config: ModelConfig) -> NormSpec:
    return NormSpec(float(config.rms_norm_eps))


def read_attention(
    config: ModelConfig,
    index: int,
    *,
    window: int | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: QKNormSpec | None = None,
    scale: float | None = None,
    partial_rotary: bool = False,
) -> AttentionSpec:
    """Layer `index` has the `window` unless the config's `layer_types` says that it is full."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise StartupError(f"num_key_value_heads ({kv_heads}) does not divide the {heads} heads.")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope = config.rope_parameters
    rotary_share = rope.get("partial_rotary_factor") or 1
    if rotary_share != 1 and not partial_rotary:
        raise StartupError(f"partial_rotary_factor is not supported in {config.model_type}.")
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[index] not in ("full_attention", "sliding_attention"):
        raise StartupError(f"The layer type {kinds[index]!r} is not supported.")
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=head_size**-0.5 if scale is None else float(scale),
        rope=read_rope(rope, int(head_size * rotary_share), config.max_position_embeddings),
        qk_norm=qk_norm,
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        window=None if kinds and kinds[index] == "full_attention" else window or None,
    )


def read_mlp(config: ModelConfig, *, bias: bool = False) -> MLPSpec:
    _check_activation(config)
    return MLPSpec(config.intermediate_size, bias)


def read_mixture(
    config: ModelConfig,
    experts: int,
    inner_size: int,
    *,
    renormalize: bool = True,
    shared_size: int = 0,
) -> MixtureSpec:
    _check_activation(config)
    if not 0 < config.num_experts_per_tok <= experts:
        raise StartupError(f"num_experts_per_tok must be from 1 to the {experts} experts.")
    router = RouterSpec(config.num_experts_per_tok, renormalize)
    return MixtureSpec(experts, inner_size, router, MLPSpec(shared_size) if shared_size else None)


def _check_activation(config: ModelConfig) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"hidden_act {config.hidden_act!r} is not supported; silu is.")
