"""All that is known of a model before its weights are read."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from serve.checkpoints.hub import fetch_description, fetch_weights
from serve.checkpoints.weight_files import WeightFiles
from serve.config import Config
from serve.errors import StartupError
from serve.models.config_reader import read_spec
from serve.models.sharding import check_layout
from serve.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class ModelDescription:
    folder: str
    spec: ModelSpec
    weights: WeightFiles
    max_length: int
    weight_version: str = "default"


def describe_model(config: Config) -> ModelDescription:
    """Check that the model can run, and only then download its weights."""
    folder, spec = _read(config)
    check_layout(spec, config)
    max_length = config.max_model_len or spec.context_length
    if max_length > spec.context_length:
        raise StartupError(
            f"max_model_len is {max_length:,}, but the model's context holds "
            f"{spec.context_length:,} tokens."
        )
    files = [] if config.load_format == "dummy" else fetch_weights(config, folder)
    weights = WeightFiles.open(files, hold=_on_one_machine(config))
    return ModelDescription(str(folder), spec, weights, max_length)


def find_new_weights(config: Config, spec: ModelSpec, source: str) -> WeightFiles:
    """The weights at `source`, which must be of the model that is being served."""
    config = replace(config, model=source, revision=None)
    folder, theirs = _read(config)
    for name in (field.name for field in fields(spec) if field.name != "dtype"):
        if getattr(theirs, name) != getattr(spec, name):
            raise StartupError(f"{source} is not the model being served: its {name} differs.")
    files = fetch_weights(config, folder)
    return WeightFiles.open(files, hold=_on_one_machine(config), copy_remote=True)


def _on_one_machine(config: Config) -> bool:
    return config.distributed_executor_backend != "ray"


def _read(config: Config) -> tuple[Path, ModelSpec]:
    folder = fetch_description(config).absolute()
    spec = read_spec(folder)
    if config.attention_window:
        spec = spec.windowed(config.attention_window, config.attention_sinks or 0)
    return folder, spec
