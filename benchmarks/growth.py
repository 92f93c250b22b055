"""How time and memory grow with requests and with context, beside what the arithmetic requires.

For dense models, on Linux. Memory is the peak beyond that of the loaded, idle engine.
"""

import re
from pathlib import Path
from typing import NamedTuple

from turns import in_new_process, parse_arguments, random_prompt, report, timed

from serve import LLM, SamplingParams
from serve.config import Config
from serve.models.description import describe_model
from serve.models.spec import ModelSpec
from serve.workers.cache_groups import kv_needs


class Work(NamedTuple):
    requests: int
    prompt: int
    output: int


RUNNING = 32  # at once, so that more requests do not also mean more efficient steps
PAIRS = (
    {"32 requests": Work(32, 16, 8), "320 requests": Work(320, 16, 8)},
    {"2,000 tokens of context": Work(1, 1992, 8), "8,000 tokens of context": Work(1, 7992, 8)},
)


def measure(model: str, work: Work) -> dict[str, float]:
    prompts = [random_prompt(work.prompt, i) for i in range(work.requests)]
    params = SamplingParams(temperature=0, max_tokens=work.output, ignore_eos=True)
    with LLM(model, max_num_seqs=RUNNING) as llm:
        timed(llm, random_prompt(8, "warm"), params)
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
        idle = peak_mebibytes()
        _, seconds = timed(llm, prompts, params)
        return {"Seconds": seconds, "Peak MiB": peak_mebibytes() - idle}


def peak_mebibytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def required(spec: ModelSpec, work: Work) -> dict[str, float]:
    tokens, mixers = work.prompt + work.output - 1, [layer.mixer for layer in spec.layers]
    head = spec.vocab_size * spec.hidden_size
    body = spec.num_weights - head * (1 if spec.tied_embeddings else 2)
    attention = sum(mixer.heads * mixer.head_size for mixer in mixers) * tokens * (tokens + 1)
    flops = 2 * (body * tokens + head * work.output + attention)
    kv_bytes = tokens * sum(2 * n.kv_heads * n.head_size for n in kv_needs(spec).values()) * 2
    return {
        "GFLOP required": work.requests * flops / 1e9,
        "MiB of KV written": work.requests * kv_bytes / 2**20,
    }


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=3)
    model = arguments.model
    spec = describe_model(Config(model)).spec
    for pair in PAIRS:
        rounds = [
            {
                name: in_new_process(measure, model, work) | required(spec, work)
                for name, work in pair.items()
            }
            for _ in range(arguments.rounds)
        ]
        for figure in ("Seconds", "GFLOP required", "Peak MiB", "MiB of KV written"):
            report(figure, [{name: each[name][figure] for name in pair} for each in rounds])
        print()


if __name__ == "__main__":
    main()
