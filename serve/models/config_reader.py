"""Reading config.json into a `ModelSpec`, and refusing what the decoder would get wrong."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from serve.checkpoints.hub import read_json
from serve.errors import StartupError
from serve.models.families import FAMILIES, Family
from serve.models.rope import read_rope
from serve.models.spec import LayerSpec, MixtureSpec, ModelSpec, Multipliers


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    stated = read_json(path)
    family = _find_family(stated)
    try:
        return _describe(transformers_config(stated), family)
    except StartupError:
        raise
    except Exception as error:  # its validators raise many kinds
        raise StartupError(f"{path} is not valid: {' '.join(str(error).split())}") from None


def transformers_config(stated: dict[str, Any]) -> Any:
    """transformers' own class, which fills in the family's defaults and older spellings."""
    from transformers import CONFIG_MAPPING  # not before the quick refusals, as it takes seconds

    return CONFIG_MAPPING[stated["model_type"]].from_dict(stated)


def _find_family(stated: Mapping[str, Any]) -> Family:
    family = FAMILIES.get(str(stated.get("model_type")))
    named = (stated.get("architectures") or [None])[0]
    if family is None or named not in (None, family.architecture):
        supported = ", ".join(known.architecture for known in FAMILIES.values())
        raise StartupError(
            f"The architecture {named or 'of this model'} (model_type "
            f"{stated.get('model_type')!r}) is not supported. These are: {supported}."
        )
    if scheme := stated.get("quantization_config") or stated.get("quantization"):
        method = scheme.get("quant_method", "an unnamed method") if type(scheme) is dict else scheme
        raise StartupError(
            f"This checkpoint is quantized with {method}, which is not supported. "
            "Use the model's bfloat16, float16 or float32 checkpoint."
        )
    for name in family.unsupported:
        if stated.get(name) is not None:
            raise StartupError(f"The config option {name} is not supported.")
    if stated.get("hidden_act", "silu") not in ("silu", "swish"):
        raise StartupError(f"hidden_act {stated['hidden_act']!r} is not supported; silu is.")
    return family


def _describe(config: Any, family: Family) -> ModelSpec:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise StartupError(f"num_key_value_heads ({kv_heads}) does not divide the {heads} heads.")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope = config.rope_parameters
    rotary_share = rope.get("partial_rotary_factor") or 1
    if rotary_share != 1 and not family.partial_rotary:
        raise StartupError(f"partial_rotary_factor is not supported in {family.architecture}.")
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=tuple(
            LayerSpec(_window(config, family, index), _mixture(config, family, index))
            for index in range(config.num_hidden_layers)
        ),
        context_length=_context_length(config),
        norm_epsilon=float(config.rms_norm_eps),
        qk_norm=family.qk_norm,
        qkv_bias=_setting(config, family.qkv_bias),
        output_bias=_setting(config, family.output_bias),
        mlp_bias=_setting(config, family.mlp_bias),
        tied_embeddings=config.tie_word_embeddings,
        multipliers=_multipliers(config, family, head_size),
        rope=read_rope(rope, int(head_size * rotary_share), config.max_position_embeddings),
        dtype=str(config.dtype or "float32").removeprefix("torch."),
    )


def _setting(config: Any, source: object) -> Any:
    return getattr(config, source) if isinstance(source, str) else source


def _context_length(config: Any) -> int:
    """YaRN and linear scaling are often switched on without raising max_position_embeddings."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] not in ("yarn", "linear"):
        return stated
    original = rope.get("original_max_position_embeddings", stated)
    return max(stated, int(original * (rope.get("factor") or 1)))


def _window(config: Any, family: Family, layer: int) -> int | None:
    window = _setting(config, family.window) or None
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] not in ("full_attention", "sliding_attention"):
        raise StartupError(f"The layer type {kinds[layer]!r} is not supported.")
    return None if kinds and kinds[layer] == "full_attention" else window


def _mixture(config: Any, family: Family, layer: int) -> MixtureSpec | None:
    experts = _setting(config, family.experts)
    dense = layer in (getattr(config, "mlp_only_layers", None) or ())
    if not experts or dense or (layer + 1) % getattr(config, "decoder_sparse_step", 1):
        return None
    if not 0 < config.num_experts_per_tok <= experts:
        raise StartupError(f"num_experts_per_tok must be from 1 to the {experts} experts.")
    return MixtureSpec(
        experts=experts,
        top_k=config.num_experts_per_tok,
        inner_size=_setting(config, family.expert_size),
        renormalize=_setting(config, family.renormalize),
        shared_size=_setting(config, family.shared_expert_size),
    )


def _multipliers(config: Any, family: Family, head_size: int) -> Multipliers:
    if not family.multipliers:
        return Multipliers(embedding=1.0, attention=head_size**-0.5, residual=1.0, logits=1.0)
    return Multipliers(
        embedding=float(config.embedding_multiplier),
        attention=float(config.attention_multiplier),
        residual=float(config.residual_multiplier),
        logits=1 / config.logits_scaling,
    )
