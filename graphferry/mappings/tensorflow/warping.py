"""TensorFlow's projective transforms of images."""

from __future__ import annotations

from collections.abc import Callable

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT64
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice


def _reflected(at: Value, size: Value) -> Value:
    period = 2 * size
    below = at + period * ops.floor(-at / period)
    above = at - period * ops.floor(at / period)
    below = ops.select(below < -size, below + period, -below - 1)
    above = ops.select(above < size, above, period - above - 1)
    return _clamped(ops.select(at < 0, below, above), size)


def _wrapped(at: Value, size: Value) -> Value:
    # TensorFlow counts the turns by one length, and takes them off by another.
    turns = ops.floor(abs(at) / ops.maximum(size - 1, 1))
    above = ops.select(at > size - 1, at - size * turns, at)
    return _clamped(ops.select(at < 0, at + size * (turns + 1), above), size)


def _clamped(at: Value, size: Value) -> Value:
    return ops.clip(at, 0, size - 1)


_FILL_MODES: dict[str, Callable[[Value, Value], Value]] = {
    "CONSTANT": lambda at, size: at,
    "NEAREST": _clamped,
    "REFLECT": _reflected,
    "WRAP": _wrapped,
}


def _rounded(at: Value) -> Value:
    """The nearest whole number, with halves going away from zero."""
    whole = ops.floor(abs(at))
    return ops.sign(at) * ops.select(abs(at) - whole < 0.5, whole, whole + 1)


@tensorflow_op("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    images: Value,
    transforms: Value,
    size: Value,
    fill: Value | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Value:
    """Each row of `transforms` is a 3 by 3 matrix, less its last 1, from output to input."""
    is_linear = choice(interpolation, {"NEAREST": False, "BILINEAR": True}, "interpolation")
    bounded = choice(fill_mode, _FILL_MODES, "fill_mode")
    images, transforms = ops.ensure_rank(images, 4), ops.ensure_shape(transforms, (None, 8))
    batch, height, width, channels = ops.shape_of(images)
    count, size = ops.size_of(transforms, 0), ops.cast(ops.ensure_shape(size, [2]), INT64)
    message = "there must be one transform, or one for each image"
    ops.check(ops.equal(count, 1) | ops.equal(count, batch), message=message)
    ops.check(size > 0, message="the size of the output must be positive")
    fill = ops.zero(images.dtype) if fill is None else ops.cast(ops.scalar(fill), images.dtype)

    down, across = (ops.cast(ops.arange(0, length, 1), FLOAT32) for length in size)
    terms = [transforms[:, i, None, None] for i in range(8)]
    x, y, depth = (
        a * across + b * down[:, None] + c for a, b, c in (terms[:3], terms[3:6], (*terms[6:], 1))
    )
    is_finite = ops.not_equal(depth, 0)
    depth = ops.select(is_finite, depth, 1)
    rows, columns = ops.cast(height, FLOAT32), ops.cast(width, FLOAT32)
    x, y = bounded(x / depth, columns), bounded(y / depth, rows)

    # One more pixel holds the fill.
    total = batch * height * width
    pixels = ops.pad(ops.reshape(images, [total, channels]), [[0, 1], [0, 0]], fill)
    first = (ops.arange(0, batch, 1) * (height * width))[:, None, None]

    def read(row: Value, column: Value) -> Value:
        is_inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns) & is_finite
        row, column = (ops.cast(ops.select(is_inside, at, 0), INT64) for at in (row, column))
        return ops.gather(
            pixels, ops.select(is_inside, first + row * width + column, total), wrap=False
        )

    if not is_linear:
        return read(_rounded(y), _rounded(x))

    def between(at: Value, sample: Callable[[Value], Value]) -> Value:
        low = ops.floor(at)
        high = low + 1
        return (high - at)[..., None] * sample(low) + (at - low)[..., None] * sample(high)

    blend = between(y, lambda row: between(x, lambda column: ops.cast(read(row, column), FLOAT32)))
    return ops.select(is_finite[..., None], ops.cast(blend, images.dtype), fill)
