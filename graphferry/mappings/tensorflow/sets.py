"""TensorFlow's ops on sets, which lie along the last axis of a sparse tensor."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.sparse_arithmetic import (
    Sparse,
    check_bounds,
    check_order,
    sparse_tensor,
)

Members = tuple[Value, Value, Value]
"""The number of the set that each member is in, the members, and the shape of the batch of sets."""

_RULES = {
    "a-b": lambda in_a, in_b: ~in_b,
    "b-a": lambda in_a, in_b: ~in_a,
    "intersection": ops.boolean_and,
    "union": ops.boolean_or,
}


def _sparse_members(indices: Value, values: Value, shape: Value, validate: bool) -> Members:
    indices, values, shape = sparse_tensor(indices, values, shape)
    ops.check(ops.size_of(shape) > 1, message="a batch of sets needs at least two axes")
    check_bounds(indices, shape)
    if validate:
        check_order(indices)
    owners = ops.ravel_coordinates(indices[:, :-1], shape[:-1])
    ops.check(ops.row_lengths(owners) >= 0, message="the sets are out of order")
    return owners, values, shape[:-1]


def _dense_members(x: Value) -> Members:
    owners = ops.arange(0, ops.size_of(x), 1) // ops.maximum(ops.size_of(x, -1), 1)
    return owners, ops.flatten(x), ops.shape_of(x)[:-1]


def _distinct(owners: Value, values: Value) -> tuple[Value, Value, Value]:
    """The distinct members in order, as their sets and values, and which of them each one is."""
    known, _, ranks, _ = ops.unique(values, ascending=True)
    count = ops.maximum(ops.size_of(known), 1)
    keys, _, groups, _ = ops.unique(owners * count + ranks, ascending=True)
    return keys // count, ops.gather(known, keys % count), groups


def _combined(a: Members, b: Members, operation: str) -> Sparse:
    keeps, batch = choice(operation.lower(), _RULES, "set_operation"), a[2]
    fits = ops.equal(ops.size_of(batch), ops.size_of(b[2])) & ops.equal(batch, b[2])
    ops.check(fits, message="the shapes must match in all but the last axis")
    owners, values, groups = _distinct(ops.concat(a[0], b[0]), ops.concat(a[1], b[1]))
    cut, count = ops.size_of(a[0]), ops.size_of(owners)
    in_a, in_b = (ops.segment_sizes(part, count) > 0 for part in (groups[:cut], groups[cut:]))
    owners, values = ops.compress_rows(keeps(in_a, in_b), owners, values)
    places = ops.arange(0, ops.size_of(owners), 1) - ops.searchsorted(owners, owners)
    indices = ops.concat(ops.unravel_positions(owners, batch), places[:, None], axis=1)
    return indices, values, ops.concat(batch, ops.integers([ops.segment_count(places)]))


@tensorflow_op("DenseToDenseSetOperation", ignores=["validate_indices"])
def dense_to_dense(a: Value, b: Value, *, set_operation: str) -> Sparse:
    return _combined(_dense_members(a), _dense_members(b), set_operation)


@tensorflow_op("DenseToSparseSetOperation")
def dense_to_sparse(
    a: Value, at: Value, values: Value, shape: Value, *, set_operation: str, validate_indices: bool
) -> Sparse:
    b = _sparse_members(at, values, shape, validate_indices)
    return _combined(_dense_members(a), b, set_operation)


@tensorflow_op("SparseToSparseSetOperation")
def sparse_to_sparse(*parts: Value, set_operation: str, validate_indices: bool) -> Sparse:
    a, b = (_sparse_members(parts[i], parts[i + 1], parts[i + 2], validate_indices) for i in (0, 3))
    return _combined(a, b, set_operation)


@tensorflow_op("SetSize")
def set_size(indices: Value, values: Value, shape: Value, *, validate_indices: bool) -> Value:
    owners, values, batch = _sparse_members(indices, values, shape, validate_indices)
    sizes = ops.segment_sizes(_distinct(owners, values)[0], ops.reduce_prod(batch))
    return ops.cast(ops.reshape(sizes, batch), INT32)
