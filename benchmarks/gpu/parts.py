"""Runs the parts of a GPU command, each in a process of its own and with its log streamed.

A fault leaves a CUDA context unusable, and a machine may be lent for minutes only. So a part that
fails or overruns is ended alone, and whatever it printed has already been seen and saved.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SECONDS = 520  # for a whole command


class Part(NamedTuple):
    name: str
    command: Sequence[str]
    seconds: float  # at most


def python(*arguments: str) -> list[str]:
    return [sys.executable, "-u", "-m", *arguments]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", help="run the parts whose names contain this")
    parser.add_argument("--logs", type=Path, default=Path("build/gpu"), help="a log for each part")
    parser.add_argument("--tiny", action="store_true", help="try the command itself, with no GPU")
    return parser


def run(stages: Iterable[Sequence[Part]], options: argparse.Namespace) -> int:
    """Stages run in turn, and the parts of one side by side. Returns the exit code."""
    if not options.tiny and not _has_gpu():
        sys.exit("PyTorch finds no GPU. `make test` checks the Triton kernels without one.")
    if options.tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    options.logs.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic() + _SECONDS, {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for stage in stages:
            parts = [part for part in stage if options.only in part.name]
            results = pool.map(lambda part: _run_part(part, deadline, options.logs), parts)
            outcomes |= dict(zip((part.name for part in parts), results, strict=True))
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name:40} {seconds:5.0f} s  {outcome}")
    return int(not outcomes or any(outcome != "passed" for outcome, _ in outcomes.values()))


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _run_part(part: Part, deadline: float, logs: Path) -> tuple[str, float]:
    began = time.monotonic()
    if began >= deadline:
        return "NOT RUN: no time was left", 0
    try:
        process = subprocess.Popen(
            part.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
        )
    except OSError as error:
        return f"NOT RUN: {error}", 0
    relay = threading.Thread(target=_relay, args=[part.name, process.stdout, logs])
    relay.start()
    try:
        code = process.wait(min(part.seconds, deadline - began))
        outcome = f"FAILED with code {code}" if code else "passed"
    except subprocess.TimeoutExpired:
        outcome = "TIMED OUT"
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    relay.join()
    return outcome, time.monotonic() - began


def _relay(name: str, lines: Iterable[bytes], logs: Path) -> None:
    with open(logs / f"{name.replace(' ', '-')}.log", "wb", buffering=0) as log:
        for line in lines:
            log.write(line)
            sys.stdout.write(f"[{name}] {line.decode(errors='replace').rstrip()}\n")
            sys.stdout.flush()
