"""Ragged and sparse tensors that are packed into the elements of another, as `map_fn` packs them.

TensorFlow's element is a variant. Ours is a string of serialised tensors, so lists, loops and
exports carry it like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Shape, TensorType, Value
from graphferry.graph.dtypes import INT64, STRING, DType
from graphferry.graph.types import join_types
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.sparse_arithmetic import (
    check_bounds,
    check_order,
    sparse_tensor,
)
from graphferry.mappings.tensorflow.state import Site


def _serialized(*parts: Value, packed: bool = False) -> Value:
    return ops.stack([ops.serialize_tensor(part, packed) for part in parts])


def _stacked(count: Value, element: Callable[[Value], Value], shape: tuple[int, ...]) -> Value:
    items = ops.tabulate(count, lambda i: ops.ensure_shape(element(i), shape), STRING)
    return ops.sequence_stack(items, -1, shape=shape)


def _concatenated(texts: Value, dtype: DType, shape: Shape) -> tuple[Value, Value]:
    """The serialised tensors in a vector, joined along their first axes, and the length of each."""
    count = ops.size_of(texts)
    items = ops.tabulate(
        count, lambda i: ops.ensure_shape(ops.parse_tensor(texts[i], dtype), shape), dtype
    )
    lengths = ops.tabulate(count, lambda i: ops.size_of(ops.sequence_get(items, i, -1), 0), INT64)
    joined = ops.sequence_concat(items, ops.integers([0] * len(shape or [0])), shape=shape)
    return joined, ops.sequence_stack(lengths, -1, shape=())


def _packed_types(site: Site, dtype: DType, ragged_rank: int) -> list[Any]:
    """The types of the values that have been packed so far, since a string does not keep them."""
    return site.store.shared(("ragged values", dtype, ragged_rank), list)


@tensorflow_op("RaggedTensorToVariant")
def pack_ragged(
    nested_splits: Sequence[Value], values: Value, *, batched_input: bool, site: Site
) -> Value:
    nested = [ops.ensure_rank(ops.cast(splits, INT64), 1) for splits in nested_splits]
    rows = TensorType(values.dtype, values.shape and (None, *values.shape[1:]))
    if batched_input and not nested:
        rows = TensorType(values.dtype, values.shape and (None, *values.shape[2:]))
    _packed_types(site, values.dtype, max(len(nested) - batched_input, 0)).append(rows)
    if not batched_input:
        return ops.serialize_tensor(_serialized(*map(ops.row_lengths, nested), values))

    def pack_row(i: Value) -> Value:
        if not nested:
            return ops.serialize_tensor(_serialized(values[i]))
        start, stop, lengths = nested[0][i], nested[0][i + 1], []
        for splits in nested[1:]:
            lengths.append(ops.row_lengths(splits[start : stop + 1]))
            start, stop = splits[start], splits[stop]
        return ops.serialize_tensor(_serialized(*lengths, values[start:stop]))

    count = ops.size_of(nested[0]) - 1 if nested else ops.size_of(values, 0)
    return _stacked(count, pack_row, ())


@tensorflow_op("RaggedTensorFromVariant", limits="The model itself must have packed the tensors.")
def unpack_ragged(
    packed: Value,
    *,
    input_ragged_rank: int,
    output_ragged_rank: int,
    Tvalues: DType,
    Tsplits: DType,
    site: Site,
) -> list[Any]:
    depth = input_ragged_rank
    if depth < 0:
        depth = max(output_ragged_rank - packed.ndim, 0)
    if output_ragged_rank < depth:
        raise GraphFerryError("output_ragged_rank must not be below input_ragged_rank")
    types = _packed_types(site, Tvalues, depth)
    shape = reduce(join_types, types).shape if types else None
    # Without a ragged axis, the elements of a vector are stacked as they are.
    is_stacked = output_ragged_rank == 0 and packed.rank == 1
    packed = ops.ensure_rank(packed, 1 if is_stacked else output_ragged_rank - depth)

    def parts_of(text: Value) -> Value:
        return ops.ensure_shape(ops.parse_tensor(text, STRING), [depth + 1])

    kinds = [*[(INT64, (None,))] * depth, (Tvalues, shape)]
    if packed.ndim == 0:
        pairs = zip(parts_of(packed), kinds, strict=True)
        *lengths, values = (ops.ensure_shape(ops.parse_tensor(x, k[0]), k[1]) for x, k in pairs)
    else:
        flat, sizes = ops.flatten(packed), ops.shape_of(packed)
        table = _stacked(ops.size_of(flat), lambda i: parts_of(flat[i]), (depth + 1,))
        if is_stacked:
            items = ops.tabulate(
                sizes[0], lambda i: ops.parse_tensor(table[i, 0], Tvalues), Tvalues
            )
            return [ops.sequence_stack(items, ops.integers([0])[:0])]
        columns = [_concatenated(table[:, i], *kind) for i, kind in enumerate(kinds)]
        uniform = [
            ops.broadcast_to(sizes[axis], [ops.reduce_prod(sizes[:axis])])
            for axis in range(1, packed.ndim)
        ]
        *inner, values = (joined for joined, _ in columns)
        lengths = [*uniform, columns[0][1], *inner]
    return [[ops.cast(ops.row_splits(x), Tsplits) for x in lengths], values]


@tensorflow_op("SerializeSparse")
def pack_sparse(indices: Value, values: Value, shape: Value) -> Value:
    return _serialized(*sparse_tensor(indices, values, shape), packed=True)


@tensorflow_op("SerializeManySparse")
def pack_sparse_rows(indices: Value, values: Value, shape: Value) -> Value:
    indices, values, shape = sparse_tensor(indices, values, shape)
    ops.check(ops.size_of(shape) > 1, message="the sparse tensor needs at least two axes")
    check_bounds(indices, shape)
    check_order(indices)
    splits = ops.row_splits(ops.segment_sizes(indices[:, 0], shape[0]))

    def pack_row(i: Value) -> Value:
        row = slice(splits[i], splits[i + 1])
        return _serialized(indices[row, 1:], values[row], shape[1:], packed=True)

    return _stacked(shape[0], pack_row, (3,))


@tensorflow_op("DeserializeSparse", "DeserializeManySparse")
def unpack_sparse(packed: Value, *, dtype: DType) -> list[Value]:
    ops.check(ops.equal(ops.size_of(packed, -1), 3), message="a sparse tensor has three parts")
    table, batch = ops.reshape(packed, [-1, 3]), ops.shape_of(packed)[:-1]
    ops.check(ops.size_of(table) > 0, message="there must be at least one sparse tensor")
    inner, counts = _concatenated(table[:, 0], INT64, (None, None))
    values, _ = _concatenated(table[:, 1], dtype, (None,))
    sizes, _ = _concatenated(table[:, 2], INT64, (None,))
    shape = ops.reduce_max(ops.reshape(sizes, [ops.size_of(table, 0), ops.size_of(inner, 1)]), 0)
    outer = ops.unravel_positions(ops.rows_and_columns(ops.row_splits(counts))[0], batch)
    return [ops.concat(outer, inner, axis=1), values, ops.concat(batch, shape)]
