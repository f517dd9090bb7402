"""Ops that combine the elements along axes. Where `axes` may be a value, ONNX takes a tensor."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.late_binding import add_late_binding
from graphferry.exporter.onnx.rules.elementwise import refuse_narrow_floats
from graphferry.exporter.onnx.rules.shapes import axes_input
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.shared_forms import refined_log_softmax
from graphferry.exporter.targets import Inexpressible, Site, made_by
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, INT32, INT64, is_float, is_integer
from graphferry.graph.op import as_value
from graphferry.ops.decompositions.reductions import doubling_scan
from graphferry.ops.rules import Axes, listed, normalize_axes

_LIMB = 2**22
"""onnxruntime sums integers in float64, which is exact for 2**31 terms below this."""


def _reduce(op_type: str, x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    """The operator itself, in the dtype of `x`."""
    vector = axes_input(axes, x.rank)
    return node(
        op_type,
        *([x] if vector is None else [x, vector]),
        keepdims=int(keepdims),
        noop_with_empty_axes=None if vector is None or vector.dims[0] else 1,
        result=x.dtype if isinstance(axes, Value) else ops.reduced_type(x, axes, keepdims, x.dtype),
    )


def _holds_sizes(x: Value) -> bool:
    while step := made_by(x, "Slice", "Gather", "Cast"):
        x = step.inputs[0]
    return made_by(x, "Shape") is not None


@to_onnx(ops.reduce_sum)
def reduce_sum(x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    total = partial(_reduce, "ReduceSum", axes=axes, keepdims=keepdims)
    if not is_integer(x.dtype):
        return total(x)
    rest, cast = ops.cast(x, INT64), made_by(x, "Cast")
    width = (cast.inputs[0] if cast and not is_float(cast.inputs[0].dtype) else x).dtype.itemsize
    sums = []
    for _ in range(min(width, x.dtype.itemsize) // 4):
        higher = rest / _LIMB
        sums.append(total(rest - higher * _LIMB))
        rest = higher
    result = total(rest)
    for lower in reversed(sums):
        result = result * _LIMB + lower
    return ops.cast(result, x.dtype)


@to_onnx(ops.reduce_prod)
def reduce_prod(x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    if x.shape == (1,) and not isinstance(axes, Value):
        return x if keepdims else ops.scalar(x)
    if not is_integer(x.dtype) or _holds_sizes(x):
        return _reduce("ReduceProd", x, axes, keepdims)
    # onnxruntime multiplies integers in float64, which neither wraps nor keeps their low bits.
    if isinstance(axes, Value):
        raise Inexpressible("an exact product of integers needs constant axes")
    if axes is None and not keepdims:
        x, axes = ops.flatten(x), 0
    gone = listed(axes) if x.rank is None and axes is not None else normalize_axes(axes, x.ndim)
    for axis in gone:
        one = ops.cast(ops.reduce_all(ops.slice_axis(x, axis, 0, 0) > 0, axis, True), x.dtype)
        x = ops.slice_axis(ops.concat(one, ops.cumprod(x, axis), axis=axis), axis, -1)
    return x if keepdims else ops.squeeze(x, gone)


def in_order(x: Value) -> Value:
    """Floats and narrow integers as they are, and uint64 as an int64 that sorts the same way."""
    return ops.cast(ops.bitwise_xor(x, np.uint64(2**63)), INT64) if x.dtype == np.uint64 else x


def _extreme(op_type: str, x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    if x.dtype == np.uint64:
        y = _reduce(op_type, in_order(x), axes, keepdims)
        return ops.bitwise_xor(ops.cast(y, x.dtype), np.uint64(2**63))
    if is_float(x.dtype) or x.dtype in (INT32, INT64):
        return _reduce(op_type, x, axes, keepdims)
    # The extreme of nothing has to be that of the narrow dtype.
    limits = np.iinfo(x.dtype)
    y = _reduce(op_type, ops.cast(x, INT64), axes, keepdims)
    return ops.cast(ops.clip(y, limits.min, limits.max), x.dtype)


def _logical(op_type: str, x: Value, axes: Axes | Value, keepdims: bool, *, site: Site) -> Value:
    flags = ops.cast(x, np.uint8 if site.opset >= 12 else INT32)
    y = _reduce(op_type, flags, axes, keepdims)
    return ops.cast(y, BOOL) if y.dtype == np.uint8 else y > 0


@to_onnx(ops.reduce_mean)
def reduce_mean(x: Value, axes: Axes | Value, keepdims: bool) -> Value:
    gone = normalize_axes(axes, x.rank) if x.rank and not isinstance(axes, Value) else ()
    # ONNX leaves the mean of nothing undefined, and onnxruntime's is 0.
    if is_float(x.dtype) and gone and 0 not in x.dims:
        return _reduce("ReduceMean", x, axes, keepdims)
    return ops.reduce_mean.expand([x], {"axes": axes, "keepdims": keepdims})


def _position(op_type: str, x: Value, axis: int, keepdims: bool) -> Value:
    result = ops.reduced_type(x, axis, keepdims, INT64)
    return node(op_type, in_order(x), axis=axis, keepdims=int(keepdims), result=result)


@to_onnx(ops.log_softmax)
def log_softmax(x: Value, axis: int) -> Value:
    refuse_narrow_floats(x)
    return refined_log_softmax(node("LogSoftmax", x, axis=axis, result=x), axis)


def _running(op_type: str, x: Value, axis: int | Value, exclusive: bool, reverse: bool) -> Value:
    return node(
        op_type, x, ops.scalar(as_value(axis)), exclusive=int(exclusive), reverse=int(reverse)
    )


@to_onnx(ops.cumprod)
def cumprod(x: Value, **attrs: Any) -> Value:
    # Floats must be multiplied in order: another grouping may overflow where this one does not.
    return (
        doubling_scan(ops.multiply, 1, x, **attrs)
        if is_integer(x.dtype)
        else _running("CumProd", x, **attrs)
    )


to_onnx.rows(node, {ops.softmax: "Softmax"})
to_onnx.rows(_reduce, {ops.reduce_logsumexp: "ReduceLogSumExp"})
to_onnx.rows(_extreme, {ops.reduce_max: "ReduceMax", ops.reduce_min: "ReduceMin"})
to_onnx.rows(_logical, {ops.reduce_any: "ReduceMax", ops.reduce_all: "ReduceMin"})
to_onnx.rows(_position, {ops.argmax: "ArgMax", ops.argmin: "ArgMin"})
to_onnx.rows(_running, {ops.cumsum: "CumSum"})
add_late_binding(to_onnx, {})
