"""The host's time for a step of Qwen3-0.6B's shape, over a driver that runs nothing.

    python -m benchmarks.gpu.host_time

It needs no GPU. It leaves out what the real driver, cuBLAS and a graph's launch would add.
"""

import statistics
import tempfile
import time
from pathlib import Path

import triton

from tests.kernels.stub_gpu import StubGpu, counting

ROUNDS = 100


def main(gpu: StubGpu) -> None:
    print(f"Triton {triton.__version__}, 32 streams")
    for name, prompt in ("decoding", 0), ("with a prompt of 512", 512), ("with one of 4,096", 4096):

        def step(prompt=prompt) -> float:
            if prompt:
                gpu.add(prompt)
            began = time.perf_counter()
            gpu.engine.step()
            return time.perf_counter() - began

        with counting(gpu.kernels) as counts:
            step()
        launches = sum(count for kernel, count in counts.items() if kernel.startswith("_"))
        whole = statistics.median(step() for _ in range(ROUNDS))
        in_launchers = statistics.median(launchers_time(gpu, step) for _ in range(ROUNDS))
        print(
            f"  {name:22}{1e3 * whole:6.2f} ms a step, {counts['replays']} replays, "
            f"{launches:3} Triton launches in {1e3 * in_launchers:.2f} ms"
        )


def launchers_time(gpu: StubGpu, step) -> float:
    """In the back end's methods, with their allocations and their arithmetic."""
    spent, methods = [], ("embed", "add_rms_norm", "linear", "rope_and_store", "attention")

    def timed(method):
        def call(*args):
            began = time.perf_counter()
            result = method(*args)
            spent.append(time.perf_counter() - began)
            return result

        return call

    for name in *methods, "logits", "sample":
        setattr(gpu.kernels, name, timed(getattr(gpu.kernels, name)))
    step()
    for name in *methods, "logits", "sample":
        delattr(gpu.kernels, name)
    return sum(spent)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(StubGpu(Path(folder), "Qwen3-0.6B"))
