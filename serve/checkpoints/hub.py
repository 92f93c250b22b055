"""Turning a model's name into a folder on disk."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from serve.config import Config
from serve.errors import StartupError

# In order of preference. Each may instead be sharded, with an index named after it.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer*",
    "tekken.json",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
    "chat_template.json",
    "*.index.json",
)


def fetch_description(config: Config) -> Path:
    """The model's folder, with everything but the weights: enough to refuse it early."""
    folder = Path(config.model).expanduser()
    if not folder.exists():
        folder = _download(config, config.revision, _DESCRIPTION_FILES, quiet=True)
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{config.model} has no config.json. Give a model folder in the transformers format."
        )
    return folder


def fetch_weights(config: Config, folder: Path) -> list[Path]:
    """The files that hold the weights, downloading any that are missing."""
    for name in WEIGHT_FILES:
        index = folder / f"{name}.index.json"
        sharded = index.is_file() and not (folder / name).is_file()
        shards = set(read_json(index).get("weight_map", {}).values()) if sharded else ()
        files = [folder / file for file in sorted(shards or [name])]
        if not all(map(Path.is_file, files)) and not Path(config.model).expanduser().exists():
            _download(config, folder.name, [file.name for file in files])  # named for its commit
        missing = [file.name for file in files if not file.is_file()]
        if not missing:
            return files
        if sharded:
            raise StartupError(f"{config.model} lacks {missing[0]}, which {index.name} lists.")
    raise StartupError(f"{config.model} has no weights: neither {' nor '.join(WEIGHT_FILES)}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_untag)
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} is not readable JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} should hold a JSON object.")
    return content


def _untag(fields: dict[str, object]) -> object:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _download(
    config: Config, revision: str | None, patterns: Sequence[str], quiet: bool = False
) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    try:
        folder = snapshot_download(
            config.model,
            revision=revision,
            allow_patterns=list(patterns),
            tqdm_class=NoBar if quiet else None,
        )
        return Path(folder)
    except errors.HFValidationError:
        problem = "is neither a folder nor a valid hub id"
    except errors.GatedRepoError:
        problem = "is gated. Accept its licence on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        problem = "is neither a folder nor a model on the hub. If it is private, set HF_TOKEN"
    except OSError as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        reason = reason.removeprefix("Got: ").removesuffix(": None")
        problem = f"is not a folder, is not in the cache, and could not be downloaded: {reason}"
    raise StartupError(f"The model {config.model!r} {problem}.")
