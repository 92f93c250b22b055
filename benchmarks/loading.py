"""How long models take to load from the page cache, and their peak memory meanwhile. Linux only.

python benchmarks/loading.py MODEL[@int8|@int4] ... [--rounds 3] [--cache DIR] [--touch GIB]

Each figure is from a fresh process, and leaves out what importing takes. With --cache, each model
is also loaded from a weight cache in that folder. A virtual machine that gives free memory back to
its host can take seconds to fault in a gigabyte. --touch uses and frees so much just beforehand.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

TINY = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 64}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def load(model, options, touched):
    """Seconds, peak bytes, and the bytes of packed weights."""
    import gguf  # noqa: F401
    from transformers import AutoTokenizer, TokenizersBackend  # noqa: F401

    from serve import LLM
    from serve.kernels.cpu.packing import Packing

    with tempfile.TemporaryDirectory() as folder:  # this imports the rest
        (Path(folder) / "config.json").write_text(json.dumps(TINY))
        LLM(folder, load_format="dummy").close()
    sizes, linear = [], Packing.linear

    def counted(packing, matrices):
        sizes.extend(each.memory.nbytes for each in matrices)
        return linear(packing, matrices)

    Packing.linear = counted
    np.ones(int(touched * 2**30), np.uint8)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    bare, start = resident("VmRSS"), time.perf_counter()
    with LLM(model, **options):
        return time.perf_counter() - start, resident("VmHWM") - bare, sum(sizes)


def in_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(load, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache")
    parser.add_argument("--touch", type=float, default=0)
    args = parser.parse_args()
    for name in args.models:
        model, _, quantization = name.partition("@")
        for cache in dict.fromkeys([None, args.cache]):
            options = {"quantization": quantization or None, "weight_cache_dir": cache}
            _, *runs = (
                in_fresh_process(model, options, args.touch) for _ in range(1 + args.rounds)
            )
            seconds, peak, packed = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{name}{' from the cache' if cache else ''}: {seconds:.2f} s, "
                f"{packed / 2**20:,.0f} MiB packed, peak {peak / packed:.2f} times that",
                flush=True,
            )


if __name__ == "__main__":
    main()
