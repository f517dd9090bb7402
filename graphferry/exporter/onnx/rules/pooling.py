"""Pooling. The forms and dtypes that onnxruntime lacks are left to the decompositions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.fusion import global_average
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.onnx.windows import layer, window_attributes
from graphferry.exporter.targets import Site, made_by, only_if
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT16, FLOAT64, is_float, is_integer
from graphferry.ops.decompositions.windows import is_empty, peaks_without_nan
from graphferry.ops.windows import value_sweeps


def _attributes(x: Value, window: Sequence[int], geometry: Any) -> dict[str, Any]:
    """Those of the operator, provided that onnxruntime can run it. Ceil mode becomes more padding."""
    sweeps, padding = value_sweeps(x, window, **geometry), geometry["padding"]
    only_if(is_float(x.dtype) and x.dtype != FLOAT64)
    only_if(len(sweeps) <= 3 and not is_empty(x, [s.stops for s in sweeps]))
    if geometry["ceil_mode"] and padding not in ("same_upper", "same_lower"):
        only_if(None not in x.dims[1:-1])
        sweeps = [s._replace(after=s.overhang) for s in sweeps]
        padding = [(s.before, s.after) for s in sweeps]
    attrs = window_attributes(sweeps, padding) or {}
    pairs = zip(attrs.get("pads", ()), [s.window for s in sweeps] * 2, strict=False)
    only_if(attrs and all(pad < size for pad, size in pairs))
    return attrs


def _follows_layer(x: Value) -> bool:
    """Whether it is the result of a convolution, or is dequantised, and so has no NaN to speak of."""
    while x.node is not None and x.node.op in (ops.transpose, ops.pad, ops.relu, ops.relu6):
        x = x.node.inputs[0]
    if dequantized := x.made_by(ops.dequantize):
        return is_integer(dequantized.inputs[0].dtype)
    return made_by(x, "Conv") is not None


@to_onnx(ops.max_pool)
def max_pool(
    x: Value, window: Sequence[int], finite: bool, *, site: Site, **geometry: Any
) -> Value:
    x = ops.ensure_rank(x, len(window) + 2)
    attrs = _attributes(x, window, geometry)

    def peaks(y: Value) -> Value:
        return layer(site, "MaxPool", y, **attrs)

    # In onnxruntime, whether NaN wins depends on where it lies. Ruling it out between the layers
    # of a network would take them out of the runtime's fast layout, so there it is left to it.
    if _follows_layer(x):
        return ops.cast(peaks(x if x.dtype == FLOAT16 else ops.widened(x)), x.dtype)
    return peaks_without_nan(peaks, x, finite)


@to_onnx(ops.avg_pool)
def avg_pool(
    x: Value, window: Sequence[int], count_include_pad: bool, *, site: Site, **geometry: Any
) -> Value:
    x = ops.ensure_rank(x, len(window) + 2)
    attrs = _attributes(x, window, geometry)
    only_if(not (count_include_pad and geometry["ceil_mode"]))
    only_if("dilations" not in attrs or site.opset >= 19)
    return layer(site, "AveragePool", x, count_include_pad=count_include_pad or None, **attrs)


to_onnx.rows(node, {global_average: "GlobalAveragePool"})
