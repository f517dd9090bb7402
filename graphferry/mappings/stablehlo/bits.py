"""The ops that work on the bits of integers and floats."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import DType, bit_width, dtype_name, is_complex, real_dtype
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.site import Site


def _integer(kind: str, like: DType) -> DType:
    """The signed ("i") or unsigned ("u") integer that is as wide as `like`."""
    if bit_width(like) < 8:
        raise GraphFerryError(f"the bits of {dtype_name(like)} cannot be reached")
    return np.dtype(f"{kind}{like.itemsize}")


def shift_left(x: Value, count: Value) -> Value:
    return ops.left_shift(x, count)


def _shift_right(kind: str, x: Value, count: Value) -> Value:
    dtype = _integer(kind, x.dtype)
    return ops.cast(ops.right_shift(ops.cast(x, dtype), ops.cast(count, dtype)), x.dtype)


def shift_right_arithmetic(x: Value, count: Value) -> Value:
    return _shift_right("i", x, count)


def shift_right_logical(x: Value, count: Value) -> Value:
    return _shift_right("u", x, count)


def count_ones(x: Value) -> Value:
    return ops.cast(ops.population_count(ops.cast(x, _integer("u", x.dtype))), x.dtype)


def count_leading_zeros(x: Value) -> Value:
    """Set every bit below the highest one, and count those that are still clear."""
    for step in range(bit_width(x.dtype).bit_length() - 1):
        x = ops.bitwise_or(x, shift_right_logical(x, ops.constant(2**step, x.dtype)))
    return count_ones(ops.bitwise_not(x))


def high_product(a: Value, b: Value) -> Value:
    """The upper half of the full product, by long multiplication of half words."""
    unsigned = _integer("u", a.dtype)
    half, x, y = 4 * unsigned.itemsize, ops.cast(a, unsigned), ops.cast(b, unsigned)

    def halves(word: Value) -> tuple[Value, Value]:
        return ops.right_shift(word, half), ops.bitwise_and(word, 2**half - 1)

    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    carry, middle = halves(x_high * y_low + halves(x_low * y_low)[0])
    high = ops.cast(x_high * y_high + carry + halves(x_low * y_high + middle)[0], a.dtype)
    return high if a.dtype == unsigned else high - ops.select(a < 0, b, 0) - ops.select(b < 0, a, 0)


def total_order(x: Value) -> Value:
    """Integers that order as the floats do, with -0 below 0, and NaN at the end of its sign."""
    word = ops.bitcast(x, _integer("i", x.dtype))
    return ops.select(word < 0, ops.bitwise_xor(word, np.iinfo(word.dtype).max), word)


def next_after(x: Value, toward: Value) -> Value:
    word = ops.bitcast(x, _integer("i", x.dtype))
    one = ops.constant(1, word.dtype)
    step = ops.select(ops.equal(toward > x, x > 0), one, -one)
    least = ops.bitcast(one, x.dtype)
    y = ops.select(ops.equal(x, 0), ops.sign(toward) * least, ops.bitcast(word + step, x.dtype))
    y = ops.select(ops.equal(x, toward), toward, y)
    return ops.select(ops.is_nan(x) | ops.is_nan(toward), np.nan, y)


def reduce_precision(x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    """Round half to even. What the smaller exponent cannot hold becomes infinity or zero."""
    stored, y = ops.fraction_bits(x.dtype), x
    if exponent_bits < 1 or mantissa_bits < 0:
        raise GraphFerryError("a float needs an exponent bit, and cannot have negative bits")
    if (dropped := stored - mantissa_bits) > 0:
        word = ops.bitcast(x, _integer("i", x.dtype))
        is_odd = ops.bitwise_and(ops.right_shift(word, dropped), 1)
        word = ops.bitwise_and(word + is_odd + (2 ** (dropped - 1) - 1), -(2**dropped))
        y = ops.bitcast(word, x.dtype)
    if exponent_bits < bit_width(x.dtype) - 1 - stored:
        bias = 2 ** (exponent_bits - 1) - 1
        y = ops.select(abs(y) < 2.0 ** (1 - bias), y * 0, y)
        y = ops.select(abs(y) >= 2.0 ** (bias + 1), y * np.inf, y)
    return x if y is x else ops.select(ops.is_nan(x), x, y)


@stablehlo_op("stablehlo.bitcast_convert", limits="Not for types of fewer than 8 bits.")
def bitcast_convert(x: Value, *, site: Site) -> Value:
    dtype = site.result().dtype
    if dtype != x.dtype:
        for each in (dtype, x.dtype):
            _integer("u", real_dtype(each) if is_complex(each) else each)
    return ops.bitcast(x, dtype)
