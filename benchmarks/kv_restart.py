"""The first token after a 2,000-token prefix: read from disk after a restart, or recomputed.

The files are in a temporary folder, and were written moments before, so the system may still
have them in memory.
"""

import tempfile
from typing import NamedTuple

from turns import in_new_process, parse_arguments, random_prompt, report, timed

from serve import LLM, CompletionOutput, SamplingParams

PREFIX, QUESTION = 2000, 8


class Life(NamedTuple):
    milliseconds: float
    cached_tokens: int
    outputs: list[CompletionOutput]


def one_life(model: str, folder: str) -> Life:
    prompt = random_prompt(PREFIX + QUESTION, 0)
    first, more = (SamplingParams(temperature=0, max_tokens=n, logprobs=5) for n in (1, 16))
    with LLM(model, kv_cache_dir=folder, kv_offloading_size=1) as llm:
        timed(llm, random_prompt(8, "warm"), first)
        [result], seconds = timed(llm, prompt, first)
        [longer], _ = timed(llm, prompt, more)
    return Life(1000 * seconds, result.num_cached_tokens, result.outputs + longer.outputs)


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=3)
    rounds = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            before = in_new_process(one_life, arguments.model, folder)
            after = in_new_process(one_life, arguments.model, folder)
        cached = before.cached_tokens, after.cached_tokens
        assert cached == (0, PREFIX), f"cached tokens before and after the restart: {cached}"
        assert after.outputs == before.outputs, "the prefix from disk changed the output"
        rounds.append({"from disk": after.milliseconds, "recomputed": before.milliseconds})
    report("Milliseconds to the first token (equal tokens and logprobs)", rounds)


if __name__ == "__main__":
    main()
