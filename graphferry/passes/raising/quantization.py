"""Finding quantisation and integer products in plain arithmetic, where that is exact.

Activations that are cast and scaled stay as they are: between `dequantize` and `quantize`, a runtime
computes in integers, and rounds in its own way.
"""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT32, DType, finite_range, is_integer
from graphferry.passes.patterns import Call, Match, Named, Pattern, Rewriter, Rules, constant

RULES = Rules()


def _is_byte(x: Value) -> bool:
    return is_integer(x.dtype) and x.dtype.itemsize == 1


def _known(name: str) -> Pattern:
    return Named(name).where(lambda x: x.known is not None)


def _as_levels(x: Value | None, dtype: DType) -> Value | None:
    """The known `x`, or 0 if it is absent, in `dtype`. `None` if that would change it."""
    numbers = np.zeros(()) if x is None else x.known.astype(np.float64)
    low, high = finite_range(dtype)
    fits = np.array_equal(numbers, np.clip(np.rint(numbers), low, high))
    return ops.constant(numbers.astype(dtype)) if fits else None


def _centered(name: str, dtype: DType) -> Pattern:
    """Bytes that are cast to `dtype`, less any zero point."""
    wide = Call(ops.cast, Named(name).where(_is_byte), dtype=dtype)
    return wide - _known(f"{name}_zero") | wide


_A, _B = _centered("a", INT32), _centered("b", INT32)


@RULES.on(_A @ _B | Call(ops.conv, _A, _B))
def _integer_product(found: Match, rewriter: Rewriter) -> Value | None:
    zeros = [_as_levels(found.get(f"{name}_zero"), found[name].dtype) for name in "ab"]
    if None in zeros:
        return None
    node = found["root"].node
    op = ops.integer_conv if node.op is ops.conv else ops.integer_matmul
    return op(rewriter.new(found["a"]), rewriter.new(found["b"]), *zeros, **node.attrs)


@RULES.on((_centered("w", FLOAT32) * _known("scale")).given(lambda found: found["w"].is_constant))
def _scaled_weights(found: Match, rewriter: Rewriter) -> Value | None:
    w, zero = found["w"], _as_levels(found.get("w_zero"), found["w"].dtype)
    if zero is None or found["root"].shape != w.shape:
        return None
    return ops.dequantize(w, rewriter.new(found["scale"]), zero)


_ROUNDED = Call(ops.rint, Named("real", Named("x") / constant("scale") | Named("x")))
_SHIFTED = _ROUNDED + constant("zero") | _ROUNDED
_LOW, _HIGH = constant("low"), constant("high")
_CLIPPED = (
    Call(ops.clip, _SHIFTED, _LOW, _HIGH)
    | Call(ops.maximum, Call(ops.minimum, _SHIFTED, _HIGH), _LOW)
    | Call(ops.minimum, Call(ops.maximum, _SHIFTED, _LOW), _HIGH)
)


@RULES.on(Call(ops.cast, _CLIPPED.where(lambda x: x.dtype == FLOAT32)).where(_is_byte))
def _rounded_to_bytes(found: Match, rewriter: Rewriter) -> Value | None:
    dtype = found["root"].dtype
    zero, low, high = (_as_levels(found.get(name), dtype) for name in ("zero", "low", "high"))
    if zero is None or low is None or high is None or low.ndim or high.ndim:
        return None
    if (low.known, high.known) == finite_range(dtype):
        return ops.quantize(rewriter.new(found["x"]), found.get("scale", 1), zero)
    if low.known > high.known:
        return None
    # Clipping to whole numbers gives the same before the rounding as after it.
    bounds = (end.known.astype(FLOAT32) - zero.known.astype(FLOAT32) for end in (low, high))
    return ops.quantize(ops.clip(rewriter.new(found["real"]), *bounds), 1, zero)
