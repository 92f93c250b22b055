"""The whole GPU path over a driver that runs nothing, so that the host's work can be counted.

    python -m tests.kernels.stub_gpu SHAPE [--layers N] [--quantization int4]

The engine, the runner, Triton's compiler and its launchers are the real ones. Tensors are on the
host, cuBLAS only allocates its result, and a graph only counts its replays. It needs a process of
its own, because Triton chooses between its compiler and its interpreter when it is imported.
"""

import argparse
import ctypes
import itertools
import json
import math
import os
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from serve import SamplingParams
from serve.config import Config
from serve.core.inline import InlineEngine
from serve.engine.requests import Request
from serve.kernels.triton import TritonKernels, backend, gpu_tiling
from serve.models.description import describe_model
from serve.workers import transfer
from tests.kernels.shapes import QWEN3_SAMPLING, SHAPES, save_config


class StubDriver(driver.CudaDriver):
    def __init__(self, folder):
        library, source = folder / "libcuda.so.1", Path(__file__).with_name("stub_cuda.c")
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        subprocess.run(["cc", *flags, "-o", library, source], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        self.utils, self.launcher_cls = driver.CudaUtils(), driver.CudaLauncher

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class StubKernels(TritonKernels):
    def __init__(self):
        super().__init__(torch.device("cpu"), gpu_tiling(90, 132), batch_invariant=False)
        self.replays = 0

    def activation_dtype(self, weights):
        return weights

    def sample(self, logits, draws):
        return super().sample(logits, draws).zero_()  # or it would be whatever the memory held

    def capture(self, forward):
        result = forward()

        def replay():
            self.replays += 1
            return result

        return replay


class StubGpu:
    """An engine that is warmed up as on a GPU, with some streams decoding."""

    def __init__(self, folder, shape, layers=None, streams=32, **options):
        triton.runtime.driver.set_active(StubDriver(folder))
        backend.functional = SimpleNamespace(linear=lambda x, w, _: x.new_empty(len(x), len(w)))
        transfer._is_host = lambda device: False
        config = Config(
            save_config(folder, shape, **{"num_hidden_layers": layers} if layers else {}),
            load_format="dummy",
            max_num_batched_tokens=8192,
            kv_cache_memory_bytes=2**32,  # of which no page is touched
            **options,
        )
        self.kernels, self._ids = StubKernels(), itertools.count()
        self.engine = InlineEngine(config, describe_model(config), self.kernels).engine
        self.engine.executor._runner.warm_up()
        for _ in range(streams):
            self.add(20, max_tokens=10_000)
        self.engine.step()

    def add(self, length, max_tokens=1, **params):
        id_, params = next(self._ids), SamplingParams(**QWEN3_SAMPLING | params)
        scored, salt = params.prompt_logprobs is not None, str(id_).encode()
        self.engine.add(
            Request(id_, [1] * length, params, id_, max_tokens, frozenset(), scored, False, salt)
        )


@contextmanager
def counting(kernels):
    """Counts launches by kernel, empty ones, compilations and replays."""
    counts, run, replays = Counter(), triton.JITFunction.run, kernels.replays

    def counted(kernel, *args, grid, **options):
        counts.update([kernel.__name__] + ["empty"] * (not math.prod(grid)))
        return run(kernel, *args, grid=grid, **options)

    triton.knobs.runtime.jit_cache_hook = lambda **_: counts.update(["compiled"])
    with mock.patch.object(triton.JITFunction, "run", counted):
        yield counts
    triton.knobs.runtime.jit_cache_hook = None
    counts["replays"] = kernels.replays - replays


def count_steps(gpu):
    """What the host does in each kind of step."""
    adjusted = {"logprobs": 5, "frequency_penalty": 0.5, "logit_bias": {3: 1.0}}
    steps = {
        "decoding": lambda: None,
        "mixed": lambda: (gpu.add(700), gpu.add(33)),
        "adjusted": lambda: gpu.add(5, **adjusted),
        "scored": lambda: gpu.add(150, prompt_logprobs=2),
        "large": lambda: gpu.add(3001),
    }
    for name, prepare in steps.items():
        prepare()
        with counting(gpu.kernels) as counts:
            gpu.engine.step()
        yield name, counts
    for id_ in list(gpu.engine.scheduler.running):
        gpu.engine.abort(id_)
    gpu.add(9000)
    with counting(gpu.kernels) as counts:
        gpu.engine.step()
    yield "part of a prompt", counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--quantization")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(dict(count_steps(StubGpu(Path(folder), **vars(parser.parse_args()))))))
