"""DeepSeek V3 and R1: latent attention, a few dense layers, and then experts in groups."""

from dataclasses import replace

from serve.errors import StartupError
from serve.models.config_reader import Family, ModelConfig, read_mlp, read_model, read_norm
from serve.models.families import glm4_moe
from serve.models.layers.latent_attention import LatentAttentionSpec
from serve.models.rope import read_rope, yarn_amplitude
from serve.models.spec import LayerSpec, ModelSpec, NormSpec

# Fields of DeepSeek's own code, which has other values for V2.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def read(config: ModelConfig) -> ModelSpec:
    for name, supported in _FIXED.items():
        if (value := getattr(config, name, supported)) != supported:
            raise StartupError(f"{name} {value!r} is not supported; {supported!r} is.")
    return read_model(config, _read_layer)


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    return read_latent_layer(config, dense=index < config.first_k_dense_replace)


def read_latent_layer(config: ModelConfig, dense: bool) -> LayerSpec:
    parameters, rotary_size = config.rope_parameters, config.qk_rope_head_dim
    scale = (config.qk_nope_head_dim + rotary_size) ** -0.5
    if parameters["rope_type"] != "default" and (strength := parameters.get("mscale_all_dim")):
        scale *= yarn_amplitude(parameters["factor"], strength) ** 2
    rope = read_rope(parameters, rotary_size, config.max_position_embeddings)
    attention = LatentAttentionSpec(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_size=config.kv_lora_rank,
        rotary_size=rotary_size,
        content_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        scale=scale,
        rope=replace(rope, interleaved=bool(config.rope_interleave)),
        norm=NormSpec(1e-6),  # whatever rms_norm_eps is
        bias=config.attention_bias,
    )
    feed_forward = read_mlp(config) if dense else glm4_moe.read_glm_mixture(config)
    return LayerSpec(attention, feed_forward, read_norm(config))


FAMILY = Family("DeepseekV3ForCausalLM", read, glm4_moe.FAMILY.renames)
