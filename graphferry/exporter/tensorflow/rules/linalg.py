"""Products, linear systems, decompositions and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import Inexpressible, Site
from graphferry.exporter.tensorflow.nodes import exports, node, renames
from graphferry.exporter.tensorflow.rules.elementwise import common_shape
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import INT32, INT64, real_dtype
from graphferry.graph.types import tensor_type

renames(
    {
        ops.cholesky: "Cholesky",
        ops.determinant: "MatrixDeterminant",
        ops.log_determinant: "LogMatrixDeterminant",
        ops.matrix_inverse: "MatrixInverse",
        ops.triangular_solve: "MatrixTriangularSolve",
    }
)
exports.rows(node, {ops.lu: "Lu"}, output_idx_type=INT64)


@exports(ops.matmul)
def matmul(a: Value, b: Value) -> Value:
    if a.rank is None or b.rank is None:
        return _product_of_any_rank(a, b)
    if b.rank == 1:
        return ops.squeeze(a @ b[:, None], -1)
    if a.rank == 1:
        return ops.squeeze(a[None] @ b, -2)
    return node("MatMul" if a.rank == b.rank == 2 else "BatchMatMulV2", a, b)


def _product_of_any_rank(a: Value, b: Value) -> Value:
    row, column = (ops.arange(ops.rank_of(x), 2, 1) for x in (a, b))
    a = ops.reshape(a, ops.concat(row, ops.shape_of(a)))
    b = ops.reshape(b, ops.concat(ops.shape_of(b), column))
    # Each of `row` and `column` is [1] for a vector, and otherwise empty.
    return ops.squeeze(node("BatchMatMulV2", a, b), ops.concat(-2 * row, -column))


@exports(ops.einsum)
def einsum(*operands: Value, equation: str) -> Value:
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    is_plain = all(len(set(term)) == len(term) for term in (*terms, output))
    if not (arrow and is_plain and len(terms) == 2):
        raise Inexpressible("Einsum is used only for two operands with distinct labels")
    a, b = (dict(zip(term, x.dims, strict=True)) for term, x in zip(terms, operands, strict=True))
    if any(a[label] is None or a[label] != b[label] for label in a.keys() & b.keys()):
        raise Inexpressible("Einsum does not broadcast")
    return node("Einsum", operands, equation=f"{left}->{output}")


@exports(ops.solve)
def solve(a: Value, b: Value) -> Value:
    if a.shape is None or b.shape is None or a.shape[:-2] != b.shape[:-2] or None in a.shape[:-2]:
        batch = common_shape([ops.shape_of(x)[:-2] for x in (a, b)])
        a, b = (ops.broadcast_to(x, ops.concat(batch, ops.shape_of(x)[-2:])) for x in (a, b))
    return node("MatrixSolve", a, b)


@exports(ops.qr)
def qr(x: Value, full: bool) -> Any:
    return node("Qr", x, full_matrices=full)


@exports(ops.singular_values)
def singular_values(x: Value) -> Value:
    return ops.cast(node("Svd", x, compute_uv=False)[0], real_dtype(x.dtype))


@exports(ops.svd)
def svd(x: Value, full: bool, eigen_signs: bool) -> Any:
    s, u, v = node("Svd", x, full_matrices=full)
    return ops.cast(s, real_dtype(x.dtype)), u, v


@exports(ops.eigh)
def eigh(x: Value, eigen_signs: bool) -> Any:
    values, vectors = node("SelfAdjointEigV2", x)
    return ops.cast(values, real_dtype(x.dtype)), vectors


# The precision is that of NumPy, and so of the core: double, except in an inverse transform.
@exports(ops.fft)
def fft(x: Value, axes: Sequence[int], inverse: bool) -> Value:
    y = x if inverse else ops.cast(x, np.complex128)
    for axis in axes:
        moved = y if axis == -1 else ops.move_axis(y, axis, -1)
        moved = node("IFFT" if inverse else "FFT", moved, result=moved)
        y = moved if axis == -1 else ops.move_axis(moved, -1, axis)
    return ops.cast(y, x.dtype)


@exports(ops.rfft)
def rfft(x: Value, axis: int, *, site: Site) -> Value:
    x = ops.cast(x if axis == -1 else ops.move_axis(x, axis, -1), np.float64)
    result = TensorType(np.complex128, x.shape and (*x.shape[:-1], None))
    length = ops.cast(ops.shape_of(x)[-1:], INT32)
    y = node("RFFT", x, length, Tcomplex=result.dtype, result=result)
    y = y if axis == -1 else ops.move_axis(y, -1, axis)
    return ops.cast(y, tensor_type(site.result).dtype)
