"""TensorFlow's ops on sparse and ragged tensors."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, DType, is_float
from graphferry.mappings import tensorflow_op


@tensorflow_op("SparseToDense")
def sparse_to_dense(
    indices: Value, shape: Value, values: Value, default: Value, *, validate_indices: bool
) -> Value:
    # Indices into a vector may come as a vector or a scalar.
    count = ops.reduce_prod(ops.shape_of(indices)[:1])
    indices = ops.reshape(ops.cast(indices, INT64), [count, ops.size_of(shape)])
    if validate_indices:
        positions = ops.ravel_coordinates(indices, ops.cast(shape, INT64))
        ops.check(positions[1:] > positions[:-1], message="indices are out of order or repeated")
    blank = ops.broadcast_to(ops.scalar(default), shape)
    return ops.scatter_nd(blank, indices, ops.broadcast_to(values, [count]), wrap=False)


@tensorflow_op("SparseTensorDenseAdd")
def sparse_dense_add(indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    fits = ops.equal(ops.cast(shape, INT64), ops.shape_of(dense))
    ops.check(fits, message="the sparse and the dense tensor must have one shape")
    return ops.scatter_nd(dense, indices, values, "add", wrap=False)


@tensorflow_op("SparseReshape")
def sparse_reshape(indices: Value, shape: Value, wanted: Value) -> tuple[Value, Value]:
    total, is_open = ops.reduce_prod(shape), ops.equal(wanted, -1)
    rest = ops.reduce_prod(ops.select(is_open, 1, wanted))
    sizes = ops.select(is_open, total // ops.maximum(rest, 1), wanted)
    fits = ops.equal(ops.reduce_prod(sizes), total) & ops.reduce_all(sizes >= 0)
    fits = fits & (ops.reduce_sum(ops.cast(is_open, INT64)) <= 1)
    ops.check(fits, shape, wanted, message="cannot reshape the sparse tensor:")
    return ops.unravel_positions(ops.ravel_coordinates(indices, shape), sizes), sizes


@tensorflow_op("SparseFillEmptyRows")
def fill_empty_rows(indices: Value, values: Value, shape: Value, default: Value) -> list[Value]:
    indices = ops.ensure_rank(indices, 2)
    ops.check(indices[:, 0] >= 0, message="a row number is negative")
    is_empty = ops.equal(ops.segment_sizes(indices[:, 0], shape[0]), 0)
    added = ops.pad(ops.nonzero(is_empty), [[0, 0], [0, ops.size_of(indices, 1) - 1]], 0)
    every = ops.concat(indices, added)
    filled = ops.pad(values, [[0, ops.size_of(added, 0)]], default)
    order = ops.argsort(every[:, 0])
    moved_to = ops.invert_permutation(order)[: ops.size_of(indices, 0)]
    return [ops.gather(every, order), ops.gather(filled, order), is_empty, moved_to]


@tensorflow_op("RaggedFillEmptyRows")
def fill_empty_ragged_rows(rows: Value, values: Value, count: Value, default: Value) -> list[Value]:
    indices = ops.ensure_rank(rows, 1)[:, None]
    indices, *rest = fill_empty_rows(indices, values, ops.reshape(count, [1]), default)
    return [indices[:, 0], *rest]


@tensorflow_op("RaggedRange")
def ragged_range(starts: Value, limits: Value, deltas: Value, *, Tsplits: DType) -> list[Value]:
    ops.check(ops.not_equal(deltas, 0), message="the step of a range cannot be zero")
    if is_float(starts.dtype):
        counts = ops.cast(ops.ceil((limits - starts) / deltas), INT64)
    else:
        counts = -((ops.cast(starts, INT64) - ops.cast(limits, INT64)) // ops.cast(deltas, INT64))
    counts = ops.flatten(ops.maximum(counts, 0))
    splits = ops.row_splits(counts)
    rows, columns = ops.rows_and_columns(splits)
    start, delta = (
        ops.gather(ops.broadcast_to(x, ops.shape_of(counts)), rows) for x in (starts, deltas)
    )
    return [ops.cast(splits, Tsplits), start + ops.cast(columns, starts.dtype) * delta]


@tensorflow_op("RaggedGather")
def ragged_gather(
    nested_splits: list[Value], values: Value, indices: Value, *, OUTPUT_RAGGED_RANK: int
) -> list[Any]:
    rank = OUTPUT_RAGGED_RANK - len(nested_splits) + 1
    sizes = ops.shape_of(ops.ensure_rank(indices, rank))
    results = [
        ops.arange(0, ops.reduce_prod(sizes[:axis]) + 1, 1) * sizes[axis] for axis in range(1, rank)
    ]
    picked = ops.flatten(indices)
    for splits in (ops.cast(splits, INT64) for splits in nested_splits):
        results.append(ops.row_splits(ops.gather(ops.row_lengths(splits), picked, wrap=False)))
        rows, columns = ops.rows_and_columns(results[-1])
        picked = ops.gather(ops.gather(splits, picked), rows) + columns
    # A scalar index picks one row, which then needs no splits of its own.
    results = [ops.cast(splits, nested_splits[0].dtype) for splits in results[rank == 0 :]]
    return [results, ops.gather(values, picked, wrap=False)]


def _coordinates(nested_splits: list[Value], values: Value) -> tuple[Value, Value]:
    coordinates, shape = ops.ragged_to_sparse([ops.cast(splits, INT64) for splits in nested_splits])
    fits = ops.equal(ops.size_of(coordinates, 0), ops.size_of(values, 0))
    ops.check(fits, message="the rows must hold exactly the values given")
    return coordinates, shape


@tensorflow_op("RaggedTensorToSparse")
def ragged_to_sparse(nested_splits: list[Value], values: Value) -> list[Value]:
    outer, shape = _coordinates(nested_splits, values)
    positions, sizes = ops.arange(0, ops.size_of(values), 1), ops.shape_of(values)
    inner = ops.unravel_positions(positions, sizes)
    indices = ops.concat(ops.gather(outer, inner[:, 0]), inner[:, 1:], axis=1)
    return [indices, ops.flatten(values), ops.concat(shape, sizes[1:])]


def _nested_splits(partitions: list[Value], kinds: tuple[str, ...]) -> list[Value]:
    nested, rows = [], None
    for partition, kind in zip(partitions, kinds, strict=True):
        partition = ops.cast(partition, INT64)
        if kind == "FIRST_DIM_SIZE":
            rows = ops.scalar(partition)
            continue
        partition = ops.ensure_rank(partition, 1)
        if kind == "VALUE_ROWIDS" and rows is not None:
            ops.check(ops.row_lengths(partition) >= 0, message="row ids must be sorted")
            partition = ops.row_splits(ops.segment_sizes(partition, rows))
        elif kind != "ROW_SPLITS":
            raise GraphFerryError(f"row_partition_types={list(kinds)} is not supported")
        nested.append(partition)
        rows = partition[-1]
    return nested


@tensorflow_op("RaggedTensorToTensor", limits="Rows must be given by splits or by sorted row ids.")
def ragged_to_tensor(
    shape: Value,
    values: Value,
    default: Value,
    partitions: list[Value],
    *,
    row_partition_types: tuple[str, ...],
) -> Value:
    """A size of -1 in `shape`, or -1 for the whole of it, stands for the least that fits."""
    nested = _nested_splits(partitions, row_partition_types)
    coordinates, least = _coordinates(nested, values)
    depth, inner = len(nested) + 1, ops.shape_of(values)[1:]
    wanted = ops.broadcast_to(ops.cast(shape, INT64), [depth + ops.size_of(inner)])
    fits = (wanted[depth:] < 0) | ops.equal(wanted[depth:], inner)
    ops.check(fits, message="the shape must end with that of the values")
    # Size by size, so that the ones that are given stay known.
    outer = ops.integers([_size_or(wanted[axis], least[axis]) for axis in range(depth)])
    kept = ops.nonzero(ops.reduce_all(coordinates < outer, 1))
    blank = ops.broadcast_to(default, ops.concat(outer, inner))
    return ops.scatter_nd(blank, ops.gather_nd(coordinates, kept), ops.gather_nd(values, kept))


def _size_or(size: Value, otherwise: Value) -> Value:
    if size.known is None:
        return ops.select(size < 0, otherwise, size)
    return otherwise if size.known < 0 else size
