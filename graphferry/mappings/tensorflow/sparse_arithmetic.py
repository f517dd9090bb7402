"""TensorFlow's arithmetic on sparse tensors, and its ops that rearrange them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphferry import ops
from graphferry.graph import Op, Value
from graphferry.graph.dtypes import FLOAT32, INT64, is_complex, is_narrow_float
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.indexing import identity_of

Sparse = tuple[Value, Value, Value]
"""Indices, values and shape."""

_ORDERED = "The indices must be in row-major order, without repeats."


def sparse_tensor(indices: Value, values: Value, shape: Value) -> Sparse:
    """The three parts, checked against one another, with whatever each tells of the others."""
    indices, values = ops.ensure_rank(ops.cast(indices, INT64), 2), ops.ensure_rank(values, 1)
    shape = ops.ensure_shape(ops.cast(shape, INT64), [indices.dims[1]])
    indices = ops.ensure_shape(indices, [None, shape.dims[0]])
    fits = ops.equal(ops.shape_of(indices), ops.integers([ops.size_of(values), ops.size_of(shape)]))
    ops.check(fits, message="a sparse tensor needs an index for each value, on each axis")
    return indices, values, shape


def check_bounds(indices: Value, shape: Value) -> None:
    ops.check((indices >= 0) & (indices < shape), message="a sparse index is out of range")


def check_order(indices: Value) -> None:
    steps = ops.row_lengths(ops.group_coordinates(indices)[1])
    ops.check(steps > 0, message="indices are out of order or repeated; use tf.sparse.reorder")


def _axis_mask(axes: Value, shape: Value) -> Value:
    """For each axis of `shape`, whether it is among `axes`."""
    axes, rank = ops.cast(ops.flatten(axes), INT64), ops.size_of(shape)
    ops.check((axes >= -rank) & (axes < rank), axes, message="an axis is out of range:")
    return ops.reduce_any(ops.equal(ops.arange(0, rank, 1)[:, None], axes % rank), 1)


def _widened(x: Value) -> Value:
    return ops.cast(x, FLOAT32) if is_narrow_float(x.dtype) else x


def _reordered(indices: Value, values: Value) -> list[Value]:
    return ops.sort_by(ops.group_coordinates(indices)[1], indices, values)


@tensorflow_op("SparseReorder")
def reorder(indices: Value, values: Value, shape: Value) -> list[Value]:
    return _reordered(*sparse_tensor(indices, values, shape)[:2])


@tensorflow_op("SparseConcat")
def concat(
    indices: Sequence[Value], values: Sequence[Value], shapes: Sequence[Value], *, concat_dim: int
) -> list[Value]:
    parts = [sparse_tensor(*part) for part in zip(indices, values, shapes, strict=True)]
    first = parts[0][2]
    along = _axis_mask(ops.constant(concat_dim), first)
    moved, offset = [], ops.zeros_like(first)
    for at, _, shape in parts:
        ops.check(along | ops.equal(shape, first), message="the other axes must have equal sizes")
        moved.append(at + offset)
        offset += ops.select(along, shape, 0)
    joined = _reordered(ops.concat(*moved), ops.concat(*(part[1] for part in parts)))
    return [*joined, ops.select(along, offset, first)]


@tensorflow_op("SparseSlice")
def sparse_slice(indices: Value, values: Value, shape: Value, start: Value, size: Value) -> Sparse:
    indices, values, shape = sparse_tensor(indices, values, shape)
    for bound in (start, size):
        fits = ops.equal(ops.size_of(bound), ops.size_of(shape)) & (bound >= 0)
        ops.check(fits, message="the start and the size need a number for each axis, not negative")
    start, size = (ops.ensure_shape(x, shape.shape) for x in (start, size))
    moved = indices - start
    kept = ops.compress_rows(ops.reduce_all((moved >= 0) & (moved < size), 1), moved, values)
    return kept[0], kept[1], ops.clip(shape - start, 0, size)


@tensorflow_op("SparseSplit")
def split(axis: Value, indices: Value, values: Value, shape: Value, *, num_split: int) -> list[Any]:
    indices, values, shape = sparse_tensor(indices, values, shape)
    along = _axis_mask(axis, shape)
    ops.check(~along | (shape >= num_split), message="there are more parts than places on the axis")
    # The first parts take one more place each, until nothing is left over.
    edges = [i * (shape // num_split) + ops.minimum(shape % num_split, i) for i in range(num_split)]
    parts = [
        sparse_slice(
            indices, values, shape, ops.select(along, a, 0), ops.select(along, b - a, shape)
        )
        for a, b in zip(edges, [*edges[1:], shape], strict=True)
    ]
    return list(zip(*parts, strict=True))


def _aligned(a: Sparse, b: Sparse) -> tuple[Value, Value, Value, Value]:
    """The indices that either has, the values of each there, and whether both have them."""
    a, b = sparse_tensor(*a), sparse_tensor(*b)
    fits = ops.equal(ops.size_of(a[2]), ops.size_of(b[2])) & ops.equal(a[2], b[2])
    ops.check(fits, message="the sparse tensors must have one shape")
    indices, groups = ops.group_coordinates(ops.concat(a[0], b[0]))
    count, cut, spread = ops.size_of(indices, 0), ops.size_of(a[1]), []
    for places, values in ((groups[:cut], a[1]), (groups[cut:], b[1])):
        message = "indices are out of order or repeated; use tf.sparse.reorder"
        ops.check(ops.row_lengths(places) > 0, message=message)
        spread.append(ops.segment_reduce(values, places, count, 0))
    return indices, spread[0], spread[1], ops.segment_sizes(groups, count) > 1


@tensorflow_op("SparseAdd", limits=_ORDERED)
def add(ai: Value, av: Value, shape: Value, bi: Value, bv: Value, bs: Value, least: Value) -> Any:
    indices, a, b, is_shared = _aligned((ai, av, shape), (bi, bv, bs))
    total = a + b
    return *ops.compress_rows(~is_shared | (ops.scalar(least) <= abs(total)), indices, total), shape


def _pairwise(op: Op) -> Callable[..., tuple[Value, Value]]:
    def mapping(ai: Value, av: Value, shape: Value, bi: Value, bv: Value, bs: Value) -> Any:
        indices, a, b, _ = _aligned((ai, av, shape), (bi, bv, bs))
        return indices, op(a, b)

    return mapping


tensorflow_op("SparseSparseMaximum", limits=_ORDERED)(_pairwise(ops.maximum))
tensorflow_op("SparseSparseMinimum", limits=_ORDERED)(_pairwise(ops.minimum))


def _with_dense(op: Op) -> Callable[..., Value]:
    def mapping(indices: Value, values: Value, shape: Value, dense: Value) -> Value:
        indices, values, shape = sparse_tensor(indices, values, shape)
        sizes = ops.pad(ops.shape_of(dense), [[ops.size_of(shape) - ops.rank_of(dense), 0]], 1)
        fits = ops.equal(sizes, 1) | ops.equal(sizes, shape)
        ops.check(fits, message="the dense tensor must broadcast to the sparse one")
        check_bounds(indices, shape)
        positions = ops.ravel_coordinates(ops.minimum(indices, sizes - 1), sizes)
        return op(values, ops.gather(ops.flatten(dense), positions, wrap=False))

    return mapping


for name, op in {"Add": ops.add, "Mul": ops.multiply, "Div": ops.divide}.items():
    tensorflow_op(f"SparseDenseCwise{name}")(_with_dense(op))


def _reduction(name: str, reduction: str) -> None:
    @tensorflow_op(f"SparseReduce{name}Sparse")
    def to_sparse(
        indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool
    ) -> Sparse:
        indices, values, shape = sparse_tensor(indices, values, shape)
        along = _axis_mask(axes, shape)
        indices, groups = ops.group_coordinates(ops.select(along, 0, indices))
        wide = _widened(values)
        initial = identity_of(reduction, wide.dtype)
        totals = ops.segment_reduce(wide, groups, ops.size_of(indices, 0), initial, reduction)
        totals = ops.cast(totals, values.dtype)
        if keep_dims:
            return indices, totals, ops.select(along, 1, shape)
        kept = ops.flatten(ops.nonzero(~along))
        return ops.gather(indices, kept, 1), totals, ops.gather(shape, kept)

    @tensorflow_op(f"SparseReduce{name}")
    def to_dense(
        indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool
    ) -> Value:
        indices, totals, sizes = to_sparse(indices, values, shape, axes, keep_dims=True)
        check_bounds(indices, sizes)
        positions = ops.ravel_coordinates(indices, sizes)
        flat = ops.segment_reduce(totals, positions, ops.reduce_prod(sizes), 0)
        kept = sizes if keep_dims else ops.compress_rows(~_axis_mask(axes, sizes), sizes)[0]
        return ops.reshape(flat, kept)


_reduction("Sum", "add")
_reduction("Max", "max")


@tensorflow_op("SparseSoftmax")
def softmax(indices: Value, values: Value, shape: Value) -> Value:
    """TensorFlow gives the results in row-major order, whatever the order of the indices."""
    indices, x = reorder(indices, _widened(values), shape)
    ops.check(ops.size_of(shape) > 1, message="the sparse tensor needs at least two axes")
    rows, groups = ops.group_coordinates(indices[:, :-1])

    def over_rows(y: Value, reduction: str) -> Value:
        initial = identity_of(reduction, y.dtype)
        return ops.gather(
            ops.segment_reduce(y, groups, ops.size_of(rows, 0), initial, reduction), groups
        )

    powers = ops.exp(x - ops.stop_gradient(over_rows(x, "max")))
    return ops.cast(powers / over_rows(powers, "add"), values.dtype)


@tensorflow_op("SparseTensorDenseMatMul")
def dense_product(
    indices: Value, values: Value, shape: Value, b: Value, *, adjoint_a: bool, adjoint_b: bool
) -> Value:
    indices, values, shape = sparse_tensor(indices, values, ops.ensure_shape(shape, [2]))
    check_bounds(indices, shape)
    b, (outer, inner) = ops.ensure_rank(b, 2), (1, 0) if adjoint_a else (0, 1)
    b = ops.transpose(b, (1, 0)) if adjoint_b else b
    if is_complex(b.dtype):
        values, b = ops.conj(values) if adjoint_a else values, ops.conj(b) if adjoint_b else b
    ops.check(ops.equal(shape[inner], ops.size_of(b, 0)), message="the inner sizes must be equal")
    terms = _widened(values)[:, None] * _widened(ops.gather(b, indices[:, inner], wrap=False))
    return ops.cast(ops.segment_reduce(terms, indices[:, outer], shape[outer], 0), b.dtype)
