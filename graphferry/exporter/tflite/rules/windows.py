"""Convolutions, pools and resizes. What LiteRT's kernels lack is left to the decompositions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import NATIVE, Site, only_if
from graphferry.exporter.tflite.fusion import fused
from graphferry.exporter.tflite.target import (
    has_kernel,
    int32,
    node,
    operator_of,
    require_kernel,
    to_tflite,
)
from graphferry.exporter.windows import average_by_modes, padding_mode
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT32, INT64
from graphferry.graph.types import tensor_type
from graphferry.ops.decompositions.windows import (
    entries_of,
    group_count,
    is_empty,
    padded,
    ranked,
    sizes_of,
)
from graphferry.ops.linear_quantization import rearranged_weights
from graphferry.ops.pooling import lowest_finite
from graphferry.ops.resampling import resize_positions
from graphferry.ops.rules import normalize_axis
from graphferry.ops.windows import Sweep, plan_sweeps, value_sweeps
from graphferry.passes.patterns import Call

_GROUPED_CONV_VERSION = 6


def _steps(sweeps: Sequence[Sweep], **spellings: str) -> dict[str, Any]:
    """Options for fields of `Sweep`, by their spellings, in which "{}" is the axis's letter."""
    return {
        spelling.format(letter): getattr(sweep, field)
        for field, spelling in spellings.items()
        for letter, sweep in zip("dhw"[-len(sweeps) :], sweeps, strict=True)
    }


def _as_image(x: Value) -> Value:
    """With a height of 1, if it has only one spatial axis."""
    return ops.expand_dims(x, 1) if x.ndim == 3 else x


def _as_image_filter(w: Value) -> Value:
    if w.ndim > 3:
        return w
    lifted = rearranged_weights(w, lambda part: ops.expand_dims(part, 0), lambda axis: axis + 1)
    return ops.expand_dims(w, 0) if lifted is None else lifted


def _image_sweeps(sweeps: Sequence[Sweep]) -> list[Sweep]:
    return [*plan_sweeps([1], [1]), *sweeps] if len(sweeps) == 1 else list(sweeps)


def _type(x: Value, sizes: Sequence[Any], channels: Any) -> TensorType:
    known = (n if isinstance(n, int) else None for n in (*sizes, channels))
    return TensorType(x.dtype, (x.dims[0], *known))


def _bias(bias: Value | None, channels: Any) -> Value:
    """XNNPACK and older kernels demand one."""
    return ops.broadcast_to(ops.zero(FLOAT32), [channels]) if bias is None else bias


@to_tflite(ops.conv)
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    site: Site,
    groups: int | None,
    activation: str = "NONE",
    **geometry: Any,
) -> Value:
    require_kernel("CONV_2D", x.dtype)
    x, w = ranked(tensor_type(site.result), x, w)
    *window, depth, outputs = sizes_of(w)
    count, sweeps = group_count(sizes_of(x)[-1], depth, groups), value_sweeps(x, window, **geometry)
    only_if(x.ndim <= 5 and isinstance(count, int) and None not in w.dims)
    only_if(not is_empty(x, w, [s.stops for s in sweeps]) and (x.ndim < 5 or count == 1))
    mode = padding_mode(sweeps, geometry["padding"])
    image = _as_image(x if mode else padded(x, sweeps))
    w, sweeps = _as_image_filter(w), _image_sweeps(sweeps)
    options: dict[str, Any] = _steps(sweeps, stride="stride_{}", dilation="dilation_{}_factor")
    if x.ndim == 5:
        op_type = "CONV_3D"
    elif depth == 1 and count > 1:
        op_type, w = "DEPTHWISE_CONV_2D", ops.transpose(w, (2, 0, 1, 3))
        options["depth_multiplier"] = outputs // count
    else:
        op_type, w = "CONV_2D", ops.transpose(w, (3, 0, 1, 2))
        options["version"] = _GROUPED_CONV_VERSION if count > 1 else 1
    options |= {"padding": mode or "VALID", "fused_activation_function": activation}
    result = _type(x, [s.stops for s in sweeps], outputs)
    y = node(op_type, image, w, _bias(bias, outputs), result=result, **options)
    return ops.squeeze(y, 1) if x.ndim == 3 else y


@to_tflite(ops.conv_transpose)
def conv_transpose(
    y: Value,
    w: Value,
    shape: Value,
    bias: Value | None = None,
    *,
    site: Site,
    groups: int | None,
    activation: str = "NONE",
    **geometry: Any,
) -> Value:
    require_kernel("TRANSPOSE_CONV", y.dtype)
    y, w = ranked(tensor_type(site.result), y, w)
    batch, *spatial, channels = entries_of(shape, y.ndim)
    only_if(y.ndim <= 5 and None not in w.dims and not is_empty(y, w, spatial))
    *window, depth, _ = sizes_of(w)
    count, sweeps = group_count(channels, depth, groups), plan_sweeps(spatial, window, **geometry)
    only_if(isinstance(count, int))
    if count > 1 or any(s.dilation > 1 for s in sweeps):
        attrs = {"strides": 1, "dilations": geometry["dilations"], "padding": "valid"}
        inputs = _spread_out(y, sweeps), _mirrored(w, count), _bias(bias, depth * count)
        return fused(
            *inputs,
            op=ops.conv,
            attrs=attrs | {"groups": count},
            has_bias=True,
            activation=activation,
        )
    # Other padding is computed too, and then cut off.
    mode = padding_mode(sweeps, geometry["padding"])
    lifted = _image_sweeps(sweeps)
    sizes = [s.size if mode else s.before + s.size + s.after for s in lifted]
    options: dict[str, Any] = _steps(lifted, stride="stride_{}")
    options |= {"padding": mode or "VALID", "fused_activation_function": activation}
    if y.ndim == 5:
        op_type = "CONV_3D_TRANSPOSE"
        options |= _steps(lifted, dilation="dilation_{}_factor")
    else:
        op_type, w = "TRANSPOSE_CONV", ops.transpose(_as_image_filter(w), (2, 0, 1, 3))
    is_as_given = mode and y.ndim > 3
    wanted = int32(shape if is_as_given else ops.integers([batch, *sizes, depth]))
    result = _type(y, sizes, depth)
    x = node(op_type, wanted, w, _as_image(y), bias, result=result, **options)
    x = ops.squeeze(x, 1) if y.ndim == 3 else x
    crops = [[0, 0], *([-s.before, -s.after] for s in sweeps), [0, 0]]
    return x if mode else ops.pad(x, ops.integers(crops), 0)


def _spread_out(y: Value, sweeps: Sequence[Sweep]) -> Value:
    """`y`, with the zeros between and around its elements that make the transpose a convolution."""
    y = ops.pad(y, [[0, 0], *[[0, 1]] * len(sweeps), [0, 0]], 0)
    for axis, sweep in enumerate(sweeps, 1):
        margin = (sweep.window - 1) * sweep.dilation
        places = ops.arange(0, sweep.size + margin, 1) + (sweep.before - margin)
        stops = ops.cast(sweep.stops, INT64)
        is_element = ops.equal(places % sweep.stride, 0) & (places >= 0)
        indices = ops.select(is_element, ops.minimum(places // sweep.stride, stops), stops)
        y = ops.gather(y, indices, axis, wrap=False)
    return y


def _mirrored(w: Value, groups: int) -> Value:
    """The filter of the convolution that does what the transpose of `w` does."""
    *window, depth, outputs = sizes_of(w)
    taps = ops.reshape(w, [math.prod(window), depth, groups, outputs // groups])[::-1]
    return ops.reshape(ops.transpose(taps, (0, 3, 2, 1)), [*window, outputs // groups, -1])


def _pool(op_type: str, x: Value, sweeps: Sequence[Sweep], padding: str) -> Value:
    """Three spatial axes or more are pooled two at a time, with the others in the batch."""
    if len(sweeps) > 2:
        batch, first, *rest, channels = sizes_of(x)
        planes = ops.reshape(x, [batch * first, *rest, channels])
        pooled, stops = _pool(op_type, planes, sweeps[1:], padding), [s.stops for s in sweeps]
        rows = ops.reshape(pooled, [batch, first, math.prod(stops[1:]) * channels])
        return ops.reshape(_pool(op_type, rows, sweeps[:1], padding), [batch, *stops, channels])
    lifted = _image_sweeps(sweeps)
    options = _steps(lifted, stride="stride_{}")
    options |= {"filter_height": lifted[0].window, "filter_width": lifted[1].window}
    result = _type(x, [s.stops for s in lifted], x.dims[-1])
    y = node(op_type, _as_image(x), result=result, padding=padding, **options)
    return ops.squeeze(y, 1) if x.ndim == 3 else y


def _poolable(x: Value, window: Sequence[int], geometry: Any) -> tuple[Value, list[Sweep]]:
    require_kernel("MAX_POOL_2D", x.dtype)
    x = ops.ensure_rank(x, len(window) + 2)
    sweeps = value_sweeps(x, window, **geometry)
    only_if(x.dtype == FLOAT32 and not is_empty(x, [s.stops for s in sweeps]))
    only_if(all(s.dilation == 1 or s.window == 1 for s in sweeps))
    return x, sweeps


def _lower_bound(x: Value) -> Any:
    """A number that no element of `x` is below, if the op that makes it shows one."""
    if (maker := x.made_by(ops.dequantize)) and maker.inputs[0].dtype.kind in "iu":
        levels, scale, zero = maker.inputs
        if scale.is_constant and zero.is_constant and scale.ndim == zero.ndim == 0:
            least = np.float32(np.iinfo(levels.dtype).min - int(zero.known)) * scale.known
            return least if scale.known > 0 else None
    if maker := x.made_by(NATIVE):
        activation = operator_of(maker).options.get("fused_activation_function")
        return 0 if activation in ("RELU", "RELU6") else None
    return 0 if Call(ops.maximum, "x", 0).first(x) else None


@to_tflite(ops.max_pool)
def max_pool(x: Value, window: Sequence[int], finite: bool, **geometry: Any) -> Value:
    bound = _lower_bound(x)
    x, sweeps = _poolable(x, window, geometry)
    if mode := padding_mode(sweeps, geometry["padding"], geometry["ceil_mode"]):
        return _pool("MAX_POOL_2D", x, sweeps, mode)
    # XNNPACK and the GPU pad only with zeros, which never win after a ReLU.
    pairs = () if isinstance(geometry["padding"], str) else geometry["padding"]
    if bound is None or any(max(pair) >= size for pair, size in zip(pairs, window, strict=False)):
        bound = lowest_finite(x.dtype) if finite else -math.inf
    return _pool("MAX_POOL_2D", padded(x, sweeps, bound, geometry["ceil_mode"]), sweeps, "VALID")


@to_tflite(ops.avg_pool)
def avg_pool(x: Value, window: Sequence[int], count_include_pad: bool, **geometry: Any) -> Value:
    x, sweeps = _poolable(x, window, geometry)
    return average_by_modes(
        lambda y, mode: _pool("AVERAGE_POOL_2D", y, sweeps, mode),
        x,
        sweeps,
        count_include_pad,
        geometry,
    )


_BILINEAR: dict[str, dict[str, Any]] = {
    "asymmetric": {},
    "half_pixel": {"half_pixel_centers": True},
    "align_corners": {"align_corners": True},
}
_NEAREST: dict[tuple[str, str], dict[str, Any]] = {
    ("asymmetric", "floor"): {},
    ("half_pixel_unshifted", "floor"): {"half_pixel_centers": True},
    ("align_corners", "half_up"): {"align_corners": True},
}


def _nearest_options(x: Value, sizes: Value, form: tuple[str, str]) -> dict[str, Any] | None:
    """For known sizes, another form may pick the same pixels, as all do for a whole factor."""
    pairs = list(zip(x.dims[1:3], sizes.entries() or (None, None), strict=True))
    if form in _NEAREST or any(None in pair for pair in pairs):
        return _NEAREST.get(form)

    def picks(coordinates: str, rounding: str) -> list[Any]:
        def along(size: Any, count: Any) -> Any:
            positions = resize_positions(ops.constant(size), ops.constant(count), coordinates)
            return ops.clip(ops.rounded(positions, rounding), 0, size - 1).static("a position")

        return [along(*pair) for pair in pairs]

    return next((_NEAREST[other] for other in _NEAREST if picks(*other) == picks(*form)), None)


@to_tflite(ops.resize)
def resize(
    x: Value, sizes: Value, axes: Sequence[int], method: str, coordinates: str, rounding: str
) -> Value:
    op_type = "RESIZE_BILINEAR" if method == "linear" else "RESIZE_NEAREST_NEIGHBOR"
    only_if(has_kernel(op_type, x.dtype) and x.rank in (3, 4) and len(axes) == x.ndim - 2)
    axes, counts = [normalize_axis(axis, x.ndim) for axis in axes], entries_of(sizes, len(axes))
    only_if(method != "cubic" and not is_empty(x, counts))
    batch, channels = (axis for axis in range(x.ndim) if axis not in axes)
    order = [batch, *axes, channels]
    image, counts = _as_image(ops.transpose(x, order)), [1, *counts][-2:]
    sizes = ops.integers(counts) if x.ndim == 3 else ops.ensure_shape(sizes, (2,))
    if method == "linear":
        options = _BILINEAR.get(coordinates)
    else:
        options = _nearest_options(image, sizes, (coordinates, rounding))
    only_if(options is not None)
    result = _type(image, counts, image.dims[-1])
    y = node(op_type, image, int32(sizes), result=result, **options or {})
    return ops.transpose(ops.squeeze(y, 1) if x.ndim == 3 else y, np.argsort(order))


def _channels_by_block(x: Value, rows: int, columns: int) -> Value:
    """`x`, with its channels read as a matrix of this shape and transposed."""
    order = np.arange(rows * columns).reshape(rows, columns).T.ravel()
    return ops.gather(x, order, 3, wrap=False)


@to_tflite(ops.depth_to_space)
def depth_to_space(x: Value, size: int, channels_outermost: bool, *, site: Site) -> Value:
    only_if(has_kernel("DEPTH_TO_SPACE", x.dtype) and x.rank == 4 and x.dims[3] and not is_empty(x))
    if channels_outermost and (channels := sizes_of(x)[3] // size**2) > 1:
        x = _channels_by_block(x, channels, size**2)
    return node("DEPTH_TO_SPACE", x, block_size=size, result=site.result)


@to_tflite(ops.space_to_depth)
def space_to_depth(x: Value, size: int, channels_outermost: bool, *, site: Site) -> Value:
    only_if(has_kernel("SPACE_TO_DEPTH", x.dtype) and x.rank == 4 and x.dims[3] and not is_empty(x))
    y = node("SPACE_TO_DEPTH", x, block_size=size, result=site.result)
    return _channels_by_block(y, size**2, sizes_of(x)[3]) if channels_outermost else y
