"""TensorFlow's ops that resize images."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT64
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice

_AXES = (1, 2)
_CUBIC_TABLE_STEPS = 1024
_KERNELS: dict[str, tuple[Callable[[Value], Value], float]] = {
    "box": (ops.box_kernel, 1),
    "triangle": (ops.triangle_kernel, 1),
    "gaussian": (ops.gaussian_kernel, 1.5),
    "keyscubic": (ops.cubic_kernel, 2),
    "mitchellcubic": (ops.mitchell_kernel, 2),
    **{f"lanczos{r}": (partial(ops.lanczos_kernel, radius=r), r) for r in (1, 3, 5)},
}


def _floats(images: Value) -> Value:
    return ops.cast(ops.ensure_rank(images, 4), FLOAT32)


def _sizes(size: Value) -> Value:
    size = ops.cast(ops.ensure_shape(size, (2,)), INT64)
    ops.check(size > 0, size, message="the new size must be positive:")
    return size


def source_coordinates(
    align_corners: bool, half_pixel_centers: bool, half: str = "half_pixel"
) -> str:
    if align_corners and half_pixel_centers:
        raise GraphFerryError("align_corners and half_pixel_centers cannot both be set")
    return "align_corners" if align_corners else half if half_pixel_centers else "asymmetric"


@tensorflow_op("ResizeNearestNeighbor")
def resize_nearest(
    x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    coordinates = source_coordinates(align_corners, half_pixel_centers, "half_pixel_unshifted")
    rounding = "half_up" if align_corners else "floor"
    return ops.resize(ops.ensure_rank(x, 4), _sizes(size), _AXES, "nearest", coordinates, rounding)


@tensorflow_op("ResizeBilinear", op=ops.resize)
def resize_linear(x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    x, size = _floats(x), _sizes(size)
    coordinates = source_coordinates(align_corners, half_pixel_centers)
    if size.known is not None and size.entries() == x.dims[1:3]:
        return x
    return ops.resize(x, size, _AXES, "linear", coordinates)


@tensorflow_op("ResizeBicubic")
def resize_cubic(x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    x, coordinates = _floats(x), source_coordinates(align_corners, half_pixel_centers)
    offsets = ops.constant([-1, 0, 1, 2], FLOAT32)
    for axis, count in zip(_AXES, _sizes(size), strict=True):
        length = ops.size_of(x, axis)
        positions = ops.resize_positions(length, count, coordinates)[:, None]
        whole = ops.floor(positions)
        # TensorFlow looks its weights up in a table, which rounds the fraction.
        fraction = ops.rint((positions - whole) * _CUBIC_TABLE_STEPS) / _CUBIC_TABLE_STEPS
        taps = whole + offsets
        weights = ops.cubic_kernel(abs(offsets - fraction), -0.5 if half_pixel_centers else -0.75)
        if half_pixel_centers:
            inside = (taps >= 0) & (taps < ops.cast(length, FLOAT32))
            weights = ops.normalized_weights(weights, inside)
        x = ops.weigh_taps(x, taps, weights, axis)
    return x


@tensorflow_op("ResizeArea")
def resize_area(x: Value, size: Value, *, align_corners: bool) -> Value:
    x = _floats(x)
    for axis, count in zip(_AXES, _sizes(size), strict=True):
        step = ops.resize_step(ops.size_of(x, axis), count, align_corners)
        x = ops.sample_area(x, count, step, axis)
    return x


@tensorflow_op("ScaleAndTranslate")
def scale_and_translate(
    x: Value, size: Value, scale: Value, translation: Value, *, kernel_type: str, antialias: bool
) -> Value:
    kernel, radius = choice(kernel_type.lower(), _KERNELS, "kernel_type")
    ops.check(scale > 0, scale, message="the scale must be positive:")
    x = _floats(x)
    for entry, count in enumerate(_sizes(size)):
        step = 1 / scale[entry]
        centres = (ops.float_range(count) + 0.5) * step - step * translation[entry]
        stretch = ops.maximum(step, 1) if antialias else ops.constant(1, FLOAT32)
        x = ops.sample_filtered(x, centres, _AXES[entry], kernel, radius, stretch)
    return x


@tensorflow_op("CropAndResize", op=ops.crop_and_resize)
def crop_and_resize(
    x: Value, boxes: Value, owners: Value, size: Value, *, method: str, extrapolation_value: float
) -> Value:
    method = choice(method, {"bilinear": "linear", "nearest": "nearest"}, "method")
    boxes, owners = ops.ensure_shape(boxes, (None, 4)), ops.ensure_rank(owners, 1)
    ops.check(ops.is_finite(boxes), message="the boxes must be finite")
    paired = ops.equal(ops.size_of(boxes, 0), ops.size_of(owners, 0))
    ops.check(paired, message="each box needs one image index")
    return ops.crop_and_resize(_floats(x), boxes, owners, _sizes(size), method, extrapolation_value)
