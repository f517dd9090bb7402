"""Folding the arithmetic on open sizes, and the rearrangements that it shows to be needless.

A plan fixes its shapes, and so folds all of this anyway. A file has to keep them open.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Graph, Value
from graphferry.graph.dtypes import INT64
from graphferry.graph.text import logged
from graphferry.graph.types import static_size
from graphferry.ops.rules import normalize_axes
from graphferry.passes.patterns import Call, Match, Named, Pattern, Rewriter, Rules, Sole, call_of
from graphferry.passes.sizes import SIZE_ARITHMETIC, Dims, Size, Sizes

_RULES = Rules()
_REGROUPING = (ops.reshape, ops.expand_dims, ops.squeeze)
_MOVING = (*_REGROUPING, ops.gather, ops.strided_slice, ops.concat, ops.ensure_shape)


@logged
def fold_shape_arithmetic(graph: Graph) -> Graph:
    """A lowered `graph`, in which each open size is read from the first tensor that has it."""
    return _RULES.apply(graph, folds_weights=True)


def shape_vector(sizes: Sequence[Size | None], rewriter: Rewriter) -> Value | None:
    """`sizes` as an int64 vector in the new graph, if that takes no arithmetic."""
    origins = [rewriter.sizes.origin(size) for size in sizes]
    if any(not (origin or isinstance(n, int)) for n, origin in zip(sizes, origins, strict=True)):
        return None
    pieces = []
    for x, run in groupby(zip(sizes, origins, strict=True), lambda pair: pair[1] and pair[1][0]):
        if x is None:
            pieces.append(ops.constant([size for size, _ in run], INT64))
            continue
        shape = ops.shape_of(rewriter.new(x))
        if tuple(sizes) == rewriter.sizes.dims(x):
            return shape
        pieces.append(ops.gather(shape, [origin[1] for _, origin in run if origin]))
    return ops.concat(*pieces) if pieces else ops.constant([], INT64)


_INTEGERS = call_of(ops.shape_of, *_MOVING, *SIZE_ARITHMETIC).where(
    lambda y: y.dtype.kind in "ib" and static_size(y.shape)
)


@_RULES.on(_INTEGERS)
def _known_entries(found: Match, rewriter: Rewriter) -> Value | None:
    y = found["root"]
    if (entries := rewriter.sizes.entries(y)) is None:
        return None
    if all(isinstance(n, int) for n in entries.flat):
        return ops.constant(entries.astype(y.dtype))
    if y.rank == 0 and (origin := rewriter.sizes.origin(entries.item())):
        return ops.cast(ops.size_of(rewriter.new(origin[0]), origin[1]), y.dtype)
    vector = shape_vector(list(entries), rewriter) if y.rank == 1 else None
    return None if vector is None else ops.cast(vector, y.dtype)


@_RULES.on(Call(ops.floor_div, "a", "b").where(lambda y: y.dtype.kind == "i"))
def _quotient_of_sizes(found: Match, rewriter: Rewriter) -> Value | None:
    """Most targets round toward zero, and need several more nodes to round down."""
    sizes, operands = rewriter.sizes, (found["a"], found["b"])
    for entries in map(sizes.entries, operands):
        if entries is None or min(map(sizes.least, entries.flat)) < 0:
            return None
    return ops.divide(*map(rewriter.new, operands))


def _regrouped(y: Value) -> Value | None:
    """The tensor whose elements `y` holds in the same order, if its node does no more than that."""
    if (node := y.node) is None:
        return None
    if node.op is ops.gather and not node.attrs["batch_dims"]:
        x, index = node.inputs
        is_only = x.rank and x.dims[node.attrs["axis"]] == 1 and index.entries() in ((0,), (-1,))
        return x if is_only and index.rank == 0 else None
    return node.inputs[0] if node.op in _REGROUPING else None


def _before_regrouping(y: Value) -> Value:
    while (x := _regrouped(y)) is not None:
        y = x
    return y


def _reshaped(x: Value, old: Dims | None, new: Dims, y: Value, rewriter: Rewriter) -> Value | None:
    """The new `x` with the sizes `new`, by the cheapest means, on the way to the old `y`."""
    if old == new:
        return x
    if old is not None and (axes := _added_axes(old, new)):
        return ops.expand_dims(x, axes)
    if old is not None and (axes := _added_axes(new, old)):
        return ops.squeeze(x, axes)
    entries = [n if isinstance(n, int) else -1 for n in new]
    if entries.count(-1) == 0 or (entries.count(-1) == 1 and 0 not in entries):
        return ops.reshape(x, ops.constant(entries, INT64))
    # A size that only the result has cannot be read beforehand.
    is_own = any(origin and origin[0] is y for origin in map(rewriter.sizes.origin, new))
    vector = None if is_own else shape_vector(new, rewriter)
    return None if vector is None else ops.reshape(x, vector)


def _added_axes(short: Dims, long: Dims) -> list[int]:
    """The axes of length 1 that make `short` into `long`, if there are such."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            axes.append(axis)
    return axes if len(short) + len(axes) == len(long) and {long[a] for a in axes} == {1} else []


_FLAT_PRODUCT = Sole(Named("rows", Call(ops.reshape)).where(lambda x: x.rank == 2) @ "w")


@_RULES.on(Call(ops.reshape, _FLAT_PRODUCT, "shape").given(lambda found: found["w"].rank == 2))
def _product_of_rows(found: Match, rewriter: Rewriter) -> Value | None:
    """TensorFlow's `tensordot` makes a matrix of a tensor whose leading axes `matmul` can keep."""
    x, w = found["rows"].node.inputs[0], found["w"]
    old, new = rewriter.sizes.dims(x), rewriter.sizes.dims(found["root"])
    if not (old and new and all(w.dims)):
        return None
    kept = min(len(old), len(new)) - 1
    ends: Any = (old[kept:], new[kept:])
    if old[:kept] != new[:kept] or not all(isinstance(n, int) for end in ends for n in end):
        return None
    if not kept or tuple(map(static_size, ends)) != w.dims:
        return None
    rows = _reshaped(rewriter.new(x), old, (*old[:kept], w.dims[0]), found["root"], rewriter)
    if rows is None:
        return None
    return _reshaped(rows @ rewriter.new(w), (*old[:kept], w.dims[1]), new, found["root"], rewriter)


def _asked(name: str) -> Pattern:
    """The shape `name` that a reshape asks for. In one from ONNX, a 0 copies the input's size."""
    return Call(ops.select, Call(ops.equal, name, 0), f"{name}'s input", name) | Named(name)


_AS_MATRICES = Call(ops.reshape, Named("x").where(lambda x: x.rank == 4), _asked("flat"))


@_RULES.on(Call(ops.reshape, Call(ops.transpose, _AS_MATRICES, perm=(0, 2, 1)), _asked("whole")))
def _swapped_keys(found: Match, rewriter: Rewriter) -> Value | None:
    """PyTorch transposes the keys of attention as a stack of matrices."""
    sizes = rewriter.sizes
    flat, whole = (sizes.entries(found[name]) for name in ("flat", "whole"))
    if (dims := sizes.dims(found["x"])) is None or flat is None or whole is None:
        return None
    batch, heads, rows, width = dims
    is_swap = flat.tolist() == [-1, rows, width] and whole.tolist() == [batch, heads, width, rows]
    # A 0 that is copied must stay a 0, or else the reshapes fail.
    has_matrices = sizes.least(width) > 0 and (
        sizes.least(heads) > 0 or _is_left_over(heads, sizes)
    )
    return ops.matrix_transpose(rewriter.new(found["x"])) if is_swap and has_matrices else None


def _is_left_over(size: Size, sizes: Sizes) -> bool:
    """Whether `size` is the -1 of a reshape, which cannot be 0 along with another of its sizes."""
    y, axis = sizes.origin(size) or (None, 0)
    node = None if y is None else y.made_by(ops.reshape)
    return node is not None and (node.inputs[1].entries() or ())[axis:][:1] == (-1,)


@_RULES.on(call_of(*_REGROUPING, ops.gather).where(lambda y: _regrouped(y) is not None))
def _one_regrouping(found: Match, rewriter: Rewriter) -> Value | None:
    y, sizes = found["root"], rewriter.sizes
    if (new := sizes.dims(y)) is None:
        return None
    old = sizes.dims(x := _before_regrouping(y))
    if (node := x.node) and node.op.reduces and _keeps_dims(x, new, sizes):
        operands = map(rewriter.new, node.inputs)
        if rewriter.readers[x] == 1:
            return node.op(*operands, **{**node.attrs, "keepdims": True})
    if y.node.op is not ops.reshape and x is _regrouped(y):
        return None
    return _reshaped(rewriter.new(x), old, new, y, rewriter)


def _keeps_dims(reduced: Value, dims: Dims, sizes: Sizes) -> bool:
    """Whether the reduction would give `dims` if it kept its axes. Transposes sink past that form."""
    assert reduced.node is not None
    given, attrs = sizes.dims(reduced.node.inputs[0]), reduced.node.attrs
    if given is None or attrs.get("keepdims", True):
        return False
    axes = normalize_axes(attrs["axes"], len(given))
    return dims == tuple(1 if axis in axes else size for axis, size in enumerate(given))


_SLICED = Call(ops.strided_slice, "x", "starts", "stops", "steps").given(
    lambda found: set(found["steps"].entries() or ()) == {1}
)


@_RULES.on(Call(ops.broadcast_to, "x", "shape") | Call(ops.tile, "x", "repeats") | _SLICED)
def _same_shape(found: Match, rewriter: Rewriter) -> Value | None:
    sizes, x = rewriter.sizes, rewriter.new(found["x"])
    if (dims := sizes.dims(found["root"])) is not None and dims == sizes.dims(found["x"]):
        return x
    if "shape" not in found or (entries := sizes.entries(found["shape"])) is None:
        return None
    # Without TensorFlow's casts to int32.
    shape = shape_vector(list(np.ravel(entries)), rewriter)
    return None if shape is None else ops.broadcast_to(x, shape)
