"""Broadcasts, put off until an op needs the whole tensor.

StableHLO's elementwise ops take operands of one shape, so each bias and scalar is broadcast
first. Ours broadcast by themselves, and are given the operands as they were before that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.types import broadcast_shapes
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import (
    Ints,
    entries_of,
    inverse,
    other_axes,
    positions,
    reshaped,
)
from graphferry.mappings.stablehlo.site import Site

TAKE_BROADCASTS = {
    "stablehlo.broadcast",
    "stablehlo.broadcast_in_dim",
    "stablehlo.dynamic_broadcast_in_dim",
    "stablehlo.reshape",
    "func.call",
}
"""The ops whose mappings may be given a `Broadcast`, besides the elementwise ones."""
_MOST_STEPS_FROM_REDUCTION = 5


class Broadcast(NamedTuple):
    """`small`, broadcast by NumPy's rules to `sizes`: integers, and int64 scalar values."""

    small: Value
    sizes: Sequence[Any]
    keeps_open_sizes: bool = False
    """Whether the open sizes of `small` are sure to be the result's already."""


def whole(x: Any) -> Any:
    """`x`, as a value if it is a `Broadcast`."""
    if not isinstance(x, Broadcast):
        return x
    added = len(x.sizes) - x.small.ndim
    pairs = zip([1] * added + list(x.small.dims), x.sizes, strict=True)
    if all(x.keeps_open_sizes if old is None else old == new for old, new in pairs):
        return ops.expand_dims(x.small, range(added))
    return ops.broadcast_to(x.small, list(x.sizes))


def elementwise(compute: Callable[[list[Any]], Any], operands: Sequence[Any]) -> Any:
    """`compute(operands)`, without broadcasting them. They have one shape, or are scalars."""
    y = compute([x.small if isinstance(x, Broadcast) else x for x in operands])
    pending = [x for x in operands if isinstance(x, Broadcast)]
    if not pending:
        return y
    full = [x for x in operands if isinstance(x, Value) and x.rank != 0]
    # A mapping may return one of its operands, as the maximum of a tensor and -inf does.
    if full and not any(y is x.small for x in pending):
        return y
    return Broadcast(y, pending[0].sizes, all(x.keeps_open_sizes for x in pending))


def _kept_by_reductions(x: Value, axes: Ints, steps: int) -> Value | None:
    """`x` with new `axes`, if it is arithmetic on reductions that can keep them.

    Normalisations and softmax are raised from that form, which other frameworks write.
    """
    if x.rank == 0 and x.known is not None:
        return x
    if (node := x.node) is None or not steps:
        return None
    if node.op.reduces and "axes" in node.attrs and not node.attrs["keepdims"]:
        is_match = node.attrs["axes"] == tuple(axes)
        return node.op(*node.inputs, axes=axes, keepdims=True) if is_match else None
    if not node.op.elementwise and node.op not in (ops.relu, ops.rsqrt, ops.square):
        return None
    inputs = []
    for operand in node.inputs:
        is_aligned = operand.rank == x.rank or operand.known is not None
        if not is_aligned or (kept := _kept_by_reductions(operand, axes, steps - 1)) is None:
            return None
        inputs.append(kept)
    return node.op(*inputs, **node.attrs)


def _placed(x: Value | Broadcast, axes: Ints, sizes: Sequence[Any], site: Site) -> Any:
    """`x` with its axes at `axes`, broadcast to `sizes`."""
    small = x.small if isinstance(x, Broadcast) else x
    if len(axes) != (len(x.sizes) if isinstance(x, Broadcast) else x.ndim):
        raise GraphFerryError(f"{list(axes)} must place each axis of the operand")
    axes = axes[len(axes) - small.ndim :]
    small, added = ops.transpose(small, inverse(axes)), other_axes(len(sizes), axes)
    first = min(axes, default=len(sizes))
    kept = None
    if added and small.known is None:
        kept = _kept_by_reductions(small, added, _MOST_STEPS_FROM_REDUCTION)
    if kept is None:
        kept = ops.expand_dims(small, [axis - first for axis in added if axis > first])
    broadcast_shapes(kept.shape, tuple(size if isinstance(size, int) else None for size in sizes))
    return Broadcast(kept, sizes, site.context.is_from_jax) if sizes else kept


def _sizes(shape: Value, site: Site) -> list[Any]:
    pairs = zip(site.dims, entries_of(whole(shape), len(site.dims)), strict=True)
    return [computed if declared is None else declared for declared, computed in pairs]


def _static_sizes(site: Site) -> list[Any]:
    if None in site.dims:
        raise GraphFerryError(f"its result must have fixed sizes, but is {site.result()}")
    return list(site.dims)


@stablehlo_op("stablehlo.broadcast_in_dim")
def broadcast_in_dim(x: Any, *, broadcast_dimensions: Ints, site: Site) -> Any:
    return _placed(x, broadcast_dimensions, _static_sizes(site), site)


@stablehlo_op(
    "stablehlo.dynamic_broadcast_in_dim",
    ignores=["known_expanding_dimensions", "known_nonexpanding_dimensions"],
)
def dynamic_broadcast_in_dim(x: Any, shape: Any, *, broadcast_dimensions: Ints, site: Site) -> Any:
    return _placed(x, broadcast_dimensions, _sizes(shape, site), site)


@stablehlo_op("stablehlo.broadcast")
def broadcast(x: Any, *, broadcast_sizes: Ints) -> Value:
    x = whole(x)
    return ops.broadcast_to(x, [*broadcast_sizes, *[1] * x.ndim])


@stablehlo_op("stablehlo.iota", "stablehlo.dynamic_iota")
def iota(shape: Value | None = None, *, iota_dimension: int, site: Site) -> Broadcast:
    sizes = _static_sizes(site) if shape is None else _sizes(shape, site)
    line = positions(sizes[iota_dimension], iota_dimension, len(sizes))
    return Broadcast(ops.cast(line, site.result().dtype), sizes, keeps_open_sizes=True)


@stablehlo_op("stablehlo.reshape", "stablehlo.dynamic_reshape")
def reshape(x: Any, shape: Value | None = None, *, site: Site) -> Any:
    sizes = _static_sizes(site) if shape is None else _sizes(shape, site)
    if isinstance(x, Broadcast) and not x.small.ndim:
        return Broadcast(x.small, sizes) if sizes else x.small
    x = whole(x)
    old, new = ([at for at, n in enumerate(dims) if n != 1] for dims in (x.dims, site.dims))
    only_adds_ones = [x.dims[at] for at in old] == [site.dims[at] for at in new]
    if only_adds_ones and len(old) == x.ndim and x.dims.count(None) <= 1 and sizes:
        placed = _placed(x, new, sizes, site)
        return placed._replace(keeps_open_sizes=True)
    return reshaped(x, sizes)
