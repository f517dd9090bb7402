"""Dense layers and convolutions: products, bias, residual and bounds in one pass.

The weights are packed once, and a convolution's windows are read where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graphferry.graph.dtypes import FLOAT32, INT32, INT64
from graphferry.ops.windows import Sweep
from graphferry.runtime import fused
from graphferry.runtime.native import tiles, winograd
from graphferry.runtime.native.code import Number, Pointer, ceil_div, offsets
from graphferry.runtime.native.commands import Command, KernelCode, Lowering, lowers
from graphferry.runtime.native.epilogue import Epilogue
from graphferry.runtime.native.tiles import BYTES_PER_TERM, Tile
from graphferry.runtime.native.windows import depthwise
from graphferry.runtime.schedule.steps import Step, View, product
from graphferry.runtime.schedule.tensors import padding_of, window_padding

_BLOCK_ROWS = 144
"""Rows are taken in blocks that stay in the cache while each panel passes over them."""
MOST_TERMS = 2**14
"""Terms are added one by one, so that a longer sum would drift. BLAS adds them in blocks."""


def layer_kernel(
    code: KernelCode,
    x: Pointer,
    panels: Pointer,
    epilogue: tuple[Any, ...],
    shape: Sequence[Number],
    windows: tuple[Any, ...],
    *,
    tile: Tile,
) -> None:
    """`windows` is empty for a dense layer. Otherwise it has the sizes and the strides of the
    windows' places, and the runs of one window and their length, as `tiles.sums` takes them."""
    count, terms, width = shape
    output = Epilogue(*epilogue)
    x, panels = x.to(output.y.dtype), panels.to(output.y.dtype)
    places, strides, runs, length = windows or ((), (), (), terms)
    starts = code.array(INT64, _BLOCK_ROWS)
    # The work is cut into tiles, in the order of their block, their panel and their rows.
    tile_count, panel_count = ceil_div(count, tile.rows), ceil_div(width, tile.width)
    per_block = tiles.block_height(tile, tile_count, _BLOCK_ROWS)
    start, stop = code.share(tile_count * panel_count)
    unit, listed = code.variable(start), code.variable(-1)
    with code.repeat(lambda: unit.get() < stop):
        top = unit.get() // (per_block * panel_count) * per_block
        height, within = per_block.smaller(tile_count - top), unit.get() - top * panel_count
        column, first = within // height * tile.width, within % height
        last = height.smaller(first + stop - unit.get())
        unit.set(unit.get() + last - first)
        top, panel = top * tile.rows, panels + column * terms
        if windows:
            with code.when(listed.get() != top):
                _list_windows(code, starts, top, height * tile.rows, places, strides)
                listed.set(top)
        # Each tile prefetches its share of the next panel.
        pace = ceil_div(code.number(tile.width * BYTES_PER_TERM), height)
        pace = (count == 1).select(
            0, pace
        )  # One row reads all weights in order, which needs no hint.
        bottom = (last * tile.rows).smaller(count - top)
        for rows in tiles.row_tiles(code, tile, first * tile.rows, bottom):
            inputs = [x + (starts[row] if windows else (top + row) * terms) for row in rows]
            ahead = (panel + tile.width * terms).to(np.uint8) + rows[0] // tile.rows * terms * pace
            totals = tiles.sums(code, tile, inputs, panel, length, runs, (ahead, pace))
            for masks in tiles.column_masks(code, tile, width - column):
                for position, mask in enumerate(masks):
                    store = output.columns(column + position * tile.lanes, mask)
                    for row, vectors in zip(rows, totals, strict=True):
                        store((top + row) * width, vectors[position])


def _list_windows(
    code: KernelCode,
    starts: Pointer,
    first: Number,
    count: Number,
    sizes: Sequence[Number],
    strides: Sequence[Number],
) -> None:
    """Where each of `count` windows starts. Only the first of each line takes a division."""
    start, left = code.variable(0), code.variable(0)
    for row in code.range(0, count):
        with code.when(left.get() == 0):
            start.set(*offsets(first + row, sizes, [strides]))
            left.set(sizes[-1] - (first + row) % sizes[-1])
        starts[row] = start.get()
        start.set(start.get() + strides[-1])
        left.set(left.get() - 1)


@lowers(fused.layer)
def layer(
    lowering: Lowering, step: Step, x: View, weights: View, bias: View, *others: View
) -> Command | None:
    *residual, y = others
    sweeps, width = step.attrs["sweeps"], weights.known.shape[-1]
    terms = weights.known.size // width * x.dtype.itemsize // BYTES_PER_TERM
    if y.dtype not in (FLOAT32, INT32) or terms > MOST_TERMS:
        return None
    if bias.known is not None and not bias.has_symbolic_contents:
        bias = View.of(np.broadcast_to(bias.known, width).copy())
    bias = lowering.contiguous(bias.broadcast((width,)))
    bounds = float(step.attrs["low"]), float(step.attrs["high"])
    if x.shape[-1] != weights.shape[-2]:
        return depthwise(lowering, x, weights, bias, tuple(residual), y, sweeps, bounds)
    scale = step.attrs["scale"]
    scales = () if scale is None else (View.of(np.broadcast_to(scale, width).copy()),)
    epilogue = y, scales, bias, tuple(residual), bounds * (bounds != (-math.inf, math.inf))
    if winograd.suits(weights.known, sweeps):
        return winograd.command(lowering, x, weights, epilogue, sweeps)
    windows = ()
    if not all(s.window == s.stride == 1 and s.stops == s.size for s in sweeps):
        x, windows = _windows(lowering, x, sweeps)
    tile = tiles.choose_tile(lowering.target, terms, width)
    pack = partial(_packed, weights.known, tile.width)
    panels, rows = lowering.derived(weights, tile.width, pack), product(y.shape[:-1])
    args = x, panels, epilogue, (rows, terms, width), windows
    return Command(layer_kernel, args, (rows + 2) * terms * width // 80, {"tile": tile})


def _packed(weights: Any, width: int) -> Any:
    return tiles.packed(weights.reshape(-1, weights.shape[-1]), width)


def _windows(lowering: Lowering, x: View, sweeps: Sequence[Sweep]) -> tuple[View, Any]:
    """`x` with its padding, and the `windows` of the kernel."""
    if any(map(any, widths := window_padding(sweeps))):
        whole, inside, borders = padding_of(x, widths)
        for border in borders:
            lowering.copy(View.of(np.zeros((), x.dtype)), border)
        lowering.copy(x, inside)
        x = lowering.temporary(whole)
    x = x.restrided(x.shape, View.new(x.dtype, x.shape).strides)
    pairs = list(zip(sweeps, x.strides[1:-1], strict=True))
    places = x.shape[0], *(sweep.stops for sweep in sweeps)
    strides = x.strides[0], *(sweep.stride * step for sweep, step in pairs)
    runs, length = [(sweep.window, sweep.dilation * step) for sweep, step in pairs], x.shape[-1]
    if sweeps[-1].dilation == 1:
        length *= runs.pop()[0]
    return x, (places, strides, tuple(runs), length)
