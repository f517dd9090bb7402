"""Proving that an index computed from row numbers leads each row to its own data.

In `flat[range(batch) * 4 + labels]`, that takes two things. The index must move on by one row's
share of `flat` from each row to the next, whatever the data and the batch: its *slope* shows that.
And `labels` must stay within that share, which only a check on every batch can show.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.batches.facts import Rows, Sized, Step, Traced, Unproven
from graphferry.graph import Graph, Node, Value, rewrite
from graphferry.graph.dtypes import INT32, INT64, Array

_OTHER_ROWS = "picks rows of the batch by index"


def slope_of(step: Step, fact: Any) -> Array | None:
    """The `slope` of the first result of `step`, which has `fact`."""
    op, y = step.node.op, step.results[0]
    if not (isinstance(fact, Rows) and fact.numbered_by and y.dtype in (INT32, INT64)):
        return None
    if op is ops.arange:
        start, _, stride = step.inputs
        is_plain = start.fact is None and stride.fact is None
        return np.full(y.shape, fact.run * stride.data.item(), INT64) if is_plain else None
    first, *others = step.inputs
    if op.moves == (0,):
        if (slope := _slope(first)) is None or replace(step, inputs=others).numbered_by:
            return None
        if any(isinstance(x.fact, Rows) for x in others) and len(np.unique(slope)) > 1:
            return None  # The data would choose the slope.
        return np.asarray(step.call(slope, *(x.data for x in others)))
    slopes: list[Any] = [_slope(x) for x in step.inputs]
    if any(slope is None for slope in slopes):
        return None
    if op in (ops.add, ops.subtract, ops.neg, ops.concat):
        return np.asarray(step.call(*slopes))
    if op is ops.cast:
        return slopes[0]
    if op is ops.multiply and any(x.fact is None for x in step.inputs):
        return slopes[0] * others[0].data + slopes[1] * first.data
    if op in (ops.floor_div, ops.floor_mod) and others[0].fact is None and others[0].data.all():
        quotient, remainder = np.divmod(slopes[0], others[0].data)
        return None if remainder.any() else quotient if op is ops.floor_div else remainder
    return None


def _slope(x: Traced) -> Array | None:
    if isinstance(x.fact, Sized) or not isinstance(x.data, np.ndarray):
        return None
    if isinstance(x.fact, Rows) and x.fact.numbered_by:
        return x.slope
    return np.zeros(x.data.shape, INT64)


class Guard(NamedTuple):
    """The check that a gather or scatter needs. It indexes its first input by its second."""

    data: Rows
    indices: Rows
    rank: int
    """That of the indices."""
    component: int | None
    """If the last axis of the indices holds coordinates, the one that chooses the row."""


def guard_for(step: Step, indexed: Sequence[int]) -> Guard:
    """For a node that indexes the axes `indexed` of its data, of which one holds the rows."""
    x, indices = step.inputs[:2]
    data, rows = x.fact, indices.fact
    if not (isinstance(data, Rows) and isinstance(rows, Rows)) or indices.slope is None:
        raise Unproven(_OTHER_ROWS)
    expected = [data.run * (axis == data.axis) for axis in indexed]
    is_in_order = x.data.shape[data.axis] == data.run * step.trial.rows
    if not is_in_order or (indices.slope != expected).any():
        raise Unproven(_OTHER_ROWS)
    has_coordinates = step.node.op in (ops.gather_nd, ops.scatter_nd)
    component = indexed.index(data.axis) if has_coordinates else None
    return Guard(
        replace(data, numbered_by=""), replace(rows, numbered_by=""), indices.data.ndim, component
    )


def with_guards(graph: Graph, guards: Mapping[Node, Guard]) -> Graph:
    """`graph`, made to stop where an index leaves its own row."""

    def checked(node: Node, inputs: list[Value]) -> None:
        if (guard := guards.get(node)) is None:
            return
        x, indices = inputs[0], ops.cast(ops.ensure_rank(inputs[1], guard.rank), INT64)
        if guard.component is not None:
            indices = ops.gather(indices, guard.component, axis=-1)
        # With the rows last, their numbers broadcast whatever the rank.
        indices = ops.move_axis(indices, guard.indices.axis, -1)
        count = ops.size_of(x, guard.data.axis) // guard.data.run
        own = ops.arange(0, ops.size_of(indices, -1), 1) // guard.indices.run % count
        ops.check(
            ops.equal(indices // guard.data.run, own),
            message="an index reaches another row, so these inputs cannot be run in batches",
        )

    return rewrite(graph, checked)
