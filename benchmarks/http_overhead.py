"""What HTTP costs: streams from a server against `LLM.generate`, on the same work and in turns.

python benchmarks/http_overhead.py [MODEL] [--streams 32] [--rounds 5]
"""

import argparse
import json
import random
import re
import selectors
import socket
import statistics
import sys
import time
from contextlib import ExitStack

from servers import running_server
from turns import MODEL

from serve import LLM, SamplingParams

Prompts = list[list[int]]


def through_python(llm: LLM, prompts: Prompts, fields: dict) -> int:
    listed = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.generate(listed, SamplingParams(**fields), use_tqdm=False)
    return sum(len(result.outputs[0].token_ids) for result in results)


def through_http(port: int, prompts: Prompts, fields: dict) -> int:
    """Bare sockets that parse nothing but the usage, since they share the server's cores."""
    fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
    replies = [bytearray() for _ in prompts]
    with selectors.DefaultSelector() as selector, ExitStack() as connections:
        for prompt, reply in zip(prompts, replies, strict=True):
            body = json.dumps(fields | {"prompt": prompt})
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(
                "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
                f"{body}".encode()
            )
            selector.register(connection, selectors.EVENT_READ, reply)
        while selector.get_map():
            for key, _ in selector.select():
                if data := key.fileobj.recv(65536):
                    key.data.extend(data)
                else:
                    selector.unregister(key.fileobj)
    return sum(map(completion_tokens, replies))


def completion_tokens(reply: bytearray) -> int:
    usage = re.search(rb'"completion_tokens":(\d+)', reply)
    return int(usage[1]) if usage else sys.exit(f"A request failed: {bytes(reply[-500:])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    for name, default in (("streams", 32), ("input-len", 128), ("output-len", 128), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    arguments = parser.parse_args()

    fields = {"max_tokens": arguments.output_len, "temperature": 0, "ignore_eos": True}
    ids, ratios = random.Random(0), []
    with running_server(arguments.model) as server, LLM(arguments.model) as llm:
        ways = [("python", through_python, llm), ("http", through_http, server.port)]
        for round_ in range(arguments.rounds + 1):  # the first warms both up
            # New prompts each round, or the prefix cache would answer them.
            prompts = [
                ids.choices(range(10, 300), k=arguments.input_len) for _ in range(arguments.streams)
            ]
            rates = {}
            for name, generate, target in ways:
                start = time.perf_counter()
                rates[name] = generate(target, prompts, fields) / (time.perf_counter() - start)
            ways.reverse()
            if round_:
                ratios.append(rates["http"] / rates["python"])
                print(f"Python {rates['python']:8,.0f}  HTTP {rates['http']:8,.0f} output tokens/s")
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"HTTP reaches {statistics.median(ratios):.2f} of the Python API ({spread})")


if __name__ == "__main__":
    main()
