"""Sampling and logprobs in a few passes over each row of logits, with no sort.

Each filter keeps the tokens from some logit upwards, and the noise is fixed. So if the winner among
some tokens is one that the filters keep, it is also the winner among the kept. If it is not, all
the tokens at or below it go and the race is run again, among about half as much weight.

A program takes ROWS rows, BLOCK tokens at a time. What belongs to a row is [ROWS, 1].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve.kernels.protocol import Draws, TopLogprobs
from serve.kernels.triton.tiles import Tiling

_INFINITY = tl.constexpr(float("inf"))


def sample(logits: Tensor, draws: Draws, tiling: Tiling) -> Tensor:
    count, vocabulary = logits.shape
    tokens = logits.new_empty(count, dtype=torch.int32)
    rows, block, warps = tiling.logit_tile(vocabulary)
    settings = draws.temperatures, draws.top_ks, draws.top_ps, draws.min_ps, draws.noise_keys
    _sample[triton.cdiv(count, rows),](
        tokens, logits, *settings, count, vocabulary, rows, block, num_warps=warps
    )
    return tokens


@triton.jit(do_not_specialize=["count"])
def _sample(
    tokens, logits, temperatures, top_ks, top_ps, min_ps, noise_keys, count,
    SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = _rows(count, ROWS)
    row = logits + rows * SIZE
    peak, token, lowest, sound = _survey(row, SIZE, BLOCK)
    temperature = tl.load(temperatures + rows)
    racing = sound & (temperature > 0)
    scale = peak, tl.where(racing, temperature, 1)
    top_k, top_p, min_p = tl.load(top_ks + rows), tl.load(top_ps + rows), tl.load(min_ps + rows)
    keys = tl.load(noise_keys + 2 * rows), tl.load(noise_keys + 2 * rows + 1)

    by_count, by_weight = racing & (top_k > 0) & (top_k < SIZE), racing & (top_p < 1)
    floor = _below_top_k(row, top_k, by_count, lowest, peak, SIZE, BLOCK)
    budget = top_p
    if _any(by_weight):
        budget *= _weight_above(row, floor, scale, SIZE, BLOCK)
    while _any(racing):
        token = tl.where(racing, _race(row, floor, scale, min_p, keys, SIZE, BLOCK), token)
        floor = tl.load(row + token, racing, 0)
        racing &= by_weight & (floor < peak)
        if _any(racing):
            racing &= _weight_above(row, floor, scale, SIZE, BLOCK) >= budget
    tl.store(tokens + rows, tl.where(sound, token, -1))


@triton.jit
def _survey(row, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The peak, its first token, the least finite logit, and whether the row is a distribution."""
    best, best_ids = _no_leaders(row, SIZE, BLOCK)
    lowest = -best
    for start in range(0, SIZE, BLOCK):
        ids, x = _load_block(row, start, SIZE, BLOCK)
        x = tl.where(x == x, x, _INFINITY)
        best, best_ids = tl.maximum(best, x), tl.where(x > best, ids, best_ids)
        lowest = tl.minimum(lowest, tl.where(x > -_INFINITY, x, _INFINITY))
    peak, token = _leader(best, best_ids, SIZE)
    return peak, token, tl.min(lowest, 1, keep_dims=True), tl.abs(peak) < _INFINITY


@triton.jit
def _below_top_k(row, top_k, wanted, low, high, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The greatest logit that top_k drops, by a bisection whose bounds snap to actual logits."""
    floor = tl.full(row.shape, -_INFINITY, tl.float32)
    searching = wanted & (low < high)
    while _any(searching):
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        reached = tl.full((row.shape[0], BLOCK), 0, tl.int32)
        above = tl.full(reached.shape, _INFINITY, tl.float32)
        below = -above
        for start in range(0, SIZE, BLOCK):
            _ids, x = _load_block(row, start, SIZE, BLOCK)
            reached += (x >= pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= pivot, x, _INFINITY))
            below = tl.maximum(below, tl.where(x < pivot, x, -_INFINITY))
        kept, next_down = tl.sum(reached, 1, keep_dims=True), tl.max(below, 1, keep_dims=True)
        enough = searching & (kept >= top_k)
        floor = tl.where(enough, next_down, floor)
        low = tl.where(enough, tl.min(above, 1, keep_dims=True), low)
        high = tl.where(enough, high, next_down)
        searching &= (kept != top_k) & (low < high)
    return floor


@triton.jit
def _weight_above(row, floor, scale, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.full((row.shape[0], BLOCK), 0, tl.float32)
    for start in range(0, SIZE, BLOCK):
        _ids, x = _load_block(row, start, SIZE, BLOCK)
        total += tl.where(x > floor, tl.exp((x - scale[0]) / scale[1]), 0)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _race(row, floor, scale, min_p, keys, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The token above `floor` with the greatest weight / noise. The peak always takes part."""
    best, best_ids = _no_leaders(row, SIZE, BLOCK)
    for start in range(0, SIZE, BLOCK):
        ids, x = _load_block(row, start, SIZE, BLOCK)
        weight = tl.exp((x - scale[0]) / scale[1])
        running = (x == scale[0]) | ((x > floor) & (weight >= min_p))
        score = tl.where(running, weight / _noise(ids, keys), -_INFINITY)
        best, best_ids = tl.maximum(best, score), tl.where(score > best, ids, best_ids)
    return _leader(best, best_ids, SIZE)[1]


@triton.jit
def _noise(ids, keys):
    bits = _scramble(_scramble((ids ^ keys[0]).to(tl.uint32)) + keys[1].to(tl.uint32)) >> 1
    u = (bits.to(tl.float32) + 0.5) * 2.0**-31
    rest = ((bits ^ 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31
    # Winners have tiny noise, whose digits 1 - u would lose in float32.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 16, series, -tl.log(rest))


@triton.jit
def _scramble(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


def logprobs(logits: Tensor, token_ids: Tensor, top: int, tiling: Tiling) -> TopLogprobs:
    count, vocabulary = logits.shape
    out = TopLogprobs(
        token_ids.new_empty(count, 1 + top),
        logits.new_empty(count, 1 + top),
        token_ids.new_empty(count),
    )
    rows, block, warps = tiling.logit_tile(vocabulary)
    _logprobs[triton.cdiv(count, rows),](
        out, logits, token_ids, top, count, vocabulary, rows, block, num_warps=warps
    )
    return out


@triton.jit(do_not_specialize=["given", "top", "count"])
def _logprobs(
    out, logits, given, top, count, SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    rows = _rows(count, ROWS)
    row = logits + rows * SIZE
    token = tl.load(given + rows)
    logit = tl.load(row + token)
    peak = _survey(row, SIZE, BLOCK)[0]
    total = tl.full((ROWS, BLOCK), 0, tl.float32)
    likelier = tl.full((ROWS, BLOCK), 0, tl.int32)
    for start in range(0, SIZE, BLOCK):
        _ids, x = _load_block(row, start, SIZE, BLOCK)
        total += tl.exp(x - peak)
        likelier += (x > logit).to(tl.int32)
    log_total = tl.log(tl.sum(total, 1, keep_dims=True))
    tl.store(out.ranks + rows, tl.sum(likelier, 1, keep_dims=True) + 1)

    cells = rows * (1 + top)
    tl.store(out.token_ids + cells, token)
    tl.store(out.logprobs + cells, logit - peak - log_total)
    logit, token = tl.full((ROWS, 1), _INFINITY, tl.float32), tl.full((ROWS, 1), -1, tl.int32)
    for place in range(1, 1 + top):
        logit, token = _next_likeliest(row, logit, token, SIZE, BLOCK)
        tl.store(out.token_ids + cells + place, token)
        tl.store(out.logprobs + cells + place, logit - peak - log_total)


@triton.jit
def _next_likeliest(row, logit, token, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Even in a row of -inf or NaN, it is a token that exists."""
    best, best_ids = _no_leaders(row, SIZE, BLOCK)
    for start in range(0, SIZE, BLOCK):
        ids, x = _load_block(row, start, SIZE, BLOCK)
        x = tl.where(x == x, x, -_INFINITY)
        later = (x < logit) | ((x == logit) & (ids > token))
        leads = later & ((x > best) | (best_ids == SIZE))
        best, best_ids = tl.where(leads, x, best), tl.where(leads, ids, best_ids)
    return _leader(best, best_ids, SIZE)


@triton.jit
def _rows(count, ROWS: tl.constexpr):
    """Those past the end repeat the last, and store what it stores."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.minimum(rows, count - 1).to(tl.int64)


@triton.jit
def _load_block(row, start, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    ids = start + tl.arange(0, BLOCK)[None, :]
    return ids, tl.load(row + ids, ids < SIZE, -_INFINITY)


@triton.jit
def _no_leaders(row, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Each column keeps its own leader, so that threads meet once a pass and not once a block."""
    best = tl.full((row.shape[0], BLOCK), -_INFINITY, tl.float32)
    return best, tl.full(best.shape, SIZE, tl.int32)


@triton.jit
def _leader(best, best_ids, SIZE: tl.constexpr):
    peak = tl.max(best, 1, keep_dims=True)
    return peak, tl.min(tl.where(best == peak, best_ids, SIZE), 1, keep_dims=True)


@triton.jit
def _any(flags):
    return tl.max(flags.to(tl.int32)) > 0
