"""Batch throughput of two ranks with a thread each, against one process with one thread."""

import os
import random
from contextlib import ExitStack
from functools import partial

from turns import KV_BYTES, generated, parse_arguments, random_prompt, take_turns, timed

from serve import LLM, SamplingParams

LAYOUTS = {
    "one process": {},
    "pipeline parallel, 2 stages": {"pipeline_parallel_size": 2},
    "tensor parallel, 2 ranks": {"tensor_parallel_size": 2},
    "data parallel, 2 replicas": {"data_parallel_size": 2},
}
LENGTHS = 32, 128  # of prompts and outputs, as in the batch of peers/compare.py
REQUESTS = 32, 128  # that batch, and one whose ends count for less


def tokens_per_second(llm: LLM, requests: int, round_index: int) -> float:
    lengths = random.Random(0)
    prompts = [
        random_prompt(lengths.randint(*LENGTHS), (requests, round_index, i))
        for i in range(requests)
    ]
    params = [
        SamplingParams(temperature=0, max_tokens=lengths.randint(*LENGTHS), ignore_eos=True)
        for _ in prompts
    ]
    results, seconds = timed(llm, prompts, params)
    return sum(map(len, generated(results))) / seconds


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=3)
    os.environ["OMP_NUM_THREADS"] = "1"
    with ExitStack() as engines:
        llms = {}
        for name, layout in LAYOUTS.items():
            llms[name] = LLM(arguments.model, kv_cache_memory_bytes=2 * KV_BYTES, **layout)
            timed(engines.enter_context(llms[name]), random_prompt(8, "warm"), SamplingParams())
        for count in REQUESTS:
            contenders = {
                name: partial(tokens_per_second, llm, count) for name, llm in llms.items()
            }
            take_turns(f"Generated tokens a second, {count} requests", contenders, arguments.rounds)


if __name__ == "__main__":
    main()
