"""The core of every matrix product: a few rows times a panel of columns, summed in registers.

The right operand is packed as panels, each of `[terms, width]` and dense, so that it is read in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry.graph.dtypes import FLOAT32, Array, aligned_bytes
from graphferry.runtime.native.code import Code, Number, Pointer, ceil_div
from graphferry.runtime.native.target import Target

BYTES_PER_TERM = 4
"""A term is one float32, or four bytes that one instruction multiplies and adds up."""
_MOST_ROWS = 12
"""Each row takes a general register for its address."""
_MOST_PANEL_BYTES = 2**19
"""A panel is read once for each tile of rows, and so should stay in the level 2 cache."""


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def heights(self) -> list[int]:
        """Its own, and lesser ones that can make up any remainder."""
        return [self.rows, *(rows for rows in (8, 4, 2, 1) if rows < self.rows)]


def tile_of(target: Target, vectors: int) -> Tile:
    """A quarter of the registers are left for the operands."""
    return Tile(min(target.registers * 3 // 4 // vectors, _MOST_ROWS), vectors, target.lanes)


def choose_tile(target: Target, terms: int, columns: int) -> Tile:
    """The one that wastes least on its last panel, and of those the widest."""
    tiles = [tile_of(target, vectors) for vectors in range(target.registers // 8, 0, -1)]
    tiles = [
        t for t in tiles if t.vectors <= 2 or t.width * terms * BYTES_PER_TERM <= _MOST_PANEL_BYTES
    ]

    def cost(tile: Tile) -> float:
        # Narrower tiles load more for each multiplication.
        return ceil_div(columns, tile.width) * tile.width * (1.6, 1.08, 1.02, 1)[tile.vectors - 1]

    return min(tiles, key=cost)


def packed(matrix: Array, width: int) -> Array:
    """`matrix` as panels, with zeros past its last column. Bytes lie with four terms together."""
    group = BYTES_PER_TERM // matrix.itemsize
    shape = ceil_div(matrix.shape[1], width), len(matrix) // group, width, group
    panels = aligned_bytes(int(np.prod(shape)) * matrix.itemsize).view(matrix.dtype).reshape(shape)
    panels[-1] = 0
    for number, panel in enumerate(panels):
        part = matrix[:, number * width : (number + 1) * width]
        panel[:, : part.shape[1]] = part.reshape(-1, group, part.shape[1]).swapaxes(1, 2)
    return panels


def pack_panel(
    code: Code,
    tile: Tile,
    panel: Pointer,
    x: Pointer,
    shape: tuple[Number, Number],
    strides: Sequence[Number],
) -> None:
    """Like `packed`, at run time, for the first columns of the float32 matrix `x`."""
    terms, columns = shape
    masks = [code.mask(columns - vector * tile.lanes) for vector in range(tile.vectors)]
    for is_dense in code.either(strides[1] == 1):
        if is_dense:
            for term in code.range(0, terms):
                for start, mask in zip(range(0, tile.width, tile.lanes), masks, strict=True):
                    vector = (x + term * strides[0] + start).load(tile.lanes, mask)
                    (panel + term * tile.width + start).store(vector)
            continue
        with code.when(columns < tile.width):
            for at in code.range(0, terms * tile.width, tile.lanes):
                (panel + at).store(code.number(0, FLOAT32, tile.lanes))
        for column in code.range(0, columns.smaller(tile.width)):
            for term in code.range(0, terms):
                panel[term * tile.width + column] = x[term * strides[0] + column * strides[1]]


def block_height(tile: Tile, tile_count: Number, most_rows: int) -> Number:
    """The tiles in each of the fewest even blocks that have at most so many rows."""
    return ceil_div(tile_count, ceil_div(tile_count, most_rows // tile.rows))


def row_tiles(code: Code, tile: Tile, start: Any, stop: Number) -> Iterator[list[Number]]:
    """The numbers of the rows in each tile of a range."""
    row = code.variable(start)
    for height in tile.heights:
        with code.repeat(lambda height=height: row.get() + height <= stop):  # type: ignore[misc]
            first = row.get()
            yield [first + i for i in range(height)]
            row.set(first + height)


def sums(
    code: Code,
    tile: Tile,
    rows: Sequence[Pointer],
    panel: Pointer,
    length: Number,
    runs: Sequence[tuple[Number, Number]] = (),
    ahead: tuple[Pointer, Number] | None = None,
) -> list[list[Number]]:
    """For each of `rows`, the vectors of its product with `panel`.

    A row's terms lie in runs of `length`, at places given by nested loops of (count, stride). With
    `ahead`, memory from that pointer on is prefetched, by so many bytes for each term.
    """
    totals = [
        [code.variable(0, panel.dtype, tile.lanes) for _ in range(tile.vectors)] for _ in rows
    ]
    done = code.variable(0)
    for offset in _run_offsets(code, runs, 0):
        starts, first = [row + offset for row in rows], done.get()
        for term in code.range(0, length):
            weights = panel + (first + term) * tile.width
            vectors = [(weights + i * tile.lanes).load(tile.lanes) for i in range(tile.vectors)]
            if ahead:
                (ahead[0] + (first + term) * ahead[1]).prefetch()
            for start, row_totals in zip(starts, totals, strict=True):
                factor = start[term].spread(tile.lanes)
                for total, vector in zip(row_totals, vectors, strict=True):
                    total.set(_multiply_add(factor, vector, total.get()))
        done.set(first + length)
    return [[total.get() for total in row_totals] for row_totals in totals]


def _run_offsets(code: Code, runs: Sequence[tuple[Number, Number]], start: Any) -> Iterator[Any]:
    if not runs:
        yield start
        return
    (count, stride), *inner = runs
    for index in code.range(0, count):
        yield from _run_offsets(code, inner, start + index * stride)


def _multiply_add(x: Number, weights: Number, total: Number) -> Number:
    if total.dtype == FLOAT32:
        return x.times_plus(weights, total)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    return total.like(total.code.call(name, total.value.type, total.value, x.value, weights.value))


def column_masks(code: Code, tile: Tile, columns: Number) -> Iterator[Sequence[Number | None]]:
    """A branch for a whole panel, and one for a last panel that has only `columns`."""
    for is_whole in code.either(columns >= tile.width):
        starts = range(0, tile.width, tile.lanes)
        yield [None if is_whole else code.mask(columns - start) for start in starts]


def multiply_panel(
    code: Code,
    tile: Tile,
    x: Callable[[Number], Pointer],
    panel: Pointer,
    y: Callable[[Number], Pointer],
    shape: tuple[Number, Number, Number],
) -> None:
    """`x @ panel`, for so many rows, terms and columns. `x` and `y` give the address of a row."""
    count, terms, columns = shape
    for rows in row_tiles(code, tile, 0, count):
        totals = sums(code, tile, list(map(x, rows)), panel, terms)
        for masks in column_masks(code, tile, columns):
            for row, vectors in zip(rows, totals, strict=True):
                for position, (vector, mask) in enumerate(zip(vectors, masks, strict=True)):
                    (y(row) + position * tile.lanes).store(vector, mask)
