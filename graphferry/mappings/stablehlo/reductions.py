"""Reductions over axes, by any function. The usual ones become ordinary ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import BOOL, INT32, INT64, DType, highest, is_float, lowest
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import (
    Ints,
    other_axes,
    regrouped,
    sizes_of,
)
from graphferry.mappings.stablehlo.functions import ELEMENTWISE_ONLY, ScalarFunction, shaped_like
from graphferry.mappings.stablehlo.site import Region, Site
from graphferry.ops.rules import normalize_axes
from graphferry.passes.patterns import Call, Named, Pattern

MONOIDS: dict[Op | None, tuple[Op, Callable[[DType], Any]]] = {
    ops.add: (ops.reduce_sum, lambda dtype: 0),
    ops.multiply: (ops.reduce_prod, lambda dtype: 1),
    ops.maximum: (ops.reduce_max, lowest),
    ops.minimum: (ops.reduce_min, highest),
    ops.boolean_and: (ops.reduce_all, highest),
    ops.boolean_or: (ops.reduce_any, lowest),
}
"""For each function that has one: its reduction, and its identity."""
MOST_UNROLLED = 32
"""Up to this many elements are combined one by one, in XLA's order, and more of them as a tree."""


def identity_of(op: Op | None, dtype: DType) -> Value:
    return ops.constant(MONOIDS[op][1](dtype), dtype)


def _is_identity(initial: Value, op: Op | None) -> bool:
    return initial.known is not None and initial.setting() == identity_of(op, initial.dtype).known


def with_initial(op: Any, initial: Value, y: Value) -> Value:
    return y if _is_identity(initial, op) else op(initial, y)


def _best_pattern(better: Op) -> Pattern:
    """The index that JAX's argmax keeps, of the pairs (a, i) and (b, j): NaN wins, then the first."""
    a, b = (Call(ops.cast, name, dtype=INT32).where(_is_of_bool) | name for name in "ab")
    wins: Pattern = Call(better, a, b)
    wins = Named(
        "wins", Call(ops.boolean_or, wins, Call(ops.not_equal, "a", "a")) | wins.where(_is_exact)
    )
    is_first = Call(ops.boolean_and, Call(ops.equal, "a", "b"), Call(ops.less, "i", "j"))
    return Call(ops.select, Call(ops.boolean_or, wins, is_first), "i", "j")


def _is_of_bool(y: Value) -> bool:
    return y.node is not None and y.node.inputs[0].dtype == BOOL


def _is_exact(y: Value) -> bool:
    return y.node is not None and not is_float(y.node.inputs[0].dtype)


_BEST = [
    (_best_pattern(ops.greater), ops.argmax, ops.maximum),
    (_best_pattern(ops.less), ops.argmin, ops.minimum),
]


def _counts_along(x: Value, axis: int) -> bool:
    """Whether each element of `x` is its own position on `axis`."""
    if x.known is not None:
        lines = np.moveaxis(x.known, axis, -1)
        return bool((lines == np.arange(lines.shape[-1])).all())
    if (node := x.node) is None:
        return False
    if node.op is ops.arange:
        return bool(node.inputs[0].known == 0 and node.inputs[2].known == 1)
    if node.op is ops.expand_dims:
        kept = other_axes(x.ndim, normalize_axes(node.attrs["axes"], x.ndim))
        return axis in kept and _counts_along(node.inputs[0], kept.index(axis))
    if node.op is ops.broadcast_to or (node.op is ops.cast and x.dtype in (INT32, INT64)):
        size, inner = x.dims[axis], axis - (x.ndim - node.inputs[0].ndim)
        is_kept = inner >= 0 and node.inputs[0].dims[inner] == size
        return is_kept and _counts_along(node.inputs[0], inner)
    return False


def _arg_best(
    xs: Sequence[Value], initial: Sequence[Value], axes: Ints, combine: ScalarFunction
) -> list[Value] | None:
    if len(xs) != 2 or len(axes) != 1 or xs[0].dims[axes[0]] == 0 or initial[1].known != 0:
        return None
    arguments, (value, index) = (
        dict(zip("aibj", combine.arguments, strict=True)),
        combine.graph.outputs,
    )
    for pattern, arg_best, best in _BEST:
        for found in pattern.match(index, arguments):
            keeps_winner = any(Call(ops.select, "wins", "a", "b").match(value, found))
            if keeps_winner and _is_identity(initial[0], best) and _counts_along(xs[1], axes[0]):
                x = ops.cast(xs[0], INT32) if xs[0].dtype == BOOL else xs[0]
                peak = ops.cast(MONOIDS[best][0](x, axes), xs[0].dtype)
                return [peak, ops.cast(arg_best(_nan_as_best(x, axes, best), axes[0]), xs[1].dtype)]
    return None


def _nan_as_best(x: Value, axes: Ints, best: Op) -> Value:
    """Each row that holds NaN, as marks of its places. onnxruntime and LiteRT pass over NaN itself."""
    if not is_float(x.dtype):
        return x
    is_nan = ops.is_nan(x)
    marks = ops.cast(is_nan if best is ops.maximum else ~is_nan, x.dtype)
    return ops.select(ops.reduce_any(is_nan, axes, keepdims=True), marks, x)


def general_reduce(
    xs: Sequence[Value], initial: Sequence[Value], axes: Ints, combine: Region
) -> list[Value]:
    kept, axes = other_axes(xs[0].ndim, axes), sorted(axes)
    if isinstance(combine, ScalarFunction):
        if (op := combine.binary_op) in MONOIDS:
            is_single = all(xs[0].dims[axis] == 1 for axis in axes) and xs[0].dtype == BOOL
            y = ops.squeeze(xs[0], axes) if is_single else MONOIDS[op][0](xs[0], axes)
            return [with_initial(op, initial[0], y)]
        if found := _arg_best(xs, initial, axes, combine):
            return found
    rows = [regrouped(x, [axes, *([axis] for axis in kept)]) for x in xs]
    if (count := rows[0].dims[0]) and count <= MOST_UNROLLED:
        return folded(initial, [[x[at] for x in rows] for at in range(count)], combine)
    widths = [[1, 0], *[[0, 0]] * len(kept)]
    rows = [ops.pad(x, widths, first) for x, first in zip(rows, initial, strict=True)]

    def halve(*rows: Value) -> list[Value]:
        """Combine neighbours, which XLA allows since the function must be associative."""
        end = sizes_of(rows[0])[0] // 2 * 2
        lefts, rights = [x[0:end:2] for x in rows], [x[1:end:2] for x in rows]
        pairs = zip(combine(*lefts, *rights), rows, strict=True)
        return [ops.concat(shaped_like(y, lefts[0]), x[end:]) for y, x in pairs]

    if count is None:
        rows = list(ops.while_loop(lambda *rows: ops.size_of(rows[0], 0) > 1, halve, rows))
    while (rows[0].dims[0] or 0) > 1:
        rows = halve(*rows)
    return [x[0] for x in rows]


def folded(
    initial: Sequence[Value], items: Sequence[Sequence[Value]], combine: Region
) -> list[Value]:
    for item in items:
        initial = combine(*initial, *item)
    return [shaped_like(total, items[0][0]) for total in initial]


def reduction_operands(
    operands: Sequence[Value], region: Region, site: Site
) -> tuple[Any, Any, ScalarFunction]:
    """The tensors and the initial values, in the dtypes of the results, and the function."""
    count = len(operands) // 2
    dtypes = [site.result(position).dtype for position in range(count)] * 2
    operands = list(map(ops.cast, operands, dtypes))
    return operands[:count], operands[count:], ScalarFunction(region, dtypes)


@stablehlo_op("stablehlo.reduce", limits=ELEMENTWISE_ONLY)
def reduce(*operands: Value, dimensions: Ints, site: Site) -> list[Value]:
    xs, initial, combine = reduction_operands(operands, site.regions[0], site)
    return general_reduce(xs, initial, dimensions, combine)


@stablehlo_op("stablehlo.map", ignores=["dimensions"], limits=ELEMENTWISE_ONLY)
def map_elements(*xs: Value, site: Site) -> Value:
    return shaped_like(ScalarFunction(site.regions[0], [x.dtype for x in xs])(*xs)[0], xs[0])
