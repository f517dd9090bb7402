"""Finding the layers that TensorFlow spells with others: 1-D, dilated and upsampling ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Value
from graphferry.graph.dtypes import INT64, is_float
from graphferry.graph.text import logged
from graphferry.ops.rules import listed
from graphferry.passes.patterns import Call, Match, Named, Pattern, Rewriter, Rules, Sole, constant
from graphferry.passes.sizes import minus, times

_ONE_DIMENSIONAL, _DILATED, _UPSAMPLED = Rules(), Rules(), Rules()


@logged
def raise_layers(graph: Graph) -> Graph:
    """It comes before lowering, which would expand `space_to_batch`."""
    return _UPSAMPLED.apply(_DILATED.apply(_ONE_DIMENSIONAL.apply(graph)))


def _unit_axis(y: Value) -> int | None:
    """The one axis that an `expand_dims` or a `squeeze` names, of the four of an image."""
    assert y.node is not None
    axes = y.node.attrs["axes"]
    return listed(axes)[0] % 4 if axes is not None and len(listed(axes)) == 1 else None


_ROW = Named("image", Call(ops.expand_dims, "x")).where(lambda y: y.rank == 4)
_SWEPT = Call(ops.conv, _ROW, "w") | Call(ops.max_pool, _ROW) | Call(ops.avg_pool, _ROW)


@_ONE_DIMENSIONAL.on(Call(ops.squeeze, Sole(Named("layer", _SWEPT))))
def _one_dimensional(found: Match, rewriter: Rewriter) -> Value | None:
    """A layer over an image of one row or column, which keeps its bias and layout apart from it."""
    node, axis = found["layer"].node, _unit_axis(found["image"])
    if axis not in (1, 2) or axis != _unit_axis(found["root"]):
        return None
    unit, attrs = axis - 1, dict(node.attrs)
    window = (found["w"].shape if "w" in found else attrs["window"]) or (None, None)
    if window[unit] != 1 or not (
        isinstance(attrs["padding"], str) or not any(attrs["padding"][unit])
    ):
        return None
    for name in attrs.keys() & {"window", "strides", "dilations", "padding"}:
        attrs[name] = attrs[name] if isinstance(attrs[name], int | str) else [attrs[name][1 - unit]]
    weights = [ops.squeeze(rewriter.new(found["w"]), unit)] if "w" in found else []
    return node.op(rewriter.new(found["x"]), *weights, **attrs)


_DEALT = Call(ops.space_to_batch, "x", constant("block"), "widths")
_PLAIN_CONV = Sole(Named("layer", Call(ops.conv, _DEALT, "w", padding="valid")))


@_DILATED.on(Call(ops.batch_to_space, _PLAIN_CONV, constant("same block"), "crops"))
def _dilated(found: Match, rewriter: Rewriter) -> Value | None:
    attrs, block = found["layer"].node.attrs, found["block"].entries()
    if block != found["same block"].entries() or found["x"].rank != len(block) + 2:
        return None
    widths, crops = (rewriter.sizes.entries(found[name]) for name in ("widths", "crops"))
    if widths is None or crops is None or None in (*widths.flat, *crops.flat):
        return None
    padding: Any = list(map(minus, widths.flat, crops.flat))
    is_plain = {*listed(attrs["strides"]), *listed(attrs["dilations"])} == {1} and min(block) > 0
    if not is_plain or not all(isinstance(n, int) and n >= 0 for n in padding):
        return None
    attrs = {**attrs, "dilations": block, "padding": np.reshape(padding, (-1, 2)).tolist()}
    return ops.conv(rewriter.new(found["x"]), rewriter.new(found["w"]), **attrs)


def _repeated(x: Pattern, name: str) -> Pattern:
    """As `tf.repeat` writes it."""
    spread = Named(f"{name} spread", Call(ops.expand_dims, x))
    return Named(
        name, Call(ops.reshape, Call(ops.tile, spread, f"{name} repeats"), f"{name} shape")
    )


_IMAGES = Named("x").where(lambda x: x.rank == 4 and is_float(x.dtype))


@_UPSAMPLED.on(_repeated(_repeated(_IMAGES, "rows"), "columns"))
def _upsampled(found: Match, rewriter: Rewriter) -> Value | None:
    """Keras's nearest UpSampling2D repeats the rows, and then the columns."""
    sizes, factors = rewriter.sizes, []
    dims: Any = list(sizes.dims(found["x"]) or ())
    for axis, name in ((1, "rows"), (2, "columns")):
        repeats: Sequence[Any] = found[f"{name} repeats"].entries() or ()
        is_after = listed(found[f"{name} spread"].node.attrs["axes"]) in ([axis + 1], (axis + 1,))
        if not is_after or len(repeats) != 5 or not (factor := repeats[axis + 1]):
            return None
        dims[axis] = times(dims[axis], factor)
        if repeats.count(1) != 4 + (factor == 1) or tuple(dims) != sizes.dims(found[name]):
            return None
        factors.append(factor)
    x = rewriter.new(found["x"])
    counts = ops.gather(ops.shape_of(x), [1, 2]) * ops.constant(factors, INT64)
    return ops.resize(x, counts, (1, 2), "nearest", "half_pixel_unshifted")
