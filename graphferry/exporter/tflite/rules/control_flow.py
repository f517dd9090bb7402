"""Scans and checks. A conditional or a `while` needs no rule: it is written as IF or WHILE."""

from __future__ import annotations

from graphferry import ops
from graphferry.exporter.tflite.rules.indexing import with_rows
from graphferry.exporter.tflite.target import to_tflite
from graphferry.graph import Graph, Value, inline
from graphferry.graph.dtypes import INT64


@to_tflite(ops.scan_op)
def scan(
    count: Value, *inputs: Value, body: Graph, carried: int, sliced: int, reverse: bool
) -> list[Value]:
    """As a WHILE that writes each step's rows into tensors of the whole length."""
    count = ops.maximum(ops.cast(ops.scalar(count), INT64), 0)
    xs, captures = inputs[carried : carried + sliced], inputs[carried + sliced :]

    def blank(row: Value) -> Value:
        """An open size is 1 until a step shows it. LiteRT checks even a body that never runs."""
        sizes = [1 if size is None else size for size in row.dims]
        return ops.broadcast_to(ops.widened(ops.zero(row.dtype)), [ops.maximum(count, 1), *sizes])

    def trimmed(stack: Value, row: Value) -> Value:
        """Without steps, there are no rows and each open size is 0."""
        stack = ops.cast(stack, row.dtype)
        if count.is_constant and count.known > 0:
            return stack
        axes = [0, *(axis for axis, size in enumerate(row.dims, 1) if size is None)]
        stops = ops.broadcast_to(ops.select(count > 0, ops.END, 0), [len(axes)])
        return ops.strided_slice(stack, [0] * len(axes), stops, [1] * len(axes), axes)

    def written(stack: Value, index: Value, row: Value) -> Value:
        if None in row.dims:
            stack = ops.broadcast_to(stack, ops.shape_of(row))
        return with_rows(stack, index, ops.widened(row)[None])

    def step(done: Value, *state: Value) -> list[Value]:
        index = count - 1 - done if reverse else done
        rows = [ops.gather(x, index, wrap=False) for x in xs]
        results = inline(body, [index, *state[:carried], *rows, *captures])
        pairs = zip(state[carried:], results[carried:], strict=True)
        return [*results[:carried], *(written(stack, index, row) for stack, row in pairs)]

    stacked = body.outputs[carried:]
    final = ops.repeat(count, step, [*inputs[:carried], *map(blank, stacked)])
    return [*final[:carried], *map(trimmed, final[carried:], stacked)]


@to_tflite(ops.check)
def check(*inputs: Value, message: str) -> Value:
    """TFLite has no run-time checks."""
    return ops.constant(True)
