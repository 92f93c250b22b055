"""The executor for one device, in the engine's own process."""

from collections.abc import Callable

import numpy as np
import torch

from serve.engine.requests import Capacity
from serve.engine.steps import Step, StepResult
from serve.kernels.protocol import CacheShape
from serve.models.decoder import Decoder
from serve.workers.forward import Forward
from serve.workers.sampler import Sampler
from serve.workers.slots import Slots


class Runner:
    """`submit` never reads from the device, so the next step can be planned while one runs."""

    @torch.inference_mode()
    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        max_length: int,
        cache_dtype: torch.dtype,
        eager: bool,
    ) -> None:
        spec, kernels = decoder.spec, decoder.kernels
        self.capacity = capacity
        self.depth = 1
        self._slots = Slots(capacity, max_length, spec.rope, kernels.device)
        shape = CacheShape(
            capacity.num_blocks + 1, capacity.block_size, spec.kv_heads, spec.head_size, cache_dtype
        )
        caches = [kernels.new_cache(shape) for _ in decoder.layers]
        max_tokens = capacity.max_num_batched_tokens
        sizes = () if eager else kernels.capture_sizes(min(capacity.max_num_seqs, max_tokens))
        self._forward = Forward(decoder, caches, self._slots, max_tokens, sizes)
        self._sampler = Sampler(decoder, self._slots)

    @torch.inference_mode()
    def submit(self, step: Step) -> Callable[[], StepResult]:
        self._slots.update(step)
        slots, starts, counts = np.array([step.slots, step.starts, step.counts])
        hidden = self._forward(slots, starts, counts)

        ends, sampled = np.cumsum(counts), np.array(step.sampled, int)
        scores = [
            self._sampler.score(
                hidden[ends[i] - counts[i] : ends[i]], step.slots[i], step.starts[i]
            )
            for i in step.scored
        ]
        masks = {row: step.masks[i] for row, i in enumerate(step.sampled) if i in step.masks}
        samples = self._sampler.sample(
            hidden, ends[sampled] - 1, slots[sampled], (starts + counts)[sampled], masks
        )
        return lambda: StepResult(*samples(), [wait() for wait in scores])
