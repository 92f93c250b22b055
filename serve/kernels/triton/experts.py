"""A mixture of experts: route, queue the tokens by expert, two grouped products, a weighted sum.

A pair is one of a token's choices, numbered token * top_k + rank. Results are kept by pair, so the
sum needs no atomic additions and has one order.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve.kernels.protocol import Routing
from serve.kernels.triton.products import Queues, multiply_grouped
from serve.kernels.triton.rows import launch_pieces, piece
from serve.kernels.triton.tiles import Tiling, cdiv, next_power_of_2
from serve.kernels.triton.weights import PackedWeight

_PAIRS_AT_ONCE = tl.constexpr(1024)


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    gate_up: PackedWeight
    down: PackedWeight

    @property
    def count(self) -> int:
        return len(self.down.elements) // self.down.outputs.value


def route(logits: Tensor, top_k: int, renormalize: bool, tiling: Tiling) -> Routing:
    count, experts = logits.shape
    chosen = logits.new_empty(count, top_k, dtype=torch.int32)
    routing = Routing(chosen, torch.empty_like(chosen, dtype=torch.float32))
    rows, block, warps = tiling.row_tile(experts)
    _route[cdiv(count, rows),](
        logits, routing, count, top_k, renormalize, experts, rows, block, num_warps=warps
    )
    return routing


@triton.jit(do_not_specialize=["count"])
def _route(
    logits, routing, count, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, experts, live = piece(count, EXPERTS, ROWS, BLOCK)
    x = tl.load(logits + rows * EXPERTS + experts, live, 0).to(tl.float32)
    x = tl.where(experts < EXPERTS, x, -float("inf"))
    weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
    x = tl.where(x == x, x, -float("inf"))  # a spoilt token must still name experts that exist
    ranks = tl.full((ROWS, BLOCK), TOP_K, tl.int32)
    for rank in range(TOP_K):
        free = ranks == TOP_K
        best = tl.max(tl.where(free, x, -float("inf")), 1, keep_dims=True)
        first = tl.min(tl.where(free & (x == best), experts, BLOCK), 1, keep_dims=True)
        ranks = tl.where(experts == first, rank, ranks)
    chosen = ranks < TOP_K
    if RENORMALIZE:
        weights = tl.where(chosen, weights, 0)
    weights /= tl.sum(weights, 1, keep_dims=True)
    tl.store(routing.experts + rows * TOP_K + ranks, experts, live & chosen)
    tl.store(routing.weights + rows * TOP_K + ranks, weights, live & chosen)


def mix(
    x: Tensor, weights: ExpertWeights, routing: Routing, placement: Tensor, tiling: Tiling
) -> Tensor:
    (tokens, top_k), pairs = routing.experts.shape, routing.experts.numel()
    queues = Queues(
        placement.new_empty(weights.count, tokens),
        placement.new_empty(next_power_of_2(weights.count)),
    )
    _enqueue[len(queues.lengths),](queues, routing.experts, placement, tokens, top_k)

    rows_each = pairs // placement.shape[0]
    inner = multiply_grouped(x, weights.gate_up, queues, pairs, rows_each, tiling)
    results = multiply_grouped(inner, weights.down, queues, pairs, rows_each, tiling)

    out = torch.empty_like(x)
    launch_pieces(_weighted_sum, out, tiling, results, routing, placement, top_k)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _enqueue(queues, chosen, placement, tokens, TOP_K: tl.constexpr):
    """Each program picks out its own expert's pairs, in order."""
    expert = tl.program_id(0)
    length = 0
    for start in range(0, tokens * TOP_K, _PAIRS_AT_ONCE):
        pairs = start + tl.arange(0, _PAIRS_AT_ONCE)
        live = pairs < tokens * TOP_K
        mine = tl.load(placement + tl.load(chosen + pairs, live, 0), live, -1) == expert
        places = length + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(queues.pairs + expert * tokens + places, pairs, mine)
        length += tl.sum(mine.to(tl.int32))
    tl.store(queues.lengths + expert, length)


@triton.jit(do_not_specialize=["count"])
def _weighted_sum(
    out, results, routing, placement, TOP_K: tl.constexpr, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, live = piece(count, WIDTH, ROWS, BLOCK)
    total = tl.full((ROWS, BLOCK), 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pairs = rows * TOP_K + rank
        here = tl.load(placement + tl.load(routing.experts + pairs, rows < count, 0)) >= 0
        result = tl.load(results + pairs * WIDTH + columns, live & here, 0).to(tl.float32)
        total += tl.load(routing.weights + pairs, rows < count, 0) * result
    tl.store(out + rows * WIDTH + columns, total, live)


def tally(routing: Routing, counts: Tensor) -> None:
    pairs = routing.experts.numel()
    _tally[cdiv(pairs, _PAIRS_AT_ONCE.value),](counts, routing.experts, pairs)


@triton.jit(do_not_specialize=["counts", "count"])
def _tally(counts, chosen, count):
    pairs = tl.program_id(0) * _PAIRS_AT_ONCE + tl.arange(0, _PAIRS_AT_ONCE)
    live = pairs < count
    tl.atomic_add(counts + tl.load(chosen + pairs, live, 0), 1, live, sem="relaxed")
