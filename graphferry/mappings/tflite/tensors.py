"""TFLite's operators that rearrange, reduce or look up, where they differ from TensorFlow's."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, as_dtype
from graphferry.mappings import tflite_op
from graphferry.mappings.table import choice
from graphferry.mappings.tflite.borrowed import tensorflow_mapping
from graphferry.mappings.tflite.layers import finished
from graphferry.mappings.tflite.site import Site

_REDUCERS = {
    "MEAN": "Mean",
    "SUM": "Sum",
    "REDUCE_PROD": "Prod",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_ANY": "Any",
    "REDUCE_ALL": "All",
}


def _reducer(name: str) -> Callable[..., Value]:
    def mapping(x: Value, axes: Value, *, keep_dims: bool) -> Value:
        """An axis may be named twice."""
        axes = ops.flatten(axes)
        if axes.is_constant and x.rank is not None:
            distinct = {a + x.rank if a < 0 else a for a in axes.static("axes")} if x.rank else ()
            axes = ops.constant(sorted(distinct), INT64)
        return tensorflow_mapping(name).function(x, axes, keep_dims=keep_dims)

    return mapping


for _name, _theirs in _REDUCERS.items():
    tflite_op(_name, op=tensorflow_mapping(_theirs).op)(_reducer(_theirs))

tflite_op.renames({"DENSIFY": ops.identity})  # Sparse tensors are made dense as they are read.


@tflite_op("RESHAPE", op=ops.reshape)
def reshape(x: Value, shape: Value | None = None, *, new_shape: tuple[int, ...]) -> Value:
    """Old files have the shape as an option, where [0] stands for a scalar."""
    if shape is not None and shape.rank in (1, None):
        return ops.reshape(x, shape)
    return ops.reshape(x, ops.constant(() if new_shape == (0,) else new_shape, INT64))


@tflite_op("CONCATENATION", op=ops.concat)
def concatenation(first: Value, *rest: Value, axis: int, fused_activation_function: str) -> Value:
    parts = [ops.flatten(x) if x.rank == 0 else x for x in (first, *rest)]
    return finished(ops.concat(*parts, axis=axis), None, fused_activation_function)


@tflite_op("PACK", ignores=["values_count"])
def pack(first: Value, *rest: Value, axis: int) -> Value:
    return ops.stack([first, *rest], axis)


@tflite_op("GATHER", op=ops.gather)
def gather(x: Value, indices: Value, *, axis: int, batch_dims: int) -> Value:
    batch_dims += indices.ndim if batch_dims < 0 else 0
    return ops.gather(x, indices, axis, batch_dims, wrap=False)


@tflite_op("STRIDED_SLICE", op=ops.strided_slice)
def strided_slice(
    x: Value, begin: Value, end: Value, strides: Value, *, offset: bool, **masks: int
) -> Value:
    """With `offset`, the ends count from the beginnings."""
    if offset:
        if masks["ellipsis_mask"] or masks["new_axis_mask"]:
            raise GraphFerryError("offset is not supported with an ellipsis or a new axis")
        sizes = ops.cast(ops.shape_of(x)[: ops.size_of(begin)], begin.dtype)
        masked = [bool(masks["begin_mask"] >> i & 1) for i in range(begin.dims[0] or 0)]
        start = ops.maximum(ops.select(begin < 0, begin + sizes, begin), 0)
        first = ops.select(strides > 0, 0, sizes - 1)
        end = end + ops.select(np.array(masked), first, start)
        end = ops.select(end < 0, -sizes - 1, end)
    return tensorflow_mapping("StridedSlice").apply([x, begin, end, strides], masks)


@tflite_op("RFFT2D")
def rfft_2d(x: Value, lengths: Value, *, site: Site) -> Value:
    """Unlike TensorFlow, LiteRT pads an input that is too short."""
    missing = ops.maximum(ops.cast(lengths, INT64) - ops.shape_of(x)[-2:], 0)
    if missing.known is None or missing.known.any():
        x = ops.pad(x, ops.pad(missing[:, None], [[x.ndim - 2, 0], [1, 0]], 0), 0)
    return tensorflow_mapping("RFFT2D").apply([x, lengths], {"Tcomplex": site.dtype()})


@tflite_op("EMBEDDING_LOOKUP")
def embedding_lookup(ids: Value, table: Value) -> Value:
    return ops.gather(table, ids, wrap=False)


@tflite_op("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    ids: Value, indices: Value, dense_shape: Value, weights: Value, table: Value, *, combiner: str
) -> Value:
    """The weighted rows of `table`, combined along the last axis of a sparse tensor of ids."""
    outer = ops.cast(dense_shape[:-1], INT64)
    places = ops.cast(indices[:, :-1], INT64) * ops.cumprod(outer, exclusive=True, reverse=True)
    buckets, count = ops.reduce_sum(places, 1), ops.reduce_prod(outer)
    weights = ops.expand_dims(weights, range(1, table.ndim))

    def summed(x: Value) -> Value:
        return ops.segment_reduce(x, buckets, count, 0.0)

    divisors = {
        "SUM": None,
        "MEAN": lambda: summed(weights),
        "SQRTN": lambda: ops.sqrt(summed(weights * weights)),
    }
    y = summed(ops.gather(table, ids, wrap=False) * weights)
    if divisor := choice(combiner, divisors, "combiner"):
        y = ops.select(summed(ops.full_like(weights, 1)) > 0, y / divisor(), 0)
    return ops.reshape(y, ops.concat(outer, ops.shape_of(table)[1:]))


@tflite_op("HASHTABLE_LOOKUP")
def hashtable_lookup(queries: Value, keys: Value, values: Value) -> tuple[Value, Value]:
    """The row for each query among the sorted keys, or zeros; and whether it was there."""
    places = ops.minimum(ops.searchsorted(keys, queries), ops.size_of(keys) - 1)
    hits = ops.equal(ops.gather(keys, places), queries)
    is_found = ops.expand_dims(hits, range(1, values.ndim))
    rows = ops.select(is_found, ops.gather(values, places), ops.zero(values.dtype))
    return rows, ops.cast(hits, as_dtype("uint8"))
