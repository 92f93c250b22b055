"""How soon the first token comes: from a cold process, and on a shared prefix.

python benchmarks/latency.py [MODEL]
"""

import json
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.error
import urllib.request

ROUNDS = 3
MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds_to_load_tokenizer() -> float:
    code = f"from transformers import AutoTokenizer; AutoTokenizer.from_pretrained({MODEL!r})"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"{code}; import os; os._exit(0)"], check=True)
    return time.perf_counter() - start


def seconds_to_first_token(port: int, prompt: list[int]) -> float:
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "stream": True}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    while time.perf_counter() - start < 300:
        try:
            with urllib.request.urlopen(request) as response:
                response.readline()
                return time.perf_counter() - start
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.02)
    raise TimeoutError("the server did not start")


def one_round() -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ids = [random.randrange(100, 30000) for _ in range(2020)]
    times = {"transformers and tokenizer": seconds_to_load_tokenizer()}
    command = [sys.executable, "-m", "serve", "serve", MODEL, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            times["first token of a new server"] = seconds_to_first_token(port, ids[-10:])
            times["2,000-token prefix, cold"] = seconds_to_first_token(port, ids[:2010])
            times["2,000-token prefix, warm"] = seconds_to_first_token(port, ids[:2000] + ids[-10:])
        finally:
            server.terminate()
    return times


if __name__ == "__main__":
    rounds = [one_round() for _ in range(ROUNDS)]
    for name in rounds[0]:
        print(f"{name:30} {statistics.median(times[name] for times in rounds):7.3f} s")
