"""Ops that combine the elements along axes. Axes may be values."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.late_binding import add_late_binding
from graphferry.exporter.tensorflow.nodes import exports, limit_rank, node
from graphferry.exporter.tensorflow.rules.shapes import axis_mask, positions, scalar32, vector
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32, INT64, is_float
from graphferry.ops.rules import listed, normalize_axes

_REDUCTIONS = {
    ops.reduce_sum: "Sum",
    ops.reduce_prod: "Prod",
    ops.reduce_max: "Max",
    ops.reduce_min: "Min",
    ops.reduce_any: "Any",
    ops.reduce_all: "All",
}


def _distinct(x: Value, axes: Any) -> Value:
    """TensorFlow rejects an axis that is named twice."""
    if not isinstance(axes, Value) and x.rank is not None:
        return vector(normalize_axes(axes, x.rank))
    if axes is None:
        return ops.arange(0, ops.rank_of(x), 1)
    axes = vector(axes if isinstance(axes, Value) else listed(axes))
    return axes if axes.shape == (1,) else positions(axis_mask(axes, ops.rank_of(x)))


def _reduce(op_type: str, x: Value, axes: Any, keepdims: bool) -> Value:
    return node(op_type, x, ops.cast(_distinct(x, axes), INT32), keep_dims=keepdims)


def _accumulate(op_type: str, x: Value, axis: Any, exclusive: bool, reverse: bool) -> Value:
    return node(op_type, x, scalar32(axis), exclusive=exclusive, reverse=reverse, result=x)


exports.rows(_reduce, _REDUCTIONS)
exports.rows(_accumulate, {ops.cumsum: "Cumsum", ops.cumprod: "Cumprod"})


@exports(ops.cumlogsumexp)
def cumlogsumexp(x: Value, **course: Any) -> Value:
    """TensorFlow passes over NaN and makes NaN of two infinities, so those are summed apart."""
    is_usual = x < np.inf
    usual = _accumulate("CumulativeLogsumexp", ops.select(is_usual, x, -np.inf), **course)
    others = _accumulate("Cumsum", ops.select(is_usual, 0, x), **course)
    return ops.select(ops.equal(others, 0), usual, others)


@exports(ops.reduce_mean)
def reduce_mean(x: Value, **attrs: Any) -> Value:
    """On integers, Mean may overflow."""
    return _reduce("Mean", x, **attrs) if is_float(x.dtype) else ops.reduce_mean.expand([x], attrs)


def _find_extreme(op_type: str, x: Value, axis: Any, keepdims: bool) -> Value:
    """As in ONNX, the runtime says whether NaN wins."""
    limit_rank(x.rank, 7)
    found = node(op_type, x, scalar32(axis), output_type=INT64)
    return ops.expand_dims(found, axis) if keepdims else found


exports.rows(_find_extreme, {ops.argmax: "ArgMax", ops.argmin: "ArgMin"})


add_late_binding(
    exports,
    {
        **dict.fromkeys([ops.cumprod, ops.cumlogsumexp, ops.argmax, ops.argmin], "axis"),
        **dict.fromkeys([ops.concat, ops.gather, ops.unique], "axis"),
        ops.reduce_join: "axes",
        ops.transpose: "perm",
    },
)
