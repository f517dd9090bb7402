"""Reading a tensor between its elements, one axis at a time.

A *position* is a float32 coordinate along an axis, at which element `i` lies at `i`. Positions, and
the taps and weights that follow from them, are made by ops, so they fold when sizes are static.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, composite
from graphferry.graph.dtypes import FLOAT32, INT64, DType, is_float, is_integer
from graphferry.graph.traits import SIZE, Within
from graphferry.ops.rules import floats, normalize_axis, require, sample


def float_range(count: Value) -> Value:
    """The float32 numbers from 0 up to, and excluding, the integer `count`."""
    return ops.cast(ops.arange(0, count, 1), FLOAT32)


def as_interpolable(x: Value) -> Value:
    """`x` in a float dtype that is fit to interpolate in: float32, or float64 if it needs that."""
    bytes_held = 4 if is_float(x.dtype) else 2
    return ops.cast(x, np.float64 if x.dtype.itemsize > bytes_held else FLOAT32)


def from_interpolated(x: Value, dtype: DType) -> Value:
    """The way back from `as_interpolable`. Integers are rounded, and saturate."""
    if is_integer(dtype) and is_float(x.dtype):
        return ops.saturating_cast(ops.rint(x), dtype)
    return ops.cast(x, dtype)


def resize_step(size: Value, count: Value, align_corners: bool) -> Value:
    """The distance between `count` samples that are spread over `size` elements."""
    if align_corners:
        ends = ops.cast(count > 1, INT64)
        size, count = size - ends, count - ends
    return ops.cast(size, FLOAT32) / ops.cast(count, FLOAT32)


def resize_positions(size: Value, count: Value, coordinates: str) -> Value:
    """Where `count` samples lie among `size` elements. See `resize` for `coordinates`."""
    samples, step = float_range(count), resize_step(size, count, coordinates == "align_corners")
    match coordinates:
        case "asymmetric" | "align_corners":
            return samples * step
        case "half_pixel":
            return (samples + 0.5) * step - 0.5
        case "half_pixel_unshifted":
            return (samples + 0.5) * step
    raise GraphFerryError(f"unknown coordinates {coordinates!r}")


def _clamped(taps: Value, size: Value) -> Value:
    return ops.clip(ops.cast(taps, INT64), 0, size - 1)


def _along(weights: Value, x: Value, axis: int) -> Value:
    """`weights`, in the dtype of `x`, with an axis added for each that follows `axis` in `x`."""
    later = x.ndim - 1 - normalize_axis(axis, x.ndim)
    return ops.expand_dims(ops.cast(weights, x.dtype), range(-later, 0))


def sample_nearest(x: Value, positions: Value, axis: int, rounding: str) -> Value:
    """The element that each position rounds to (see `rounded`). The ends extend outward."""
    return ops.gather(x, _clamped(ops.rounded(positions, rounding), ops.size_of(x, axis)), axis)


def sample_linear(x: Value, positions: Value, axis: int) -> Value:
    """The blend of the two elements around each position. The ends extend outward."""
    before, after = (sample_nearest(x, positions, axis, side) for side in ("floor", "ceil"))
    return before + (after - before) * _along(positions - ops.floor(positions), x, axis)


def weigh_taps(
    x: Value, taps: Value, weights: Value, axis: int, used: Value | None = None
) -> Value:
    """For each row of `taps`, the weighted sum of those elements. The ends extend outward.

    Where `used` is false nothing is read, so that a NaN there does not spread.
    """
    axis, size = normalize_axis(axis, x.ndim), ops.size_of(x, axis)
    indices = _clamped(taps, size)
    if used is not None:
        x = ops.pad(x, [[0, int(other == axis)] for other in range(x.ndim)], 0)
        indices = ops.select(used, indices, size)
    return ops.reduce_sum(ops.gather(x, indices, axis) * _along(weights, x, axis), axis + 1)


def normalized_weights(weights: Value, used: Value) -> Value:
    """Rows whose `used` entries sum to one. The rest, and rows of no weight, are zero."""
    weights = ops.select(used, weights, 0)
    total = ops.reduce_sum(weights, -1, keepdims=True)
    return weights / ops.select(abs(total) > 1e-35, total, math.inf)


def sample_filtered(
    x: Value,
    centres: Value,
    axis: int,
    kernel: Callable[[Value], Value],
    radius: float,
    stretch: Value,
) -> Value:
    """Means of the elements within `radius * stretch` of `centres`, weighted by `kernel`.

    A centre is a position plus a half: the axis spans 0 to its size, and gives zero elsewhere.
    A `stretch` above one widens the kernel, against aliasing.
    """
    size, reach = ops.size_of(x, axis), radius * stretch
    length, centres = ops.cast(size, FLOAT32), centres[:, None]
    first = ops.clip(ops.ceil(centres - reach - 0.5), 0, length - 1)
    last = ops.clip(ops.floor(centres + reach - 0.5), 0, length - 1)
    taps = first + float_range(ops.cast(ops.minimum(2 * ops.ceil(reach) + 1, length), INT64))
    used = (taps <= last) & (centres >= 0) & (centres <= length)
    weights = kernel(abs((taps + 0.5 - centres) * (1 / stretch)))
    return weigh_taps(x, taps, normalized_weights(weights, used), axis, used)


def sample_area(x: Value, count: Value, step: Value, axis: int) -> Value:
    """The means of `count` consecutive stretches of length `step`."""
    samples = float_range(count)[:, None]
    start, stop = samples * step, (samples + 1) * step
    taps = ops.floor(start) + float_range(ops.cast(ops.ceil(step), INT64) + 2)
    shares = ops.minimum(taps + 1, stop) - ops.maximum(taps, start)
    shares = ops.select((taps < start) & (taps + 1 > stop), step, shares)
    return weigh_taps(x, taps, ops.maximum(shares, 0) / step, axis, taps < stop)


def box_kernel(distance: Value) -> Value:
    return (ops.sign(0.5 - distance) + 1) / 2


def triangle_kernel(distance: Value) -> Value:
    return ops.maximum(1 - distance, 0)


def gaussian_kernel(distance: Value) -> Value:
    """A deviation of a half, cut off at three deviations."""
    return ops.select(distance < 1.5, ops.exp(-2 * distance * distance), 0)


def cubic_kernel(distance: Value, a: float = -0.5) -> Value:
    """Keys' cubic, whose slope at a distance of one is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * ops.square(distance - 2)
    return ops.select(distance < 1, near, ops.select(distance < 2, far, 0))


def _sample_cubic(x: Value, positions: Value, axis: int) -> Value:
    positions = positions[:, None]
    taps = ops.floor(positions) + np.arange(-1, 3, dtype=FLOAT32)
    return weigh_taps(x, taps, cubic_kernel(abs(taps - positions), -0.75), axis)


def mitchell_kernel(distance: Value) -> Value:
    """Mitchell and Netravali's cubic, with both of its parameters a third."""
    near = (7 / 6 * distance - 2) * distance * distance + 8 / 9
    far = (4 / 9 - 7 / 18 * distance) * ops.square(distance - 2)
    return ops.select(distance < 1, near, ops.select(distance < 2, far, 0))


def lanczos_kernel(distance: Value, radius: float) -> Value:
    angle = math.pi * distance
    lobes = radius * ops.sin(angle) * ops.sin(angle / radius) / (angle * angle)
    return ops.select(distance <= 1e-3, 1, ops.select(distance > radius, 0, lobes))


@composite(
    "resize",
    samples=lambda: [
        sample(floats(2, 3, 4), [5, 2], axes=(1, 2), method=method)
        for method in ("nearest", "linear", "cubic")
    ],
    domain={1: SIZE},
)
def resize(
    x: Value,
    sizes: Value,
    /,
    axes: Sequence[int],
    method: str = "linear",
    coordinates: str = "half_pixel",
    rounding: str = "floor",
) -> Value:
    """`x` with `sizes` along `axes`, by the `method` "linear", "cubic", or "nearest" with `rounding`.

    The cubic is Keys' with a slope of -0.75, as in PyTorch and OpenCV. The ends extend outward.
    With `step` the old size over the new, sample `i` lies at these `coordinates`:
    "asymmetric", `i * step`; "half_pixel", `(i + 0.5) * step - 0.5`; "half_pixel_unshifted",
    `(i + 0.5) * step`; "align_corners", evenly from the first element to the last.
    """
    if method not in ("nearest", "linear", "cubic"):
        raise GraphFerryError(f"unknown method {method!r}")
    counts = ops.cast(ops.ensure_shape(sizes, (len(axes),)), INT64)
    for axis, count in reversed(list(zip(axes, counts, strict=True))):
        positions = resize_positions(ops.size_of(x, axis), count, coordinates)
        if method == "nearest":
            x = sample_nearest(x, positions, axis, rounding)
        else:
            require(x, "f")
            x = (sample_linear if method == "linear" else _sample_cubic)(x, positions, axis)
    return x


def _crop_positions(start: Value, stop: Value, size: Value, count: Value) -> tuple[Value, Value]:
    """A row of positions for each box, and which of them lie within the image."""
    last = ops.cast(size - 1, start.dtype)
    step = (stop - start) * last / ops.cast(ops.maximum(count - 1, 1), start.dtype)
    spread = start * last + ops.cast(float_range(count), start.dtype) * step
    positions = ops.select(count > 1, spread, 0.5 * (start + stop) * last)
    return positions, (positions >= 0) & (positions <= last)


@composite(
    "crop_and_resize",
    samples=lambda: [
        sample(floats(2, 4, 5, 2), floats(3, 4, low=-0.2, high=1.2), [1, 0, 1], [3, 2], **attrs)
        for attrs in ({}, {"method": "nearest", "fill": 7.0})
    ],
    domain={1: Within(0, 1), 2: Within(0, 0), 3: SIZE},
)
def crop_and_resize(
    images: Value,
    boxes: Value,
    owners: Value,
    sizes: Value,
    /,
    method: str = "linear",
    fill: float = 0.0,
) -> Value:
    """A patch of `sizes` for each box, from the NHWC image that `owners` names for it.

    A box is (top, left, bottom, right), in fractions from the first pixel to the last.
    Samples outside the image are `fill`.
    """
    _, height, width, _ = ops.shape_of(ops.ensure_rank(images, 4))
    boxes = ops.widened(boxes)
    top, left, bottom, right = (boxes[:, side : side + 1] for side in range(4))
    sizes, owners = ops.cast(sizes, INT64), ops.cast(owners, INT64)[:, None, None]
    rows, rows_inside = _crop_positions(top, bottom, height, sizes[0])
    columns, columns_inside = _crop_positions(left, right, width, sizes[1])
    rows, columns = rows[:, :, None], columns[:, None, :]
    pixels = ops.reshape(images, [-1, ops.size_of(images, 3)])

    def read(down: str, across: str) -> Value:
        row = owners * height + _clamped(ops.rounded(rows, down), height)
        places = row * width + _clamped(ops.rounded(columns, across), width)
        return ops.gather(pixels, places, wrap=False)

    def blend(before: Value, after: Value, positions: Value) -> Value:
        share = ops.cast(positions - ops.floor(positions), images.dtype)
        return before + (after - before) * share[..., None]

    if method == "nearest":
        patches = read("half_up", "half_up")
    elif method == "linear":
        upper = blend(read("floor", "floor"), read("floor", "ceil"), columns)
        patches = blend(upper, blend(read("ceil", "floor"), read("ceil", "ceil"), columns), rows)
    else:
        raise GraphFerryError(f"unknown method {method!r}")
    return ops.select(
        rows_inside[:, :, None, None] & columns_inside[:, None, :, None], patches, fill
    )


def _folded(taps: Value, size: Value, outside: str) -> Value:
    """Whole-numbered `taps` as indices, with those outside the axis mirrored or clamped into it."""
    length = ops.cast(size, taps.dtype)
    if outside in ("reflect", "symmetric"):
        repeats = int(outside == "symmetric")
        period = ops.maximum(2 * (length - 1 + repeats), 1)
        taps = taps % period
        taps = ops.minimum(taps, period - repeats - taps)
    return _clamped(ops.clip(taps, 0, length), size)


def sample_points(
    images: Value, positions: Sequence[Value], method: str = "linear", outside: str = "zeros"
) -> Value:
    """`images` [batch, *spatial, channels] read at points, as [batch, *points, channels].

    `positions` has a tensor [batch, *points] for each spatial axis. `method` is "nearest", "linear"
    or "cubic". What lies `outside` is "zeros", or as `pad` has it: "edge", "reflect", "symmetric".
    """
    batch, *sizes, channels = ops.shape_of(images)
    pixels = ops.reshape(images, [batch, math.prod(sizes), channels])
    pixels = pixels if method == "nearest" else as_interpolable(pixels)

    def neighbours(position: Value, size: Value) -> list[tuple[Value, Value, Value | None]]:
        """The index of each, whether it lies inside, and its weight."""
        if method == "nearest":
            pairs: list[tuple[Value, Value | None]] = [(ops.rint(position), None)]
        else:
            before = ops.floor(position)
            share = ops.cast(position - before, pixels.dtype)[..., None]
            pairs = [(before, 1 - share), (before + 1, share)]
            if method == "cubic":
                pairs = [(before + n, cubic_kernel(abs(share - n), -0.75)) for n in range(-1, 3)]
        length = ops.cast(size, position.dtype)
        return [(_folded(tap, size, outside), (tap >= 0) & (tap < length), w) for tap, w in pairs]

    axes = [neighbours(*pair) for pair in zip(positions, sizes, strict=True)]

    def read(axis: int, place: Value, inside: Value) -> Value:
        if axis == len(axes):
            seen = ops.gather(pixels, place, 1, batch_dims=1)
            if outside != "zeros":
                return seen
            return ops.select(inside[..., None], seen, ops.zero(seen.dtype))
        parts = []
        for index, within, weight in axes[axis]:
            part = read(axis + 1, place * sizes[axis] + index, inside & within)
            parts.append(part if weight is None else part * weight)
        return sum(parts[1:], parts[0])

    return from_interpolated(read(0, ops.constant(0, INT64), ops.constant(True)), images.dtype)
