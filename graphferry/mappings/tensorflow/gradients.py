"""The ops that `tf.gradients` and `GradientTape` leave in a graph, as for saliency maps.

Most are the derivative of an op that we map, and are found by differentiating that mapping.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT64
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.layout import (
    from_channels_last,
    is_channels_first,
    to_channels_last,
)
from graphferry.passes.gradients import pull_back

Ints = Sequence[int]
_Call = tuple[Value, Sequence[Value], Sequence[int]]
"""The gradient of a forward op's result, that op's inputs, and which of them to differentiate."""

_TYPE_ATTRIBUTES = ("T", "TInput", "Index", "Tpaddings", "Tidx", "Tsegmentids")
_SELU_SCALE, _SELU_SCALED_ALPHA = 1.0507009873554805, 1.7580993408473768
_REAL_ONLY = "Integers and complex numbers are refused."


def _zeros(shape: Any, like: Value) -> Value:
    """Stands in for an input of a linear op, whose derivative depends on its shape alone."""
    return ops.broadcast_to(ops.zero(like.dtype), shape)


def _image_size(x: Value) -> Value:
    return ops.shape_of(ops.ensure_rank(x, 4))[1:3]


def _of_filter(x: Value, sizes: Value, g: Value) -> _Call:
    return g, [x, _zeros(sizes, g)], [1]


def _of_resize(g: Value, x: Value, *others: Value) -> _Call:
    return g, [x, _image_size(g), *others], [0]


def _of_nearest(g: Value, size: Value) -> _Call:
    shape = [ops.size_of(g, 0), *ops.ensure_shape(size, (2,)), ops.size_of(g, 3)]
    return _of_resize(g, _zeros(shape, g))


def _of_mirror_pad(g: Value, widths: Value) -> _Call:
    shape = ops.shape_of(g) - ops.reduce_sum(ops.cast(widths, INT64), 1)
    return g, [_zeros(shape, g), widths], [0]


def _of_segments(g: Value, indices: Value, ids: Value, rows: Value) -> _Call:
    shape = ops.concat(ops.integers([rows]), ops.shape_of(g)[1:])
    return g, [_zeros(shape, g), indices, ids, ops.size_of(g, 0)], [0]


_DERIVATIVES: dict[str, tuple[str, Callable[..., _Call]]] = {
    "AvgPoolGrad": ("AvgPool", lambda shape, g: (g, [_zeros(shape, g)], [0])),
    "AvgPool3DGrad": ("AvgPool3D", lambda shape, g: (g, [_zeros(shape, g)], [0])),
    "Conv2DBackpropFilter": ("Conv2D", _of_filter),
    "Conv3DBackpropFilterV2": ("Conv3D", _of_filter),
    "CropAndResizeGradBoxes": ("CropAndResize", lambda g, *xs: (g, [*xs, _image_size(g)], [1])),
    "DepthwiseConv2dNativeBackpropFilter": ("DepthwiseConv2dNative", _of_filter),
    "DepthwiseConv2dNativeBackpropInput": (
        "DepthwiseConv2dNative",
        lambda sizes, w, g: (g, [_zeros(sizes, g), w], [0]),
    ),
    "FakeQuantWithMinMaxArgsGradient": ("FakeQuantWithMinMaxArgs", lambda g, x: (g, [x], [0])),
    "FakeQuantWithMinMaxVarsGradient": (
        "FakeQuantWithMinMaxVars",
        lambda g, *xs: (g, xs, [0, 1, 2]),
    ),
    "FakeQuantWithMinMaxVarsPerChannelGradient": (
        "FakeQuantWithMinMaxVarsPerChannel",
        lambda g, *xs: (g, xs, [0, 1, 2]),
    ),
    "LeakyReluGrad": ("LeakyRelu", lambda g, x: (g, [x], [0])),
    "LRNGrad": ("LRN", lambda g, x, y: (g, [x], [0])),
    "MaxPoolGrad": ("MaxPool", lambda x, y, g: (g, [x], [0])),
    "MaxPool3DGrad": ("MaxPool3D", lambda x, y, g: (g, [x], [0])),
    "MirrorPadGrad": ("MirrorPad", _of_mirror_pad),
    "ResizeBicubicGrad": ("ResizeBicubic", _of_resize),
    "ResizeBilinearGrad": ("ResizeBilinear", _of_resize),
    "ResizeNearestNeighborGrad": ("ResizeNearestNeighbor", _of_nearest),
    "ScaleAndTranslateGrad": ("ScaleAndTranslate", _of_resize),
    "SoftplusGrad": ("Softplus", lambda g, x: (g, [x], [0])),
    "SparseSegmentMeanGrad": ("SparseSegmentMeanWithNumSegments", _of_segments),
    "SparseSegmentSqrtNGrad": ("SparseSegmentSqrtNWithNumSegments", _of_segments),
    "SparseSegmentSumGrad": ("SparseSegmentSumWithNumSegments", _of_segments),
    "StridedSliceGrad": (
        "StridedSlice",
        lambda shape, begin, end, steps, g: (g, [_zeros(shape, g), begin, end, steps], [0]),
    ),
}
"""For each op, its forward op, which has the same attributes, and how its inputs give a `_Call`."""


def _derivative(forward_op: str, call: _Call, **attrs: Any) -> list[Value]:
    g, inputs, positions = call
    mapping = tensorflow_op.find(forward_op)
    assert mapping is not None

    def forward(*varied: Value) -> Value:
        swapped = dict(zip(positions, varied, strict=True))
        given = [swapped.get(position, x) for position, x in enumerate(inputs)]
        return mapping.apply(given, attrs, _TYPE_ATTRIBUTES)

    return pull_back(forward, [inputs[position] for position in positions], g)


def _map_derivative(source_op: str, forward_op: str, arrange: Callable[..., _Call]) -> None:
    has_other_dtypes = forward_op in ("MirrorPad", "StridedSlice", "ResizeNearestNeighbor")

    @tensorflow_op(source_op, limits=_REAL_ONLY if has_other_dtypes else "")
    def mapping(*inputs: Value, **attrs: Any) -> list[Value]:
        fixed = {"extrapolation_value": 0.0} if forward_op == "CropAndResize" else {}
        return _derivative(forward_op, arrange(*inputs), **attrs, **fixed)


for name, row in _DERIVATIVES.items():
    _map_derivative(name, *row)


def _unless_zero(g: Value, product: Value) -> Value:
    """A gradient of zero stays zero, even where the slope is infinite."""
    return ops.select(ops.equal(g, 0), g, product)


# These are given only the forward op's result, or treat NaN and infinity otherwise than our rules.
_FORMULAS: dict[str, Callable[[Value, Value], Value]] = {
    "EluGrad": lambda g, y: ops.select(y < 0, (y + 1) * g, g),
    "InvGrad": lambda y, g: _unless_zero(g, -g * ops.square(ops.conj(y))),
    "ReciprocalGrad": lambda y, g: _unless_zero(g, -g * ops.square(ops.conj(y))),
    "ReluGrad": lambda g, x: g * ops.cast(x > 0, g.dtype),
    "Relu6Grad": lambda g, x: g * ops.cast((x > 0) & (x < 6), g.dtype),
    "RsqrtGrad": lambda y, g: _unless_zero(g, -0.5 * (g * ops.conj(y)) * ops.square(ops.conj(y))),
    "SeluGrad": lambda g, y: g * ops.select(y >= 0, _SELU_SCALE, y + _SELU_SCALED_ALPHA),
    "SigmoidGrad": lambda y, g: g * y * (1 - y),
    "SoftsignGrad": lambda g, x: g / ops.square(abs(x) + 1),
    "SqrtGrad": lambda y, g: _unless_zero(g, 0.5 * g / ops.conj(y)),
    "TanhGrad": lambda y, g: g * (1 - y * y),
}
for name, formula in _FORMULAS.items():
    tensorflow_op(name)(formula)


@tensorflow_op("BiasAddGrad")
def bias_gradient(g: Value, *, data_format: str) -> Value:
    channels = 1 if is_channels_first(data_format) else g.ndim - 1
    return ops.reduce_sum(g, [axis for axis in range(g.ndim) if axis != channels])


@tensorflow_op("MaxPoolGradV2", limits="The window and the strides must be constant.")
def max_pool_gradient(
    x: Value, y: Value, g: Value, ksize: Value, strides: Value, *, padding: str, data_format: str
) -> list[Value]:
    geometry = {"ksize": ksize.static("the window"), "strides": strides.static("the strides")}
    return _derivative(
        "MaxPool", (g, [x], [0]), padding=padding, data_format=data_format, **geometry
    )


@tensorflow_op("MaxPoolGradWithArgmax", ignores=["ksize", "strides", "padding"])
def argmax_pool_gradient(
    x: Value, g: Value, places: Value, *, include_batch_in_index: bool
) -> Value:
    places = ops.cast(ops.ensure_rank(places, 4), INT64)
    if not include_batch_in_index:
        images = ops.arange(0, ops.size_of(x, 0), 1)[:, None, None, None]
        places += images * ops.reduce_prod(ops.shape_of(x)[1:])
    flat = ops.scatter_nd(_zeros([ops.size_of(x)], g), places[..., None], g, "add", wrap=False)
    return ops.reshape(flat, ops.shape_of(x))


@tensorflow_op("CropAndResizeGradImage")
def crop_gradient(
    g: Value, boxes: Value, owners: Value, shape: Value, *, T: Any, method: str
) -> Value:
    call = g, [_zeros(shape, g), boxes, owners, _image_size(g)], [0]
    return ops.cast(
        _derivative("CropAndResize", call, method=method, extrapolation_value=0.0)[0], T
    )


@tensorflow_op("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_gradient(
    g: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    *scratch: Value,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> list[Value]:
    """In training, `mean` and `variance` are those of `x`, and so vary with it."""

    def forward(x: Value, scale: Value, offset: Value) -> Value:
        statistics = ops.moments(x, range(x.ndim - 1)) if is_training else (mean, variance)
        return ops.batch_norm(x, *statistics, scale, offset, epsilon)

    wide_g, wide_x = (ops.cast(to_channels_last(v, data_format, v.rank), FLOAT32) for v in (g, x))
    dx, *others = pull_back(forward, [wide_x, scale, ops.zeros_like(scale)], wide_g)
    nothing = ops.constant([], FLOAT32)
    return [ops.cast(from_channels_last(dx, data_format), x.dtype), *others, nothing, nothing]


@tensorflow_op("BroadcastGradientArgs")
def broadcast_axes(first: Value, second: Value) -> list[Value]:
    """For each of two shapes, the axes of their broadcast on which it has a size of 1.

    Two shapes that are the same have none.
    """
    rank = ops.maximum(ops.size_of(first), ops.size_of(second))
    a, b = (ops.pad(sizes, [[rank - ops.size_of(sizes), 0]], 1) for sizes in (first, second))
    fits = ops.equal(a, b) | ops.equal(a, 1) | ops.equal(b, 1)
    ops.check(fits, first, second, message="the shapes do not broadcast:")
    same = ops.equal(ops.size_of(first), ops.size_of(second)) & ops.reduce_all(ops.equal(a, b))
    found = (ops.nonzero(ops.equal(sizes, 1) & ~same) for sizes in (a, b))
    return [ops.cast(ops.flatten(axes), first.dtype) for axes in found]


@tensorflow_op("ConcatOffset")
def concat_offsets(axis: Value, shapes: list[Value]) -> list[Value]:
    """Where each part, of one of `shapes`, begins in their concatenation."""
    rank = ops.size_of(shapes[0])
    axis = ops.cast(axis, INT64)
    ops.check((axis >= -rank) & (axis < rank), axis, message="there is no axis")
    is_along = ops.equal(ops.arange(0, rank, 1), axis % rank)
    starts = ops.select(is_along, ops.cumsum(ops.stack(shapes), exclusive=True), 0)
    return [starts[part] for part in range(len(shapes))]
