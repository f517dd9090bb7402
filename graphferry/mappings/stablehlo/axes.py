"""Axes and sizes, kept as Python integers wherever they are known, so that few nodes are made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64

Ints = Sequence[int]
Sizes = Sequence[Any]
"""Each is an integer, or an int64 scalar value."""


def other_axes(rank: int, *taken: Ints) -> list[int]:
    """The axes that are in none of `taken`, in order."""
    named = [axis for axes in taken for axis in axes]
    if len(set(named)) != len(named) or not all(0 <= axis < rank for axis in named):
        raise GraphFerryError(f"{named} are not distinct axes of a tensor of rank {rank}")
    return [axis for axis in range(rank) if axis not in named]


def inverse(order: Ints) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def sizes_of(x: Value) -> list[Any]:
    return [ops.size_of(x, axis) if size is None else size for axis, size in enumerate(x.dims)]


def entries_of(vector: Value, length: int | None = None) -> list[Any]:
    """The entries of an integer vector, as `Sizes`."""
    vector = ops.ensure_shape(vector, (length,))
    if (entries := vector.entries()) is None:
        raise GraphFerryError(f"the length of {vector.type} must be known")
    return [_entry(vector, at) if entry is None else entry for at, entry in enumerate(entries)]


def _entry(vector: Value, at: int) -> Value:
    """JAX joins its sizes one by one, so the scalar is usually there to be had."""
    if (joined := vector.made_by(ops.concat)) and all(part.shape == (1,) for part in joined.inputs):
        vector, at = joined.inputs[at], 0
    raised = vector.made_by(ops.expand_dims)
    return ops.cast(ops.uncast(raised.inputs[0]) if raised else vector[at], INT64)


def is_same(a: Any, b: Any) -> bool:
    """Whether two sizes are sure to be equal."""
    return a is b or (isinstance(a, int) and a == b)


def product(sizes: Sizes) -> Any:
    known = math.prod(size for size in sizes if isinstance(size, int))
    factors = [size for size in sizes if not isinstance(size, int)]
    if not factors or not known:
        return known
    return math.prod([*factors[1:], *[known] * (known != 1)], start=factors[0])


def reshaped(x: Value, sizes: Sizes) -> Value:
    """`x` with `sizes`. If just one is open, it is left to the reshape to work out."""
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) == len(sizes) - 1 and all(known):
        sizes = [size if isinstance(size, int) else -1 for size in sizes]
    return ops.reshape(x, list(sizes))


def regrouped(x: Value, groups: Sequence[Ints]) -> Value:
    """`x` with an axis for each group of its axes."""
    sizes, x = sizes_of(x), ops.transpose(x, [axis for group in groups for axis in group])
    if all(len(group) <= 1 for group in groups):
        return ops.expand_dims(x, [at for at, group in enumerate(groups) if not group])
    return reshaped(x, [product([sizes[axis] for axis in group]) for group in groups])


def positions(size: Any, axis: int, rank: int) -> Value:
    """0, 1, 2... along `axis`, as a tensor that broadcasts against one of `rank`."""
    return ops.expand_dims(ops.arange(0, size, 1), range(1, rank - axis))


def spread(x: Value, gaps: Sizes, fill: Any) -> Value:
    """`x` with, on each axis, that many of `fill` between each element and the next."""
    for axis, gap in enumerate(gaps):
        if isinstance(gap, int) and gap < 0:
            raise GraphFerryError(f"the interior padding {list(gaps)} is negative")
        if not is_same(gap, 0):
            sizes = sizes_of(x)
            widths = [[0, gap if other == axis + 1 else 0] for other in range(x.ndim + 1)]
            sizes[axis] *= gap + 1
            x = reshaped(ops.pad(ops.expand_dims(x, axis + 1), widths, fill), sizes)
            x = ops.slice_axis(x, axis, 0, -gap if isinstance(gap, int) else sizes[axis] - gap)
    return x
