"""Qwen3.5: Qwen3-Next with dense MLPs, and a tensor for each of the delta rule's projections."""

from serve.models.config_reader import Family, ModelConfig, read_mlp
from serve.models.families.qwen3_next import read_qwen_hybrid
from serve.models.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return read_qwen_hybrid(config, [read_mlp(config)] * config.num_hidden_layers)


# A text model that was taken from a multimodal checkpoint keeps its names.
FAMILY = Family(
    "Qwen3_5ForCausalLM", read, {"model.language_model.": "model."}, ("mtp.", "model.visual.")
)
