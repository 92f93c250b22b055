"""Every option of the engine. `LLM(...)` and the command-line flags both derive from this."""

import difflib
import types
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, Union, get_args, get_origin

from serve.errors import StartupError

MAX_BLOCK_SIZE = 256


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, slots=True)
class Config:
    model: str
    revision: str | None = _option(None, "branch, tag or commit of a hub model")
    load_format: Literal["auto", "dummy"] = _option("auto", "dummy gives random weights")
    generation_config: Literal["auto", "vllm"] = _option(
        "auto", "auto takes sampling defaults from the model's file; vllm ignores them"
    )
    device: Literal["auto", "cpu"] = _option("auto", "where the model runs")
    kernels: Literal["auto", "cpu", "reference"] = _option("auto", "the kernel back end")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option(
        "auto", "precision of the weights; auto keeps the checkpoint's"
    )
    kv_cache_dtype: Literal["auto", "float16", "float32"] = _option(
        "auto", "precision of the KV cache; auto is 16 bits"
    )
    kv_cache_memory_bytes: int | None = _option(
        None, "size of the KV cache; by default it follows free memory"
    )
    block_size: int = _option(16, "tokens in a KV block")
    enable_prefix_caching: bool = _option(True, "reuse the KV of prompts that start alike")
    max_model_len: int | None = _option(
        None, "most tokens in a prompt and its output; by default the model's own limit"
    )
    max_num_seqs: int = _option(256, "most sequences running at once")
    max_num_batched_tokens: int | None = _option(
        None, "most tokens computed in one step; by default it follows the device"
    )
    enforce_eager: bool = _option(False, "call each kernel from Python instead of replaying steps")

    @classmethod
    def from_options(cls, model: object, options: dict[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        for name in options.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise TypeError(f"There is no option {name!r}. {hint}")
        return cls(str(model), **options)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not None or option.default is not None:
                _check(option.name, value, value_type(option.type))
        if self.block_size > MAX_BLOCK_SIZE:
            raise StartupError(
                f"block_size can be {MAX_BLOCK_SIZE} at most, not {self.block_size}."
            )


def value_type(annotation: Any) -> Any:
    """An option's type when it is set: `int` for `int | None`."""
    optional = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation)[0] if optional else annotation


def _check(name: str, value: object, kind: Any) -> None:
    if get_origin(kind) is Literal:
        valid, wanted = value in get_args(kind), f"one of {', '.join(get_args(kind))}"
    elif kind is int:
        valid, wanted = type(value) is int and value > 0, "a positive integer"
    else:
        valid, wanted = isinstance(value, kind), f"a {kind.__name__}"
    if not valid:
        raise StartupError(f"{name} must be {wanted}, not {value!r}.")
