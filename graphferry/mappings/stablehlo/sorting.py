"""Sorts by any comparator, and top-k."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, INT32, is_float
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import sizes_of
from graphferry.mappings.stablehlo.functions import ELEMENTWISE_ONLY, ScalarFunction, shaped_like
from graphferry.mappings.stablehlo.site import Region, Site
from graphferry.ops.rules import normalize_axis
from graphferry.passes.patterns import Call, Named

SORT_LIMITS = f"{ELEMENTWISE_ONLY} Unless it compares keys, memory grows with the length squared."

_NAN_LAST = Call(
    ops.boolean_and, Call(ops.is_nan, "b"), Call(ops.boolean_not, Call(ops.is_nan, "a"))
)
_LESS = Call(ops.less, "a", "b") | Call(ops.greater, "b", "a")
_PRECEDES = _LESS | Call(ops.boolean_or, _LESS, _NAN_LAST)
_BOTH_NAN = Call(ops.boolean_and, Call(ops.is_nan, "c"), Call(ops.is_nan, "d"))
_TIED = Call(ops.equal, "c", "d") | Call(ops.boolean_or, Call(ops.equal, "c", "d"), _BOTH_NAN)
_THEN_BY = Call(ops.boolean_or, _PRECEDES, Call(ops.boolean_and, _TIED, Named("rest")))


class _Key(NamedTuple):
    value: Value
    """In the comparator's graph, computed from its left arguments."""
    descending: bool


def _corresponds(a: Value, b: Value, pairs: Mapping[Value, Value], seen: set[Any]) -> bool:
    """Whether `b` is computed like `a`, with the value of `pairs` in place of each of its keys."""
    if (a, b) in seen:
        return True
    seen.add((a, b))
    if a.is_constant and b.is_constant:
        return bool(a.type == b.type and a.known.tobytes() == b.known.tobytes())
    if a.node is None or b.node is None:
        return pairs.get(a) is b
    if a.node.op is not b.node.op or a.node.attrs != b.node.attrs:
        return False
    inputs = zip(a.node.inputs, b.node.inputs, strict=True)
    return all(_corresponds(x, y, pairs, seen) for x, y in inputs)


def _keys(result: Value, arguments: Sequence[Value]) -> list[_Key] | None:
    """The keys that a comparator orders by, the most significant first, if that is all it does."""
    mirrored = dict(zip(arguments[::2], arguments[1::2], strict=True))
    if not (found := _THEN_BY.first(result) or _PRECEDES.first(result)):
        return None
    a, b = found["a"], found["b"]
    descending = not _corresponds(a, b, mirrored, set())
    if descending and not _corresponds(b, a, mirrored, set()):
        return None
    key = _Key(b if descending else a, descending)
    if "rest" not in found:
        return [key]
    same, tied = {x: x for x in arguments}, (found["c"], found["d"])
    if not any(
        _corresponds(a, c, same, set()) and _corresponds(b, d, same, set())
        for c, d in (tied, tied[::-1])
    ):
        return None
    rest = _keys(found["rest"], arguments)
    return rest and [key, *rest]


def _order(key: Value, axis: int, descending: bool) -> tuple[Value, ...]:
    key = ops.cast(key, INT32) if key.dtype == BOOL else key
    return ops.top_k(key, sizes_of(key)[axis], axis, descending)


def sorted_by(key: Value, xs: Sequence[Value], axis: int, descending: bool = False) -> list[Value]:
    """`xs`, in the order that sorts `key` stably, with NaN as the largest."""
    ordered, order = _order(key, axis, descending)
    is_key = [x is key and x.dtype != BOOL for x in xs]
    return [
        ordered if same else ops.gather_elements(x, order, axis)
        for x, same in zip(xs, is_key, strict=True)
    ]


def general_sort(xs: Sequence[Value], axis: int, comparator: Region) -> list[Value]:
    """The sort is always stable."""
    precedes = ScalarFunction(comparator, [x.dtype for x in xs for _ in range(2)])
    axis, xs = normalize_axis(axis, xs[0].ndim), list(xs)
    if not (keys := _keys(precedes.graph.outputs[0], precedes.arguments)):
        # Sort by the number of elements that must come before each.
        pairs = [ops.expand_dims(x, axis + side) for x in xs for side in (1, 0)]
        shape = ops.maximum(ops.shape_of(pairs[0]), ops.shape_of(pairs[1]))
        return sorted_by(
            ops.count_nonzero(ops.broadcast_to(precedes(*pairs)[0], shape), axis), xs, axis
        )
    for key in reversed(keys):
        (column,) = precedes.evaluate([key.value], [x for x in xs for _ in range(2)])
        xs = sorted_by(shaped_like(column, xs[0]), xs, axis, key.descending)
    return xs


@stablehlo_op("stablehlo.sort", ignores=["is_stable"], limits=SORT_LIMITS)
def sort(*xs: Value, dimension: int = -1, site: Site) -> list[Value]:
    return general_sort(xs, dimension, site.regions[0])


@stablehlo_op(
    "chlo.top_k",
    "@stablehlo.dynamic_top_k",
    ignores=["is_stable"],
    limits="NaN counts as the largest, whatever its sign.",
)
def top_k(x: Value, count: Value | None = None, *, k: int = 0, largest: bool = True) -> list[Value]:
    key = ops.cast(x, INT32) if x.dtype == BOOL else x
    if is_float(x.dtype):
        # XLA ranks -0 below 0, and has no subnormal numbers that could lie between them.
        key = ops.widened(x)
        key = ops.select(ops.equal(key, 0) & (1 / key < 0), -np.finfo(key.dtype).tiny / 2, key)
    places = ops.top_k(key, k if count is None else count, -1, largest)[1]
    return [ops.gather_elements(x, places, -1), ops.cast(places, INT32)]


@stablehlo_op(
    "@ApproxTopK",
    "@stablehlo.dynamic_approx_top_k",
    ignores=["recall_target", "is_fallback", "reduction_input_size_override", "aggregate_to_topk"],
    limits="The result is exact, as on a CPU.",
)
def approximate_top_k(
    *operands: Value, reduction_dim: int, top_k: Any = None, site: Site
) -> list[Value]:
    xs = operands[: len(operands) // 2]
    # Without aggregation, more than `top_k` candidates are kept.
    count = site.dims[reduction_dim] or (operands[-1] if len(operands) % 2 else top_k)
    if count is None:
        raise GraphFerryError("the number of results is missing")
    ordered = general_sort(xs, reduction_dim, site.regions[0])
    return [ops.slice_axis(x, reduction_dim, 0, count) for x in ordered]
