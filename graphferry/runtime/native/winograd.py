"""3 by 3 convolutions by Winograd's F(2, 3): 16 multiplications for 4 results, in place of 36.

Larger patches would save more. With this one each result reads only its own window, so that a NaN
spreads no further, and the error is like that of the direct sum. A patch with an infinite or huge
number takes the direct sum, since the transform would subtract such numbers from one another.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from graphferry.graph.dtypes import FLOAT32, Array, aligned_bytes
from graphferry.ops.windows import Sweep
from graphferry.passes.affine import is_moderate
from graphferry.passes.rounding import sums_exactly
from graphferry.runtime.native import tiles
from graphferry.runtime.native.code import Number, Pointer, ceil_div
from graphferry.runtime.native.commands import Command, KernelCode, Lowering
from graphferry.runtime.native.epilogue import Epilogue
from graphferry.runtime.native.tiles import Tile
from graphferry.runtime.schedule.steps import View

_POINTS = 16
"""A patch has 4 by 4 inputs, and gives 2 by 2 results."""
_FILTER = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], FLOAT32) / 2
_BLOCK_PATCHES = 36
_FEWEST_CHANNELS, _MOST_CHANNELS = 32, 384
"""With fewer, the transforms cost what the products save. With more, reading the weights does."""
_HUGE = 2.0**60


def suits(weights: Array, sweeps: Sequence[Sweep]) -> bool:
    """Only trained, dense filters do: with others, the direct sum may be exact or skip an input."""
    if [(s.window, s.stride, s.dilation) for s in sweeps] != [(3, 1, 1)] * 2:
        return False
    fits = all(_FEWEST_CHANNELS <= size <= _MOST_CHANNELS for size in weights.shape[2:])
    is_dense = fits and np.count_nonzero(weights) > 0.99 * weights.size
    return bool(is_dense) and is_moderate(weights) and not sums_exactly(weights)


def _transformed(weights: Array, width: int) -> Array:
    """For each panel of columns, the 16 matrices that the points of a patch are multiplied by."""
    channels, columns = weights.shape[2:]
    shape = ceil_div(columns, width), _POINTS, channels, width
    panels = aligned_bytes(4 * int(np.prod(shape))).view(FLOAT32).reshape(shape)
    for point, factors in enumerate(np.kron(_FILTER, _FILTER).reshape(-1, 3, 3)):
        matrix = sum(weights[tap] * factor for tap, factor in np.ndenumerate(factors) if factor)
        panels[:, point] = tiles.packed(matrix, width)[..., 0]  # type: ignore[arg-type]
    return panels


def _inputs(d: Sequence[Number]) -> list[Number]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _results(m: Sequence[Number]) -> list[Number]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _on_both_axes(transform: Any, points: Sequence[Number]) -> list[Number]:
    columns = [transform(points[column::4]) for column in range(4)]
    return [x for row in zip(*columns, strict=True) for x in transform(row)]


class _Patches:
    """The code for the parts of a convolution. Patches are numbered row by row, over all images."""

    def __init__(
        self, code: KernelCode, x: Pointer, zeros: Pointer, shape: Sequence[Number], *sweeps: Any
    ) -> None:
        self.code, self.x, self.zeros = code, x, zeros
        (images, self.channels, self.width), (self.rows, self.columns) = shape, sweeps
        self.down, self.across = (ceil_div(sweep.stops, 2) for sweep in sweeps)
        self.count = images * self.down * self.across

    def corner(self, patch: Number) -> tuple[Number, Number, Number]:
        """The image, the row and the column of its first result."""
        line = patch // self.across
        return line // self.down, line % self.down * 2, patch % self.across * 2

    def pixel(self, image: Number, row: Number, column: Number) -> Pointer:
        """At a position in the padded image."""
        row, column = row - self.rows.before, column - self.columns.before
        is_inside = (row >= 0) & (row < self.rows.size) & (column >= 0)
        start = ((image * self.rows.size + row) * self.columns.size + column) * self.channels
        return (is_inside & (column < self.columns.size)).select(self.x + start, self.zeros)

    def transform(self, patch: Number, points: Pointer) -> Number:
        """Store its points, and give the largest magnitude among its inputs, NaN apart."""
        code, (image, top, left) = self.code, self.corner(patch)
        pixels = [self.pixel(image, top + i, left + j) for i in range(4) for j in range(4)]
        largest = code.variable(0, FLOAT32, code.lanes)
        for at, mask in code.vectors(0, self.channels):
            inputs = [(pixel + at).load(code.lanes, mask) for pixel in pixels]
            largest.set(reduce(Number.larger, (x.apply("fabs") for x in inputs), largest.get()))
            for point, x in enumerate(_on_both_axes(_inputs, inputs)):
                (points + point * self.channels + at).store(x, mask)
        return largest.get().reduced(Number.larger)

    def direct_sums(
        self, place: Sequence[Number], weights: Pointer, strides: Sequence[Number], first: Number
    ) -> Number:
        """A vector of one pixel's results, slowly, from the weights as the model holds them."""
        code, (image, top, left) = self.code, place
        sums = code.array(FLOAT32, code.lanes)
        for lane in code.range(0, code.lanes):
            column, total = (first + lane).smaller(self.width - 1), code.variable(0, FLOAT32)
            for tap in code.range(0, 9):
                pixel = self.pixel(image, top + tap // 3, left + tap % 3)
                taps = weights + tap // 3 * strides[0] + tap % 3 * strides[1] + column * strides[3]
                for channel in code.range(0, self.channels):
                    total.set(pixel[channel].times_plus(taps[channel * strides[2]], total.get()))
            sums[lane] = total.get()
        return sums.load(code.lanes)

    def finish(
        self, patch: Number, sums: Pointer, span: tuple[Number, int], output: Epilogue, direct: Any
    ) -> None:
        """Store the results for a `span` of columns. Given the `direct` weights, ignore `sums`."""
        code, (image, top, left), (first, width) = self.code, self.corner(patch), span

        def store(i: Any, j: Any, result: Any) -> None:
            with code.when((top + i < self.rows.stops) & (left + j < self.columns.stops)):
                pixel = (image * self.rows.stops + top + i) * self.columns.stops + left + j
                stores(pixel * self.width, result)

        for at, mask in code.vectors(0, (self.width - first).smaller(width)):
            stores = output.columns(first + at, mask)
            if direct:
                for k in code.range(0, 4):
                    place = image, top + k // 2, left + k % 2
                    store(k // 2, k % 2, self.direct_sums(place, direct[0], direct[1], first + at))
                continue
            points = [(sums + point * width + at).load(code.lanes) for point in range(_POINTS)]
            results = _on_both_axes(_results, points)
            for (i, j), result in zip(itertools.product((0, 1), (0, 1)), results, strict=True):
                store(i, j, result)


def winograd_kernel(
    code: KernelCode,
    x: Pointer,
    panels: Pointer,
    epilogue: tuple[Any, ...],
    direct: tuple[Pointer, Sequence[Number]],
    zeros: Pointer,
    shape: Sequence[Number],
    sweeps: Sequence[Sequence[Number]],
    scratch: Sequence[tuple[Pointer, Number]],
    *,
    tile: Tile,
) -> None:
    """The work is cut into blocks of patches and panels of columns."""
    patches = _Patches(code, x, zeros, shape, *(Sweep(*sweep) for sweep in sweeps))
    (points, sums), channels = map(code.own, scratch), patches.channels
    points_pitch, sums_pitch = _pitch(channels), _pitch(tile.width)
    magnitudes, matrix_size = code.array(FLOAT32, _BLOCK_PATCHES), channels * tile.width
    tile_count, panel_count = ceil_div(patches.count, tile.rows), ceil_div(shape[2], tile.width)
    per_block = tiles.block_height(tile, tile_count, _BLOCK_PATCHES) * tile.rows
    transformed = code.variable(-1)
    for unit in code.range(*code.share(ceil_div(patches.count, per_block) * panel_count)):
        top, panel = unit // panel_count * per_block, unit % panel_count
        height = per_block.smaller(patches.count - top)
        with code.when(transformed.get() != top):
            for row in code.range(0, height):
                magnitudes[row] = patches.transform(top + row, points + row * points_pitch)
            transformed.set(top)
        # Each tile prefetches its share of the next matrix.
        pace = ceil_div(code.number(4 * tile.width), ceil_div(height, tile.rows))
        for point in code.range(0, _POINTS):
            matrix = panels + (panel * _POINTS + point) * matrix_size
            for rows in tiles.row_tiles(code, tile, 0, height):
                inputs = [points + row * points_pitch + point * channels for row in rows]
                ahead = (matrix + matrix_size).to(np.uint8) + rows[0] // tile.rows * channels * pace
                totals = tiles.sums(code, tile, inputs, matrix, channels, (), (ahead, pace))
                for row, vectors in zip(rows, totals, strict=True):
                    for at, vector in zip(range(0, tile.width, tile.lanes), vectors, strict=True):
                        (sums + row * sums_pitch + point * tile.width + at).store(vector)
        for row in code.range(0, height):
            args = top + row, sums + row * sums_pitch, (panel * tile.width, tile.width)
            for is_huge in code.either(magnitudes[row] > _HUGE):
                patches.finish(*args, Epilogue(*epilogue), direct if is_huge else None)


def _pitch(channels: Any) -> Any:
    """With a cache line to spare, so that the rows of a tile fall into different sets."""
    return _POINTS * channels + 16


def command(
    lowering: Lowering, x: View, weights: View, epilogue: tuple[Any, ...], sweeps: Sequence[Sweep]
) -> Command:
    channels, width = weights.known.shape[2:]
    tile = tiles.choose_tile(lowering.target, channels, width)
    transform = partial(_transformed, weights.known, tile.width)
    panels = lowering.derived(weights, ("winograd", tile.width), transform)
    scratch = (
        lowering.scratch(FLOAT32, _BLOCK_PATCHES * _pitch(n)) for n in (channels, tile.width)
    )
    direct, zeros = (weights, weights.strides), View.of(np.zeros(channels, FLOAT32))
    geometry = (x.shape[0], channels, width), tuple(map(tuple, sweeps))
    args = x, panels, epilogue, direct, zeros, *geometry, tuple(scratch)
    return Command(winograd_kernel, args, epilogue[0].size * channels // 16, {"tile": tile})
