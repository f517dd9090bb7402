"""TensorFlow's parsers of `Example` and `SequenceExample` records."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, INT64, STRING, DType, dtype_name, zeros
from graphferry.graph.op import as_value
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.strings import sparse_rows

_LIMITS = "The keys must be constant."


def _filled(slots: Value, values: Value, fill: Value) -> Value:
    """`values` in the true places of `slots`, and `fill` in the others."""
    return ops.scatter_nd(ops.broadcast_to(fill, ops.shape_of(slots)), ops.nonzero(slots), values)


def _dense(key: str, values: Value, counts: Value, default: Value, shape: Any) -> Value:
    if shape is None or None in shape[1:]:
        raise GraphFerryError(f"only the first size of feature {key!r} can be unknown")
    rows = ops.shape_of(counts)
    if shape and shape[0] is None:
        stride, counts = math.prod(shape[1:]), ops.maximum(counts, 0)
        message = f"feature {key!r} must have a multiple of {stride} values, not"
        ops.check(ops.equal(counts % stride, 0), counts, message=message)
        slots = ops.leading_slots(counts)
        padded = _filled(slots, values, ops.scalar(default))
        return ops.reshape(padded, ops.concat(rows, [ops.size_of(slots, -1) // stride, *shape[1:]]))
    size, is_given = math.prod(shape), counts >= 0
    message = f"feature {key!r} must have {size} values, not"
    ops.check(~is_given | ops.equal(counts, size), counts, message=message)
    message = f"feature {key!r} is required, but a record lacks it"
    ops.check(is_given | (ops.size_of(default) >= size), message=message)
    # A required feature has an empty default, which is never read.
    fill = ops.concat(ops.flatten(default), ops.broadcast_to(ops.zero(default.dtype), [size]))
    slots = ops.broadcast_to(ops.expand_dims(is_given, -1), [size])
    return ops.reshape(_filled(slots, values, fill[:size]), ops.concat(rows, list(shape)))


def _names(*groups: Value) -> list[str]:
    keys = (key for group in groups for key in ops.flatten(group).static("the keys"))
    return [key.decode(errors="surrogateescape") for key in keys]


def _vector(keys: Sequence[Any]) -> Value:
    return ops.stack([as_value(key) for key in keys]) if keys else ops.constant(zeros(0, STRING))


def _row_splits(counts: Value, dtype: DType) -> Value:
    return ops.cast(ops.row_splits(ops.maximum(ops.flatten(counts), 0)), dtype)


@tensorflow_op("ParseExampleV2", ignores=["num_sparse"], limits=_LIMITS)
def parse_example(
    records: Value,
    names: Value,
    sparse_keys: Value,
    dense_keys: Value,
    ragged_keys: Value,
    defaults: Sequence[Value],
    *,
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[Any],
    ragged_value_types: Sequence[DType] = (),
    ragged_split_types: Sequence[DType] = (),
) -> list[Any]:
    keys = _names(sparse_keys, dense_keys, ragged_keys)
    dtypes = [*sparse_types, *(default.dtype for default in defaults), *ragged_value_types]
    names_of_dense = keys[len(sparse_types) :][: len(defaults)]
    parsed = ops.parse_example(records, keys, list(map(dtype_name, dtypes)), names_of_dense)
    features = zip(keys, parsed[::2], parsed[1::2], strict=True)
    sparse = [sparse_rows(*next(features)[1:]) for _ in sparse_types]
    dense = [_dense(*next(features), *pair) for pair in zip(defaults, dense_shapes, strict=True)]
    ragged = [
        (values, _row_splits(counts, dtype))
        for (_, values, counts), dtype in zip(features, ragged_split_types, strict=True)
    ]
    return [*map(list, zip(*sparse, strict=True)), dense, *map(list, zip(*ragged, strict=True))]


@tensorflow_op("ParseExample", limits=_LIMITS)
def parse_batch(
    records: Value,
    names: Value,
    sparse_keys: Sequence[Value],
    dense_keys: Sequence[Value],
    defaults: Sequence[Value],
    *,
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[Any],
) -> list[Any]:
    keys = _vector(sparse_keys), _vector(dense_keys), _vector(())
    inputs = ops.ensure_rank(records, 1), names, *keys, defaults
    return parse_example(*inputs, sparse_types=sparse_types, dense_shapes=dense_shapes)


@tensorflow_op("ParseSingleExample", ignores=["num_sparse"])
def parse_single(
    record: Value,
    defaults: Sequence[Value],
    *,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[Any],
) -> list[Any]:
    keys = _vector(sparse_keys), _vector(dense_keys), _vector(())
    inputs = ops.ensure_rank(record, 0), record, *keys, defaults
    return parse_example(*inputs, sparse_types=sparse_types, dense_shapes=dense_shapes)


class _FeatureList(NamedTuple):
    key: str
    values: Value
    widths: Value
    """How many values each step has."""
    steps: Value
    """How many steps each record has, or -1 if it lacks the list."""

    def sparse(self) -> list[Value]:
        nested = [_row_splits(self.steps, INT64), ops.row_splits(self.widths)]
        indices, shape = ops.ragged_to_sparse(nested)
        first = 1 - ops.rank_of(self.steps)
        return [indices[:, first:], self.values, shape[first:]]

    def dense(self, shape: Any, is_optional: Value) -> list[Value]:
        if shape is None or None in shape:
            raise GraphFerryError(f"the steps of feature list {self.key!r} need a known shape")
        message = f"feature list {self.key!r} is required, but a record lacks it"
        ops.check(is_optional | (self.steps >= 0), message=message)
        size, lengths = math.prod(shape), ops.maximum(self.steps, 0)
        message = f"each step of feature list {self.key!r} must have {size} values, not"
        ops.check(ops.equal(self.widths, size), self.widths, message=message)
        blank = ops.zero(self.values.dtype)
        return [_dense(self.key, self.values, lengths * size, blank, (None, *shape)), lengths]

    def ragged(self, dtype: DType) -> list[Value]:
        return [self.values, _row_splits(self.steps, dtype), _row_splits(self.widths, dtype)]


def _by_output(features: Sequence[list[Value]]) -> list[Value]:
    return [part for parts in zip(*features, strict=True) for part in parts]


@tensorflow_op("ParseSequenceExampleV2", limits=_LIMITS)
def parse_sequence(
    records: Value,
    names: Value,
    context_sparse: Value,
    context_dense: Value,
    context_ragged: Value,
    sparse_keys: Value,
    dense_keys: Value,
    ragged_keys: Value,
    optional: Value,
    defaults: Sequence[Value],
    *,
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[Any],
    feature_list_dense_types: Sequence[DType],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[Any],
    context_ragged_value_types: Sequence[DType] = (),
    context_ragged_split_types: Sequence[DType] = (),
    feature_list_ragged_value_types: Sequence[DType] = (),
    feature_list_ragged_split_types: Sequence[DType] = (),
) -> list[Any]:
    context = []
    if _names(context_sparse, context_dense, context_ragged):
        context = parse_example(
            *(records, names, context_sparse, context_dense, context_ragged, defaults),
            sparse_types=context_sparse_types,
            dense_shapes=context_dense_shapes,
            ragged_value_types=context_ragged_value_types,
            ragged_split_types=context_ragged_split_types,
        )
    if not (keys := _names(sparse_keys, dense_keys, ragged_keys)):
        return context
    dtypes = *feature_list_sparse_types, *feature_list_dense_types, *feature_list_ragged_value_types
    parsed = ops.parse_feature_lists(records, keys, list(map(dtype_name, dtypes)))
    lists = map(_FeatureList, keys, parsed[::3], parsed[1::3], parsed[2::3])
    sparse = [next(lists).sparse() for _ in feature_list_sparse_types]
    dense = [next(lists).dense(x, optional[i]) for i, x in enumerate(feature_list_dense_shapes)]
    ragged = [next(lists).ragged(dtype) for dtype in feature_list_ragged_split_types]
    return [context, _by_output(sparse), _by_output(dense), _by_output(ragged)]


@tensorflow_op("ParseSequenceExample", ignores=["Ncontext_dense"])
def parse_sequence_batch(
    records: Value,
    names: Value,
    defaults: Sequence[Value],
    *,
    feature_list_dense_missing_assumed_empty: Sequence[str],
    context_sparse_keys: Sequence[Any],
    context_dense_keys: Sequence[Any],
    feature_list_sparse_keys: Sequence[Any],
    feature_list_dense_keys: Sequence[Any],
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[Any],
    feature_list_dense_types: Sequence[DType],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[Any],
) -> list[Any]:
    dense, none = _vector(feature_list_dense_keys), _vector(())
    optional = [key in feature_list_dense_missing_assumed_empty for key in _names(dense)]
    return parse_sequence(
        *(records, names, _vector(context_sparse_keys), _vector(context_dense_keys), none),
        *(_vector(feature_list_sparse_keys), dense, none, ops.constant(optional, BOOL), defaults),
        context_sparse_types=context_sparse_types,
        context_dense_shapes=context_dense_shapes,
        feature_list_dense_types=feature_list_dense_types,
        feature_list_sparse_types=feature_list_sparse_types,
        feature_list_dense_shapes=feature_list_dense_shapes,
    )


@tensorflow_op("ParseSingleSequenceExample", limits=_LIMITS)
def parse_single_sequence(
    record: Value,
    optional: Value,
    context_sparse: Sequence[Value],
    context_dense: Sequence[Value],
    sparse_keys: Sequence[Value],
    dense_keys: Sequence[Value],
    defaults: Sequence[Value],
    name: Value,
    *,
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[Any],
    feature_list_dense_types: Sequence[DType],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[Any],
) -> list[Any]:
    results = parse_sequence_batch(
        *(ops.ensure_rank(record, 0), name, defaults),
        feature_list_dense_missing_assumed_empty=_names(optional),
        context_sparse_keys=context_sparse,
        context_dense_keys=context_dense,
        feature_list_sparse_keys=sparse_keys,
        feature_list_dense_keys=dense_keys,
        context_sparse_types=context_sparse_types,
        context_dense_shapes=context_dense_shapes,
        feature_list_dense_types=feature_list_dense_types,
        feature_list_sparse_types=feature_list_sparse_types,
        feature_list_dense_shapes=feature_list_dense_shapes,
    )
    # It does not give the lengths of the dense lists.
    return [*results[:2], results[2][: len(dense_keys)]] if dense_keys else results
