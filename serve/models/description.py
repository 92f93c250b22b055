"""All that is known of a model before its weights are read."""

from dataclasses import dataclass
from pathlib import Path

from serve.config import Config
from serve.errors import StartupError
from serve.models.config_reader import read_spec
from serve.models.hub import fetch_description, fetch_weights
from serve.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class ModelDescription:
    folder: str
    spec: ModelSpec
    weight_files: tuple[str, ...]  # none for dummy weights
    max_length: int


def describe_model(config: Config) -> ModelDescription:
    """Check that the model can run, and only then download its weights."""
    folder = fetch_description(config)
    spec = read_spec(folder)
    max_length = config.max_model_len or spec.context_length
    if max_length > spec.context_length:
        raise StartupError(
            f"max_model_len is {max_length:,}, but the model's context holds "
            f"{spec.context_length:,} tokens."
        )
    files: list[Path] = [] if config.load_format == "dummy" else fetch_weights(config, folder)
    return ModelDescription(str(folder), spec, tuple(map(str, files)), max_length)
