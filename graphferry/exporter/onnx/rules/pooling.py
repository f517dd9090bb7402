"""Pooling. The forms and dtypes that onnxruntime lacks are left to the decompositions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.fusion import global_average
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.onnx.windows import layer, window_attributes
from graphferry.exporter.targets import Site, only_if
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64, is_float
from graphferry.ops.decompositions.windows import is_empty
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


@to_onnx(ops.max_pool)
def max_pool(
    x: Value, window: Sequence[int], finite: bool, *, site: Site, **geometry: Any
) -> Value:
    """ONNX leaves open whether NaN wins, and runtimes differ on a window of nothing but -inf."""
    x = ops.ensure_rank(x, len(window) + 2)
    return layer(site, "MaxPool", x, **_attributes(x, window, geometry))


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
