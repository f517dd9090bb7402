"""ONNX's Resize, and Upsample before it. Coordinates are float32, as in onnxruntime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT64
from graphferry.graph.types import static_size
from graphferry.mappings import onnx_op
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axis, require

_ROUNDINGS = {
    "round_prefer_floor": "half_down",
    "round_prefer_ceil": "half_up",
    "floor": "floor",
    "ceil": "ceil",
}
_COORDINATES = {
    "half_pixel": "half_pixel",
    "half_pixel_symmetric": "half_pixel",
    "pytorch_half_pixel": "half_pixel",
    "tf_half_pixel_for_nn": "half_pixel_unshifted",
    "asymmetric": "asymmetric",
    "align_corners": "align_corners",
    "tf_crop_and_resize": None,
}
"""For each coordinate mode, the closest one of `ops.resize`."""


class _Axis(NamedTuple):
    """An axis that goes from `size` elements to `length`."""

    axis: int
    size: Value
    length: Value
    scale: Value
    is_exact: bool
    """Whether `scale` is known to be `length / size`."""


def _float(x: Value) -> Value:
    return ops.cast(x, FLOAT32)


def _known(x: Value) -> float | None:
    return None if x.known is None else x.known.item()


def _scaled(x: Value, axis: int, scale: Value, nudge: float = 0.0) -> _Axis:
    size, factor = ops.size_of(x, axis), _known(scale)
    ops.check(scale > 0, message="scales must be positive")
    if factor is not None and factor.is_integer():
        return _Axis(axis, size, size if factor == 1 else size * int(factor), scale, True)
    width = _float(size) * scale
    length = ops.cast(ops.floor(width + nudge), INT64)
    return _Axis(
        axis, size, length, scale, width.known is not None and _known(width) == _known(length)
    )


def _starts_with_batch(sizes: Value, x: Value) -> bool:
    """Whether `sizes` takes its first entry from the shape of `x`, as exporters have it do."""
    while (node := sizes.node) is not None and node.op is not ops.shape_of:
        if node.op in (ops.gather, ops.strided_slice):
            keeps_first = node.inputs[0].rank == 1 and (node.inputs[1].entries() or ())[:1] == (0,)
        else:
            keeps_first = node.op in (ops.concat, ops.expand_dims, ops.reshape, ops.ensure_shape)
        if not keeps_first or not static_size((sizes := node.inputs[0]).shape):
            return False
    return node is not None and node.inputs[0] is x


def _plan(
    x: Value, axes: Sequence[int], scales: Value | None, sizes: Value | None, policy: str
) -> list[_Axis]:
    scales, sizes = (None if v is None or v.shape == (0,) else v for v in (scales, sizes))
    if scales is not None and sizes is not None and scales.shape in (None, (None,)):
        ops.check(ops.equal(ops.size_of(scales), 0), message="scales and sizes are both given")
        scales = None
    if scales is not None and sizes is None:
        require(scales, "f")
        # Scales decide the shape, so they are no weight that could be replaced or trained.
        factors = scales if scales.known is None else ops.constant(scales.setting())
        factors = ops.ensure_shape(factors, (len(axes),))
        return [_scaled(x, axis, scale) for axis, scale in zip(axes, factors, strict=True)]
    if sizes is None or scales is not None:
        raise GraphFerryError("it needs exactly one of scales and sizes")
    plan = []
    for axis, length in zip(axes, ops.ensure_shape(sizes, (len(axes),)), strict=True):
        size = ops.size_of(x, axis)
        ops.check(length >= 0, message="sizes cannot be negative")
        plan.append(_Axis(axis, size, length, _float(length) / _float(size), True))
    if plan and axes[0] == 0 and _starts_with_batch(sizes, x):
        # Otherwise a batch of unknown size would be interpolated too.
        plan[0] = plan[0]._replace(scale=ops.constant(1, FLOAT32))
    policies = {"stretch": None, "not_larger": ops.reduce_min, "not_smaller": ops.reduce_max}
    if (pick := choice(policy, policies, "keep_aspect_ratio_policy")) is None:
        return plan
    scale = pick(ops.stack([along.scale for along in plan]))
    return [_scaled(x, axis, scale, nudge=0.5) for axis in axes]


def _positions(along: _Axis, mode: str, crop: Sequence[Value] = ()) -> Value:
    samples, size, length = ops.float_range(along.length), _float(along.size), _float(along.length)
    gaps = ops.maximum(length - 1, 1)
    match mode:
        case "asymmetric":
            return samples / along.scale
        case "align_corners":
            return samples * (size - 1) / gaps
        case "tf_half_pixel_for_nn":
            return (samples + 0.5) / along.scale
        case "half_pixel_symmetric":
            offset = size / 2 * (1 - length / (along.scale * size))
            return offset + (samples + 0.5) / along.scale - 0.5
        case "tf_crop_and_resize":
            start, stop = crop
            spread = start * (size - 1) + samples * (stop - start) * (size - 1) / gaps
            return ops.select(length > 1, spread, 0.5 * (start + stop) * (size - 1))
    centred = (samples + 0.5) / along.scale - 0.5
    return ops.select(length > 1, centred, 0) if mode == "pytorch_half_pixel" else centred


def _is_plain(along: _Axis, mode: str, rounding: str | None) -> bool:
    """Whether `ops.resize` gives the same. `rounding` is `None` for an interpolation."""
    coordinates = _COORDINATES[mode]
    if coordinates is None or not (along.is_exact or mode == "align_corners"):
        return False
    scale = _known(along.scale) or 0
    if mode == "pytorch_half_pixel" and max(_known(along.length) or 0, scale) < 2:
        return False
    if rounding is None or (mode != "align_corners" and math.frexp(scale)[0] == 0.5):
        return True
    # It multiplies where ONNX divides, which can settle a tie the other way.
    ours, theirs = (
        ops.rounded(positions, rounding).known
        for positions in (
            ops.resize_positions(along.size, along.length, coordinates),
            _positions(along, mode),
        )
    )
    return ours is not None and theirs is not None and bool((ours == theirs).all())


def _filtered(
    x: Value,
    along: _Axis,
    positions: Value,
    kernel: Callable[[Value], Value],
    radius: int,
    antialias: int,
    exclude_outside: int,
) -> Value:
    shrink = ops.minimum(along.scale, 1) if antialias else ops.constant(1, FLOAT32)
    # With no samples to take, the scale is zero.
    shrink = ops.select(along.length > 0, shrink, 1)
    reach, positions = ops.ceil(radius / shrink), positions[:, None]
    taps = ops.floor(positions) + 1 - reach + ops.float_range(ops.cast(2 * reach, INT64))
    weights = kernel(abs(taps - positions) * shrink)
    used = (taps >= 0) & (taps < _float(along.size)) if exclude_outside else ops.constant(True)
    return ops.weigh_taps(x, taps, ops.normalized_weights(weights, used), along.axis)


def _changed(plan: Sequence[_Axis], mode: str) -> list[_Axis]:
    # This mode shifts even an axis that keeps its size.
    return [along for along in plan if _known(along.scale) != 1 or mode == "tf_half_pixel_for_nn"]


@onnx_op("Resize", since=11, op=ops.resize)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    transform, dtype = coordinate_transformation_mode, x.dtype
    coordinates = choice(transform, _COORDINATES, "coordinate_transformation_mode")
    radius = choice(mode, {"nearest": 0, "linear": 1, "cubic": 2}, "mode")
    rounding = None if radius else choice(nearest_mode, _ROUNDINGS, "nearest_mode")
    axes = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    plan = _plan(x, axes, scales, sizes, keep_aspect_ratio_policy)
    crops = {}
    if coordinates is not None:
        plan = _changed(plan, transform)
    elif roi is None:
        raise GraphFerryError("tf_crop_and_resize needs a roi")
    else:
        starts, stops = _float(ops.reshape(roi, [2, len(axes)]))
        crops = dict(zip(axes, zip(starts, stops, strict=True), strict=True))
    if not plan:
        return x

    x = ops.as_interpolable(x) if radius else x
    is_filtered = mode == "cubic" or bool(radius and antialias)
    is_usual_cubic = mode == "cubic" and cubic_coeff_a == -0.75 and not exclude_outside
    has_method = not is_filtered or (is_usual_cubic and not antialias)
    if has_method and all(_is_plain(along, transform, rounding) for along in plan):
        lengths, axes = [along.length for along in plan], [along.axis for along in plan]
        x = ops.resize(x, lengths, axes, mode, coordinates, rounding or "floor")
        return ops.from_interpolated(x, dtype)
    kernel = partial(ops.cubic_kernel, a=cubic_coeff_a) if mode == "cubic" else ops.triangle_kernel
    inside = ops.constant(True)
    for along in plan:
        positions = _positions(along, transform, crops.get(along.axis, ()))
        if rounding:
            x = ops.sample_nearest(x, positions, along.axis, rounding)
        elif is_filtered:
            x = _filtered(x, along, positions, kernel, radius, antialias, exclude_outside)
        else:
            x = ops.sample_linear(x, positions, along.axis)
        if crops:
            within = (positions >= 0) & (positions <= _float(along.size - 1))
            inside = inside & ops.expand_dims(within, range(1, x.ndim - along.axis))
    if crops:
        x = ops.select(inside, x, ops.cast(ops.constant(extrapolation_value), x.dtype))
    return ops.from_interpolated(x, dtype)


@onnx_op("Resize", since=10)
@onnx_op("Upsample", since=9)
def resize_by_scales(x: Value, scales: Value, *, mode: str) -> Value:
    mode = choice(mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"}, "mode")
    if mode == "linear" or (scales.known is not None and (scales.known >= 1).all()):
        return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")
    for along in _changed(_plan(x, range(x.ndim), scales, None, "stretch"), "asymmetric"):
        # These versions round up along an axis that shrinks.
        positions = _positions(along, "asymmetric")
        positions = ops.select(along.scale < 1, ops.ceil(positions), positions)
        x = ops.sample_nearest(x, positions, along.axis, "floor")
    return x


@onnx_op("Upsample", since=7)
def upsample(x: Value, *, scales: Sequence[float], mode: str) -> Value:
    x = ops.ensure_rank(x, len(scales))
    return resize_by_scales(x, ops.constant(scales, FLOAT32), mode=mode)


@onnx_op("Upsample")
def upsample_image(x: Value, *, height_scale: float, width_scale: float, mode: str) -> Value:
    return upsample(x, scales=(1, 1, height_scale, width_scale), mode=mode)
