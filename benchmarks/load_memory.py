"""Peak resident memory while a model loads, beyond the interpreter with its imports. Linux only.

python benchmarks/load_memory.py [MODEL]
"""

import resource
import sys
import time
from pathlib import Path

import psutil

import serve.core.inline
from serve.config import Config
from serve.models.description import describe_model

model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
weights = sum(Path(file).stat().st_size for file in describe_model(Config(model)).weights.files)
bare, start = psutil.Process().memory_info().rss, time.perf_counter()
serve.LLM(model).generate("Hello", use_tqdm=False)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - bare
print(
    f"weights {weights / 2**20:,.0f} MiB, peak {peak / 2**20:,.0f} MiB "
    f"({peak / weights:.2f} times), {time.perf_counter() - start:.1f} s"
)
