"""The model's kernels, written to be read.

Each computes in float64 and rounds once to float32. PyTorch orders its sums by the batch's shape,
and that rounding hides the difference from all but about one value in a hundred million.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from serve.kernels.activation import SWIGLU, Activation
from serve.kernels.protocol import (
    Batch,
    CacheShape,
    ExpertBiases,
    Norm,
    QKNorm,
    Router,
    Routing,
    Weight,
)
from serve.kernels.quantization import Quantized
from serve.kernels.reference import recurrence, sampling


@dataclass(frozen=True, slots=True)
class _Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    activation: Activation | None


class _Pages:
    """One layer's keys, or its values. A place is a block and an offset in it."""

    def __init__(self, shape: CacheShape) -> None:
        size = shape.blocks, shape.block_size, shape.heads
        self.elements = torch.empty(*size, shape.head_size, dtype=shape.dtype)
        self.scales = torch.empty(*size, 1) if shape.dtype == torch.int8 else None

    def __getitem__(self, places: tuple[Tensor, Tensor]) -> Tensor:
        x = self.elements[places].double()
        return x if self.scales is None else x * self.scales[places]

    def __setitem__(self, places: tuple[Tensor, Tensor], x: Tensor) -> None:
        if self.scales is None:
            limit = torch.finfo(self.elements.dtype).max
            x = x.clamp(-limit, limit)
        else:
            scales = x.abs().amax(dim=-1, keepdim=True) / 127
            self.scales[places] = scales.float()
            x = (x / scales).nan_to_num(0).round()
        self.elements[places] = x.to(self.elements.dtype)


@dataclass(frozen=True, slots=True)
class _Cache:
    shape: CacheShape
    keys: _Pages
    values: _Pages


class ReferenceKernels:
    """The back end in plain PyTorch, which is slow and defines what is right."""

    name = "reference"
    device = torch.device("cpu")

    convolve = staticmethod(recurrence.convolve)
    scan = staticmethod(recurrence.scan)
    gated_norm = staticmethod(recurrence.gated_norm)
    add_biases = staticmethod(sampling.add_biases)
    penalize = staticmethod(sampling.penalize)
    sample = staticmethod(sampling.sample)
    logprobs = staticmethod(sampling.logprobs)

    def pack_linear(
        self, weight: Weight, bias: Tensor | None, activation: Activation | None = None
    ) -> _Linear:
        dense = weight.dequantize() if isinstance(weight, Quantized) else weight.clone()
        return _Linear(dense, None if bias is None else bias.double(), activation)

    def pack_experts(
        self,
        gate_ups: Iterable[Weight],
        downs: Iterable[Weight],
        activation: Activation = SWIGLU,
        biases: ExpertBiases | None = None,
    ) -> list[tuple[_Linear, _Linear]]:
        return [
            (
                self.pack_linear(gate_up, biases.gate_up[index] if biases else None, activation),
                self.pack_linear(down, biases.down[index] if biases else None),
            )
            for index, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True))
        ]

    def weight_bits(self, weights: torch.dtype) -> int:
        return 8 * weights.itemsize

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def cache_dtypes(self, weights: torch.dtype) -> Sequence[torch.dtype]:
        return torch.float16, torch.bfloat16, torch.float32, torch.int8

    def new_cache(self, shape: CacheShape) -> _Cache:
        return _Cache(shape, _Pages(shape), _Pages(shape))

    def cache_tensors(self, cache: _Cache) -> Sequence[Tensor]:
        parts = cache.keys.elements, cache.keys.scales, cache.values.elements, cache.values.scales
        return [part.flatten(1).view(torch.uint8) for part in parts if part is not None]

    def embed(self, token_ids: Tensor, table: _Linear, first_id: int, scale: float) -> Tensor:
        rows = (token_ids - first_id).clamp(0, len(table.weight) - 1)
        here = rows + first_id == token_ids
        return torch.where(here[:, None], table.weight[rows].float() * scale, 0)

    def linear(self, x: Tensor, weight: _Linear) -> Tensor:
        x = x.double()
        y = torch.cat([x @ rows.double().T for rows in weight.weight.split(512)], dim=1)
        if weight.bias is not None:
            y += weight.bias
        return (_activate(y, weight.activation) if weight.activation else y).float()

    def logits(self, hidden: Tensor, head: _Linear) -> Tensor:
        return self.linear(hidden, head)

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, scale: float, norm: Norm
    ) -> Tensor:
        if update is not None:
            residual += scale * update
        return _rms_norm(residual, norm.weight, norm.epsilon).float()

    def add(self, total: Tensor, x: Tensor, scale: float = 1.0, gain: float = 1.0) -> None:
        total.copy_((total + scale * x) * gain)

    def multiply(self, x: Tensor, by: Tensor) -> None:
        x *= by

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * (x.double() / cap).tanh())

    def add_gated(self, total: Tensor, x: Tensor, gate: Tensor) -> None:
        total += gate.double().sigmoid().float() * x

    def rope_and_store(
        self, qkv: Tensor, norm: QKNorm | None, rope: Tensor, cache: _Cache, batch: Batch
    ) -> Tensor:
        block_size, head_size = cache.shape.block_size, cache.shape.head_size
        kv_width = cache.shape.heads * head_size
        q, k, v = qkv.double().split([qkv.shape[1] - 2 * kv_width, kv_width, kv_width], dim=1)
        if norm is not None:
            q, k = _rms_norm(q, norm.query, norm.epsilon), _rms_norm(k, norm.key, norm.epsilon)
        q, k, v = (x.unflatten(1, (-1, head_size)) for x in (q, k, v))
        angles = rope[batch.rope_rows]

        blocks = batch.block_tables[batch.slots, batch.positions // block_size]
        places = blocks, batch.positions % block_size
        cache.keys[places] = _rotate(k, angles)
        cache.values[places] = v.nan_to_num(0, 0, 0)
        return _rotate(q, angles).flatten(1).float()

    def attention(
        self,
        queries: Tensor,
        cache: _Cache,
        batch: Batch,
        scale: float,
        window: int | None,
        pinned: int = 0,
    ) -> Tensor:
        block_size, heads = cache.shape.block_size, cache.shape.heads
        out = torch.empty_like(queries)
        for start, end in pairwise(batch.query_starts.tolist()):
            positions = batch.positions[start:end]
            past = torch.arange(int(positions[-1]) + 1)
            distance = positions[:, None] - past
            visible = (distance >= 0) & ((distance < (window or len(past))) | (past < pinned))
            seen = past[visible.any(dim=0)]
            places = batch.block_tables[batch.slots[start], seen // block_size], seen % block_size
            q = queries[start:end].double().view(end - start, heads, -1, cache.shape.head_size)
            scores = torch.einsum("thgd,shd->hgts", q, cache.keys[places]) * scale
            weights = scores.masked_fill(~visible[:, seen], -torch.inf).softmax(dim=-1)
            out[start:end] = torch.einsum("hgts,shd->thgd", weights, cache.values[places]).flatten(
                1
            )
        return out

    def route(self, logits: Tensor, router: Router) -> Routing:
        scores = logits.double().sigmoid() if router.sigmoid else logits.double().softmax(dim=1)
        merits = logits if router.correction is None else scores.float() + router.correction
        if router.groups > 1:
            grouped = merits.unflatten(1, (router.groups, -1))
            best = _greatest(grouped.topk(2).values.sum(dim=2), router.top_groups)
            left_out = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter(1, best, False)
            merits = grouped.masked_fill(left_out[..., None], -torch.inf).flatten(1)
        chosen = _greatest(merits, router.top_k)
        weights = scores.gather(1, chosen)
        if router.renormalize:
            weights /= weights.sum(dim=1, keepdim=True) + 1e-20  # sigmoids may all be 0
        if router.gains is not None:
            weights *= router.gains[chosen]
        return Routing(chosen.int().contiguous(), weights.float())

    def experts(
        self,
        x: Tensor,
        weights: list[tuple[_Linear, _Linear]],
        routing: Routing,
        placement: Tensor,
        weigh_inputs: bool = False,
    ) -> Tensor:
        results = x.new_zeros(*routing.experts.shape, x.shape[1])  # [tokens, top_k, hidden]
        local, shares = placement[routing.experts], routing.weights[..., None]
        for expert in local[local >= 0].unique().tolist():
            tokens, ranks = torch.where(local == expert)
            gate_up, down = weights[expert]
            inputs = x[tokens] * shares[tokens, ranks] if weigh_inputs else x[tokens]
            results[tokens, ranks] = self.linear(self.linear(inputs, gate_up), down)
        return (results.double() * (1 if weigh_inputs else shares)).sum(dim=1).float()

    def tally(self, routing: Routing, counts: Tensor) -> None:
        counts += routing.experts.flatten().bincount(minlength=len(counts))

    def capture_sizes(self, max_rows: int, decoding: bool) -> Sequence[int]:
        return ()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return forward


def _activate(y: Tensor, activation: Activation) -> Tensor:
    x, up = y.chunk(2, dim=1) if activation.gated else (y, torch.ones_like(y))
    match activation.function:
        case "silu":
            return functional.silu(x) * up
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh") * up
        case "relu2":
            return x.relu().square() * up
        case "clamped_silu":
            x, up = x.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
            return x * (activation.alpha * x).sigmoid() * (up + 1)


def _greatest(x: Tensor, count: int) -> Tensor:
    """Their indices in each row, the lower first among equals."""
    return x.argsort(dim=1, descending=True, stable=True)[:, :count]


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    spans = x.double().unflatten(1, (-1, len(weight)))
    return functional.rms_norm(spans, weight.shape, weight.double(), epsilon).flatten(1)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].double().chunk(2, dim=-1)
    pairs = cos.shape[-1]
    a, b, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
