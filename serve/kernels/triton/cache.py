"""The KV cache's layout, and the kernel that fills it: QK norm + RoPE + KV write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve.kernels.protocol import Batch, CacheShape, QKNorm
from serve.kernels.triton.tiles import LEAST_DOT, Tiling, cdiv, next_power_of_2


class Pages(NamedTuple):
    """One layer's keys, or its values. An entry is one token's vector for one head."""

    elements: Tensor  # [blocks, heads, block_size, head_size]
    scales: Tensor | None  # [blocks, heads, block_size], float32, if the elements are int8


class PageShape(NamedTuple):
    """What kernels are compiled for. As one constant it costs a launch less than several."""

    heads: int
    block_size: int
    head_size: int
    padded_size: int  # of a head in a tile
    limit: float  # the greatest element


class Cache(NamedTuple):
    keys: Pages
    values: Pages
    shape: PageShape


class Places(NamedTuple):
    """The parts of a `Batch` that say where its tokens are."""

    positions: Tensor
    slots: Tensor
    query_starts: Tensor
    block_tables: Tensor
    max_blocks: int


def places_of(batch: Batch) -> Places:
    tables = batch.block_tables
    return Places(batch.positions, batch.slots, batch.query_starts, tables, tables.shape[1])


def new_cache(shape: CacheShape, device: torch.device) -> Cache:
    entries, quantized = (shape.blocks, shape.heads, shape.block_size), shape.dtype == torch.int8
    padded_size = max(next_power_of_2(shape.head_size), LEAST_DOT)
    limit = 127.0 if quantized else torch.finfo(shape.dtype).max
    keys, values = (
        Pages(
            torch.empty(*entries, shape.head_size, dtype=shape.dtype, device=device),
            torch.empty(entries, dtype=torch.float32, device=device) if quantized else None,
        )
        for _ in range(2)
    )
    return Cache(keys, values, PageShape(*entries[1:], shape.head_size, padded_size, limit))


@triton.jit
def find_entries(places, slots, positions, heads, live, SHAPE: tl.constexpr):
    """In 64 bits, since a large cache has more than 2**31 elements."""
    table = places.block_tables + slots.to(tl.int64) * places.max_blocks
    blocks = tl.load(table + positions // SHAPE.block_size, live, 0).to(tl.int64)
    return (blocks * SHAPE.heads + heads) * SHAPE.block_size + positions % SHAPE.block_size


@triton.jit
def load_entries(pages, entries, live, SHAPE: tl.constexpr):
    """[entries, padded_size]. What is not live is 0, whatever the memory holds."""
    dims = tl.arange(0, SHAPE.padded_size)[None, :]
    cells = pages.elements + entries[:, None] * SHAPE.head_size + dims
    x = tl.load(cells, live[:, None] & (dims < SHAPE.head_size), 0)
    if pages.scales is not None:
        x = x.to(tl.float32) * tl.load(pages.scales + entries, live, 0)[:, None]
    return x


@triton.jit
def _store_entries(pages, entries, x, live, SHAPE: tl.constexpr):
    """`x` is [tokens, heads, padded_size], and the others are [tokens, heads, 1]."""
    dims = tl.arange(0, SHAPE.padded_size)[None, None, :]
    if pages.scales is not None:
        # max skips NaN, so the sum brings it back: a spoilt key must spoil its scores.
        peaks = tl.max(tl.abs(x), 2, keep_dims=True) + tl.sum(x * 0, 2, keep_dims=True)
        scales = peaks / SHAPE.limit
        tl.store(pages.scales + entries, scales, live)
        x = tl.floor(x / tl.where(scales > 0, scales, 1) + 0.5)
    x = tl.clamp(x, -SHAPE.limit, SHAPE.limit, propagate_nan=tl.PropagateNan.ALL)
    cells = pages.elements + entries * SHAPE.head_size + dims
    tl.store(cells, x, live & (dims < SHAPE.head_size))


def rope_and_store(
    qkv: Tensor, norm: QKNorm | None, rope: Tensor, cache: Cache, batch: Batch, tiling: Tiling
) -> Tensor:
    kv_heads, _, head_size, padded_size, _ = cache.shape
    count, heads = qkv.shape[0], qkv.shape[1] // head_size - 2 * kv_heads
    queries = qkv.new_empty(count, heads * head_size)
    padded_heads, padded_kv_heads = map(next_power_of_2, (heads, kv_heads))
    tokens, _, warps = tiling.row_tile(padded_heads * padded_size)
    gains = (norm.query, norm.key, float(norm.epsilon)) if norm else (None, None, 0.0)
    whole_row = norm is not None and norm.query.shape[0] > head_size
    _rope_and_store[cdiv(count, tokens),](
        queries, qkv, *gains, rope, batch.rope_rows, *cache, places_of(batch), count,
        whole_row, rope.shape[1] // 2, heads, padded_heads, padded_kv_heads, tokens,
        num_warps=warps,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["count"])
def _rope_and_store(
    queries, qkv, query_gains, key_gains, epsilon, rope, rope_rows, keys, values,
    SHAPE: tl.constexpr, places, count, WHOLE_ROW: tl.constexpr, PAIRS: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """Tensors are [tokens, heads, padded_size]."""
    SIZE: tl.constexpr = SHAPE.head_size
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    dims = tl.arange(0, SHAPE.padded_size)[None, None, :]
    present = tokens < count
    row = qkv + tokens * ((HEADS + 2 * SHAPE.heads) * SIZE)
    angles = rope + tl.load(rope_rows + tokens, present, 0).to(tl.int64) * (2 * PAIRS)
    turn = _load_turn(angles, dims, PAIRS)

    heads = tl.arange(0, PADDED_HEADS)[None, :, None]
    live = present & (heads < HEADS) & (dims < SIZE)
    q = _rotated(row, heads, dims, live, turn, query_gains, epsilon, WHOLE_ROW, HEADS, SIZE)
    tl.store(queries + (tokens * HEADS + heads) * SIZE + dims, q, live)

    kv_heads = tl.arange(0, PADDED_KV_HEADS)[None, :, None]
    kept = present & (kv_heads < SHAPE.heads)
    kv_live = kept & (dims < SIZE)
    row += HEADS * SIZE
    k = _rotated(
        row, kv_heads, dims, kv_live, turn, key_gains, epsilon, WHOLE_ROW, SHAPE.heads, SIZE
    )
    v = tl.load(row + (SHAPE.heads + kv_heads) * SIZE + dims, kv_live, 0).to(tl.float32)
    slots = tl.load(places.slots + tokens, present, 0)
    positions = tl.load(places.positions + tokens, present, 0)
    entries = find_entries(places, slots, positions, kv_heads, present, SHAPE)
    _store_entries(keys, entries, k, kept, SHAPE)
    _store_entries(values, entries, tl.where(tl.abs(v) < float("inf"), v, 0), kept, SHAPE)


@triton.jit
def _load_turn(angles, dims, PAIRS: tl.constexpr):
    """An element becomes itself times the cosine, plus its partner times the signed sine."""
    first, turned = dims < PAIRS, dims < 2 * PAIRS
    pairs = tl.where(first, dims, dims - PAIRS)
    partners = tl.where(first, dims + PAIRS, dims - PAIRS)
    cos, sin = tl.load(angles + pairs, turned, 1), tl.load(angles + PAIRS + pairs, turned, 0)
    return partners, cos, tl.where(first, -sin, sin)


@triton.jit
def _rotated(
    row, heads, dims, live, turn, gains, epsilon,
    WHOLE_ROW: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    partners, cos, sin = turn
    x = tl.load(row + heads * SIZE + dims, live, 0).to(tl.float32)
    other = tl.load(row + heads * SIZE + partners, live, 0).to(tl.float32)
    if gains is not None:
        mean = tl.sum(x * x, 2, keep_dims=True) / SIZE
        if WHOLE_ROW:
            mean = tl.sum(mean, 1, keep_dims=True) / HEADS
        inverse = tl.rsqrt(mean + epsilon)
        head_gains = gains + heads * (SIZE if WHOLE_ROW else 0)
        exists = (heads < HEADS) & (dims < SIZE)
        x *= inverse * tl.load(head_gains + dims, exists, 0)
        other *= inverse * tl.load(head_gains + partners, exists, 0)
    return x * cos + other * sin
