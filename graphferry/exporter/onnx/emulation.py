"""Bitwise operators, scatters that combine and running products, in the operators of opset 11."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.target import node
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64

_LOGIC = {"and": ops.boolean_and, "or": ops.boolean_or, "xor": ops.boolean_xor}
_COMBINERS = {"add": ops.add, "mul": ops.multiply, "min": ops.minimum, "max": ops.maximum}


def bit_by_bit(logic: str, a: Value, b: Value) -> Value:
    """The "and", "or" or "xor" of integers, whose bits are spread along a new last axis."""
    a, b = (b, a) if a.is_constant else (a, b)
    width = 8 * a.dtype.itemsize
    if b.is_constant and b.shape == ():
        mask = int(b.known) % 2**width
        if logic == "xor" and mask == 2 ** (width - 1):
            return a + b
        if logic == "and" and mask < 2 ** (width - 2) and mask & (mask + 1) == 0:
            return a % (b + 1)
    places = np.arange(width, dtype=np.uint64)

    def bits(x: Value) -> Value:
        wide = ops.cast(x, np.uint64)[..., None]
        shifted = node("BitShift", wide, places, direction="RIGHT")
        return ops.equal(ops.cast(shifted, np.int32) % 2, 1)

    weights = (np.uint64(1) << places).view(INT64)
    return ops.cast(
        ops.reduce_sum(ops.cast(_LOGIC[logic](bits(a), bits(b)), INT64) * weights, -1), a.dtype
    )


def scatter_combined(x: Value, indices: Value, updates: Value, *, axis: int, how: str) -> Value:
    """ScatterElements with a reduction.

    Sorting brings the updates to one place together, and a running total that doubles its span
    at each step combines them. Only the last of each run is written; the others go to a spare row.
    """
    combine, size = _COMBINERS[how], ops.size_of(x, axis)
    count = ops.size_of(indices, axis)

    def part(y: Value, start: int | Value, *stop: int | Value) -> Value:
        return ops.slice_axis(y, axis, start, *stop)

    def written() -> list[Value]:
        keys, order = ops.top_k(ops.cast(indices, INT64) % size, count, axis, False)
        totals = ops.gather_elements(updates, order, axis)

        def doubled(y: Value, span: Value) -> list[Value]:
            is_same, own = ops.equal(part(keys, span), part(keys, 0, -span)), part(y, span)
            later = ops.select(is_same, combine(part(y, 0, -span), own), own)
            joined = ops.concat(part(y, 0, span), later, axis=axis)
            return [ops.ensure_shape(joined, y.shape), span * 2]

        state = [totals, ops.constant(1)]
        if count.known is None:
            state = list(ops.while_loop(lambda _, span: span < count, doubled, state))
        else:
            for _ in range((int(count.known) - 1).bit_length()):
                state = doubled(*state)
        following = ops.concat(part(keys, 1), part(keys, -1) + 1, axis=axis)
        targets = ops.select(ops.equal(keys, following), size, keys)
        spared = ops.concat(x, part(x, 0, 1), axis=axis)
        totals = combine(ops.gather_elements(x, keys, axis), state[0])
        y = node("ScatterElements", spared, targets, totals, axis=axis, result=spared)
        return [ops.ensure_shape(part(y, 0, -1), x.shape)]

    return ops.cond(ops.size_of(indices) > 0, written, lambda: [x])[0]


def product_in_order(x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """CumProd, as a loop over the axis."""
    rows = ops.move_axis(ops.reverse(x, [axis]) if reverse else x, axis, 0)
    ones = ops.broadcast_to(ops.constant(1, x.dtype), ops.shape_of(rows)[1:])

    def step(state: Sequence[Value], row: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        product = state[0] * row[0]
        return [product], [state[0] if exclusive else product]

    _, (products,) = ops.scan(step, [ones], [rows])
    y = ops.move_axis(ops.reshape(products, ops.shape_of(rows)), 0, axis)
    return ops.reverse(y, [axis]) if reverse else y
