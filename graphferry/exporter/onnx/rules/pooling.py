"""Pooling. The forms and dtypes that onnxruntime lacks become reductions of gathered windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.fusion import global_average
from graphferry.exporter.onnx.target import node, opset, to_onnx
from graphferry.exporter.onnx.windows import is_empty, layer, padded, sizes_of, window_attributes
from graphferry.exporter.targets import NATIVE
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT16, FLOAT32, is_float, is_integer, is_narrow_float
from graphferry.ops.pooling import lowest_finite
from graphferry.ops.windows import Sweep, gather_windows, value_sweeps


def _attributes(x: Value, sweeps: Sequence[Sweep], geometry: Any) -> dict[str, Any] | None:
    """Those of the operator, if onnxruntime can run it. Ceil mode becomes more padding."""
    padding = geometry["padding"]
    if (
        x.dtype not in (FLOAT32, FLOAT16)
        or len(sweeps) > 3
        or is_empty(x, [s.stops for s in sweeps])
    ):
        return None
    if geometry["ceil_mode"] and padding not in ("same_upper", "same_lower"):
        if None in x.dims[1:-1]:
            return None
        sweeps = [s._replace(after=s.overhang) for s in sweeps]
        padding = [(s.before, s.after) for s in sweeps]
    attrs = window_attributes(sweeps, padding)
    pairs = zip((attrs or {}).get("pads", ()), [s.window for s in sweeps] * 2, strict=False)
    return attrs if all(pad < window for pad, window in pairs) else None


def _taps(window: Sequence[int]) -> range:
    return range(len(window) + 1, 2 * len(window) + 1)


def _follows_layer(x: Value) -> bool:
    """Whether it is the result of a convolution, or is dequantised, and so has no NaN to speak of."""
    while x.node is not None and x.node.op in (ops.transpose, ops.pad, ops.relu, ops.relu6):
        x = x.node.inputs[0]
    if x.made_by(ops.dequantize):
        return x.node is not None and is_integer(x.node.inputs[0].dtype)
    return (made := x.made_by(NATIVE)) is not None and made.attrs["spec"].op_type == "Conv"


@to_onnx(ops.max_pool)
def max_pool(x: Value, window: Sequence[int], finite: bool, **geometry: Any) -> Value:
    x = ops.ensure_rank(x, len(window) + 2)
    least, dtype = ops.constant(lowest_finite(x.dtype)), x.dtype
    wide = x if dtype == FLOAT16 else ops.widened(x)
    least = ops.cast(least, wide.dtype)
    attrs = _attributes(wide, value_sweeps(x, window, **geometry), geometry)

    def peaks(x: Value) -> Value:
        if attrs is not None:
            return layer("MaxPool", x, **attrs)
        return ops.reduce_max(gather_windows(x, window, least, **geometry), _taps(window))

    # In onnxruntime, whether NaN wins depends on where it lies. Ruling it out between the layers
    # of a network would take them out of the runtime's fast layout, so there it is left to it.
    if not is_float(dtype) or (attrs is not None and _follows_layer(x)):
        return ops.cast(peaks(wide), dtype)
    counts = wide >= least
    y = peaks(ops.select(counts, wide, least))
    if not finite:
        y = ops.select(peaks(ops.cast(counts, wide.dtype)) > 0, y, -np.inf)
    return ops.cast(y, dtype)


@to_onnx(ops.avg_pool)
def avg_pool(x: Value, window: Sequence[int], count_include_pad: bool, **geometry: Any) -> Value:
    x = ops.ensure_rank(x, len(window) + 2)
    sweeps = value_sweeps(x, window, **geometry)
    attrs = _attributes(x, sweeps, geometry)
    is_plain = attrs is not None and not (count_include_pad and geometry["ceil_mode"])
    if attrs is not None and is_plain and ("dilations" not in attrs or opset() >= 19):
        return layer("AveragePool", x, count_include_pad=count_include_pad or None, **attrs)
    if is_narrow_float(x.dtype):
        wide = ops.avg_pool(ops.widened(x), window, count_include_pad=count_include_pad, **geometry)
        return ops.cast(wide, x.dtype)
    ones = ops.broadcast_to(ops.constant(1, x.dtype), [1, *sizes_of(x)[1:-1], 1])
    sums = ops.reduce_sum(gather_windows(x, window, **geometry), _taps(window))
    if not count_include_pad:
        return sums / ops.reduce_sum(gather_windows(ones, window, **geometry), _taps(window))
    counted = gather_windows(padded(ones, sweeps, 1), window, **{**geometry, "padding": "valid"})
    counts = ops.reduce_sum(counted, _taps(window))
    return sums / counts[(slice(None), *(slice(sweep.stops) for sweep in sweeps))]


@to_onnx(global_average)
def global_average_pool(x: Value) -> Value:
    return node("GlobalAveragePool", x)
