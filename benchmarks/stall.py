"""The gaps between the tokens of 8 running streams while a 4,000-token prompt arrives."""

import asyncio
import statistics
import time
from itertools import pairwise

import numpy as np
from turns import parse_arguments, random_prompt, report

from serve import AsyncLLM, SamplingParams

STREAMS, LONG_PROMPT = 8, 4000
WARM_UP, CALM = 8, 64  # tokens of each stream before the long prompt: ignored, and then measured


async def one_round(llm: AsyncLLM, index: int) -> tuple[dict[str, float], float]:
    """The gaps in milliseconds, and the seconds that the long prompt took."""
    endless = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    arrivals: list[list[float]] = [[] for _ in range(STREAMS)]

    async def stream(number: int) -> None:
        async for _ in llm.generate(random_prompt(32, (index, number)), endless):
            arrivals[number].append(time.perf_counter())
        raise RuntimeError("a stream filled its context before the long prompt was done")

    async with asyncio.TaskGroup() as tasks:
        streams = [tasks.create_task(stream(number)) for number in range(STREAMS)]
        while min(map(len, arrivals)) < WARM_UP + CALM:
            await asyncio.sleep(0.05)
        start = time.perf_counter()
        async for _ in llm.generate(
            random_prompt(LONG_PROMPT, index), SamplingParams(max_tokens=1)
        ):
            end = time.perf_counter()
        while min(times[-1] for times in arrivals) < end:  # a frozen stream's gap is still open
            await asyncio.sleep(0.05)
        for task in streams:
            task.cancel()

    gaps = [gap for times in arrivals for gap in pairwise(times[WARM_UP:])]
    usual = [1000 * (b - a) for a, b in gaps if b <= start]
    during = [1000 * (b - a) for a, b in gaps if b > start and a < end]
    figures = {
        "usual (median)": statistics.median(usual),
        "meanwhile, median": statistics.median(during),
        "meanwhile, 99th percentile": np.percentile(during, 99),
        "meanwhile, longest": max(during),
    }
    return figures, end - start


async def main() -> None:
    arguments = parse_arguments(__doc__, rounds=3)
    async with AsyncLLM(arguments.model) as llm:
        rounds = [await one_round(llm, index) for index in range(arguments.rounds)]
    report("Milliseconds between tokens", [gaps for gaps, _ in rounds])
    print(f"The long prompt took {statistics.median(seconds for _, seconds in rounds):.1f} s")


if __name__ == "__main__":
    asyncio.run(main())
