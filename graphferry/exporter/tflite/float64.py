"""float64, which LiteRT only moves and casts: what float32 or its bits can do in its place."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphferry import ops
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT64
from graphferry.passes.patterns import Call, Match, Named, Rewriter, Rules, Sole, call_of, constant

TOP_BIT = np.iinfo(INT64).min
_INFINITY = np.float64(np.inf).view(INT64)

NARROWING = Rules()
_ROUNDED_ONCE = call_of(ops.add, ops.subtract, ops.multiply, ops.divide, ops.sqrt)


@NARROWING.on(
    Call(
        ops.cast,
        Sole(Named("wide", _ROUNDED_ONCE)).where(lambda y: y.dtype == FLOAT64),
        dtype=FLOAT32,
    )
)
def _in_float32(found: Match, rewriter: Rewriter) -> Value | None:
    """With over twice float32's digits, rounding to float64 first changes none of these results."""
    node = found["wide"].node
    operands = [_narrow(rewriter.new(x)) for x in node.inputs]
    return None if any(x is None for x in operands) else node.op(*operands)


@NARROWING.on(
    Call(
        ops.cast, Call(ops.pow, "base", Call(ops.cast, "count") | constant("count")), dtype=FLOAT32
    )
)
def _whole_power(found: Match, rewriter: Rewriter) -> Value | None:
    """Only the sign depends on the digits that a large exponent loses."""
    base, count = rewriter.new(found["base"]), rewriter.new(found["count"])
    if base.dtype != FLOAT64 or (x := _narrow(base)) is None:
        return None
    if (exponent := _narrow(count)) is not None:
        return ops.pow(x, exponent)
    if count.dtype.kind not in "iu":
        return None
    size = ops.pow(abs(x), ops.cast(count, FLOAT32))
    return ops.select((x < 0) & (ops.cast(count, INT64) % 2 > 0), -size, size)


_AUDIO: dict[Op, Callable[..., Value]] = {
    ops.spectrogram: ops.spectrogram_in,
    ops.mfcc: ops.mfcc_in,
}


@NARROWING.on(call_of(*_AUDIO).where(lambda y: y.dtype == FLOAT32))
def _audio_in_float32(found: Match, rewriter: Rewriter) -> Value:
    """float32 rounds far less than the 16 bits of recorded sound."""
    node = found["root"].node
    return _AUDIO[node.op](FLOAT32, *map(rewriter.new, node.inputs), **node.attrs)


def _narrow(x: Value) -> Value | None:
    """`x` as float32, if that is sure to lose nothing."""
    if x.is_constant:
        with np.errstate(over="ignore"):
            narrow = x.known.astype(FLOAT32)
        return ops.constant(narrow) if np.array_equal(narrow, x.known) else None
    cast = x.made_by(ops.cast)
    fits = cast and np.can_cast(cast.inputs[0].dtype, FLOAT32)
    return ops.cast(cast.inputs[0], FLOAT32) if cast and fits else None


def _key(x: Value) -> Value:
    """An int64 that sorts as `x` does: the bits of its size, with its sign."""
    bits = ops.bitcast(x, INT64)
    return ops.select(bits < 0, TOP_BIT - bits, bits)


def compared(op: Op, a: Value, b: Value) -> Value:
    first, second = _key(a), _key(b)
    are_numbers = ops.maximum(abs(first), abs(second)) <= _INFINITY
    holds = op(first, second)
    return holds | ~are_numbers if op is ops.not_equal else holds & are_numbers


def magnitude(x: Value) -> Value:
    return ops.bitcast(abs(_key(x)), FLOAT64)


def negated(x: Value) -> Value:
    return ops.bitcast(ops.bitcast(x, INT64) + TOP_BIT, FLOAT64)
