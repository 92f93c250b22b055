"""GLM-4.7-Flash: DeepSeek V3's layers, with a list of which are dense."""

from serve.models.config_reader import Family, ModelConfig, read_model
from serve.models.families import deepseek_v3
from serve.models.spec import LayerSpec, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return read_model(config, _read_layer)


def _read_layer(config: ModelConfig, index: int) -> LayerSpec:
    return deepseek_v3.read_latent_layer(config, dense=config.mlp_layer_types[index] != "sparse")


FAMILY = Family("Glm4MoeLiteForCausalLM", read, deepseek_v3.FAMILY.renames)
