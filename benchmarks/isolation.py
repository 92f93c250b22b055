"""One steady stream and a liveness probe beside each costly request in turn, at several sizes.

It fails if /livez takes over 100 ms, a gap in the stream is over 10 times the usual one, the
server's processes together grow by over 1 GiB, or a status is wrong. Other flags go to the server.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

import psutil
from costly import COSTLY, REFUSED, encoded, post, scaled, silent_connections, tokens
from servers import Server, running_server, usage

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_PROBE_MS, MAX_GAP_RATIO, MAX_GROWTH_MIB = 100, 10, 1024
SLOTS = 16
FLAGS = f"--max-num-seqs {SLOTS} --kv-cache-memory-bytes {2**29}"  # its use counts as growth
CASES = ["silent", *COSTLY, "priority"]
TIMEOUT = 180
HEADING = "case              size  status   seconds  chat s  peak MiB  livez ms  gap ms   worst"


class Load(NamedTuple):
    """What the sender of a costly request saw."""

    statuses: Counter[int]
    seconds: float
    chat_seconds: float  # of someone else's short chat, sent just after
    peak_mebibytes: int


async def chat_later(port: int, priority: int) -> float:
    await asyncio.sleep(0.5)
    message, start = {"role": "user", "content": "Hi"}, time.perf_counter()
    [body] = encoded(messages=[message], priority=priority)
    if (status := await post(port, body, "/v1/chat/completions")) != 200:
        raise ConnectionError(f"the chat got {status}")
    return time.perf_counter() - start


async def costly_work(port: int, case: str, scale: float, bodies: list[bytes]) -> list[int]:
    if case == "silent":
        async with silent_connections(port, scaled(900, scale)):
            await asyncio.sleep(1)
    return await asyncio.gather(*(post(port, body) for body in bodies))


async def send(pid: int, port: int, case: str, scale: float) -> Load:
    bodies = COSTLY[case](scale) if case in COSTLY else []
    if case == "priority":  # these fill every slot, and end only when the urgent chat has
        bodies = encoded(prompt=[tokens(2) for _ in range(scaled(SLOTS, scale))], max_tokens=8000)
    server, peak = psutil.Process(pid), 0

    async def watch_memory() -> None:
        nonlocal peak
        while True:
            peak = max(peak, usage(server).mebibytes)
            await asyncio.sleep(0.1)

    async with asyncio.timeout(TIMEOUT):
        memory, start = asyncio.create_task(watch_memory()), time.perf_counter()
        work = asyncio.create_task(costly_work(port, case, scale, bodies))
        chat = asyncio.create_task(chat_later(port, -100 if case == "priority" else 0))
        if case == "priority":
            await chat
            if work.done():
                raise ConnectionError("the slots were not busy")
        statuses = [] if case == "priority" else await work
        seconds, chat_seconds = time.perf_counter() - start, await chat
    memory.cancel()
    return Load(Counter(statuses), seconds, chat_seconds, peak)


def run_sender(pid: int, port: int, case: str, scale: float) -> Load:
    return asyncio.run(send(pid, port, case, scale))


def stream_times(port: int) -> Iterator[float]:
    """When each token of a stream arrives. The bias picks one whose text is never held back."""
    [body] = encoded(prompt=tokens(2), max_tokens=8000, logit_bias={1000: 100}, stream=True)
    while True:  # a case may outlast one stream
        with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            for line in connection.getresponse():
                if line.startswith(b"data: {") and "choices" in json.loads(line[6:]):
                    yield time.perf_counter()
                elif line.strip() not in (b"", b"data: [DONE]"):
                    raise ConnectionError(f"the stream got {line!r}")


def probe_seconds(port: int) -> Iterator[float]:
    """Each on a new connection, as a supervisor's are."""
    while True:
        start = time.perf_counter()
        with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
            connection.request("GET", "/livez")
            if (status := connection.getresponse().status) != 200:
                raise ConnectionError(f"/livez gave {status}")
        yield time.perf_counter() - start
        time.sleep(0.02)


def gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def measure(server: Server, sender: Executor, case: str, scale: float, idle: int) -> list[str]:
    """Prints a row, and returns the bounds that it missed.

    This process only watches. Building bodies and reading replies is the `sender` process's work.
    """
    done = threading.Event()

    def until_done(samples: Iterator[float]) -> list[float]:
        return list(itertools.takewhile(lambda _: not done.is_set(), samples))

    with closing(stream_times(server.port)) as stream, ThreadPoolExecutor(2) as threads:
        alone = list(itertools.islice(stream, 60))[10:]
        beside = threads.submit(until_done, stream)
        probes = threads.submit(until_done, probe_seconds(server.port))
        try:
            load = sender.submit(run_sender, server.process.pid, server.port, case, scale).result()
            time.sleep(0.5)  # cleaning up after a request can stall others too
        finally:
            done.set()
            end = time.perf_counter()
    usual, worst = statistics.median(gaps(alone)), max(gaps([alone[-1], *beside.result(), end]))
    probe_ms = 1e3 * max(probes.result())

    allowed = {400, 413} if case in REFUSED else {200} if scale <= 1 else {200, 400, 429}
    checks = {
        "status": load.statuses.keys() <= allowed,
        "memory": load.peak_mebibytes <= idle + MAX_GROWTH_MIB,
        "/livez": probe_ms <= MAX_PROBE_MS,
        "gap": worst <= MAX_GAP_RATIO * usual,
    }
    missed = [name for name, passed in checks.items() if not passed]
    statuses = " ".join(map(str, sorted(load.statuses))) or "-"
    print(
        f"{case:16}{scale:5g}x  {statuses:8}{load.seconds:8.2f}{load.chat_seconds:8.2f}"
        f"{load.peak_mebibytes:10,}{probe_ms:10.0f}{1e3 * usual:8.1f}{worst / usual:7.1f}x"
        + (f"  MISSED: {', '.join(missed)}" if missed else ""),
        flush=True,
    )
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES, metavar="NAME", help=", ".join(CASES))
    add("--scales", nargs="+", type=float, default=[1, 10], help="default: 1 10")
    add("--model", default=MODEL, help="one with SmolLM2's tokenizer (default: %(default)s)")
    arguments, flags = parser.parse_known_args()
    misses = 0
    with (
        running_server(arguments.model, *FLAGS.split(), *flags) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender,
    ):
        sender.submit(run_sender, server.process.pid, server.port, "nested", 1).result()  # warm up
        idle = usage(server.process).mebibytes
        print(f"The server's log is {server.log}. Idle, it has {idle:,} MiB.")
        print(HEADING)
        for case, scale in itertools.product(arguments.cases, arguments.scales):
            try:
                misses += bool(measure(server, sender, case, scale, idle))
            except OSError as error:
                print(f"{case:16}{scale:5g}x  MISSED: {error!r}", flush=True)
                misses += 1
    if "Traceback" in server.log.read_text():
        sys.exit("FAILED: the log has a traceback")
    if misses:
        sys.exit(f"FAILED: {misses} rows missed a bound")
    print("Passed")


if __name__ == "__main__":
    main()
