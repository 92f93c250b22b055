"""MiniMax M2: a QK norm over all heads, partial rotation, and a corrected sigmoid router."""

from dataclasses import replace

from serve.models.config_reader import (
    Family,
    ModelConfig,
    read_attention,
    read_mixture,
    read_model,
    read_norm,
)
from serve.models.families import mixtral
from serve.models.layers.attention import QKNormSpec
from serve.models.spec import LayerSpec, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    if rotary_dim := getattr(config, "rotary_dim", None):  # which older transformers ignores
        config.rope_parameters.setdefault("partial_rotary_factor", rotary_dim / config.head_dim)
    return read_model(config, _read_layer)


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    qk_norm = QKNormSpec(float(config.rms_norm_eps), per_head=False)
    attention = read_attention(config, index, qk_norm=qk_norm, partial_rotary=True)
    mixture = read_mixture(config, config.num_local_experts, config.intermediate_size)
    router = replace(mixture.router, sigmoid=True, corrected=True)
    return LayerSpec(attention, replace(mixture, router=router), read_norm(config))


FAMILY = Family(
    "MiniMaxM2ForCausalLM",
    read,
    renames={**mixtral.FAMILY.renames, ".mlp.e_score_": ".mlp.gate.e_score_"},
)
