"""Products whose right operand is computed, and so is packed as they go: matmul and attention."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.graph.dtypes import FLOAT32
from graphferry.runtime import fused
from graphferry.runtime.native.code import Number, Pointer, ceil_div, offsets
from graphferry.runtime.native.commands import Command, KernelCode, Lowering, lowers, padded_loops
from graphferry.runtime.native.layers import MOST_TERMS
from graphferry.runtime.native.rows import folded_row, softmax_row
from graphferry.runtime.native.tiles import multiply_panel, pack_panel, tile_of
from graphferry.runtime.schedule.steps import Step, View, merged_axes, product

_VECTORS = 2
"""Narrow panels waste little on the small matrices of attention."""
_BLOCK_ROWS = 384
_QUERIES = 24
"""Attention holds the scores of only so many queries, so that its memory is linear in the keys."""


def _batches(views: Sequence[View]) -> tuple[Any, ...]:
    """The matrices of the last view and those that broadcast to them: the loops over their leading
    axes, as sizes and strides, and the strides of their own two axes."""
    batch = views[-1].shape[:-2]
    strides = [x.broadcast((*batch, *(1, 1, *x.shape)[-2:])).strides for x in views]
    loops = merged_axes(batch, [steps[:-2] for steps in strides])
    return *padded_loops(loops, 2), tuple(steps[-2:] for steps in strides)


def matmul_kernel(
    code: KernelCode,
    operands: Sequence[Pointer],
    batch: Sequence[Number],
    batch_strides: Sequence[Sequence[Number]],
    strides: Sequence[Sequence[Number]],
    shape: Sequence[Number],
    scratch: tuple[Pointer, Number],
) -> None:
    (count, terms, width), tile, panel = shape, tile_of(code.target, _VECTORS), code.own(scratch)
    panels, blocks = ceil_div(width, tile.width), ceil_div(count, _BLOCK_ROWS)

    def multiply(a: Pointer, b: Pointer, y: Pointer, top: Number, column: Number) -> None:
        pack_panel(
            code, tile, panel, b + column * strides[1][1], (terms, width - column), strides[1]
        )
        multiply_panel(
            code,
            tile,
            lambda row: a + (top + row) * strides[0][0],
            panel,
            lambda row: y + (top + row) * width + column,
            ((count - top).smaller(_BLOCK_ROWS), terms, width - column),
        )

    for unit in code.range(*code.share(product(batch) * blocks * panels)):
        corners = offsets(unit // (blocks * panels), batch, batch_strides)
        a, b, y = (x + corner for x, corner in zip(operands, corners, strict=True))
        multiply(a, b, y, unit // panels % blocks * _BLOCK_ROWS, unit % panels * tile.width)


@lowers(ops.matmul)
def matmul(lowering: Lowering, step: Step, a: View, b: View, y: View) -> Command | None:
    if y.dtype != FLOAT32 or min(a.ndim, b.ndim) < 2 or (terms := a.shape[-1]) > MOST_TERMS:
        return None
    views, (count, width) = (lowering.with_dense_rows(a), b, y), y.shape[-2:]
    scratch = lowering.scratch(FLOAT32, terms * tile_of(lowering.target, _VECTORS).width)
    nanoseconds = product(y.shape[:-2]) * (count + 16) * terms * width // 64
    return Command(
        matmul_kernel, (views, *_batches(views), (count, terms, width), scratch), nanoseconds
    )


def attention_kernel(
    code: KernelCode,
    operands: Sequence[Pointer],
    batch: Sequence[Number],
    batch_strides: Sequence[Sequence[Number]],
    strides: Sequence[Sequence[Number]],
    shape: Sequence[Number],
    scale: Number,
    scratch: Sequence[tuple[Pointer, Number]],
    *,
    zeroes: bool,
) -> None:
    """The operands are the queries, the keys, the values, any mask, and the result."""
    (count, length, depth, width), tile = shape, tile_of(code.target, _VECTORS)
    keys, values, scores = map(code.own, scratch)
    blocks, pitch = ceil_div(count, _QUERIES), ceil_div(length, tile.width) * tile.width

    def pack(k: Pointer, v: Pointer) -> None:
        for column in code.range(0, length, tile.width):
            first, size = k + column * strides[1][0], (depth, length - column)
            pack_panel(code, tile, keys + column * depth, first, size, strides[1][::-1])
        for column in code.range(0, width, tile.width):
            first, size = v + column * strides[2][1], (length, width - column)
            pack_panel(code, tile, values + column * length, first, size, strides[2])

    def multiply(x: Any, x_pitch: Any, panels: Pointer, y: Any, y_pitch: Any, shape: Any) -> None:
        rows, terms, columns = shape
        for column in code.range(0, columns, tile.width):
            multiply_panel(
                code,
                tile,
                lambda row: x + row * x_pitch,
                panels + column * terms,
                lambda row, column=column: y + row * y_pitch + column,  # type: ignore[misc]
                (rows, terms, columns - column),
            )

    packed_head = code.variable(-1)
    for unit in code.range(*code.share(product(batch) * blocks)):
        head, top = unit // blocks, unit % blocks * _QUERIES
        corners = offsets(head, batch, batch_strides)
        q, k, v, *masks, y = (x + corner for x, corner in zip(operands, corners, strict=True))
        with code.when(packed_head.get() != head):
            pack(k, v)
            packed_head.set(head)
        rows, q_pitch, y_pitch = (count - top).smaller(_QUERIES), strides[0][0], strides[-1][0]
        multiply(q + top * q_pitch, q_pitch, keys, scores, pitch, (rows, depth, length))
        for row in code.range(0, rows):
            biases = [mask + (top + row) * strides[3][0] for mask in masks]
            _weigh(code, scores + row * pitch, length, scale, biases, zeroes)
        multiply(scores, pitch, values, y + top * y_pitch, y_pitch, (rows, length, width))


def single_query_kernel(
    code: KernelCode,
    operands: Sequence[Pointer],
    batch: Sequence[Number],
    batch_strides: Sequence[Sequence[Number]],
    strides: Sequence[Sequence[Number]],
    shape: Sequence[Number],
    scale: Number,
    scratch: tuple[Pointer, Number],
    *,
    zeroes: bool,
) -> None:
    """Attention as in generating text. Each key and value is read once, so none is packed."""
    (_, length, depth, width), scores, lanes = shape, code.own(scratch), code.lanes

    def product_with_key(at: Number, mask: Number | None) -> Number:
        return (q + at).load(lanes, mask) * (k + key * strides[1][0] + at).load(lanes, mask)

    for head in code.range(*code.share(product(batch))):
        corners = offsets(head, batch, batch_strides)
        q, k, v, *masks, y = (x + corner for x, corner in zip(operands, corners, strict=True))
        for key in code.range(0, length):
            scores[key] = folded_row(code, depth, operator.add, 0, product_with_key)
        _weigh(code, scores, length, scale, masks, zeroes)
        for column in code.range(0, width, _VECTORS * lanes):
            starts = [column + vector * lanes for vector in range(_VECTORS)]
            parts = [(at, code.mask(width - at), code.variable(0, FLOAT32, lanes)) for at in starts]
            for key in code.range(0, length):
                for at, mask, total in parts:
                    value = (v + key * strides[2][0] + at).load(lanes, mask)
                    total.set(value.times_plus(scores[key], total.get()))
            for at, mask, total in parts:
                (y + at).store(total.get(), mask)


def _weigh(
    code: KernelCode,
    row: Pointer,
    length: Number,
    scale: Number,
    biases: Sequence[Pointer],
    zeroes: bool,
) -> None:
    """Turn a row of scores into weights."""

    def score(at: Number, mask: Number | None) -> Number:
        added = ((bias + at).load(code.lanes, mask) for bias in biases)
        return sum(added, (row + at).load(code.lanes, mask) * scale)

    softmax_row(code, row, length, score)
    if zeroes:
        with code.when(row[0] != row[0]):  # A row is all NaN, or has none.
            for at in code.range(0, length):
                row[at] = 0


@lowers(*fused.ATTENTIONS)
def attention(
    lowering: Lowering, step: Step, q: View, k: View, v: View, *others: View
) -> Command | None:
    *masks, y = others
    count, length, depth, width = shape = y.shape[-2], k.shape[-2], k.shape[-1], y.shape[-1]
    if y.dtype != FLOAT32 or length > 4 * MOST_TERMS or depth > MOST_TERMS:
        return None
    masks = [lowering.with_dense_rows(m.broadcast((*m.shape[:-1], length))) for m in masks]
    views = lowering.with_dense_rows(q), k, v, *masks, y
    args, heads = (
        (views, *_batches(views), shape, float(step.attrs["scale"])),
        product(y.shape[:-2]),
    )
    settings = {"zeroes": step.kernel is fused.zeroing_attention}
    if count == 1 and k.strides[-1] == v.strides[-1] == 1:
        row, nanoseconds = lowering.scratch(FLOAT32, length), heads * length * (depth + width) // 16
        return Command(single_query_kernel, (*args, row), nanoseconds, settings)
    panel = tile_of(lowering.target, _VECTORS).width
    sizes = (length + panel) * depth, (width + panel) * length, (length + panel) * _QUERIES
    scratch = tuple(lowering.scratch(FLOAT32, size) for size in sizes)
    nanoseconds = heads * (count + 16) * length * (depth + width + 16) // 64
    return Command(attention_kernel, (*args, scratch), nanoseconds, settings)
