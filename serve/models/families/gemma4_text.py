"""Gemma 4: full layers have larger heads, and each layer ends by scaling the residual.

Its small models share KV between layers and have per-layer embeddings. Its large ones use keys as
values, and may have experts beside each MLP.
"""

from dataclasses import replace

from serve.models.config_reader import Family, ModelConfig, read_activation, read_norm
from serve.models.families.gemma2 import read_gemma, read_gemma_attention
from serve.models.layers.attention import QKNormSpec
from serve.models.layers.mixture import MixtureSpec, RouterSpec
from serve.models.layers.mlp import MLPSpec
from serve.models.layers.parallel_mixture import ParallelMixtureSpec
from serve.models.spec import FeedForwardSpec, LayerSpec, ModelSpec, PerLayerEmbeddingSpec


def read(config: ModelConfig) -> ModelSpec:
    spec = read_gemma(config, _read_layer, read_norm(config))
    if size := getattr(config, "hidden_size_per_layer_input", 0):
        gate = read_activation(config.hidden_activation, gated=False)
        each = PerLayerEmbeddingSpec(config.vocab_size_per_layer_input, size, gate, spec.final_norm)
        spec = replace(spec, per_layer_embedding=each)
    return spec


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    norm, kind = read_norm(config), config.layer_types[index]
    kv_layer, owners = None, config.num_hidden_layers - config.num_kv_shared_layers
    if index >= owners:
        kv_layer = max(i for i in range(owners) if config.layer_types[i] == kind)
    attention = replace(
        read_gemma_attention(config, index, 1.0, QKNormSpec(norm.epsilon, values=True)),
        keys_as_values=config.attention_k_eq_v and kind == "full_attention",
        kv_layer=kv_layer,
    )
    feed_forward = _read_feed_forward(config, config.use_double_wide_mlp and index >= owners)
    return LayerSpec(attention, feed_forward, norm, norm, scaled=True)


def _read_feed_forward(config: ModelConfig, doubled: bool) -> FeedForwardSpec:
    activation = read_activation(config.hidden_activation)
    mlp = MLPSpec(config.intermediate_size * (1 + doubled), activation=activation)
    if not getattr(config, "enable_moe_block", False):
        return mlp
    router = RouterSpec(config.top_k_experts, renormalize=True, expert_scales=True)
    size = config.moe_intermediate_size
    mixture = MixtureSpec(config.num_experts, size, router, activation=activation)
    return ParallelMixtureSpec(mlp, mixture, read_norm(config))


FAMILY = Family(
    "Gemma4ForCausalLM",
    read,
    renames={
        ".experts.": ".mlp.experts.",
        ".router.scale": ".router_norm.weight",
        ".router.proj.": ".mlp.gate.",
        ".router.": ".mlp.gate.",
    },
)
