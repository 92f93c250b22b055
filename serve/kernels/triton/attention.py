"""Paged attention over ragged queries, with an online softmax.

A tile's rows are a sequence's (token, query head) pairs for one KV head, so a key is read once for
all the heads that share it. Keys are taken in tiles, and tiles in splits, both at fixed positions.
Each split is summed from nothing and the sums are folded in order, either by one program or, when
there are too few sequences to fill the chip, by `_merge` after several programs have shared them.
A tile or a split that a row cannot see leaves its sums exactly as they were. So for a given tile
shape, a token's result does not depend on what else is in the step.

A sum is a triple for each row: the greatest score, the total of 2**(score - greatest), and the
values mixed by those weights.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve.kernels.protocol import Batch
from serve.kernels.triton.cache import Cache, find_entries, load_entries, places_of
from serve.kernels.triton.products import dot
from serve.kernels.triton.tiles import Tiling

_NO_SCORE = tl.constexpr(-1e38)  # finite, so that the difference of two is 0 and not NaN
_HEADER = tl.constexpr(4)  # floats before a stored sum's values: two, and padding to 16 bytes
_SEARCHED_AT_ONCE = tl.constexpr(256)
_LENGTHS = ["sequences", "window", "pinned", "max_splits"]


def attend(
    queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int | None, pinned: int,
    tiling: Tiling,
) -> Tensor:  # fmt: skip
    """Every call makes the same three launches, if only on empty grids, and so compiles all."""
    _, kv_heads, block_size, head_size = cache.keys.elements.shape
    tokens, sequences = len(queries), len(batch.query_starts) - 1
    group = queries.shape[1] // head_size // kv_heads
    padded_group = triton.next_power_of_2(group)
    context = batch.block_tables.shape[1] * block_size
    window, pinned = min(window or context, context), min(pinned, context)

    split = tiling.split
    max_splits = min(triton.cdiv(context, split), (pinned + window) // split + 3)
    sum_size = group * (_HEADER.value + head_size)
    scratch, lanes = _plan_splits(queries, sequences * kv_heads, max_splits, sum_size, tiling)

    out = torch.empty_like(queries)
    shared = out, scratch, places_of(batch), sequences, window, pinned, max_splits
    itemsize = max(queries.itemsize, cache.keys.elements.itemsize)
    for decoding in (True, False):
        tile = tiling.attention_tile(decoding, itemsize, head_size)
        rows = max(tile.rows, padded_group)
        tiles = tokens * group // rows + sequences if tokens > sequences else 0
        # Prefill has tiles enough, so it keeps a second set of sums only for the same answer.
        in_splits = decoding or tiling.batch_invariant or itemsize == 4
        _attention[(sequences, kv_heads, lanes) if decoding else (tiles, kv_heads, 1)](
            *shared, queries, *cache, scale * math.log2(math.e), decoding,
            group, rows, tile.columns, split if in_splits else None,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
        )  # fmt: skip
    _merge[sequences if lanes > 1 else 0, kv_heads](
        *shared, cache.values, group, padded_group, split, enable_fp_fusion=False
    )
    return out


def _plan_splits(
    like: Tensor, tiles: int, max_splits: int, sum_size: int, tiling: Tiling
) -> tuple[Tensor, int]:
    """Room for the sums of splits, and how many programs share each of the decoding `tiles`."""
    most_tiles = min(tiling.programs // 2, tiling.scratch_bytes // (4 * max_splits * sum_size))
    # As large in every step, so that one allocation serves all and any step shows what it takes.
    scratch = like.new_empty(max(most_tiles * max_splits * sum_size, 1), dtype=torch.float32)
    return scratch, min(tiling.programs // tiles, max_splits) if tiles <= most_tiles else 1


@triton.jit(do_not_specialize=[*_LENGTHS, "decoding"])
def _attention(
    out, scratch, places, sequences, window, pinned, max_splits, queries, keys, values, scale,
    decoding, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """The decoding launch takes the sequences that have one token, and the other the rest."""
    if decoding:
        sequence, tile = tl.program_id(0), 0
    else:
        sequence, tile = _find_tile(places.query_starts, sequences, GROUP, ROWS)
    start = tl.load(places.query_starts + sequence)
    length = tl.load(places.query_starts + sequence + 1) - start
    if ((length == 1) != decoding) | (tile * ROWS >= length * GROUP):
        return

    rows = tile * ROWS + tl.arange(0, ROWS)
    cells, live = _find_rows(start, length, rows, values, GROUP)
    q = tl.load(queries + cells, live, 0)
    origin = tl.load(places.positions + start)
    first = origin + tile * ROWS // GROUP
    last = origin + tl.minimum((tile * ROWS + ROWS - 1) // GROUP, length - 1)
    sight = tl.minimum(origin + rows // GROUP, last), first, last, window, pinned
    slot = tl.load(places.slots + start)

    if SPLIT is None:
        total = _sum_keys(q, keys, values, places, slot, scale, sight, 0, last + 1, KEYS)
        tl.store(out + cells, _normalised(total), live)
    else:
        lanes = tl.num_programs(2)
        total = _empty_sum(ROWS, values.padded_size)
        gap, skipped = _find_gap(0, last + 1, first - window, pinned, SPLIT)
        for index in range(tl.program_id(2), (last - skipped) // SPLIT + 1, lanes):
            begin = index * SPLIT + tl.where(index * SPLIT < gap, 0, skipped)
            end = tl.minimum(begin + SPLIT, last + 1)
            part = _sum_keys(q, keys, values, places, slot, scale, sight, begin, end, KEYS)
            if lanes > 1:
                _store_sum(_find_sums(scratch, index, max_splits, rows, values, GROUP), part, live)
            total = _fold(total, part)
        if lanes == 1:
            tl.store(out + cells, _normalised(total), live)


@triton.jit(do_not_specialize=_LENGTHS)
def _merge(
    out, scratch, places, sequences, window, pinned, max_splits, values,
    GROUP: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    start = tl.load(places.query_starts + tl.program_id(0))
    if tl.load(places.query_starts + tl.program_id(0) + 1) - start != 1:
        return
    rows = tl.arange(0, ROWS)
    cells, live = _find_rows(start, 1, rows, values, GROUP)
    position = tl.load(places.positions + start)
    _, skipped = _find_gap(0, position + 1, position - window, pinned, SPLIT)
    total = _empty_sum(ROWS, values.padded_size)
    for index in tl.range(0, (position - skipped) // SPLIT + 1, loop_unroll_factor=4):
        sums = _find_sums(scratch, index, max_splits, rows, values, GROUP)
        total = _fold(total, _load_sum(sums, live))
    tl.store(out + cells, _normalised(total), live)


@triton.jit
def _sum_keys(q, keys, values, places, slot, scale, sight, begin, end, KEYS: tl.constexpr):
    """The sum over those of the keys from `begin` to `end` that each row sees."""
    positions, first, last, window, pinned = sight
    peak, weight, mixed = _empty_sum(q.shape[0], q.shape[1])
    gap, skipped = _find_gap(begin, end, first - window, pinned, KEYS)
    for step in range(begin, end - skipped, KEYS):
        start = step + tl.where(step < gap, 0, skipped)
        seen = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        # Other entries may hold anything, and 0 * NaN would reach every row.
        live = (seen < end) & ((seen > first - window) | (seen < pinned))
        entries = find_entries(keys, places, slot, seen, tl.program_id(1), live)
        k = load_entries(keys, entries, live).to(q.dtype)
        scores = dot(q, tl.trans(k), tl.full((q.shape[0], KEYS), 0, tl.float32)) * scale
        if (start + KEYS - 1 > first) | (start <= last - window):  # some row misses some key
            behind = positions[:, None] - seen[None, :]
            visible = (behind >= 0) & ((behind < window) | (seen < pinned)[None, :])
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        v = load_entries(values, entries, live).to(q.dtype)
        mixed = dot(shares.to(q.dtype), v, mixed * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)
    return peak, weight, mixed


@triton.jit
def _find_tile(query_starts, sequences, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Sequence s has the tiles from start * GROUP // ROWS + s on, which leaves room for its last.

    Later tiles see more keys, so they are launched first.
    """
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence = -1
    for base in range(0, sequences, _SEARCHED_AT_ONCE):
        each = base + tl.arange(0, _SEARCHED_AT_ONCE)
        firsts = tl.load(query_starts + each, each < sequences, 0) * GROUP // ROWS + each
        sequence += tl.sum(((each < sequences) & (firsts <= index)).to(tl.int32))
    return sequence, index - tl.load(query_starts + sequence) * GROUP // ROWS - sequence


@triton.jit
def _find_rows(start, length, rows, pages, GROUP: tl.constexpr):
    """The offsets of a sequence's rows in the queries and in the result, and which exist."""
    tokens, dims = start.to(tl.int64) + rows // GROUP, tl.arange(0, pages.padded_size)[None, :]
    heads = (tokens * pages.heads + tl.program_id(1)) * GROUP + rows % GROUP
    live = (rows < length * GROUP)[:, None] & (dims < pages.head_size)
    return heads[:, None] * pages.head_size + dims, live


@triton.jit
def _find_gap(begin, end, last_hidden, pinned, UNIT: tl.constexpr):
    """Where the whole units between pinned tokens and window begin, and their keys in all."""
    gap = tl.maximum((pinned + UNIT - 1) // UNIT * UNIT, begin)
    resume = tl.minimum(tl.maximum(last_hidden + 1, 0) // UNIT * UNIT, end)
    return gap, tl.maximum(resume - gap, 0)


@triton.jit
def _empty_sum(ROWS: tl.constexpr, SIZE: tl.constexpr):
    peak = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return peak, tl.full((ROWS,), 0, tl.float32), tl.full((ROWS, SIZE), 0, tl.float32)


@triton.jit
def _fold(total, part):
    """Launched without fused multiply-adds, so that it rounds alike in both kernels."""
    peak = tl.maximum(total[0], part[0])
    old, new = tl.exp2(total[0] - peak), tl.exp2(part[0] - peak)
    return peak, total[1] * old + part[1] * new, total[2] * old[:, None] + part[2] * new[:, None]


@triton.jit
def _normalised(total):
    return total[2] * tl.div_rn(1.0, tl.where(total[1] == 0, 1, total[1]))[:, None]


@triton.jit
def _find_sums(scratch, index, max_splits, rows, pages, GROUP: tl.constexpr):
    """The scratch is [sequences, KV heads, max_splits, GROUP, header + head_size]."""
    split = (tl.program_id(0) * pages.heads + tl.program_id(1)) * max_splits + index
    headers = scratch + (split * GROUP + rows) * (_HEADER + pages.head_size)
    return headers, rows < GROUP, headers[:, None] + _HEADER + tl.arange(0, pages.padded_size)


@triton.jit
def _store_sum(sums, part, live):
    headers, exists, cells = sums
    tl.store(headers, part[0], exists)
    tl.store(headers + 1, part[1], exists)
    tl.store(cells, part[2], live)


@triton.jit
def _load_sum(sums, live):
    headers, exists, cells = sums
    return tl.load(headers, exists, 0), tl.load(headers + 1, exists, 0), tl.load(cells, live, 0)
