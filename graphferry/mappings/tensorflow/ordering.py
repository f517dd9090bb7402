"""TensorFlow's ops that rank, search and compare sets of elements."""

from __future__ import annotations

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT32, INT64, DType, is_float
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice


# With sorted=false any order is right, the sorted one included.
@tensorflow_op("TopKV2", op=ops.top_k, ignores=["sorted"])
def top_k_v2(x: Value, k: Value, *, index_type: DType) -> tuple[Value, Value]:
    values, indices = ops.top_k(x, ops.cast(k, INT64))
    return values, ops.cast(indices, index_type)


@tensorflow_op("TopK", ignores=["sorted"])
def top_k(x: Value, *, k: int) -> tuple[Value, Value]:
    return top_k_v2(x, ops.constant(k), index_type=INT32)


@tensorflow_op("InTopKV2")
def in_top_k_v2(scores: Value, targets: Value, k: Value) -> Value:
    """False where the target is no class, or where any score of the row is not finite."""
    targets, classes = ops.cast(targets, INT64), ops.size_of(scores, 1)
    is_class = (targets >= 0) & (targets < classes)
    padded = ops.pad(scores, [[0, 0], [0, 1]], 0)
    own = ops.gather(padded, ops.select(is_class, targets, classes), axis=1, batch_dims=1)
    better = ops.reduce_sum(ops.cast(scores > ops.expand_dims(own, 1), INT64), 1)
    return is_class & ops.reduce_all(ops.is_finite(scores), 1) & (better < ops.cast(k, INT64))


@tensorflow_op("InTopK")
def in_top_k(scores: Value, targets: Value, *, k: int) -> Value:
    return in_top_k_v2(scores, targets, ops.constant(k))


@tensorflow_op("NthElement")
def nth_element(x: Value, n: Value, *, reverse: bool) -> Value:
    n = ops.cast(n, INT64)
    return ops.gather(ops.top_k(x, n + 1, largest=reverse)[0], n, -1, wrap=False)


@tensorflow_op("UniqueWithCountsV2", op=ops.unique)
@tensorflow_op("UniqueWithCounts")
def unique_with_counts(x: Value, axis: Value | None = None, *, out_idx: DType) -> list[Value]:
    if axis is None or axis.shape == (0,):
        values, _, inverse, counts = ops.unique(ops.ensure_rank(x, 1))
    else:
        # A vector of one axis, or of none for the only one.
        ops.check(ops.size_of(axis) <= 1, message="at most one axis can be given")
        values, _, inverse, counts = ops.unique(x, ops.reduce_sum(axis))
    return [values, ops.cast(inverse, out_idx), ops.cast(counts, out_idx)]


@tensorflow_op("Unique", "UniqueV2")
def unique(x: Value, axis: Value | None = None, *, out_idx: DType) -> list[Value]:
    return unique_with_counts(x, axis, out_idx=out_idx)[:2]


@tensorflow_op("ListDiff")
def list_diff(x: Value, y: Value, *, out_idx: DType) -> tuple[Value, Value]:
    kept = ops.flatten(ops.nonzero(~ops.is_in(ops.ensure_rank(x, 1), y)))
    return ops.gather(x, kept), ops.cast(kept, out_idx)


@tensorflow_op("LowerBound")
def lower_bound(rows: Value, values: Value, *, out_type: DType) -> Value:
    places = ops.searchsorted(rows, values)
    if is_float(values.dtype):
        places = ops.select(ops.is_nan(values), 0, places)
    return ops.cast(places, out_type)


@tensorflow_op("UpperBound")
def upper_bound(rows: Value, values: Value, *, out_type: DType) -> Value:
    return ops.cast(ops.searchsorted(rows, values, right=True), out_type)


@tensorflow_op("Bucketize")
def bucketize(x: Value, *, boundaries: tuple[float, ...]) -> Value:
    if list(boundaries) != sorted(boundaries):
        raise GraphFerryError("the boundaries must be sorted")
    x = x if is_float(x.dtype) else ops.cast(x, FLOAT32)
    return upper_bound(ops.constant(boundaries, x.dtype), x, out_type=INT32)


@tensorflow_op(
    "ApproxTopK",
    ignores=["recall_target", "reduction_input_size_override"],
    limits="The result is exact, as on a CPU. aggregate_to_topk=False is refused.",
)
def approximate_top_k(
    x: Value, *, k: int, reduction_dimension: int, is_max_k: bool, aggregate_to_topk: bool
) -> tuple[Value, Value]:
    choice(aggregate_to_topk, {True: None}, "aggregate_to_topk")
    values, indices = ops.top_k(x, k, reduction_dimension, is_max_k)
    return values, ops.cast(indices, INT32)


@tensorflow_op("NearestNeighbors")
def nearest_neighbors(points: Value, centres: Value, k: Value) -> tuple[Value, Value]:
    """The indices of the nearest centres, and their squared distances."""
    points, centres = ops.ensure_rank(points, 2), ops.ensure_rank(centres, 2)
    products = points @ ops.matrix_transpose(centres)
    distances = ops.squared_norm(points, 1, True) - 2 * products + ops.squared_norm(centres, 1)
    nearest, indices = ops.top_k(distances, ops.minimum(k, ops.size_of(centres, 0)), largest=False)
    return indices, nearest
