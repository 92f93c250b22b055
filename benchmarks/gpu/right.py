"""Whether the GPU path gives right answers: `make gpu-right`."""

import os
import sys

from benchmarks.gpu.parts import Part, argument_parser, python, run

_ENCODINGS = {
    "plain blocks": "_0 or _1",
    "K-quants": "_k",
    "GPTQ": "gptq",
    "other encodings": "not (_0 or _1 or _k or gptq)",
}
_REPEATED = "q8_0", "q4_0", "q5_k", "nvfp4", "gptq", "fp8"
# Most of a suite's time goes to compiling, so they are cut up to use the cores. (file, selection)
SUITES = {
    "products": ("test_conformance", "triton and test_linear"),
    "quantized products": ("test_conformance", "triton and quantized"),
    "attention": ("test_attention", "triton and not variant"),
    "variants of attention": ("test_attention", "triton and variant"),
    "other kernels": ("test_conformance", "triton and not (test_linear or quantized)"),
    "activations and routers": ("test_feed_forward", "triton"),
    "recurrence": ("test_recurrence", "triton"),
    "sampling": ("test_sampling", "triton"),
    **{name: ("test_encodings", f"triton and ({chosen})") for name, chosen in _ENCODINGS.items()},
    "16-bit encodings": ("test_triton", "each_encoding"),
    "16-bit products": ("test_triton", "product"),
    "16-bit attention": ("test_triton", "not (product or each_encoding)"),
    "models": ("test_triton_models", "not bfloat16"),
    "bfloat16 against transformers": ("test_triton_models", "bfloat16"),
    "graphs": ("test_cuda", "not repeats"),
    **{f"{name} repeats": ("test_cuda", f"repeats and {name}") for name in _REPEATED},
}
FAMILIES = {
    "Gemma and gpt-oss": "gemma or gpt_oss",
    "Qwen": "qwen",
    "other families": "not (gemma or gpt_oss or qwen)",
}
SANITIZED = {
    "kernels": (
        "test_triton",
        "bfloat16 and (products_in_16_bits or attention_in_16_bits) or different_filters",
    ),
    "encodings": ("test_triton", "own_order or as_a_table or each_encoding and q5_k"),
    "recurrence": ("test_recurrence", "triton and cut"),
}


def pytest(file: str, selection: str, folder: str = "kernels") -> list[str]:
    flags = "-v", "--tb=short", "-p", "no:cacheprovider", "-p", "benchmarks.gpu.right"
    return python("pytest", *flags, f"tests/{folder}/{file}.py", "-k", selection)


def pytest_runtest_logreport(report) -> None:
    """As a plugin, show a failure at once. Pytest keeps them for its end, which may not come."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)


def sanitized(tool: str, name: str, suite: tuple[str, str]) -> Part:
    """Without PyTorch's cache each tensor is an allocation, whose edges the sanitizer sees."""
    command = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", f"--tool={tool}"
    flags = "--error-exitcode=9", "--print-limit=10"
    return Part(f"{tool} {name}", [*command, *flags, *pytest(*suite)], 180)


if __name__ == "__main__":
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "2"}
    suites = [Part(name, pytest(*suite), 330) for name, suite in SUITES.items()]
    for name, selection in FAMILIES.items():
        command = pytest("test_families", f"on_triton and ({selection})", "models")
        suites.append(Part(name, [*command, "-m", "large"], 330))
    # The sanitizer comes second, when the kernels have been compiled.
    tools = "memcheck", "racecheck"
    stages = suites, [sanitized(tool, *each) for tool in tools for each in SANITIZED.items()]
    sys.exit(run(stages, argument_parser(__doc__).parse_args()))
