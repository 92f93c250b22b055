"""What the engine and the runner add to a decode step, with kernels that do nothing.

The decoder's pass is captured, as on a GPU, and two steps are in flight.
"""

import statistics
import time
from collections.abc import Callable

import torch
from turns import KV_BYTES, parse_arguments, take_turns

from serve import SamplingParams
from serve.config import Config
from serve.core.inline import InlineEngine
from serve.engine.requests import Request
from serve.kernels.cpu import CpuKernels
from serve.models.description import describe_model

STEPS = 200


class IdleKernels(CpuKernels):
    def capture_sizes(self, max_rows, decoding):
        return [2**power for power in range(max_rows.bit_length())]

    def capture(self, forward):
        hidden = forward()
        return lambda: hidden

    def logits(self, hidden, head):
        return hidden[:, :1]

    def sample(self, logits, draws):
        return torch.zeros(len(logits), dtype=torch.int32)


def microseconds_a_step(model: str, sequences: int) -> Callable[[int], float]:
    config = Config(
        model,
        load_format="dummy",
        max_num_seqs=sequences,
        max_num_batched_tokens=sequences,
        kv_cache_memory_bytes=16 * KV_BYTES,  # hardly any of it is touched
    )
    engine = InlineEngine(config, describe_model(config), IdleKernels(1)).engine
    engine.executor.depth = 2
    params = SamplingParams(top_p=0.9)

    def measure(round_index: int) -> float:
        for id_ in range(sequences):
            salt = b"%d %d" % (round_index, id_)
            engine.add(Request(id_, [1], params, id_, STEPS, frozenset(), False, False, salt))
        engine.step()
        seconds = []
        while engine.busy:
            start = time.perf_counter()
            engine.step()
            seconds.append(time.perf_counter() - start)
        return 1e6 * statistics.mean(seconds)

    return measure


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, rounds=5)
    sizes = {f"{n} sequences": microseconds_a_step(arguments.model, n) for n in (256, 16, 64, 1024)}
    take_turns("Microseconds a step", sizes, arguments.rounds)
