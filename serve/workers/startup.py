"""From options to a running engine: load the model, and fit the KV cache to what is left."""

from pathlib import Path

import torch

from serve.config import Config
from serve.engine.loop import Engine
from serve.engine.requests import Capacity
from serve.errors import StartupError
from serve.kernels.selection import select_kernels
from serve.models.checkpoint import FLOAT_TYPES, Checkpoint, RandomWeights, TensorSource
from serve.models.decoder import Decoder
from serve.models.description import ModelDescription
from serve.models.families import FAMILIES
from serve.models.loader import Loader
from serve.workers.resources import available_memory, thread_count
from serve.workers.runner import Runner

_STEP_TOKENS = 512  # enough rows to be compute-bound on a CPU
_KV_SHARE = 0.5  # of the memory that is free once the weights are loaded


def start_engine(config: Config, model: ModelDescription) -> Engine:
    try:
        decoder = _load_decoder(config, model)
        cache_dtype = FLOAT_TYPES.get(config.kv_cache_dtype, torch.float16)
        capacity = Capacity(
            num_blocks=_count_blocks(config, model, cache_dtype),
            block_size=config.block_size,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens or _STEP_TOKENS,
        )
        runner = Runner(decoder, capacity, model.max_length, cache_dtype, config.enforce_eager)
    except MemoryError:
        raise StartupError("The system ran out of memory while the model was loading.") from None
    return Engine(runner, config.enable_prefix_caching)


def _load_decoder(config: Config, model: ModelDescription) -> Decoder:
    spec = model.spec
    source: TensorSource
    if model.weight_files:
        source = Checkpoint(list(map(Path, model.weight_files)), FAMILIES[spec.family].renames)
    else:
        source = RandomWeights(FLOAT_TYPES.get(spec.dtype, torch.float32))
    dtype = FLOAT_TYPES.get(config.dtype, source.dtype)
    needed, free = spec.num_weights * dtype.itemsize, available_memory()
    if needed > free:
        advice = "Set dtype to bfloat16" if dtype.itemsize > 2 else "Choose a smaller model"
        raise StartupError(
            f"The weights need {_size(needed)} of memory, but {_size(free)} is free. {advice}."
        )
    return Loader(spec, source, select_kernels(config, thread_count()), dtype).load(
        model.max_length
    )


def _count_blocks(config: Config, model: ModelDescription, dtype: torch.dtype) -> int:
    spec, free = model.spec, available_memory()
    token_bytes = 2 * len(spec.layers) * spec.kv_heads * spec.head_size * dtype.itemsize
    block_bytes = config.block_size * token_bytes
    most_needed = config.max_num_seqs * -(-model.max_length // config.block_size) * block_bytes
    budget = config.kv_cache_memory_bytes or min(int(free * _KV_SHARE), most_needed)
    if budget > free:
        raise StartupError(
            f"kv_cache_memory_bytes asks for {_size(budget)} of memory, but {_size(free)} is free."
        )
    if budget < block_bytes:
        raise StartupError(
            f"There is {_size(budget)} of memory for the KV cache, but one block takes "
            f"{_size(block_bytes)}. Free some memory or raise kv_cache_memory_bytes."
        )
    return budget // block_bytes


def _size(count: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count} bytes"
