"""StableHLO's and CHLO's elementwise ops. Where the specification leaves a result open, it is XLA's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import (
    BOOL,
    INT32,
    DType,
    bit_width,
    finite_range,
    is_complex,
    is_float,
    is_integer,
)
from graphferry.graph.types import static_size
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo import bits
from graphferry.mappings.stablehlo.site import Site
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axes
from graphferry.passes.patterns import Call, Named, Pattern, number_of

_RENAMES = {
    "stablehlo.abs": ops.abs,
    "stablehlo.atan2": ops.atan2,
    "stablehlo.ceil": ops.ceil,
    "stablehlo.complex": ops.complex_from_parts,
    "stablehlo.cosine": ops.cos,
    "stablehlo.exponential": ops.exp,
    "stablehlo.exponential_minus_one": ops.expm1,
    "stablehlo.floor": ops.floor,
    "stablehlo.is_finite": ops.is_finite,
    "stablehlo.log": ops.log,
    "stablehlo.log_plus_one": ops.log1p,
    "stablehlo.logistic": ops.sigmoid,
    "stablehlo.negate": ops.neg,
    "stablehlo.round_nearest_even": ops.rint,
    "stablehlo.rsqrt": ops.rsqrt,
    "stablehlo.sine": ops.sin,
    "stablehlo.sqrt": ops.sqrt,
    "stablehlo.tan": ops.tan,
    "stablehlo.tanh": ops.tanh,
    "chlo.acos": ops.acos,
    "chlo.acosh": ops.acosh,
    "chlo.asin": ops.asin,
    "chlo.asinh": ops.asinh,
    "chlo.atan": ops.atan,
    "chlo.atanh": ops.atanh,
    "chlo.bessel_i1e": ops.bessel_i1e,
    "chlo.conj": ops.conj,
    "chlo.cosh": ops.cosh,
    "chlo.digamma": ops.digamma,
    "chlo.erf": ops.erf,
    "chlo.erf_inv": ops.erfinv,
    "chlo.erfc": ops.erfc,
    "chlo.is_inf": ops.is_inf,
    "chlo.lgamma": ops.lgamma,
    "chlo.polygamma": ops.polygamma,
    "chlo.sinh": ops.sinh,
    "chlo.square": ops.square,
    "chlo.tan": ops.tan,
    "chlo.zeta": ops.zeta,
}
ELEMENTWISE = set(_RENAMES)
"""The ops whose mappings broadcast their operands."""
stablehlo_op.renames(_RENAMES, ignores=["result_accuracy"])


def _maps(*names: str) -> Callable[[Any], Any]:
    ELEMENTWISE.update(names)
    return stablehlo_op(*names, ignores=["result_accuracy"])


def _by_kind(on_bools: Op, on_numbers: Op, /, *operands: Value) -> Value:
    return (on_bools if operands[0].dtype == BOOL else on_numbers)(*operands)


for _name, _pair in {
    "stablehlo.add": (ops.boolean_or, ops.add),
    "stablehlo.multiply": (ops.boolean_and, ops.multiply),
    "stablehlo.and": (ops.boolean_and, ops.bitwise_and),
    "stablehlo.or": (ops.boolean_or, ops.bitwise_or),
    "stablehlo.xor": (ops.boolean_xor, ops.bitwise_xor),
    "stablehlo.not": (ops.boolean_not, ops.bitwise_not),
}.items():
    _maps(_name)(partial(_by_kind, *_pair))

for _name, _function in {
    "stablehlo.shift_left": bits.shift_left,
    "stablehlo.shift_right_arithmetic": bits.shift_right_arithmetic,
    "stablehlo.shift_right_logical": bits.shift_right_logical,
    "stablehlo.popcnt": bits.count_ones,
    "stablehlo.count_leading_zeros": bits.count_leading_zeros,
    "stablehlo.reduce_precision": bits.reduce_precision,
    "chlo.next_after": bits.next_after,
    "chlo.mulhi": bits.high_product,
}.items():
    _maps(_name)(_function)


def _literal(x: Value) -> float:
    """The value of a scalar that the module spells out. Else NaN, which equals nothing."""
    return number_of(x) if x.is_constant and not x.is_weight else np.nan


@_maps("stablehlo.select")
def select(condition: Value, a: Value, b: Value) -> Value:
    if _literal(condition) in (0, 1):
        return a if _literal(condition) else b
    return ops.select(condition, a, b)


@_maps("stablehlo.subtract")
def subtract(a: Value, b: Value) -> Value:
    """Flax takes a mean of zero from the input of an RMS normalisation."""
    return a if _literal(b) == 0 and not np.signbit(_literal(b)) else a - b


def _are_computed_floats(a: Value, b: Value) -> bool:
    """Of two such operands, TensorFlow's CPU compiler keeps the first whenever either is NaN."""
    return is_float(a.dtype) and a.known is None and b.known is None


@_maps("stablehlo.maximum")
def maximum(a: Value, b: Value) -> Value:
    if is_complex(a.dtype):
        return ops.select(compare(a, b, comparison_direction="GE"), a, b)
    for x, bound in ((a, b), (b, a)) if is_float(a.dtype) else ():
        if _literal(bound) in (0, -np.inf):
            return x if _literal(bound) else ops.relu(x)
    return (
        ops.select(a < b, b, a)
        if _are_computed_floats(a, b)
        else _by_kind(ops.boolean_or, ops.maximum, a, b)
    )


@_maps("stablehlo.minimum")
def minimum(a: Value, b: Value) -> Value:
    if is_complex(a.dtype):
        return ops.select(compare(a, b, comparison_direction="LE"), a, b)
    for x, bound in ((a, b), (b, a)):
        if _literal(bound) == 6 and (rectified := x.made_by(ops.relu)):
            return ops.relu6(rectified.inputs[0])
    return (
        ops.select(b < a, b, a)
        if _are_computed_floats(a, b)
        else _by_kind(ops.boolean_and, ops.minimum, a, b)
    )


@_maps("stablehlo.clamp")
def clamp(low: Value, x: Value, high: Value) -> Value:
    if x.dtype == BOOL or is_complex(x.dtype) or _are_computed_floats(x, high):
        return minimum(maximum(low, x), high)
    return ops.clip(x, low, high)


def _is_safe_divisor(b: Value) -> bool:
    return not is_integer(b.dtype) or (b.known is not None and bool((b.known > 0).all()))


def _safe_divisor(a: Value, b: Value) -> Value:
    """1 in place of a zero, and of the -1 that would make the least integer overflow."""
    least, is_unsafe = finite_range(a.dtype)[0], ops.equal(b, 0)
    if least:
        is_unsafe |= ops.equal(a, least) & ops.equal(b, -1)
    return ops.select(is_unsafe, 1, b)


@_maps("stablehlo.divide")
def divide(a: Value, b: Value) -> Value:
    """An integer divided by zero has every bit set."""
    if is_float(a.dtype) and (mean := _mean(a, _literal(b))) is not None:
        return mean
    if _is_safe_divisor(b):
        return a / b
    return ops.select(ops.equal(b, 0), ops.bitwise_not(ops.zero(a.dtype)), a / _safe_divisor(a, b))


def _mean(total: Value, count: float) -> Value | None:
    """The mean or the average pool, if `total` holds sums of `count` elements."""
    if node := total.made_by(ops.reduce_sum):
        x = node.inputs[0]
        sizes = (
            [x.dims[axis] for axis in normalize_axes(node.attrs["axes"], x.ndim)]
            if x.rank
            else [None]
        )
        return ops.reduce_mean(x, **node.attrs) if static_size(sizes) == count else None
    if not (node := total.made_by(ops.conv)):
        return None
    (x, ones), geometry = node.inputs, dict(node.attrs)
    if not ones.is_constant or ones.is_weight or ones.dims[-2:] != (1, geometry.pop("groups")):
        return None
    window = ones.known.shape[:-2]
    if count != np.prod(window) or not (ones.known == 1).all():
        return None
    return ops.avg_pool(x, window, count_include_pad=True, **geometry)


@_maps("stablehlo.remainder")
def remainder(a: Value, b: Value) -> Value:
    """An integer divided by zero remains whole."""
    if _is_safe_divisor(b):
        return ops.truncate_mod(a, b)
    return ops.select(ops.equal(b, 0), a, ops.truncate_mod(a, _safe_divisor(a, b)))


@_maps("stablehlo.power")
def power(a: Value, b: Value) -> Value:
    """A negative power of an integer is truncated, so it is 0 unless that is 1 or -1."""
    if not is_integer(a.dtype) or not finite_range(a.dtype)[0]:
        return a**b
    is_lost = (b < 0) & ops.not_equal(abs(a), 1)
    return ops.select(is_lost, 0, a ** ops.select(b < 0, b % 2, b))


@_maps("stablehlo.real")
def real(x: Value) -> Value:
    return ops.real(x) if is_complex(x.dtype) else x


@_maps("stablehlo.imag")
def imag(x: Value) -> Value:
    return ops.imag(x) if is_complex(x.dtype) else ops.zeros_like(x)


@_maps("stablehlo.sign")
def sign(x: Value) -> Value:
    return ops.select(ops.equal(x, 0), x, ops.sign(x)) if is_float(x.dtype) else ops.sign(x)


@_maps("stablehlo.cbrt")
def cube_root(x: Value) -> Value:
    wide = ops.widened(x)
    return ops.cast(ops.sign(wide) * abs(wide) ** (1 / 3), x.dtype)


@_maps("stablehlo.round_nearest_afz")
def round_away_from_zero(x: Value) -> Value:
    down = ops.floor(abs(x))
    return sign(x) * ops.select(abs(x) - down >= 0.5, down + 1, down)


@_maps("chlo.is_pos_inf")
def is_positive_infinity(x: Value) -> Value:
    return ops.equal(x, np.inf)


@_maps("chlo.is_neg_inf")
def is_negative_infinity(x: Value) -> Value:
    return ops.equal(x, -np.inf)


def converted(x: Value, dtype: DType) -> Value:
    """A float that an integer cannot hold saturates, and NaN becomes 0."""
    if is_complex(x.dtype) and not is_complex(dtype):
        x = ops.real(x)
    if not (is_float(x.dtype) and is_integer(dtype)):
        return ops.cast(x, dtype)
    x, (least, greatest) = ops.widened(x), finite_range(dtype)
    # The greatest integer may round up as a float, so it is put in after the cast.
    is_above = x >= float(greatest + 1)
    inside = ops.maximum(ops.select(is_above | ops.is_nan(x), 0, x), float(least))
    wide = ops.cast(inside, INT32 if bit_width(dtype) < 32 else dtype)
    return ops.cast(ops.select(is_above, ops.constant(greatest, wide.dtype), wide), dtype)


@_maps("stablehlo.convert", "stablehlo.uniform_quantize", "stablehlo.uniform_dequantize")
def convert(x: Value, *, site: Site) -> Value:
    """A mapping sees a quantised tensor as the numbers that it stands for."""
    return converted(x, site.result().dtype)


def _is_nan(name: str) -> Pattern:
    return Call(ops.not_equal, name, name) | Call(ops.is_nan, name)


_POSITIVE_NAN = Named("nan").where(
    lambda x: x.is_constant and np.isnan(x.known).all() and not np.signbit(x.known).any()
)
_POSITIVE_ZERO = Named("zero").where(lambda x: number_of(x) == 0 and not np.signbit(x.known))
_CANONICAL = Call(
    ops.select,
    _is_nan("x"),
    _POSITIVE_NAN,
    Call(ops.select, Call(ops.equal, "x", 0), _POSITIVE_ZERO, "x"),
)
"""How JAX gives a float one zero and one NaN, before it sorts or searches in the total order."""
_COMPARISONS = {
    "EQ": ops.equal,
    "NE": ops.not_equal,
    "LT": ops.less,
    "LE": ops.less_equal,
    "GT": ops.greater,
    "GE": ops.greater_equal,
}


def _with_nan_last(a: Value, b: Value, direction: str) -> Value:
    if direction in ("EQ", "NE"):
        is_equal = ops.equal(a, b) | (ops.is_nan(a) & ops.is_nan(b))
        return is_equal if direction == "EQ" else ~is_equal
    a, b = (a, b) if direction in ("LT", "GE") else (b, a)
    precedes = (a < b) | (ops.is_nan(b) & ~ops.is_nan(a))
    return precedes if direction in ("LT", "GT") else ~precedes


@_maps("stablehlo.compare")
def compare(a: Value, b: Value, *, comparison_direction: str, compare_type: str = "") -> Value:
    op = choice(comparison_direction, _COMPARISONS, "comparison_direction")
    if compare_type == "TOTALORDER" and is_float(a.dtype):
        first, second = _CANONICAL.first(a), _CANONICAL.first(b)
        if first and second:
            return _with_nan_last(first["x"], second["x"], comparison_direction)
        return op(bits.total_order(a), bits.total_order(b))
    if op in (ops.equal, ops.not_equal):
        return op(a, b)
    if is_complex(a.dtype):
        is_tied = ops.equal(ops.real(a), ops.real(b))
        return ops.select(is_tied, op(ops.imag(a), ops.imag(b)), op(ops.real(a), ops.real(b)))
    return op(ops.cast(a, INT32), ops.cast(b, INT32)) if a.dtype == BOOL else op(a, b)


def _broadcasting(
    name: str, /, *operands: Value, broadcast_dimensions: Any = None, **attrs: Any
) -> Any:
    """A CHLO op that broadcasts, by NumPy's rules unless it places the axes of the lower rank."""
    if broadcast_dimensions is not None:
        rank = max(x.ndim for x in operands)
        added = [axis for axis in range(rank) if axis not in np.ravel(broadcast_dimensions)]
        operands = tuple(x if x.ndim == rank else ops.expand_dims(x, added) for x in operands)
    y = stablehlo_op.mappings[name][-1].apply(operands, attrs)
    # A mapping may return one of its operands, which is then too small.
    return reduce(ops.broadcast_to, map(ops.shape_of, operands), y) if y in operands else y


_PLAIN = "add and atan2 compare complex divide maximum minimum multiply or power remainder select"
for _name in (
    *_PLAIN.split(),
    "subtract",
    "xor",
    "shift_left",
    "shift_right_arithmetic",
    "shift_right_logical",
):
    stablehlo_op(f"chlo.broadcast_{_name}")(partial(_broadcasting, f"stablehlo.{_name}"))
for _name in ("next_after", "polygamma", "zeta"):
    stablehlo_op(f"chlo.broadcast_{_name}")(partial(_broadcasting, f"chlo.{_name}"))
