"""Pieces for sparse tensors (coordinates and values) and ragged ones (row splits and values).

Row `i` of a ragged tensor is `values[splits[i]:splits[i + 1]]`. All positions here are int64.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.graph import Value


def _strides(shape: Value) -> Value:
    return ops.cumprod(shape, exclusive=True, reverse=True)


def ravel_coordinates(coordinates: Value, shape: Value) -> Value:
    """The row-major position in `shape` of the coordinates along the last axis."""
    return ops.reduce_sum(coordinates * _strides(shape), -1)


def unravel_positions(positions: Value, shape: Value) -> Value:
    """The inverse of `ravel_coordinates`."""
    sizes = ops.maximum(shape, 1)
    return ops.expand_dims(positions, -1) // _strides(sizes) % sizes


def row_splits(lengths: Value) -> Value:
    """The splits of rows that have `lengths`."""
    return ops.concat(ops.integers([0]), ops.cumsum(lengths))


def row_lengths(splits: Value) -> Value:
    return splits[1:] - splits[:-1]


def rows_and_columns(splits: Value) -> tuple[Value, Value]:
    """For each value of a ragged tensor, its row and its place in that row."""
    positions = ops.arange(0, splits[-1], 1)
    rows = ops.searchsorted(splits[1:], positions, right=True)
    return rows, positions - ops.gather(splits, rows)


def ragged_to_sparse(nested_splits: Sequence[Value]) -> tuple[Value, Value]:
    """The coordinates of each value, and the least shape that holds them. Outer splits first."""
    sizes = [ops.size_of(nested_splits[0]) - 1]
    coordinates = ops.expand_dims(ops.arange(0, sizes[0], 1), 1)
    for splits in nested_splits:
        lengths = row_lengths(splits)
        fits = ops.equal(splits[0], 0) & ops.equal(
            ops.size_of(lengths), ops.size_of(coordinates, 0)
        )
        ops.check(
            fits & ops.reduce_all(lengths >= 0),
            message="row splits must rise from zero, with a row for each item of the level above",
        )
        rows, columns = rows_and_columns(splits)
        coordinates = ops.concat(ops.gather(coordinates, rows), ops.expand_dims(columns, 1), axis=1)
        sizes.append(ops.maximum(ops.reduce_max(lengths), 0))
    return coordinates, ops.integers(sizes)


def checked_rows(splits: Value, count: Value) -> Value:
    """The row of each of `count` values, provided that `splits` divides just that many."""
    splits = ops.ensure_rank(ops.cast(splits, "int64"), 1)
    fits = ops.equal(splits[0], 0) & ops.equal(splits[-1], count)
    ops.check(
        fits & ops.reduce_all(row_lengths(splits) >= 0),
        message="row splits must rise from zero to the number of values",
    )
    return rows_and_columns(splits)[0]


def compress_rows(kept: Value, *tensors: Value) -> list[Value]:
    """The rows of each tensor for which the vector `kept` is true."""
    positions = ops.flatten(ops.nonzero(kept))
    return [ops.gather(x, positions, wrap=False) for x in tensors]


def group_coordinates(coordinates: Value) -> tuple[Value, Value]:
    """The distinct rows of a matrix in row-major order, and which of them each row is."""
    distinct, _, groups, _ = ops.unique(coordinates, ascending=True)
    return distinct, groups


def sort_by(keys: Value, *tensors: Value) -> list[Value]:
    """The rows of each tensor in the order of the vector `keys`, with ties left as they are."""
    order = ops.argsort(keys)
    return [ops.gather(x, order, wrap=False) for x in tensors]
