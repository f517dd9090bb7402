"""Ops that rank, search and reorder elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType, Value, composite, primitive
from graphferry.graph.dtypes import INT64, STRING, Array, is_float
from graphferry.graph.traits import EXACT, Within
from graphferry.graph.types import merge_shapes
from graphferry.ops.rules import DISCRETE, floats, ints, normalize_axis, require, sample


def _top_k_types(x: Value, k: Value, axis: int, largest: bool) -> tuple[TensorType, TensorType]:
    require(x, "if")
    require(k, "i")
    sizes = None if x.shape is None else list(x.shape)
    if sizes is not None:
        sizes[normalize_axis(axis, len(sizes))] = None if k.known is None else k.known.item()
    return TensorType(x.dtype, sizes), TensorType(INT64, sizes)


def _top_k_grad(g: Any, y: Any, x: Value, k: Value, axis: int, largest: bool) -> Any:
    return ops.copied_grad(g[0], x, lambda at: ops.gather_elements(at, y[1], axis)), None


def _stable_order(x: Array, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, kind="stable")
    # Negating would overflow integers, and reversing only the result would reverse ties.
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def _best(x: Array, k: int, largest: bool) -> Array:
    """The positions of the best `k` of the last axis, best first."""
    length = x.shape[-1]
    if not 0 < 8 * k < length or np.isnan(x).any():
        return _stable_order(x, largest)[..., :k]
    # Finding the few that qualify is much faster than sorting them all.
    place = length - k if largest else k - 1
    cutoff = np.partition(x, place)[..., place, None]
    better, tied = x > cutoff if largest else x < cutoff, x == cutoff
    chosen = better | (tied & (tied.cumsum(-1) <= k - better.sum(-1, keepdims=True)))
    positions = np.flatnonzero(chosen).reshape(*x.shape[:-1], k) % length
    order = _stable_order(np.take_along_axis(x, positions, -1), largest)
    return np.take_along_axis(positions, order, -1)


@primitive(
    "top_k",
    types=_top_k_types,
    grad=_top_k_grad,
    samples=lambda: [
        sample(floats(2, 20), 2),
        sample(floats(4, 3), 3, axis=0, largest=False),
        sample(ints(3), 0),
    ],
    widens=True,
    along="axis",
    accuracy=EXACT,
)
def top_k(x: Array, k: Array, /, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest or smallest elements along `axis`, best first, and their indices.

    Of equal elements, the earlier comes first. NaN counts as larger than any number.
    """
    axis = normalize_axis(axis, x.ndim)
    if not 0 <= k.item() <= x.shape[axis]:
        raise GraphFerryError(f"cannot take the top {k.item()} of {x.shape[axis]} elements")
    indices = np.moveaxis(_best(np.moveaxis(x, axis, -1), k.item(), largest), -1, axis)
    return np.take_along_axis(x, indices, axis), indices.astype(INT64, copy=False)


def argsort(x: Value, axis: int = -1) -> Value:
    """The indices that put `x` in ascending order, with ties left as they are."""
    return top_k(x, ops.size_of(x, axis), axis, largest=False)[1]


def _unique_types(x: Value, axis: int, ascending: bool) -> tuple[TensorType, ...]:
    require(x, "bifs")
    sizes, length = None if x.shape is None else list(x.shape), None
    if sizes is not None:
        axis = normalize_axis(axis, len(sizes))
        length, sizes[axis] = sizes[axis], None
    each = TensorType(INT64, [None])
    return TensorType(x.dtype, sizes), each, TensorType(INT64, [length]), each


def _unique_grad(g: Any, y: Any, x: Value, axis: int, ascending: bool) -> Value:
    return ops.copied_grad(g[0], x, lambda at: ops.gather(at, y[1], axis))


@primitive(
    "unique",
    types=_unique_types,
    grad=_unique_grad,
    samples=lambda: [
        sample(floats(5)),
        sample(ints(2, 9, low=0, high=2), axis=1, ascending=True),
        sample(floats(0, 2)),
    ],
    widens=True,
    accuracy=EXACT,
)
def unique(x: Array, /, axis: int = 0, ascending: bool = False) -> tuple[Array, ...]:
    """The distinct slices along `axis`, in order of appearance unless `ascending`.

    Also gives where each first appears, which of them each slice of `x` is, and their counts.
    NaN differs from everything, itself included.
    """
    slices = np.moveaxis(x, normalize_axis(axis, x.ndim), 0)
    rows = slices.reshape(len(slices), slices[:1].size)
    order = np.lexsort(rows.T[::-1]) if rows.size else np.arange(len(rows))
    rows = rows[order]
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (rows[1:] != rows[:-1]).any(1)
    first, inverse = order[is_new], np.empty(len(rows), INT64)
    inverse[order] = is_new.cumsum() - 1
    if not ascending:
        first, inverse = np.sort(first), first.argsort().argsort()[inverse]
    return x.take(first, axis), *(a.astype(INT64) for a in (first, inverse, np.bincount(inverse)))


def is_in(x: Value, members: Value) -> Value:
    """Whether each element of `x` equals any element of `members`."""
    count = ops.size_of(members)
    _, first, inverse, _ = unique(ops.concat(ops.flatten(members), ops.flatten(x)))
    return ops.reshape(ops.gather(first, inverse[count:]) < count, ops.shape_of(x))


def _search_types(rows: Value, values: Value, right: bool) -> TensorType:
    require(rows, "ifs")
    return TensorType(INT64, values.shape)


@primitive(
    "searchsorted",
    types=_search_types,
    grad=DISCRETE,
    samples=lambda: [
        sample(np.sort(floats(4)), floats(2, 3)),
        sample(np.sort(ints(2, 4)), ints(2, 3), right=True),
    ],
    same="all",
    widens=True,
    domain={0: Within(being=["sorted"])},
)
def searchsorted(rows: Array, values: Array, /, right: bool = False) -> Array:
    """How many elements of an ascending row are below each value, or with `right` not above it.

    The row is the last axis of `rows`; its other axes pair up with the first ones of `values`.
    NaN counts as larger than any number.
    """
    batch = rows.shape[:-1]
    merge_shapes(batch, values.shape[: len(batch)])
    places = np.empty(values.shape, INT64)
    for row in np.ndindex(batch):
        places[row] = rows[row].searchsorted(values[row], "right" if right else "left")
    return places


@searchsorted.define_decomposition
def _binary_search(rows: Value, values: Value, right: bool) -> Value:
    """A binary search for all values at once."""
    if rows.dtype == STRING:
        # Only `unique` orders strings, so each is replaced by its rank among them all.
        ranks = ops.unique(ops.concat(ops.flatten(rows), ops.flatten(values)), ascending=True)[2]
        rows, values = (
            ops.ensure_shape(ops.reshape(part, ops.shape_of(x)), x.shape)
            for x, part in (
                (rows, ranks[: ops.size_of(rows)]),
                (values, ranks[ops.size_of(rows) :]),
            )
        )
    length, batch_dims = ops.size_of(rows, -1), rows.ndim - 1

    def precedes(a: Value, b: Value) -> Value:
        return (a < b) | (ops.is_nan(b) & ~ops.is_nan(a)) if is_float(a.dtype) else a < b

    def step(low: Value, span: Value) -> list[Value]:
        half = span / 2
        item = ops.gather(rows, low + (span - half - 1), batch_dims, batch_dims)
        is_passed = ~precedes(values, item) if right else precedes(item, values)
        return [ops.select(is_passed, low + (span - half), low), half]

    start = ops.full_like(values, 0, INT64)
    return ops.while_loop(lambda low, span: span > 0, step, [start, length])[0]


@composite(
    "find_sorted",
    grad=DISCRETE,
    samples=lambda: [
        sample(np.sort(ints(6)), ints(2, 3)),
        sample(ints(0), ints(3)),
        sample(np.array([b"", b"a", b"a", b"b"], STRING), np.array([b"c", b"a", b""], STRING)),
    ],
    same="all",
    domain={0: Within(being=["sorted"])},
)
def find_sorted(keys: Value, queries: Value, /) -> Value:
    """Where each query last occurs in a vector of ascending keys, or -1. NaN matches NaN."""
    places = searchsorted(keys, queries, right=True) - 1
    # The place -1 reads one more element, since there may be no keys.
    nearest = ops.gather(ops.pad(keys, [[0, 1]], ops.zero(keys.dtype)), places)
    is_found = ops.equal(nearest, queries)
    if is_float(keys.dtype):
        is_found = is_found | (ops.is_nan(nearest) & ops.is_nan(queries))
    return ops.select(is_found, places, -1)


def invert_permutation(permutation: Value) -> Value:
    """The position of each of 0, 1, 2... in `permutation`, or -1 if it is absent."""
    positions = ops.arange(0, ops.size_of(permutation), 1)
    absent = ops.full_like(positions, -1)
    return ops.scatter_nd(absent, ops.expand_dims(permutation, -1), positions, wrap=False)


def roll(x: Value, shift: Any, axis: int) -> Value:
    """Move elements `shift` places up `axis`; those that fall off the end come in at the start."""
    cut = -shift % ops.maximum(ops.size_of(x, axis), 1)
    parts = ops.slice_axis(x, axis, cut), ops.slice_axis(x, axis, 0, cut)
    return ops.ensure_shape(ops.concat(*parts, axis=axis), x.shape)


@composite(
    "reverse_sequence", samples=lambda: [sample(floats(3, 2, 2), [3, 1], axis=0, batch_axis=2)]
)
def reverse_sequence(x: Value, lengths: Value, /, axis: int = 1, batch_axis: int = 0) -> Value:
    """Reverse the first `lengths[i]` steps along `axis` of item `i` along `batch_axis`."""
    axis, batch_axis = normalize_axis(axis, x.ndim), normalize_axis(batch_axis, x.ndim)
    if axis == batch_axis:
        raise GraphFerryError("the sequence axis and the batch axis must differ")
    lengths, count = ops.expand_dims(ops.cast(lengths, INT64), 1), ops.size_of(x, axis)
    ops.check((lengths >= 0) & (lengths <= count), message="a sequence length is out of range")
    steps = ops.arange(0, count, 1)
    sources = ops.select(steps < lengths, lengths - 1 - steps, steps)
    batched = ops.move_axis(x, batch_axis, 0)
    flipped = ops.gather(batched, sources, axis + (axis < batch_axis), batch_dims=1)
    return ops.move_axis(flipped, 0, batch_axis)
