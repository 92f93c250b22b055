"""The GPU tests, the kernel benchmarks and two whole models, in one table: `make gpu-check`.

It needs no network, no tokenizer and no C++ build. A part that fails does not stop the others.
"""

import gc
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.kernel_speed import measure, prepare, print_row
from serve import LLM, SamplingParams
from serve.bench.ceilings import Ceilings
from serve.bench.workload import Workload
from serve.config import Config
from serve.models.description import describe_model

Row = tuple[str, ...]

TEST_SECONDS = 240
# Each runs in a process of its own, since most of its time goes to compiling. (file, selection)
TESTS = [
    ("test_conformance", "triton and linear"),
    ("test_conformance", "triton and attention and not linear"),
    ("test_conformance", "triton and not attention and not linear"),
    ("test_sampling", "triton"),
    ("test_triton", "products"),
    ("test_triton", "not products"),
    ("test_triton_models", ""),
    ("test_cuda", ""),
]
MODELS = {
    "Qwen3-0.6B": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "vocab_size": 151_936,
        "tie_word_embeddings": True,
    },
    "Llama-3.1-8B": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 128_256,
        "tie_word_embeddings": False,
    },
}
BOTH_MODELS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
CROWD = Workload(256, 562, 562, range_ratio=462.5 / 562, seed=0)  # lengths from 100 to 1,024
STREAM = Workload(1, 100, 512, seed=1)


def run_tests() -> Iterator[Row]:
    with ThreadPoolExecutor(len(TESTS)) as pool:
        results = list(pool.map(lambda test: _pytest(*test), TESTS))
    for (file, selection), (_, output) in zip(TESTS, results, strict=True):
        yield f"{file} {selection.removeprefix('triton').removeprefix(' and ')}"[:42], _last(output)
    if failures := [output for passed, output in results if not passed]:
        raise AssertionError("\n".join(failures))


def _pytest(file: str, selection: str) -> tuple[bool, str]:
    if file == "test_sampling" and not importlib.util.find_spec("scipy"):
        return True, "skipped: needs scipy"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    try:
        done = subprocess.run(
            [*command, f"tests/kernels/{file}.py", "-k", selection],
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "2"},
            capture_output=True,
            text=True,
            timeout=TEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False, f"{file} did not finish in {TEST_SECONDS} s"
    return done.returncode == 0, done.stderr + done.stdout


def _last(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def run_model(name: str, ceilings: Ceilings) -> Iterator[Row]:
    shape = BOTH_MODELS | MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/config.json", "w") as file:
            json.dump(shape, file)
        options = {"load_format": "dummy", "dtype": "bfloat16"}
        weights = describe_model(Config(folder, **options)).spec.num_weights
        if not shape["tie_word_embeddings"]:  # a step reads one row of the embedding
            weights -= shape["vocab_size"] * shape["hidden_size"]
        start = time.perf_counter()
        with LLM(folder, **options) as llm:
            yield f"{name}, ready", f"{time.perf_counter() - start:.1f} s"
            rate = _tokens_per_second(llm, CROWD, shape["vocab_size"])
            yield f"{name}, {CROWD.num_prompts} requests", f"{rate:,.0f} tokens/s"
            rate = _tokens_per_second(llm, STREAM, shape["vocab_size"])
            share = rate * 2 * weights / ceilings.bytes_per_second
            yield f"{name}, one stream", f"{rate:,.0f} tokens/s", "", "", f"{share:.0%}"


def _tokens_per_second(llm: LLM, workload: Workload, vocab_size: int) -> float:
    """Output tokens, over the time that includes the prompts."""
    turns = [turn for [turn] in workload.sessions(vocab_size)]
    prompts = [{"prompt_token_ids": turn.tokens} for turn in turns]
    params = [
        SamplingParams(temperature=0.6, max_tokens=turn.output_len, ignore_eos=True)
        for turn in turns
    ]
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    if tokens != sum(turn.output_len for turn in turns):
        raise AssertionError("Some requests ended early, so their logits were not finite.")
    return tokens / seconds


def main() -> int:
    start, errors = time.perf_counter(), []
    kernels, ceilings = prepare()
    parts = {"tests": run_tests(), "kernels": measure(kernels, ceilings)}
    for name, rows in (parts | {name: run_model(name, ceilings) for name in MODELS}).items():
        gc.collect()
        torch.cuda.empty_cache()
        try:
            for row in rows:
                print_row(row)
        except Exception:
            print_row((name, "FAILED"))
            errors.append(traceback.format_exc())
    print_row(("in all", f"{time.perf_counter() - start:.0f} s"))
    print(*errors, sep="\n", end="", file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. `make test` checks the Triton kernels without one.")
    sys.exit(main())
