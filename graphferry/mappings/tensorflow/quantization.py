"""TensorFlow's quantisation ops. A quantised tensor is held as the integers that store it."""

from __future__ import annotations

import math

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT32, DType, highest, is_narrow_float, lowest
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axis

_ROUNDINGS = {"HALF_TO_EVEN": "half_even", "HALF_UP": "half_up", "HALF_AWAY_FROM_ZERO": "half_away"}
_MIN_FIRST_LIMIT = "MIN_FIRST with an axis is refused, as in TensorFlow."


def _per_slice(bound: Value, x: Value, axis: int) -> Value:
    """One end of a range, shaped to broadcast against `x`. An `axis` of -1 means a single range."""
    if axis == -1:
        return ops.scalar(bound)
    later = x.ndim - 1 - normalize_axis(axis, x.ndim)
    return ops.reshape(bound, [ops.size_of(x, axis), *[1] * later])


@tensorflow_op("FakeQuantWithMinMaxArgs")
def fake_quant_args(
    x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Value:
    if not min < max:
        raise GraphFerryError(f"min={min} must be below max={max}")
    return ops.fake_quantize(x, min, max, num_bits, narrow_range, by_reciprocal=True)


@tensorflow_op("FakeQuantWithMinMaxVars", op=ops.fake_quantize)
def fake_quant(x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool) -> Value:
    low, high = (ops.ensure_rank(bound, 0) for bound in (low, high))
    return ops.fake_quantize(x, low, high, num_bits, narrow_range)


@tensorflow_op("FakeQuantWithMinMaxVarsPerChannel")
def fake_quant_per_channel(
    x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool
) -> Value:
    low, high = (ops.reshape(bound, [ops.size_of(x, -1)]) for bound in (low, high))
    return ops.fake_quantize(x, low, high, num_bits, narrow_range, by_reciprocal=True)


def _density(level: float, bound: Value) -> Value:
    """The levels per unit that put `level` at `bound`; the largest float if their signs differ."""
    import ml_dtypes

    return ops.select(level * bound > 0, level / bound, float(ml_dtypes.finfo(bound.dtype).max))


def _quantize_and_dequantize(source_op: str, clips_gradient: bool) -> None:
    @tensorflow_op(source_op, limits="half and bfloat16 are refused.")
    def mapping(
        x: Value,
        low: Value,
        high: Value,
        *,
        signed_input: bool,
        num_bits: int,
        range_given: bool,
        round_mode: str,
        narrow_range: bool,
        axis: int,
    ) -> Value:
        if is_narrow_float(x.dtype):
            raise GraphFerryError(f"{x.dtype} input is not supported")
        if range_given:
            low, high = _per_slice(low, x, axis), _per_slice(high, x, axis)
            ops.check(low <= high, message="the range's minimum is above its maximum")
        else:
            axes = None if axis == -1 else [other for other in range(x.ndim) if other != axis]
            seen = ops.stop_gradient(x)
            low, high = (end(seen, axes, axis != -1) for end in (ops.reduce_min, ops.reduce_max))
        first = float(narrow_range - 2 ** (num_bits - 1) if signed_input else 0)
        last = float(2 ** (num_bits - signed_input) - 1)
        from_low, from_high = _density(first, low), _density(last, high)
        low_decides = from_low < from_high
        step = ops.select(low_decides, low / first, high / last)
        bounds = (
            ops.select(low_decides, low, first * step) if range_given else -math.inf,
            ops.select(low_decides, last * step, high) if range_given else math.inf,
        )
        density, rounding = (
            ops.minimum(from_low, from_high),
            choice(round_mode, _ROUNDINGS, "round_mode"),
        )
        return ops.round_to_grid(x, *bounds, density, step, rounding, clips_gradient)


_quantize_and_dequantize("QuantizeAndDequantizeV2", clips_gradient=False)
_quantize_and_dequantize("QuantizeAndDequantizeV4", clips_gradient=True)


def _levels(dtype: DType) -> tuple[float, float]:
    return float(lowest(dtype)), float(highest(dtype))


def _checked_mode(mode: str, axis: int) -> str:
    if mode not in ("MIN_COMBINED", "SCALED") and (mode, axis) != ("MIN_FIRST", -1):
        raise GraphFerryError(f"mode={mode!r} is not supported with axis={axis}")
    return mode


@tensorflow_op("QuantizeV2", limits=_MIN_FIRST_LIMIT)
def quantize(
    x: Value,
    low: Value,
    high: Value,
    *,
    T: DType,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
) -> tuple[Value, Value, Value]:
    first, last = _levels(T)
    low, high = _per_slice(low, x, axis), _per_slice(high, x, axis)
    ops.check(~(high < low), message="the range's minimum is above its maximum")
    least_width = ops.maximum(ops.maximum(abs(low), abs(high)), 1) * ensure_minimum_range
    low = ops.minimum(low, 0)
    high = ops.maximum(ops.maximum(high, low + least_width), 0)
    density = ops.cast((last - first) / ops.cast(high - low, FLOAT64), FLOAT32)
    if _checked_mode(mode, axis) == "SCALED":
        first += narrow_range
        density = ops.minimum(_density(first, low), _density(last, high))
        low, high = first / density, last / density
        rounding = choice(round_mode, _ROUNDINGS, "round_mode")
        levels = ops.clip(x, low, high) * density
        # TensorFlow does not saturate 32 bits, where the last level rounds up and overflows.
        if T.itemsize < 4:
            levels = ops.quantize(levels, 1, ops.zero(T), rounding=rounding)
        else:
            levels = ops.rounded(levels, rounding)
    elif mode == "MIN_FIRST":
        density = ops.select(high > low, density, 0)
        offset = ops.rounded(low * density, "half_away") - first
        levels = ops.rounded(x * density, "half_away") - offset
        # Rounded down, where float32 cannot hold the last level.
        levels = ops.clip(levels, first, min(last, float(np.nextafter(np.float32(2**31), 0))))
    else:
        levels = (ops.clip(x, low, high) - low) * density
        levels = ops.rounded(levels + first, "half_away") if first else levels + 0.5
    shape = [] if axis == -1 else [-1]
    return ops.cast(levels, T), ops.reshape(low, shape), ops.reshape(high, shape)


@tensorflow_op("Dequantize", limits=_MIN_FIRST_LIMIT)
def dequantize(
    x: Value, low: Value, high: Value, *, mode: str, narrow_range: bool, axis: int, dtype: DType
) -> Value:
    first, last = _levels(x.dtype)
    low, high = _per_slice(low, x, axis), _per_slice(high, x, axis)
    step = (high - low) / (last - first)
    if _checked_mode(mode, axis) == "SCALED":
        step = ops.maximum(low / (first + narrow_range), high / last) if first else high / last
        y = ops.dequantize(x, step, ops.zero(x.dtype))
    elif mode == "MIN_FIRST":
        start = ops.select(ops.equal(low, high), low, ops.rounded(low / step, "half_away") * step)
        y = (start - first * step) + ops.dequantize(x, step, ops.zero(x.dtype))
    else:
        y = (ops.cast(x, FLOAT32) - first) * step + low
    return ops.cast(y, dtype)


@tensorflow_op("UniformQuantize")
def uniform_quantize(
    x: Value,
    scales: Value,
    zeros: Value,
    *,
    Tout: DType,
    quantization_axis: int,
    quantization_min_val: int,
    quantization_max_val: int,
) -> Value:
    ops.check(scales > 0, message="the scales must be positive")
    scales, zeros = (_per_slice(each, x, quantization_axis) for each in (scales, zeros))
    levels = ops.cast(ops.floor(x * (1 / scales) + 0.5), INT32) + zeros
    return ops.cast(ops.clip(levels, quantization_min_val, quantization_max_val), Tout)


@tensorflow_op("UniformDequantize", ignores=["quantization_min_val", "quantization_max_val"])
def uniform_dequantize(x: Value, scales: Value, zeros: Value, *, quantization_axis: int) -> Value:
    ops.check(scales > 0, message="the scales must be positive")
    scales, zeros = (_per_slice(each, x, quantization_axis) for each in (scales, zeros))
    return ops.cast(ops.cast(x, INT32) - zeros, scales.dtype) * scales


@tensorflow_op("QuantizeAndDequantizeV3", limits="num_bits must be constant.")
def round_trip_v3(
    x: Value,
    low: Value,
    high: Value,
    bits: Value,
    *,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
) -> Value:
    return tensorflow_op.mappings["QuantizeAndDequantizeV2"][-1].function(
        *(x, low, high),
        signed_input=signed_input,
        num_bits=bits.static("num_bits"),
        range_given=range_given,
        round_mode="HALF_TO_EVEN",
        narrow_range=narrow_range,
        axis=axis,
    )
