"""`logprobs_mode`, against the logits processors of transformers."""

import pytest
import torch
import transformers

from serve import LLM, SamplingParams
from tests.checkpoints import answer, load_oracle, random_prompt

PROMPT = random_prompt(30)
SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.3, "top_k": 12, "top_p": 0.8},
    {"temperature": 0.9, "min_p": 0.2, "repetition_penalty": 1.5},
    {"temperature": 0, "top_k": 2},
]


def params(settings):
    return SamplingParams(seed=1, max_tokens=5, ignore_eos=True, logprobs=20, **settings)


def processed(tokens, logits, given):
    steps = [transformers.RepetitionPenaltyLogitsProcessor(given.repetition_penalty)]
    if given.temperature:
        steps += [
            transformers.TemperatureLogitsWarper(given.temperature),
            transformers.TopKLogitsWarper(given.top_k or 10**6),
            transformers.TopPLogitsWarper(given.top_p),
            transformers.MinPLogitsWarper(given.min_p),
        ]
    return transformers.LogitsProcessorList(steps)(torch.tensor([tokens]), logits[None])[0]


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logprobs", "processed_logits"])
@torch.inference_mode()
def test_each_mode_reports_its_own_values_of_the_same_tokens(tiny, llm, mode):
    ours, oracle = LLM(tiny, logprobs_mode=mode, kv_cache_dtype="float32"), load_oracle(tiny)
    every = [params(settings) for settings in SETTINGS]
    together = ours.generate([PROMPT] * len(every), every, use_tqdm=False)
    for given, result in zip(every, together, strict=True):
        assert answer(result) == answer(ours.generate(PROMPT, given, use_tqdm=False)[0])
        output, tokens = result.outputs[0], PROMPT["prompt_token_ids"]
        assert output.token_ids == llm.generate(PROMPT, given)[0].outputs[0].token_ids
        for token, entry in zip(output.token_ids, output.logprobs, strict=True):
            row = oracle(torch.tensor([tokens])).logits[0, -1]
            row = processed(tokens, row, given) if mode.startswith("processed") else row
            row = row.log_softmax(0) if mode.endswith("logprobs") else row
            wanted = row[list(entry)].clamp(min=-9999).tolist()
            assert [each.logprob for each in entry.values()] == pytest.approx(wanted, abs=1e-3)
            tokens = [*tokens, token]
