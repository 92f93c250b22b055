"""What penalties cost a decode step: the host's time, and apart from it the kernel's."""

import argparse
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch

from serve.config import Config
from serve.kernels.protocol import Kernels
from serve.kernels.selection import select_kernels
from serve.workers.adjustments import PenaltyTable
from serve.workers.transfer import record_event

HISTORIES = 1000, 4000


def milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)


def measure(kernels: Kernels, history: int, arguments: argparse.Namespace) -> list[float]:
    """The medians of the host's time and the kernel's. A GPU's launches count as the host's."""
    count, vocabulary, device = arguments.sequences, arguments.vocabulary, kernels.device
    tokens = torch.randint(vocabulary, (count, history + arguments.steps)).int().to(device)
    calls = []  # the table only notes its call, which is then made and timed apart
    noting = SimpleNamespace(penalize=lambda *call: calls.append(call))
    table, slots = PenaltyTable(noting, tokens, vocabulary), np.arange(count)
    for slot in slots:
        table.admit(slot, history // 2, (1.1, 0.2, 0.1))
    fresh = torch.randn(count, vocabulary, device=device)

    def step(length: int) -> tuple[float, float]:
        logits, lengths = fresh.clone(), np.full(count, length)
        record_event(device)()
        host = milliseconds(lambda: table.apply(logits, slots, slots, lengths))
        call = milliseconds(lambda: kernels.penalize(*calls.pop()))
        wait = milliseconds(record_event(device))
        return (host + call, call + wait) if device.type == "cuda" else (host, call)

    step(history)  # counts the history, and compiles
    times = [step(history + 1 + index) for index in range(arguments.steps)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--vocabulary", type=int, default=151_936, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=50, help="default: %(default)s")
    arguments = parser.parse_args()
    kernels = select_kernels(Config(""), torch.get_num_threads())
    print(f"Milliseconds a step for {arguments.sequences} sequences on {kernels.name}")
    for history in HISTORIES:
        host, kernel = measure(kernels, history, arguments)
        print(f"  {history:,} tokens: host {host:.3f}, kernel {kernel:.3f}")


if __name__ == "__main__":
    main()
