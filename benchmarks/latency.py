"""How soon the first token comes: from a cold process, and on a shared prefix."""

import subprocess
import sys
import time

import httpx
from servers import running_server
from turns import parse_arguments, random_prompt, report


def load_tokenizer(model: str) -> None:
    code = f"from transformers import AutoTokenizer; AutoTokenizer.from_pretrained({model!r})"
    subprocess.run([sys.executable, "-c", f"{code}; import os; os._exit(0)"], check=True)


def milliseconds_to_first_tokens(model: str, client: httpx.Client) -> dict[str, float]:
    ids = random_prompt(2020, seed=0)["prompt_token_ids"]
    prompts = {
        "first token of a new server": ids[-10:],
        "2,000-token prefix, cold": ids[:2010],
        "2,000-token prefix, warm": ids[:2000] + ids[-10:],
    }
    times, start = {}, time.perf_counter()

    def lap(name: str) -> None:
        nonlocal start
        start, began = time.perf_counter(), start
        times[name] = 1e3 * (start - began)

    load_tokenizer(model)
    lap("transformers and tokenizer")
    with running_server(model) as server:
        for name, prompt in prompts.items():
            body = {"prompt": prompt, "max_tokens": 1}
            client.post(f"{server.url}/v1/completions", json=body).raise_for_status()
            lap(name)
    return times


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, rounds=3)
    with httpx.Client(timeout=300, trust_env=False) as client:
        rounds = [
            milliseconds_to_first_tokens(arguments.model, client) for _ in range(arguments.rounds)
        ]
    report("Milliseconds", rounds)
