"""Granite-MoE: Granite with experts, which its checkpoints stack in two tensors."""

from serve.models.config_reader import Family, ModelConfig, read_mixture, read_model, read_norm
from serve.models.families.granite import read_granite_attention, read_multipliers
from serve.models.spec import LayerSpec, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return read_model(config, _read_layer, read_multipliers(config))


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    mixture = read_mixture(config, config.num_local_experts, config.intermediate_size)
    return LayerSpec(read_granite_attention(config, index), mixture, read_norm(config))


FAMILY = Family(
    "GraniteMoeForCausalLM",
    read,
    renames={
        ".block_sparse_moe.": ".mlp.",
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
        ".router.layer.": ".gate.",
        ".router.": ".gate.",
    },
)
