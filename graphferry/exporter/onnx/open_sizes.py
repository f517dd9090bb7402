"""The forms in which ONNX needs no arithmetic for an open size, since it follows from the input's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Value, composite
from graphferry.graph.dtypes import INT64, is_complex
from graphferry.ops.decompositions.windows import sizes_of
from graphferry.passes.patterns import Call, Match, Named, Rewriter, Rules
from graphferry.passes.sizes import Open, minus

_RULES = Rules()


@composite("reshape_copying", is_registered=False, moves=(0,))
def reshape_copying(x: Value, shape: Value, /, result: Any) -> Value:
    """A 0 in `shape` stands for the size that `x` has there. `result` is the shape that it gives."""
    old = ops.pad(ops.shape_of(x), [[0, len(result) - x.ndim]], 0)
    return ops.ensure_shape(ops.reshape(x, ops.select(ops.equal(shape, 0), old, shape)), result)


@composite("upsample", is_registered=False)
def upsample(x: Value, /, factors: Sequence[int], settings: Any) -> Value:
    """A `resize` with `settings`, by whole factors."""
    sizes = [ops.size_of(x, axis) * n for axis, n in zip(settings["axes"], factors, strict=True)]
    return ops.resize(x, ops.integers(sizes), **settings)


@composite("strided_spread", is_registered=False)
def strided_spread(
    y: Value, w: Value, *bias: Value, channels: int, ends: Any, geometry: Any
) -> Value:
    """A `conv_transpose` to `stride * size + end`, for each (stride, end) in `ends`, plus any bias."""
    batch, *sizes, _ = sizes_of(y)
    sizes = [stride * size + end for size, (stride, end) in zip(sizes, ends, strict=True)]
    return sum(bias, ops.conv_transpose(y, w, ops.integers([batch, *sizes, channels]), **geometry))


def with_relative_sizes(graph: Graph) -> Graph:
    return _RULES.given(lambda found: not is_complex(found["root"].dtype)).apply(
        graph, folds_weights=True
    )


_COPYING = Call(ops.select, Call(ops.equal, "target", 0), "old", "target")


@_RULES.on(Call(ops.reshape, "x", _COPYING | Named("shape")).where(lambda y: y.rank))
def _reshape(found: Match, rewriter: Rewriter) -> Value | None:
    """`_COPYING` is how an ONNX source's Reshape is imported."""
    sizes, x, result = rewriter.sizes, rewriter.new(found["x"]), found["root"].dims
    if (given := sizes.dims(found["x"])) is None:
        return None
    if "shape" in found:
        new = sizes.dims(found["root"]) or ()
        shape = [
            0 if isinstance(n, Open) and given[p:][:1] == (n,) else n for p, n in enumerate(new)
        ]
        if found["shape"].is_constant or 0 in new or any(isinstance(n, Open) for n in shape):
            return None
        return reshape_copying(x, ops.constant(shape, INT64), result)
    old, target = sizes.entries(found["old"]), found["target"]
    if old is None or not old.shape == target.shape == (len(result),) or target.dtype != INT64:
        return None
    open_axes = (axis for axis, size in enumerate(target.entries()) if not size)
    if all(given[axis:][:1] == (old[axis],) for axis in open_axes):
        return reshape_copying(x, rewriter.new(target), result)
    return None


@_RULES.on(Call(ops.resize, "x", "sizes").where(lambda y: y.rank == 4))
def _resize(found: Match, rewriter: Rewriter) -> Value | None:
    attrs, sizes = found["root"].node.attrs, rewriter.sizes
    old, new = sizes.dims(found["x"]), sizes.entries(found["sizes"])
    if old is None or new is None:
        return None
    factors = [_factor(old[axis], n) for axis, n in zip(attrs["axes"], new.flat, strict=False)]
    return upsample(rewriter.new(found["x"]), factors, attrs) if all(factors) else None


def _factor(old: Any, new: Any) -> int:
    """By how much a size grows, or 0 if that is no whole number."""
    if not old or type(old) is not type(new):
        return 0
    factor = new.scale // old.scale if isinstance(old, Open) else new // old
    return factor if factor > 0 and minus(new, old, factor) == 0 else 0


@_RULES.on(Call(ops.conv_transpose, "y", "w", "shape").where(lambda x: x.rank and x.dims[-1]))
def _conv_transpose(found: Match, rewriter: Rewriter) -> Value | None:
    attrs, sizes = found["root"].node.attrs, rewriter.sizes
    old, new = sizes.dims(found["y"]), sizes.entries(found["shape"])
    if old is None or new is None or None in new[1:-1]:
        return None
    strides = np.broadcast_to(attrs["strides"], len(old) - 2).tolist()
    ends = list(map(minus, new[1:-1], old[1:-1], strides))
    if not all(isinstance(end, int) for end in ends):
        return None
    y, w, channels = rewriter.new(found["y"]), rewriter.new(found["w"]), found["root"].dims[-1]
    ends = list(zip(strides, ends, strict=True))  # type: ignore[arg-type]
    return strided_spread(y, w, channels=channels, ends=ends, geometry=attrs)
