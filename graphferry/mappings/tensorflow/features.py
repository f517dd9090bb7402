"""TensorFlow's ops that make features: crosses, counts, buckets and fingerprints."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, INT32, INT64, STRING, DType
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.sparse_arithmetic import Sparse, check_bounds, sparse_tensor

Column = tuple[Value, Value]
"""The values of a feature, and how many of them each example has."""

_UINT64: DType = np.dtype(np.uint64)
_CROSS_MULTIPLIER = 0xC6A4A7935BD1E995


def _sparse_column(indices: Value, values: Value, shape: Value) -> Column:
    indices, values, shape = sparse_tensor(indices, values, ops.ensure_shape(shape, [2]))
    steps = ops.row_lengths(ops.pad(indices[:, 0], [[1, 0]], 0))
    ops.check(steps >= 0, message="the rows of a sparse feature must be in order")
    return values, ops.segment_sizes(indices[:, 0], shape[0])


def _dense_column(x: Value) -> Column:
    sizes = ops.shape_of(ops.ensure_rank(x, 2))
    return ops.flatten(x), ops.broadcast_to(sizes[1], sizes[:1])


def _ragged_column(values: Value, splits: Value) -> Column:
    values = ops.ensure_rank(values, 1)
    rows = ops.checked_rows(splits, ops.size_of(values))
    return values, ops.segment_sizes(rows, ops.size_of(splits) - 1)


def _columns(*inputs: Sequence[Value]) -> list[Column]:
    """The features of a sparse cross: its indices, values and shapes, then its dense inputs."""
    return [*map(_sparse_column, *inputs[:3]), *map(_dense_column, inputs[3])]


def _crossed(
    columns: Sequence[Column], encode: Callable[[Value], Value]
) -> tuple[list[Value], Value]:
    """Each feature's part in every combination, the last varying fastest, and the row splits."""
    if not columns:
        raise GraphFerryError("a cross needs at least one feature")
    for _, counts in columns[1:]:
        fits = ops.equal(ops.size_of(counts), ops.size_of(columns[0][1]))
        ops.check(fits, message="the features must have one batch size")
    splits = ops.row_splits(reduce(ops.multiply, [counts for _, counts in columns]))
    rows, rest = ops.rows_and_columns(splits)
    parts = []
    for values, counts in reversed(columns):
        count, start = (ops.gather(x, rows, wrap=False) for x in (counts, ops.row_splits(counts)))
        parts.append(ops.gather(encode(values), start + rest % count, wrap=False))
        rest = rest // count
    return parts[::-1], splits


def _joined(columns: Sequence[Column], separator: Any = "_X_") -> tuple[Value, Value]:
    parts, splits = _crossed(columns, lambda x: x if x.dtype == STRING else ops.as_string(x, "%d"))
    return reduce(lambda a, b: a + separator + b, parts), splits


def _hash_input(x: Value) -> Value:
    return ops.string_fingerprint(x) if x.dtype == STRING else ops.cast(x, _UINT64)


def _chained(a: Value, b: Value) -> Value:
    """One hash of two, as TensorFlow's FingerprintCat64 makes it."""
    factor = ops.constant(_CROSS_MULTIPLIER, _UINT64)

    def mixed(x: Value) -> Value:
        return ops.bitwise_xor(x, ops.right_shift(x, 47))

    both = ops.bitwise_xor(ops.bitwise_xor(a, factor), mixed(b * factor) * factor)
    return mixed(mixed(both * factor) * factor)


def _hashed(columns: Sequence[Column], buckets: Value, key: int | None) -> tuple[Value, Value]:
    parts, splits = _crossed(columns, _hash_input)
    start = [] if key is None else [ops.constant(key % 2**64, _UINT64)]
    buckets = ops.cast(ops.select(buckets > 0, buckets, 2**63 - 1), _UINT64)
    return ops.cast(reduce(_chained, start + parts) % buckets, INT64), splits


def _as_sparse(values: Value, splits: Value) -> Sparse:
    indices, shape = ops.ragged_to_sparse([splits])
    return indices, values, shape


@tensorflow_op("SparseCross", ignores=["internal_type"])
def sparse_cross(
    *inputs: Sequence[Value], hashed_output: bool, num_buckets: int, hash_key: int
) -> Sparse:
    columns, buckets = _columns(*inputs), ops.constant(num_buckets, INT64)
    return _as_sparse(*(_hashed(columns, buckets, hash_key) if hashed_output else _joined(columns)))


@tensorflow_op("SparseCrossV2")
def joined_cross(*inputs: Any) -> Sparse:
    return _as_sparse(*_joined(_columns(*inputs[:4]), ops.ensure_rank(inputs[4], 0)))


@tensorflow_op("SparseCrossHashed", limits="strong_hash must be false.")
def hashed_cross(
    indices: Any, values: Any, shapes: Any, dense: Any, buckets: Value, strong: Value, salt: Value
) -> Sparse:
    ops.check(~strong, message="a cross with strong_hash is not supported")
    # TensorFlow hashes the first four bytes of a sparse integer, and a dense one not at all.
    values = [
        x if x.dtype == STRING else ops.string_from_bytes(ops.bitcast(x, "uint8")[..., :4])
        for x in values
    ]
    return _as_sparse(*_hashed(_columns(indices, values, shapes, dense), ops.scalar(buckets), None))


@tensorflow_op("RaggedCross")
def ragged_cross(
    *inputs: Sequence[Value],
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: DType,
) -> tuple[Value, Value]:
    kinds = {
        "R": map(_ragged_column, *inputs[:2]),
        "S": map(_sparse_column, *inputs[2:5]),
        "D": map(_dense_column, inputs[5]),
    }
    if sorted(input_order) != [*"D" * len(inputs[5]), *"R" * len(inputs[0]), *"S" * len(inputs[2])]:
        raise GraphFerryError(f"input_order={input_order!r} does not match the inputs")
    columns = [next(kinds[kind]) for kind in input_order]
    buckets = ops.constant(num_buckets, INT64)
    values, splits = _hashed(columns, buckets, hash_key) if hashed_output else _joined(columns)
    return values, ops.cast(splits, out_row_splits_type)


def _counted(values: Value, weights: Value, binary: bool) -> tuple[Value, Value]:
    """The numbers to count, as a vector of int64, and the weight of each."""
    values = ops.cast(ops.flatten(values), INT64)
    ops.check(values >= 0, message="the numbers to count must not be negative")
    count, given = ops.size_of(values), ops.size_of(weights)
    fits = ops.equal(given, 0) | ops.equal(given, count)
    ops.check(fits, message="the weights must be empty, or match the numbers to count")
    if binary:
        return values, ops.full_like(values, 1, weights.dtype)
    return values, ops.pad(ops.flatten(weights), [[0, count - given]], 1)


def _sparse_batch(indices: Value, values: Value, shape: Value) -> tuple[Value, Value]:
    """The row of each value, and the shape of the batch, which is empty for a vector."""
    indices, _, shape = sparse_tensor(indices, values, shape)
    check_bounds(indices, shape)
    return ops.select(ops.size_of(shape) > 1, indices[:, 0], 0), shape[:-1][:1]


def _ragged_batch(splits: Value, values: Value) -> tuple[Value, Value]:
    return ops.checked_rows(splits, ops.size_of(values)), ops.integers([ops.size_of(splits) - 1])


def _dense_counts(
    rows: Value, batch: Value, values: Value, bins: Value, weights: Value, binary: bool
) -> Value:
    values, weights = _counted(values, weights, binary)
    bins = ops.cast(ops.scalar(bins), INT64)
    ops.check(bins >= 0, message="the number of bins must not be negative")
    ids = ops.select(values < bins, rows * bins + values, -1)
    totals = ops.segment_reduce(weights, ids, ops.reduce_prod(batch) * bins, 0)
    totals = ops.reshape(totals, ops.concat(batch, ops.integers([bins])))
    return ops.minimum(totals, 1) if binary else totals


@tensorflow_op("RaggedBincount")
def ragged_bincount(
    splits: Value, values: Value, bins: Value, weights: Value, *, binary_output: bool
) -> Value:
    return _dense_counts(*_ragged_batch(splits, values), values, bins, weights, binary_output)


@tensorflow_op("SparseBincount")
def sparse_bincount(
    indices: Value, values: Value, shape: Value, bins: Value, weights: Value, *, binary_output: bool
) -> Value:
    rows, batch = _sparse_batch(indices, values, shape)
    return _dense_counts(rows, batch, values, bins, weights, binary_output)


def _dense_batch(values: Value) -> tuple[Value, Value]:
    rank = ops.rank_of(values)
    ops.check((rank > 0) & (rank < 3), message="the numbers must be a vector or a matrix")
    rows = ops.arange(0, ops.size_of(values), 1) // ops.maximum(ops.size_of(values, -1), 1)
    return rows, ops.shape_of(values)[:-1]


def _sparse_counts(source_op: str, batch_of: Callable[..., Any], position: int) -> None:
    """`batch_of` takes all the inputs but the weights. The one at `position` is counted."""

    @tensorflow_op(source_op)
    def mapping(*inputs: Value, minlength: int, maxlength: int, binary_output: bool) -> Sparse:
        rows, batch = batch_of(*inputs[:-1])
        values, weights = _counted(inputs[position], inputs[-1], binary_output)
        bins: Any = maxlength
        if maxlength < 0:
            bins = ops.maximum(ops.segment_count(values), max(minlength, 1))
        else:
            rows, values, weights = ops.compress_rows(values < bins, rows, values, weights)
        indices, groups = ops.group_coordinates(ops.stack([rows, values], 1))
        totals = ops.segment_reduce(weights, groups, ops.size_of(indices, 0), 0)
        totals = ops.minimum(totals, 1) if binary_output else totals
        return indices[:, 1 - ops.size_of(batch) :], totals, ops.concat(batch, ops.integers([bins]))


_sparse_counts("DenseCountSparseOutput", _dense_batch, 0)
_sparse_counts("SparseCountSparseOutput", _sparse_batch, 1)
_sparse_counts("RaggedCountSparseOutput", _ragged_batch, 1)


@tensorflow_op("BoostedTreesBucketize")
def bucketize(features: Sequence[Value], boundaries: Sequence[Value]) -> list[Value]:
    """The first boundary that is not below each value, or else the last."""
    buckets = []
    for x, edges in zip(features, boundaries, strict=True):
        x, edges = ops.ensure_rank(x, 1), ops.flatten(edges)
        places = ops.select(ops.is_nan(x), 0, ops.searchsorted(edges[:-1], x))
        buckets.append(ops.cast(places, INT32))
    return buckets


@tensorflow_op("Fingerprint")
def fingerprint(data: Value, method: Value) -> Value:
    ops.check(ops.equal(method, "farmhash64"), method, message="unknown method of fingerprint:")

    def of_rows(x: Value) -> Value:
        raw = ops.cast(x, "uint8") if x.dtype == BOOL else ops.bitcast(x, "uint8")
        rows = ops.reshape(raw, [ops.size_of(x, 0), ops.reduce_prod(ops.shape_of(raw)[1:])])
        return ops.string_fingerprint(ops.string_from_bytes(rows))

    if data.dtype != STRING:
        return ops.bitcast(of_rows(data), "uint8")
    width = ops.reduce_prod(ops.shape_of(data)[1:])
    each = ops.reshape(ops.string_fingerprint(data), [ops.size_of(data, 0), width])
    # Several strings in a row give the fingerprint of their fingerprints.
    return ops.bitcast(
        ops.cond(width > 1, lambda: [of_rows(each)], lambda: [each[:, 0]])[0], "uint8"
    )
