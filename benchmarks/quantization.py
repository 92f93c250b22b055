"""How far quantization moves a model's predictions, here and, if it is installed, in llama.cpp.

python benchmarks/quantization.py [MODEL] [--text FILE] [--tokens N] [--gguf FILE ...]

Every variant predicts each token of the text, and is compared with Lockstep in float32. With
--gguf, the variants are those files of the model, in both engines.
"""

import argparse
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoTokenizer

from serve import LLM, SamplingParams
from serve.kernels.cpu import CpuKernels

WINDOW = 512  # tokens in each prompt
VARIANTS = [{}, {"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--tokens", type=int, default=2048, help="at most this many are used")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    args = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text())[: args.tokens]
    if len(ids) < 2:
        parser.error("at least two tokens are needed")
    prompts = [ids[start : start + WINDOW] for start in range(0, len(ids) - 1, WINDOW)]

    exact = lockstep_logits(args.model, prompts, kv_cache_dtype="float32")
    print(f"{len(exact):,} predictions\n")
    print("| variant | KL divergence | top-1 agreement |\n|---|---|---|")
    for name, logits in files(args.gguf, prompts) if args.gguf else variants(args.model, prompts):
        divergence, agreement = compare(exact, logits)
        print(f"| {name} | {divergence:.3g} | {agreement:.1%} |", flush=True)


def variants(model: str, prompts: list[list[int]]) -> Iterator[tuple[str, Tensor]]:
    for options in VARIANTS:
        name = ", ".join(f"{key}={value}" for key, value in options.items())
        yield name or "default", lockstep_logits(model, prompts, **options)
    if importlib.util.find_spec("llama_cpp"):
        from peers.to_gguf import gguf_path

        for kind in ("f16", "q8_0", "q4_0"):
            yield f"llama.cpp {kind}", llama_cpp_logits(gguf_path(model, kind), prompts)


def files(paths: list[Path], prompts: list[list[int]]) -> Iterator[tuple[str, Tensor]]:
    for path in paths:
        yield path.name, lockstep_logits(str(path), prompts)
        if importlib.util.find_spec("llama_cpp"):
            yield f"llama.cpp {path.name}", llama_cpp_logits(path, prompts)


def lockstep_logits(model: str, prompts: list[list[int]], **options: str) -> Tensor:
    """The API gives only the likeliest tokens, so this listens to the kernel that picks them."""
    rows, logprobs = [], CpuKernels.logprobs

    def listen(kernels, logits, *rest):
        rows.append(logits.clone())
        return logprobs(kernels, logits, *rest)

    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    llm = LLM(model, device="cpu", kernels="cpu", **options)
    with llm, mock.patch.object(CpuKernels, "logprobs", listen):
        for prompt in prompts:
            llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return torch.cat(rows)


def llama_cpp_logits(path: Path, prompts: list[list[int]]) -> Tensor:
    from llama_cpp import Llama

    llama = Llama(str(path), n_ctx=WINDOW, logits_all=True, verbose=False)
    rows = []
    for prompt in prompts:
        llama.reset()
        llama.eval(prompt)
        rows.append(torch.tensor(llama.scores[: len(prompt) - 1]))
    return torch.cat(rows)


def compare(exact: Tensor, other: Tensor) -> tuple[float, float]:
    """The mean KL divergence in nats, and the share of rows with the same likeliest token."""
    total = 0.0
    for p, q in zip(exact.split(16), other.split(16), strict=True):
        p, q = p.double().log_softmax(dim=1), q.double().log_softmax(dim=1)
        total += float((p.exp() * (p - q)).sum())
    return total / len(exact), float((exact.argmax(dim=1) == other.argmax(dim=1)).float().mean())


if __name__ == "__main__":
    main()
