"""All that is known of a model before its weights are read."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Self

from serve.config import Config
from serve.errors import StartupError
from serve.models.config_reader import read_spec
from serve.models.hub import fetch_description, fetch_weights
from serve.models.sharding import check_layout
from serve.models.spec import ModelSpec

_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True, slots=True)
class WeightFiles:
    files: tuple[str, ...]  # with no patches either, the weights are dummies
    patches: tuple[str, ...]  # see `Checkpoint`
    stamp: str  # tells these contents from others, without reading them all

    @classmethod
    def of(cls, files: Iterable[str | Path], patches: Iterable[str | Path] = ()) -> Self:
        names = tuple(map(os.path.abspath, files)), tuple(map(os.path.abspath, patches))
        return cls(*names, _stamp(names[0] + names[1]))

    @property
    def unchanged(self) -> bool:
        return self.stamp == _stamp(self.files + self.patches)

    def watch(self) -> Callable[[], bool]:
        """Tells whether this machine's copy of the files is still as it is now."""
        here = self.of(self.files, self.patches)
        return lambda: here.unchanged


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
    return ModelDescription(str(folder), spec, WeightFiles.of(files), max_length)


def find_new_weights(config: Config, spec: ModelSpec, source: str) -> WeightFiles:
    """The weights at `source`, which must be of the model that is being served."""
    config = replace(config, model=source, revision=None)
    folder, theirs = _read(config)
    for name in (field.name for field in fields(spec) if field.name != "dtype"):
        if getattr(theirs, name) != getattr(spec, name):
            raise StartupError(f"{source} is not the model being served: its {name} differs.")
    return WeightFiles.of(fetch_weights(config, folder))


def _read(config: Config) -> tuple[Path, ModelSpec]:
    folder = fetch_description(config).absolute()
    spec = read_spec(folder)
    if config.attention_window:
        spec = spec.windowed(config.attention_window, config.attention_sinks or 0)
    return folder, spec


def _stamp(names: tuple[str, ...]) -> str:
    """Samples count too, because images and archives give different files the same time."""
    digest = sha256()
    for name in names:
        try:
            with open(name, "rb", buffering=0) as file:
                stat = os.fstat(file.fileno())
                digest.update(f"{stat.st_size} {stat.st_mtime_ns}".encode())
                for sample in range(_SAMPLES):
                    file.seek(stat.st_size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()
