"""TensorFlow's matrix products, and the bias that follows one."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT32, DType
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.layout import (
    from_channels_last,
    is_channels_first,
    to_channels_last,
)


@tensorflow_op("MatMul", op=ops.matmul, ignores=["grad_a", "grad_b"])
def matmul(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    a, b = ops.ensure_rank(a, 2), ops.ensure_rank(b, 2)
    return (_transposed(a) if transpose_a else a) @ (_transposed(b) if transpose_b else b)


def _transposed(x: Value) -> Value:
    if x.rank is not None:
        return ops.matrix_transpose(x)
    shape = ops.shape_of(x)
    matrices = ops.reshape(x, [ops.reduce_prod(shape[:-2]), shape[-2], shape[-1]])
    swapped = ops.concat(shape[:-2], shape[-1:], shape[-2:-1])
    return ops.reshape(ops.matrix_transpose(matrices), swapped)


@tensorflow_op("BatchMatMulV2", "BatchMatMul", op=ops.matmul, ignores=["grad_x", "grad_y"])
def batch_matmul(x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value:
    return (ops.conj(_transposed(x)) if adj_x else x) @ (ops.conj(_transposed(y)) if adj_y else y)


@tensorflow_op("BatchMatMulV3", op=ops.matmul, ignores=["grad_x", "grad_y"])
def mixed_batch_matmul(x: Value, y: Value, *, Tout: DType, adj_x: bool, adj_y: bool) -> Value:
    if Tout == INT32 and x.dtype.itemsize == y.dtype.itemsize == 1:
        x, y = _transposed(x) if adj_x else x, _transposed(y) if adj_y else y
        return ops.integer_matmul(x, y, ops.zero(x.dtype), ops.zero(y.dtype))
    return batch_matmul(ops.cast(x, Tout), ops.cast(y, Tout), adj_x=adj_x, adj_y=adj_y)


@tensorflow_op("BiasAdd", "BiasAddV1")
def bias_add(x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    if not is_channels_first(data_format):
        return x + bias
    if x.rank is None:
        ones = ops.broadcast_to(1, [ops.rank_of(x) - 2])
        return x + ops.reshape(bias, ops.concat([-1], ones))
    return from_channels_last(to_channels_last(x, data_format, x.rank) + bias, data_format)


@tensorflow_op("SparseMatMul", ignores=["a_is_sparse", "b_is_sparse"])
def mostly_zero_matmul(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    a, b = ops.cast(a, FLOAT32), ops.cast(b, FLOAT32)
    return matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
