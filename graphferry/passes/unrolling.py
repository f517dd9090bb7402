"""Unrolling a map over a few rows, such as `tf.map_fn` over a fixed batch."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.graph import Graph, Node, Value, inline, rewrite
from graphferry.graph.dtypes import INT64
from graphferry.graph.text import logged

_MOST_ADDED_NODES = 1024


@logged
def unroll_maps(graph: Graph) -> Graph:
    """`graph`, with a copy of the body for each step of a short scan that carries no state.

    Many accelerators have no loops, and no layout or constant is carried into one.
    """
    return (
        rewrite(graph, _unrolled, folds_weights=True) if any(map(_steps, graph.walk())) else graph
    )


def _steps(node: Node) -> int:
    """How many copies of its body replace `node`, or 0 if it stays."""
    # Copies of a seeded random op would all draw the same numbers.
    if node.op is not ops.scan_op or node.attrs["carried"] or node.is_random:
        return 0
    body, count = node.attrs["body"], node.inputs[0].known
    steps = 0 if count is None else max(count.item(), 0)
    # A loop around other loops stays, so that the copies do not multiply.
    is_flat = steps == 1 or not any(inner.op is ops.scan_op for inner in body.walk())
    size = sum(1 for _ in body.walk()) + len(body.inputs) + len(body.outputs)
    return steps if is_flat and (steps - 1) * size <= _MOST_ADDED_NODES else 0


def _unrolled(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    if not (steps := _steps(node)):
        return None
    (region,) = node.regions
    xs, captures = region.arguments(inputs)[region.sliced], region.captures(inputs)
    if any(not x.rank or (x.dims[0] is not None and x.dims[0] < steps) for x in xs):
        return None
    rows = []
    for index in (ops.constant(step, INT64) for step in range(steps)):
        given = [index, *(ops.gather(x, index) for x in xs), *captures]
        rows.append(inline(region.graph, given, _unrolled))
    return [ops.stack(column) for column in zip(*rows, strict=True)]
