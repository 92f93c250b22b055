"""Throughput of `LLM` with all of the work given at once."""

import time
from dataclasses import fields

from serve.bench.report import Summary, totals
from serve.bench.workload import Workload
from serve.config import Config
from serve.errors import StartupError
from serve.llm import LLM
from serve.models.description import describe_model
from serve.outputs import RequestOutput
from serve.sampling_params import SamplingParams


def measure_throughput(config: Config, workload: Workload, temperature: float) -> Summary:
    model = describe_model(config)
    sessions = workload.sessions(model.spec.vocab_size)
    longest = max(sum(len(tokens) + n for tokens, n in turns) for turns in sessions)
    if longest > model.max_length:
        raise StartupError(
            f"The work needs {longest:,} tokens of context but the model holds "
            f"{model.max_length:,}. Ask for shorter prompts or outputs."
        )
    options = {option.name: getattr(config, option.name) for option in fields(config)}
    results: list[RequestOutput] = []
    histories: list[list[int]] = [[] for _ in sessions]
    with LLM(**options) as llm:
        llm.generate({"prompt_token_ids": [0]}, SamplingParams(max_tokens=4), use_tqdm=False)
        start = time.perf_counter()
        for turns in zip(*sessions, strict=True):
            prompts = [
                {"prompt_token_ids": history + turn.tokens}
                for history, turn in zip(histories, turns, strict=True)
            ]
            params = [
                SamplingParams(temperature=temperature, max_tokens=turn.output_len, ignore_eos=True)
                for turn in turns
            ]
            replies = llm.generate(prompts, params)
            histories = [reply.prompt_token_ids + reply.outputs[0].token_ids for reply in replies]
            results += replies
        seconds = time.perf_counter() - start
    return totals(
        seconds,
        requests=len(results),
        inputs=sum(len(result.prompt_token_ids) for result in results),
        cached=sum(result.num_cached_tokens for result in results),
        outputs=sum(len(result.outputs[0].token_ids) for result in results),
    )
