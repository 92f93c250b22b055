"""Paged attention over ragged queries, with an online softmax.

A tile's rows are a sequence's (token, query head) pairs for one KV head, so a key is read once for
all the heads that share it. Keys are taken in tiles, and tiles in splits, both at fixed positions.
Each split is summed from nothing and the sums are folded in order. A tile or a split that a row
cannot see leaves its sums exactly as they were. So for a given tile shape, a token's result does
not depend on what else is in the step.

Programs take items of work in turn, so a grid need not follow the lengths of sequences. In a
prefill an item is a tile of rows. In decoding it is one split of one sequence, so that a long
context is shared by the whole chip, and `_merge` folds the sums afterwards.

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
from serve.kernels.triton.tiles import Tiling, cdiv, next_power_of_2

_NO_SCORE = tl.constexpr(-1e38)  # finite, so that the difference of two is 0 and not NaN
_HEADER = tl.constexpr(4)  # floats before a stored sum's values: two, and padding to 16 bytes
_SEARCHED_AT_ONCE = tl.constexpr(256)
_LENGTHS = ["sequences", "window", "pinned", "room"]
_LOG2_E = math.log2(math.e)


def attend(
    queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int | None, pinned: int,
    tiling: Tiling,
) -> Tensor:  # fmt: skip
    kv_heads, block_size, head_size, *_ = cache.shape
    (tokens, width), sequences = queries.shape, batch.query_starts.shape[0] - 1
    group = width // head_size // kv_heads
    padded_group, context = next_power_of_2(group), batch.block_tables.shape[1] * block_size
    window, pinned = min(window or context, context), min(pinned, context)
    itemsize = max(queries.itemsize, cache.keys.elements.itemsize)

    out = torch.empty_like(queries)
    # As large in every step, so that one allocation serves all and any step shows what it takes.
    scratch = queries.new_empty(tiling.scratch_bytes // 4, dtype=torch.float32)
    room = tiling.scratch_bytes // (4 * kv_heads * group * (_HEADER.value + head_size))
    shared = out, scratch, places_of(batch), sequences, window, pinned, room
    for decoding in [True] * batch.has_decodes + [False] * batch.has_prefills:
        tile = tiling.attention_tile(decoding, itemsize, head_size)
        rows = max(tile.rows, padded_group)
        if decoding:
            most = sequences * cdiv(context, tile.split)
            programs = min(max(tile.resident * tiling.processors // kv_heads, 1), most)
        else:  # each sequence may end in a partial tile, but few steps have many prompts
            programs = tokens * group // rows + min(sequences, tile.resident)
        _attention[kv_heads, programs](
            *shared, queries, *cache, scale * _LOG2_E, decoding, group, rows, tile.columns,
            tile.split, num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
        )  # fmt: skip
        if decoding:
            _merge[kv_heads, min(sequences, tiling.processors * 2)](
                *shared, cache.shape, group, padded_group,
                tile.split, tiling.merged_at_once, enable_fp_fusion=False,
            )  # fmt: skip
    return out


@triton.jit(do_not_specialize=[*_LENGTHS, "decoding"])
def _attention(
    out, scratch, places, sequences, window, pinned, room, queries, keys, values,
    SHAPE: tl.constexpr, scale, decoding, GROUP: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """The decoding launch takes the sequences that have one token, and the other the rest.

    Where the two have one tile they are one binary, and so round alike.
    """
    work = places, sequences, window, pinned, decoding
    item = tl.program_id(1)
    sequence, first_item, items = _find_item(work, item, GROUP, ROWS, SPLIT)
    while sequence < sequences:
        # The first item takes all of a sequence whose sums the scratch has no room for.
        merged = decoding & (items > 1) & (first_item + items <= room)
        if merged | (item == first_item) | ~decoding:
            start = tl.load(places.query_starts + sequence)
            length = tl.load(places.query_starts + sequence + 1) - start
            # Later tiles see more keys, so they start first.
            first_row = tl.where(decoding, 0, first_item + items - 1 - item) * ROWS
            rows = first_row + tl.arange(0, ROWS)
            cells, live = _find_rows(start, length, rows, SHAPE, GROUP)
            q = tl.load(queries + cells, live, 0)
            context = keys, values, places, tl.load(places.slots + start)
            origin = tl.load(places.positions + start)
            first = origin + first_row // GROUP
            last = origin + tl.minimum((first_row + ROWS - 1) // GROUP, length - 1)
            sight = tl.minimum(origin + rows // GROUP, last), first, last, window, pinned
            if SPLIT == 0:
                total = _sum_keys(q, context, scale, sight, 0, last + 1, SHAPE, KEYS)
                tl.store(out + cells, _normalised(total), live)
            else:
                total = _empty_sum(ROWS, SHAPE.padded_size)
                gap, skipped = _find_gap(0, last + 1, first - window, pinned, SPLIT)
                lowest = tl.where(merged, item - first_item, 0)
                for index in range(lowest, tl.where(merged, lowest, (last - skipped) // SPLIT) + 1):
                    begin = index * SPLIT + tl.where(index * SPLIT < gap, 0, skipped)
                    end = tl.minimum(begin + SPLIT, last + 1)
                    part = _sum_keys(q, context, scale, sight, begin, end, SHAPE, KEYS)
                    total = _fold(total, part)
                if merged:
                    _store_sum(_find_sums(scratch, item, rows, SHAPE, GROUP), total, live)
                else:
                    tl.store(out + cells, _normalised(total), live)
        item += tl.num_programs(1)
        sequence, first_item, items = _find_item(work, item, GROUP, ROWS, SPLIT)


@triton.jit(do_not_specialize=_LENGTHS)
def _merge(
    out, scratch, places, sequences, window, pinned, room, SHAPE: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    work, rows = (places, sequences, window, pinned, True), tl.arange(0, ROWS)
    for sequence in range(tl.program_id(1), sequences, tl.num_programs(1)):
        first_item, items = 0, 0
        for base in range(0, sequence + 1, _SEARCHED_AT_ONCE):
            each, counts = _count_items(work, base, GROUP, ROWS, SPLIT)
            first_item += tl.sum(tl.where(each < sequence, counts, 0))
            items += tl.sum(tl.where(each == sequence, counts, 0))
        if (items > 1) & (first_item + items <= room):
            start = tl.load(places.query_starts + sequence)
            cells, live = _find_rows(start, 1, rows, SHAPE, GROUP)
            total = _empty_sum(ROWS, SHAPE.padded_size)
            for base in range(0, items, AT_ONCE):
                for index in tl.static_range(AT_ONCE):
                    item = first_item + base + index
                    sums = _find_sums(scratch, item, rows, SHAPE, GROUP)
                    total = _fold(total, _load_sum(sums, live, item < first_item + items))
            tl.store(out + cells, _normalised(total), live)


@triton.jit
def _sum_keys(q, context, scale, sight, begin, end, SHAPE: tl.constexpr, KEYS: tl.constexpr):
    """The sum over those of the keys from `begin` to `end` that each row sees."""
    keys, values, places, slot = context
    positions, first, last, window, pinned = sight
    peak, weight, mixed = _empty_sum(q.shape[0], q.shape[1])
    gap, skipped = _find_gap(begin, end, first - window, pinned, KEYS)
    for step in range(begin, end - skipped, KEYS):
        start = step + tl.where(step < gap, 0, skipped)
        seen = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        # Other entries may hold anything, and 0 * NaN would reach every row.
        live = (seen < end) & ((seen > first - window) | (seen < pinned))
        entries = find_entries(places, slot, seen, tl.program_id(0), live, SHAPE)
        k = load_entries(keys, entries, live, SHAPE).to(q.dtype)
        scores = dot(q, tl.trans(k), tl.full((q.shape[0], KEYS), 0, tl.float32)) * scale
        if (start + KEYS - 1 > first) | (start <= last - window):  # some row misses some key
            behind = positions[:, None] - seen[None, :]
            visible = (behind >= 0) & ((behind < window) | (seen < pinned)[None, :])
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        v = load_entries(values, entries, live, SHAPE).to(q.dtype)
        mixed = dot(shares.to(q.dtype), v, mixed * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)
    return peak, weight, mixed


@triton.jit
def _find_item(work, item, GROUP: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr):
    """Its sequence, past the last if there is none, and that one's first item and items."""
    base, sequence, first_item, items = 0, 0, 0, 0
    while (base < work[1]) & (sequence == base):
        _each, counts = _count_items(work, base, GROUP, ROWS, SPLIT)
        ends = first_item + tl.cumsum(counts, 0)
        earlier = ends <= item
        sequence += tl.sum(earlier.to(tl.int32))
        items = tl.sum(tl.where(~earlier & (ends - counts <= item), counts, 0))
        first_item += tl.sum(tl.where(earlier, counts, 0))
        base += _SEARCHED_AT_ONCE
    return sequence, first_item, items


@triton.jit
def _count_items(work, base, GROUP: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr):
    """The sequences from `base` on, and how many items each has in this launch."""
    places, sequences, window, pinned, decoding = work
    each = base + tl.arange(0, _SEARCHED_AT_ONCE)
    starts = tl.load(places.query_starts + each, each < sequences, 0)
    lengths = tl.load(places.query_starts + each + 1, each < sequences, 0) - starts
    counts = tl.where(lengths > 1, (lengths * GROUP + ROWS - 1) // ROWS, 0)
    if SPLIT > 0:
        positions = tl.load(places.positions + starts, lengths == 1, 0)
        skipped = _find_gap(0, positions + 1, positions - window, pinned, SPLIT)[1]
        splits = tl.where(lengths == 1, (positions - skipped) // SPLIT + 1, 0)
        counts = tl.where(decoding, splits, counts)
    return each, counts


@triton.jit
def _find_rows(start, length, rows, SHAPE: tl.constexpr, GROUP: tl.constexpr):
    """The offsets of a sequence's rows in the queries and in the result, and which exist."""
    tokens, dims = start.to(tl.int64) + rows // GROUP, tl.arange(0, SHAPE.padded_size)[None, :]
    heads = (tokens * SHAPE.heads + tl.program_id(0)) * GROUP + rows % GROUP
    return heads[:, None] * SHAPE.head_size + dims, (rows < length * GROUP)[:, None] & (
        dims < SHAPE.head_size
    )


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
def _find_sums(scratch, item, rows, SHAPE: tl.constexpr, GROUP: tl.constexpr):
    """The scratch is [items, KV heads, GROUP, header + head_size]."""
    headers = scratch + ((item * SHAPE.heads + tl.program_id(0)) * GROUP + rows) * (
        _HEADER + SHAPE.head_size
    )
    return headers, rows < GROUP, headers[:, None] + _HEADER + tl.arange(0, SHAPE.padded_size)


@triton.jit
def _store_sum(sums, part, live):
    headers, exists, cells = sums
    tl.store(headers, part[0], exists)
    tl.store(headers + 1, part[1], exists)
    tl.store(cells, part[2], live)


@triton.jit
def _load_sum(sums, live, stored):
    """One that was not stored is empty."""
    headers, exists, cells = sums
    exists, live = tl.where(stored, exists, False), tl.where(stored, live, False)
    peak, weight = tl.load(headers, exists, _NO_SCORE), tl.load(headers + 1, exists, 0)
    return peak, weight, tl.load(cells, live, 0)
