"""What a model's files say about generating: its end tokens and its sampling defaults."""

import logging
from dataclasses import replace
from pathlib import Path

from serve.checkpoints.hub import read_json
from serve.errors import RequestError, StartupError
from serve.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_eos_token_ids(folder: Path, vocab_size: int) -> set[int]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        whole = read_json(path) if path.is_file() else {}
        for part in (whole, whole.get("text_config") or {}):
            if (stated := part.get("eos_token_id")) is not None:
                listed = stated if isinstance(stated, list) else [stated]
                return {int(token) for token in listed if token in range(vocab_size)}
    return set()


def read_sampling_defaults(folder: Path) -> SamplingParams:
    path = folder / "generation_config.json"
    stated = read_json(path) if path.is_file() else {}
    defaults = {name: stated[name] for name in _FIELDS if stated.get(name) is not None}
    if defaults:
        logger.info(
            "Sampling defaults from %s: %s. Turn them off with --generation-config vllm.",
            path.name,
            ", ".join(f"{name}={value}" for name, value in defaults.items()),
        )
    if isinstance(top_k := defaults.get("top_k"), float) and top_k.is_integer():
        defaults["top_k"] = int(top_k)
    if defaults.get("top_p") == 0:  # with which transformers keeps the likeliest token alone
        defaults["top_p"] = 1e-9
    try:
        return replace(SamplingParams(), **defaults)
    except RequestError as error:
        raise StartupError(f"In {path}, {error} --generation-config vllm ignores it.") from None
