"""TensorFlow 1's eight-bit ops, whose tensors travel with the floats of their two end levels.

The arithmetic keeps TensorFlow's precision and order throughout, since these decide the last level.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, as_dtype, highest, lowest
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.layout import padding_of, spatial
from graphferry.mappings.tensorflow.pooling import avg_pool, max_pool
from graphferry.mappings.tensorflow.quantization import dequantize
from graphferry.mappings.tensorflow.resampling import resize_linear, source_coordinates

Ints = Sequence[int]
Quantized = tuple[Value, Value, Value]
"""Levels, and the floats that the lowest and the highest possible level stand for."""

_UINT8 = as_dtype("uint8")
_UNSIGNED = "Eight-bit tensors must be quint8."


def _double(x: Value) -> Value:
    return ops.cast(x, FLOAT64)


def _round(x: Value) -> Value:
    return ops.rounded(x, "half_away")


def _require(dtype: DType, *given: DType) -> None:
    if wrong := [other for other in given if other != dtype]:
        raise GraphFerryError(f"q{wrong[0]} is not supported here, only q{dtype}")


class _Range(NamedTuple):
    """The floats from `low` to `high`, spread over all the levels of `dtype`."""

    dtype: DType
    low: Value
    high: Value

    @classmethod
    def of(cls, x: Value, low: Value, high: Value) -> _Range:
        return cls(x.dtype, ops.scalar(low), ops.scalar(high))

    @property
    def _count(self) -> float:
        return 2.0 ** (8 * self.dtype.itemsize)

    @property
    def _width(self) -> Value:
        """In float64, and wider by one step."""
        return _double(self.high - self.low) * (self._count / (self._count - 1))

    @property
    def _is_empty(self) -> Value:
        return ops.equal(self.low, self.high)

    def unclamped_level(self, x: Value | float) -> Value:
        """The int64 level of `x`, computed in float64."""
        density = ops.select(self._is_empty, 0, self._count / self._width)
        x = _double(x) if isinstance(x, Value) else x
        steps = _round(x * density) - _round(_double(self.low) * density)
        return ops.cast(steps, INT64) + int(lowest(self.dtype))

    def clamped(self, levels: Value) -> Value:
        bounds = int(lowest(self.dtype)), int(highest(self.dtype))
        return ops.cast(ops.clip(levels, *bounds), self.dtype)

    def level(self, x: Value | float) -> Value:
        return self.clamped(self.unclamped_level(x))

    def real(self, levels: Value) -> Value:
        """The float32 that `levels` stand for, computed in float64."""
        step = self._width / self._count
        short_step = ops.cast(step, FLOAT32)
        start = _double(_round(self.low / short_step) * short_step)
        y = start + (_double(levels) - float(lowest(self.dtype))) * step
        return ops.select(self._is_empty, self.low, ops.cast(y, FLOAT32))

    def single_level(self, x: Value) -> Value:
        """Like `level`, in float32, as the vectorised kernels compute it."""
        density = ops.cast((self._count - 1) / _double(self.high - self.low), FLOAT32)
        density, first = ops.select(self._is_empty, 0, density), float(lowest(self.dtype))
        levels = _round(x * density) - (_round(self.low * density) - first)
        last = min(float(highest(self.dtype)), 2.0**31 - 128)
        return ops.cast(ops.clip(levels, first, last), self.dtype)

    def single_real(self, levels: Value) -> Value:
        """Like `real`, in float32."""
        settings: dict[str, Any] = {"mode": "MIN_FIRST", "narrow_range": False, "axis": -1}
        return dequantize(levels, self.low, self.high, dtype=FLOAT32, **settings)

    def holding(self, levels: Value) -> Quantized:
        return levels, self.low, self.high


def _factors(a: Value, b: Value, ends: Sequence[Value]) -> tuple[Value, Value, _Range]:
    """The int32 zero points of two factors, and the range of their product."""
    _require(_UINT8, a.dtype, b.dtype)
    ranges = _Range.of(a, *ends[:2]), _Range.of(b, *ends[2:])
    a_zero, b_zero = (ops.cast(each.unclamped_level(0.0), INT32) for each in ranges)
    a_step, b_step = ((each.high - each.low) / 255 for each in ranges)
    reach = a_step * b_step * 2.0**31
    return a_zero, b_zero, _Range(INT32, -reach, reach)


@tensorflow_op("QuantizedConv2D", limits=_UNSIGNED)
def quantized_conv(
    x: Value, w: Value, *ends: Value, strides: Ints, padding: str, dilations: Ints
) -> Quantized:
    x_zero, w_zero, result = _factors(x, w, ends)
    steps = spatial(strides, "NHWC", "strides"), spatial(dilations, "NHWC", "dilations")
    x, w = ops.ensure_rank(x, 4), ops.ensure_rank(w, 4)
    return result.holding(ops.integer_conv(x, w, x_zero, w_zero, *steps, padding_of(padding)))


@tensorflow_op("QuantizedMatMul", ignores=["Tactivation"], limits=_UNSIGNED)
def quantized_matmul(
    a: Value, b: Value, *ends: Value, transpose_a: bool, transpose_b: bool
) -> Quantized:
    a_zero, b_zero, result = _factors(a, b, ends)
    a = ops.transpose(a, (1, 0) if transpose_a else (0, 1))
    b = ops.transpose(b, (1, 0) if transpose_b else (0, 1))
    return result.holding(ops.integer_matmul(a, b, a_zero, b_zero))


@tensorflow_op("QuantizedMul", limits=_UNSIGNED)
def quantized_multiply(a: Value, b: Value, *ends: Value) -> Quantized:
    a_zero, b_zero, result = _factors(a, b, ends)
    return result.holding((ops.cast(a, INT32) - a_zero) * (ops.cast(b, INT32) - b_zero))


def _sum_range(ends: Sequence[Value], spare_bits: int) -> _Range:
    reach = reduce(ops.maximum, (abs(ops.scalar(end)) for end in ends)) * 2.0**spare_bits
    return _Range(INT32, -reach, reach)


@tensorflow_op("QuantizedAdd", limits=_UNSIGNED)
def quantized_add(a: Value, b: Value, *ends: Value) -> Quantized:
    _require(_UINT8, a.dtype, b.dtype)
    result = _sum_range(ends, 14)

    def moved(x: Value, source: _Range, is_scalar: Value) -> Value:
        """A scalar is converted exactly, and a tensor by a whole number of levels per level."""
        first, second = (result.unclamped_level(source.real(ops.constant(n))) for n in (0, 1))
        return ops.cond(
            is_scalar,
            lambda: [result.level(source.real(x))],
            lambda: [result.clamped(first + ops.cast(x, INT64) * (second - first))],
        )[0]

    a_is_scalar, b_is_scalar = (ops.equal(ops.size_of(x), 1) for x in (a, b))
    a = moved(a, _Range.of(a, *ends[:2]), a_is_scalar)
    return result.holding(a + moved(b, _Range.of(b, *ends[2:]), b_is_scalar & ~a_is_scalar))


@tensorflow_op("QuantizedBiasAdd")
def quantized_bias_add(x: Value, bias: Value, *ends: Value) -> Quantized:
    result = _sum_range(ends, 17)
    x = result.single_level(_Range.of(x, *ends[:2]).single_real(x))
    bias = result.single_level(_Range.of(bias, *ends[2:]).single_real(bias))
    return result.holding(x + (bias + result.level(0.0)))


@tensorflow_op("QuantizedRelu")
def quantized_relu(x: Value, low: Value, high: Value) -> Quantized:
    own = _Range.of(x, low, high)
    return own.holding(ops.maximum(x, own.level(0.0)))


@tensorflow_op("QuantizedRelu6")
def quantized_relu6(x: Value, low: Value, high: Value) -> Quantized:
    own = _Range.of(x, low, high)
    return own.holding(ops.clip(x, own.level(0.0), own.level(6.0)))


@tensorflow_op("QuantizedMaxPool")
def quantized_max_pool(
    x: Value, low: Value, high: Value, *, ksize: Ints, strides: Ints, padding: str
) -> Quantized:
    y = max_pool(x, ksize=ksize, strides=strides, padding=padding, data_format="NHWC")
    return _Range.of(x, low, high).holding(y)


@tensorflow_op("QuantizedAvgPool", limits=_UNSIGNED)
def quantized_avg_pool(
    x: Value, low: Value, high: Value, *, ksize: Ints, strides: Ints, padding: str
) -> Quantized:
    _require(_UINT8, x.dtype)
    size = math.prod(ksize)
    wide = ops.cast(x, FLOAT32 if size <= 1024 else FLOAT64)
    means = avg_pool(wide, ksize=ksize, strides=strides, padding=padding, data_format="NHWC")
    # It rounds down. The margin keeps a whole mean whole, and is too small to lift any other.
    return _Range.of(x, low, high).holding(ops.cast(means + 0.5 / size, x.dtype))


@tensorflow_op("QuantizedReshape")
def quantized_reshape(x: Value, shape: Value, low: Value, high: Value) -> Quantized:
    return _Range.of(x, low, high).holding(ops.reshape(x, shape))


@tensorflow_op("QuantizedConcat")
def quantized_concat(
    axis: Value, parts: list[Value], lows: list[Value], highs: list[Value]
) -> Quantized:
    ranges = [*map(_Range.of, parts, lows, highs)]
    low = ops.minimum(reduce(ops.minimum, (each.low for each in ranges)), 0)
    high = reduce(ops.maximum, (each.high for each in ranges))
    if parts[0].dtype != _UINT8:
        high = ops.maximum(-low, abs(high))
        low = -high
    result = _Range(parts[0].dtype, low, high)

    def moved(x: Value, own: _Range) -> Value:
        is_same = ops.equal(own.low, result.low) & ops.equal(own.high, result.high)
        return ops.select(is_same, x, result.single_level(own.single_real(x)))

    return result.holding(ops.concat(*map(moved, parts, ranges), axis=axis.static("the axis")))


@tensorflow_op("RequantizationRange")
def used_range(x: Value, low: Value, high: Value) -> tuple[Value, Value]:
    own = _Range.of(x, low, high)
    return ops.minimum(own.real(ops.reduce_min(x)), 0), own.real(ops.reduce_max(x))


def _narrowed(x: Value, old: _Range, new: _Range) -> Quantized:
    """From 32 bits to 8, in fixed point with 16 bits of fraction."""
    _require(INT32, old.dtype)
    _require(_UINT8, new.dtype)
    one, width = 2**16, _double(new.high - new.low)

    def per_width(amount: Value | float) -> Value:
        return ops.select(ops.equal(width, 0), 0, amount / width)

    factor = ops.cast(per_width(255.0 * one * _double(old.high - old.low)), INT64)
    middle = (old.low + old.high) / 2 * ops.cast(per_width(255.0), FLOAT32) * float(one)
    start = _round(per_width(_double(new.low) * 255 * one))
    offset = ops.cast(middle, INT64) - ops.cast(start, INT64) + one // 2
    return new.holding(new.clamped((ops.cast(x, INT64) * factor // 2**32 + offset) // one))


@tensorflow_op("Requantize", limits=_UNSIGNED)
def requantize(x: Value, *ends: Value, out_type: DType) -> Quantized:
    low, high = map(ops.scalar, ends[2:])
    message = "the requested range must start at or below both zero and its end, but is"
    ops.check((low <= 0) & (low <= high), low, high, message=message)
    return _narrowed(x, _Range.of(x, *ends[:2]), _Range(out_type, low, high))


@tensorflow_op("QuantizeDownAndShrinkRange", limits=_UNSIGNED)
def shrink_range(x: Value, low: Value, high: Value, *, out_type: DType) -> Quantized:
    return _narrowed(x, _Range.of(x, low, high), _Range(out_type, *used_range(x, low, high)))


@tensorflow_op("QuantizedResizeBilinear")
def quantized_resize(
    x: Value, size: Value, low: Value, high: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Quantized:
    own = _Range.of(x, low, high)
    if x.dtype == FLOAT32:
        y = resize_linear(
            x, size, align_corners=align_corners, half_pixel_centers=half_pixel_centers
        )
        return own.holding(y)
    one = 2**7 if x.dtype.itemsize == 1 else 2**30
    coordinates = source_coordinates(align_corners, half_pixel_centers)
    size = ops.cast(ops.ensure_shape(size, (2,)), INT64)

    def neighbours(x: Value, axis: int) -> tuple[Value, Value, Value]:
        """For each new position, the element before it, the rise to the next, and its share."""
        length = ops.size_of(x, axis)
        positions = ops.resize_positions(length, size[axis - 1], coordinates)
        before, after = (
            ops.gather(x, ops.clip(ops.cast(whole(positions), INT64), 0, length - 1), axis)
            for whole in (ops.floor, ops.ceil)
        )
        share = ops.cast((positions - ops.floor(positions)) * float(one), INT64)
        return before, after - before, ops.expand_dims(share, range(1, 4 - axis))

    left, rise, share = neighbours(ops.cast(ops.ensure_rank(x, 4), INT64), 2)
    top, rise, share = neighbours(left * one + rise * share, 1)
    return own.holding(ops.cast((top + rise / one * share + one // 2) / one, x.dtype))


@tensorflow_op("QuantizedBatchNormWithGlobalNormalization", limits=_UNSIGNED)
def quantized_batch_norm(
    *inputs: Value, variance_epsilon: float, scale_after_normalization: bool
) -> Quantized:
    _require(_UINT8, inputs[0].dtype)
    x, mean, variance, offset, gain = (
        _Range.of(*inputs[at : at + 3]).real(inputs[at]) for at in range(0, 15, 3)
    )
    result = _Range(INT32, ops.constant(-(2.0**20), FLOAT32), ops.constant(2.0**20, FLOAT32))
    scale = 1 / ops.sqrt(variance + variance_epsilon)
    scale = scale * gain if scale_after_normalization else scale
    scaled = result.level(x) * result.level(scale) / result.level(1.0)
    return result.holding(scaled + result.level(-mean * scale + offset))


@tensorflow_op("QuantizedInstanceNorm", limits=_UNSIGNED)
def quantized_instance_norm(
    x: Value,
    low: Value,
    high: Value,
    *,
    output_range_given: bool,
    given_y_min: float,
    given_y_max: float,
    variance_epsilon: float,
    min_separation: float,
) -> Quantized:
    _require(_UINT8, x.dtype)
    ops.check(low < high, message="the range's minimum must be below its maximum")
    levels = ops.cast(ops.ensure_rank(x, 4), FLOAT32)
    centred = (high - low) / 255 * (levels - ops.reduce_mean(levels, (1, 2), keepdims=True))
    variance = ops.reduce_mean(ops.square(centred), (1, 2), keepdims=True)
    y = centred * ops.rsqrt(variance + variance_epsilon)
    if output_range_given:
        low, high = (ops.constant(end, FLOAT32) for end in (given_y_min, given_y_max))
    else:
        low, high = ops.reduce_min(y), ops.reduce_max(y)
    high = ops.select(high - low < min_separation, low + min_separation, high)
    result = _Range(x.dtype, low, high)
    return result.holding(result.single_level(y))
