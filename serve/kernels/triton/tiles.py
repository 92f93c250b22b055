"""How work is cut up, by shape and architecture. Nothing is tuned at run time.

The GPU tiles were chosen to fit each architecture's shared memory and registers, not by timing.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton

LEAST_DOT = 16  # tensor cores take no side shorter than this
_FEW_ROWS = 32  # up to here a product only streams its weights
_LOGITS_AT_ONCE = 8192


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Tile(NamedTuple):
    rows: int
    columns: int  # outputs of a product, or keys in attention
    warps: int
    stages: int  # loads in flight
    depth: int = 0  # a product's inputs at a time


class RowTile(NamedTuple):
    """For kernels that treat each row alone."""

    rows: int
    width: int
    warps: int


class Tiles(NamedTuple):
    few_rows: Tile
    many_rows: Tile
    fixed: Tile  # for any number of rows, so that a sum has one order
    float32: Tile  # likewise; exact products do not run on tensor cores


@dataclass(frozen=True, slots=True)
class Tiling:
    products: Tiles
    attention: Tiles
    split: int = 256  # keys that are summed apart, and that a program of their own may take
    scratch_bytes: int = 2**28  # for the sums of splits
    programs: int = 512  # enough to fill the chip
    row_elements: int = 1024  # narrower rows share a program
    logit_elements: int = 1024
    max_captured_decodes: int = 512
    max_captured_rows: int = 2048  # a longer step takes the device longer than its launches take
    batch_invariant: bool = False

    def product_tile(self, rows: int, itemsize: int) -> Tile:
        return self._choose(self.products, rows <= _FEW_ROWS, itemsize)

    def attention_tile(self, decoding: bool, itemsize: int, head_size: int) -> Tile:
        tile = self._choose(self.attention, decoding, itemsize)
        excess = triton.next_power_of_2(triton.cdiv(head_size, 128))
        rows, columns = (max(side // excess, LEAST_DOT) for side in tile[:2])
        return tile._replace(rows=rows, columns=columns)

    def row_tile(self, width: int) -> RowTile:
        return _row_tile(width, self.row_elements)

    def logit_tile(self, vocabulary: int) -> RowTile:
        return _row_tile(min(vocabulary, _LOGITS_AT_ONCE), self.logit_elements)

    def _choose(self, tiles: Tiles, few_rows: bool, itemsize: int) -> Tile:
        if itemsize == 4:
            return tiles.float32
        if self.batch_invariant:
            return tiles.fixed
        return tiles.few_rows if few_rows else tiles.many_rows


def _row_tile(width: int, elements: int) -> RowTile:
    width = triton.next_power_of_2(width)
    return RowTile(max(elements // width, 1), width, warps=min(max(width // 512, 4), 16))


# For 99 KiB of shared memory, which is the least that a GPU from sm_80 on gives a program.
_SMALL = Tiling(
    products=Tiles(
        few_rows=Tile(16, 32, warps=4, stages=4, depth=128),
        many_rows=Tile(64, 128, warps=4, stages=3, depth=64),
        fixed=Tile(64, 64, warps=4, stages=4, depth=64),
        float32=Tile(16, 32, warps=4, stages=2, depth=32),
    ),
    attention=Tiles(
        few_rows=Tile(16, 64, warps=4, stages=3),
        many_rows=Tile(64, 64, warps=4, stages=3),
        fixed=Tile(64, 32, warps=4, stages=3),
        float32=Tile(16, 16, warps=8, stages=1),
    ),
)
_LARGE = Tiling(
    products=_SMALL.products._replace(many_rows=Tile(128, 128, warps=8, stages=3, depth=64)),
    attention=_SMALL.attention._replace(
        # The block table's loads take stages too, so it takes five to have two tiles in flight.
        few_rows=Tile(16, 64, warps=4, stages=5),
        many_rows=Tile(128, 64, warps=8, stages=3),
    ),
)
_BY_CAPABILITY = {80: _LARGE, 90: _LARGE}

# The interpreter pays far more for an operation than for an element.
INTERPRETER = Tiling(
    products=Tiles(*(Tile(rows, 256, 1, 1, depth=1024) for rows in (16, 64, 32, 32))),
    attention=Tiles(*(Tile(rows, 64, 1, 1) for rows in (16, 256, 128, 128))),
    split=128,
    scratch_bytes=2**22,
    programs=8,
    row_elements=2**14,
    logit_elements=2**17,
    max_captured_decodes=8,
    max_captured_rows=16,
)


def gpu_tiling(capability: int, processors: int) -> Tiling:
    """`capability` is 90 for sm_90."""
    return replace(_BY_CAPABILITY.get(capability, _SMALL), programs=4 * processors)
