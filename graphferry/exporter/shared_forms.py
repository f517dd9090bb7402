"""Ops in terms of simpler ones, for the targets whose own operator falls short."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Shape, Value
from graphferry.graph.dtypes import INT64


def integer_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring, which wraps around as the core does."""

    def step(result: Value, square: Value, rest: Value) -> list[Value]:
        return [ops.select(rest % 2 > 0, result * square, result), square * square, rest / 2]

    state = [ops.full_like(base + exponent, 1), base, exponent]
    if exponent.known is None:
        return ops.while_loop(lambda _, __, rest: ops.reduce_any(rest > 0), step, state)[0]
    for _ in range(int(exponent.known.max(initial=0)).bit_length()):
        state = step(*state)
    return state[0]


def row_numbers(indices: Value, sizes: Value) -> tuple[Value, Value]:
    """The coordinates as row-major positions in a block of `sizes`, and the size of that block."""
    indices, count = indices % ops.maximum(sizes, 1), ops.reduce_prod(sizes)
    if indices.shape and (depth := indices.shape[-1]):
        rows = indices[..., 0]
        for axis in range(1, depth):
            rows = rows * sizes[axis] + indices[..., axis]
        return rows, count
    return ops.reduce_sum(indices * ops.cumprod(sizes, exclusive=True, reverse=True), -1), count


def gathered_rows(x: Value, indices: Value, batch_dims: int) -> Value:
    """`gather_nd`, as a `gather` of the rows of a table."""
    shape, places = ops.shape_of(x), ops.shape_of(indices)[:-1]
    depth = batch_dims + ops.size_of(indices, -1)
    rows, count = row_numbers(ops.cast(indices, INT64), shape[batch_dims:depth])
    if batch_dims:
        batches = ops.arange(0, ops.reduce_prod(shape[:batch_dims]), 1) * count
        table = [ops.size_of(batches), ops.reduce_prod(places[batch_dims:])]
        rows = ops.reshape(ops.reshape(rows, table) + batches[:, None], places)
    table_shape = ops.concat(ops.reduce_prod(shape[:depth], keepdims=True), shape[depth:])
    return ops.gather(ops.reshape(x, table_shape), rows)


def blank_shape(fallback: Value, shape: Shape) -> Value:
    """The shape of an element of a sequence to which nothing was written."""
    spare = ops.maximum(ops.cast(fallback, INT64), 0)
    if shape is None:
        return ops.flatten(spare)
    if None not in shape:
        return ops.constant(shape, INT64)
    # A fallback that does not fit is one that the core would not use.
    spare = ops.concat(ops.flatten(spare), ops.constant([0] * len(shape), INT64))
    return ops.integers([spare[axis] if n is None else n for axis, n in enumerate(shape)])


def refined_log_softmax(y: Value, axis: int) -> Value:
    """Runtimes round a likely class's result to 0; the other classes' probabilities give it."""
    is_likely = y > -0.01
    others = ops.reduce_sum(ops.select(is_likely, 0, ops.exp(y)), axis, keepdims=True)
    return ops.select(is_likely, ops.log1p(-others), y)
