"""Ops on the bits of numbers. TFLite has only exclusive or, and a right shift, up to 32 bits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import Site
from graphferry.exporter.tflite.target import elementwise, node, require_kernel, to_tflite
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32, INT64, DType, bit_width


@to_tflite(ops.bitcast)
def bitcast(x: Value, dtype: DType, *, site: Site) -> Value:
    require_kernel("BITCAST", dtype)
    return node("BITCAST", x, result=site.result)


def _by_words(function: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """`function` of int32, applied to each word of integers of any width."""
    convert = ops.bitcast if a.dtype.itemsize == 8 else ops.cast
    return convert(function(convert(a, INT32), convert(b, INT32)), a.dtype)


@to_tflite(ops.bitwise_xor)
def bitwise_xor(a: Value, b: Value) -> Value:
    if a.dtype.itemsize == 8:
        return _by_words(ops.bitwise_xor, a, b)
    return elementwise("BITWISE_XOR", a, b)


def _and(a: Value, b: Value) -> Value:
    """A sum exceeds the exclusive or by twice the shared bits. Halving first keeps the top one."""
    half_a, half_b = ops.right_shift(a, 1), ops.right_shift(b, 1)
    lowest = (a - 2 * half_a) * (b - 2 * half_b)
    return half_a + half_b - ops.bitwise_xor(half_a, half_b) + lowest


@to_tflite(ops.bitwise_and)
def bitwise_and(a: Value, b: Value) -> Value:
    return _by_words(_and, a, b)


@to_tflite(ops.bitwise_or)
def bitwise_or(a: Value, b: Value) -> Value:
    return _by_words(lambda a, b: ops.bitwise_xor(ops.bitwise_xor(a, b), _and(a, b)), a, b)


@to_tflite(ops.bitwise_not)
def bitwise_not(x: Value) -> Value:
    return ops.bitwise_xor(x, ~np.zeros((), x.dtype))


def _steps(count: Value) -> Value:
    """`count` as int64, where any that moves out every bit is the width."""
    width, count = bit_width(count.dtype), ops.cast(count, INT64)
    return ops.select(count < 0, width, ops.minimum(count, width))


def _power_of_two(exponent: Value) -> Value:
    """For int64 exponents up to 64, wrapping around."""
    powers = np.array([2**n % 2**64 for n in range(65)], np.uint64).view(INT64)
    return ops.gather(powers, exponent, wrap=False)


@to_tflite(ops.left_shift)
def left_shift(x: Value, count: Value) -> Value:
    return ops.cast(ops.cast(x, INT64) * _power_of_two(_steps(count)), x.dtype)


@to_tflite(ops.right_shift)
def right_shift(x: Value, count: Value) -> Value:
    steps, width = _steps(count), bit_width(x.dtype)
    if width < 64:
        shifted = elementwise("RIGHT_SHIFT", x, ops.cast(ops.minimum(steps, width - 1), x.dtype))
        return shifted if x.dtype.kind == "i" else ops.select(steps < width, shifted, 0)
    # In two divisions, since 2**63 is negative.
    bits, first = ops.cast(x, INT64), ops.minimum(steps, 32)
    shifted = bits // _power_of_two(first) // _power_of_two(steps - first)
    if x.dtype.kind == "i":
        return shifted
    return ops.cast(shifted + ops.select(bits < 0, _power_of_two(64 - steps), 0), x.dtype)
