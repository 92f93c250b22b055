"""Matrix products with a fused bias, gate and dequantization, for one weight or for experts.

No program shares a sum with another, so a tile's shape alone decides the order of reduction.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from serve.kernels.triton.rows import swiglu
from serve.kernels.triton.tiles import Tile
from serve.kernels.triton.weights import Matrix, load_weights

_BAND = tl.constexpr(8)  # tiles of rows that run together, and so find a weight in the L2 cache
_LEAST_FITTED = 128  # no side of a GPU's tile is longer, so only the interpreter's are cut
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Queues(NamedTuple):
    """The pairs (token * top_k + rank) that wait for each expert."""

    pairs: Tensor  # [experts, tokens]
    lengths: Tensor  # [experts, up to a power of two]; 0 for those that do not exist


def multiply(x: Tensor, matrix: Matrix, out: Tensor, tile: Tile) -> Tensor:
    tile = _fit(tile, matrix)
    grid = triton.cdiv(out.shape[1], tile.columns), triton.cdiv(len(out), tile.rows)
    _product[grid](
        x, matrix, out, len(out), tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def multiply_grouped(x: Tensor, matrix: Matrix, out: Tensor, queues: Queues, tile: Tile) -> Tensor:
    """Give each pair's row of `out` its expert's product. `x` has a row a pair, or a token."""
    (experts, tokens), pairs, tile = queues.pairs.shape, len(out), _fit(tile, matrix)
    most_tiles = min(pairs, pairs // tile.rows + experts)  # each queue may end in a partial one
    _grouped_product[triton.cdiv(out.shape[1], tile.columns), most_tiles](
        x, matrix, out, queues, tokens, pairs // len(x), len(queues.lengths),
        tile.rows, tile.columns, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def _fit(tile: Tile, matrix: Matrix) -> Tile:
    """A gate doubles the accumulators, and a small weight needs no large tile."""
    columns, depth = (
        max(triton.next_power_of_2(size.value), _LEAST_FITTED)
        for size in (matrix.outputs, matrix.inputs)
    )
    most_columns = tile.columns // 2 if matrix.gated else tile.columns
    return tile._replace(columns=min(columns, most_columns), depth=min(depth, tile.depth))


@triton.jit(do_not_specialize=["count"])
def _product(x, matrix, out, count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    row_tile, column_tile = _place()
    rows = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    _multiply_tile(x, rows, out, rows, rows < count, matrix, 0, columns, DEPTH)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    x, matrix, out, queues, tokens, PAIRS_A_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Each queue is padded to whole tiles, and the tiles are numbered through all the queues.
    row_tile, column_tile = _place()
    tiles = (tl.load(queues.lengths + tl.arange(0, EXPERTS)) + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert < EXPERTS:
        places = (row_tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        live = places < tl.load(queues.lengths + expert)
        pairs = tl.load(queues.pairs + expert * tokens + places, live, 0).to(tl.int64)
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        _multiply_tile(x, pairs // PAIRS_A_ROW, out, pairs, live, matrix, expert, columns, DEPTH)


@triton.jit
def dot(a, b, total):
    """total + a b. Float32 stays float32, which Triton would by default cut to TF32."""
    if _INTERPRETED:
        # NumPy's BLAS orders a sum by its place in the tile. Rounding from float64 hides that.
        total += tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def _place():
    return tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), _BAND
    )


@triton.jit
def _multiply_tile(x, x_rows, out, out_rows, live, matrix, expert, columns, DEPTH: tl.constexpr):
    """Computes the transpose, W x', since only a left operand can be dequantized in registers."""
    inside = columns < matrix.outputs
    rows = columns.to(tl.int64) + expert * (2 if matrix.gated else 1) * matrix.outputs
    total = tl.full((columns.shape[0], x_rows.shape[0]), 0, tl.float32)
    up = total
    for start in range(0, matrix.inputs, DEPTH):
        inputs = start + tl.arange(0, DEPTH)[:, None]
        mask = live[None, :] & (inputs < matrix.inputs)
        part = tl.load(x + x_rows[None, :] * matrix.inputs + inputs, mask, 0)
        weights = load_weights(matrix, rows, inside, start, DEPTH)
        total = dot(weights.to(part.dtype), part, total)
        if matrix.gated:
            weights = load_weights(matrix, rows + matrix.outputs, inside, start, DEPTH)
            up = dot(weights.to(part.dtype), part, up)
    if matrix.bias is not None:
        total += tl.load(matrix.bias + rows, inside, 0).to(tl.float32)[:, None]
        if matrix.gated:
            up += tl.load(matrix.bias + rows + matrix.outputs, inside, 0).to(tl.float32)[:, None]
    if matrix.gated:
        total = swiglu(total, up)
    places = out + out_rows[None, :] * matrix.outputs + columns[:, None]
    tl.store(places, total, live[None, :] & inside[:, None])
