"""On checkpoints from the hub."""

import os
import subprocess
import sys

import pytest

from serve import LLM, SamplingParams
from tests.checkpoints import REAL_MODEL, answer, assert_matches_oracle, load_oracle

REAL_MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=16, logprobs=5, prompt_logprobs=0)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def ledger(days):
    lines = (f"On day {day} the ship sailed {day * 37 % 101} miles." for day in range(days))
    return [{"role": "user", "content": " ".join(lines) + " Sum up this log."}]


@pytest.mark.parametrize(
    ("model", "days", "least_tokens"),
    [(REAL_MODEL, 90, 1000), pytest.param(REAL_MOE_MODEL, 12, 200, marks=pytest.mark.large)],
)
def test_matches_transformers_and_answers_alike_in_any_batch(model, days, least_tokens):
    with LLM(model, kv_cache_dtype="float32") as llm:
        short, long = llm.chat([QUESTION, ledger(days)], GREEDY, use_tqdm=False)
        plain = SamplingParams(temperature=0, max_tokens=16, logprobs=5)
        again = llm.chat(QUESTION, plain, use_tqdm=False)[0]
    assert "Paris" in short.outputs[0].text
    assert len(long.prompt_token_ids) > least_tokens
    assert again.num_cached_tokens > 0
    assert answer(again) == answer(short)
    oracle = load_oracle(model)
    assert_matches_oracle(oracle, short)
    assert_matches_oracle(oracle, long)


def test_a_cached_model_starts_offline_with_only_the_core_libraries():
    LLM(REAL_MODEL).close()
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "pydantic", "msgspec"]))
from serve import LLM, SamplingParams
print(LLM({REAL_MODEL!r}).chat({QUESTION}, SamplingParams(temperature=0))[0].outputs[0].text)
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"Paris" in done.stdout, done.stderr
