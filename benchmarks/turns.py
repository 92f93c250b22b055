"""Runs contenders in turns and prints medians and ratios, for the scripts in this folder.

A shared machine's speed drifts, so a ratio is taken within each round, and then its median.
"""

import argparse
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from serve import LLM, RequestOutput

T = TypeVar("T")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_BYTES = 2**29  # for engines that are alive together, each of which would take half the memory


def parse_arguments(description: str | None, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default=MODEL, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=rounds, help="default: %(default)s")
    return parser.parse_args()


def take_turns(title: str, contenders: Mapping[str, Callable[[int], float]], rounds: int) -> None:
    """Each contender is given the round's number, and returns its figure."""
    report(title, [{name: run(i) for name, run in contenders.items()} for i in range(rounds)])


def report(title: str, rounds: list[dict[str, float]]) -> None:
    """Each figure's median, and its ratio to the first with that ratio's range."""
    print(title)
    baseline = next(iter(rounds[0]))
    for name in rounds[0]:
        line = f"  {name:32}{statistics.median(figures[name] for figures in rounds):10,.1f}"
        if name != baseline:
            ratios = [figures[name] / figures[baseline] for figures in rounds]
            line += f"{statistics.median(ratios):8.2f}x  ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line, flush=True)


def timed(llm: LLM, prompts: Any, params: Any) -> tuple[list[RequestOutput], float]:
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    return results, time.perf_counter() - start


def generated(results: list[RequestOutput]) -> list[list[int]]:
    return [result.outputs[0].token_ids for result in results]


def random_prompt(length: int, seed: object) -> dict[str, list[int]]:
    """Of ids that any vocabulary has."""
    return {"prompt_token_ids": random.Random(str(seed)).choices(range(50, 300), k=length)}


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
