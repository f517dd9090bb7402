"""TensorFlow's linear algebra."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import DType
from graphferry.mappings import tensorflow_op

tensorflow_op.renames(
    {
        "Cholesky": ops.cholesky,
        "LogMatrixDeterminant": ops.log_determinant,
        "MatrixDeterminant": ops.determinant,
        "BatchMatrixDeterminant": ops.determinant,
    }
)


@tensorflow_op("Einsum", op=ops.einsum)
def einsum(operands: list[Value], *, equation: str) -> Value:
    return ops.einsum(*operands, equation=equation)


@tensorflow_op("MatrixInverse", "BatchMatrixInverse", op=ops.matrix_inverse)
def matrix_inverse(x: Value, *, adjoint: bool) -> Value:
    return ops.matrix_inverse(ops.adjoint(x) if adjoint else x)


@tensorflow_op("MatrixSolve", op=ops.solve)
def matrix_solve(a: Value, b: Value, *, adjoint: bool) -> Value:
    return ops.solve(ops.adjoint(a) if adjoint else a, b)


@tensorflow_op("MatrixTriangularSolve", op=ops.triangular_solve)
def matrix_triangular_solve(a: Value, b: Value, *, lower: bool, adjoint: bool) -> Value:
    return ops.triangular_solve(ops.adjoint(a) if adjoint else a, b, lower != adjoint)


@tensorflow_op("Lu", op=ops.lu)
def lu(x: Value, *, output_idx_type: DType) -> tuple[Value, Value]:
    factors, order = ops.lu(x)
    return factors, ops.cast(order, output_idx_type)


@tensorflow_op("Qr", op=ops.qr)
def qr(x: Value, *, full_matrices: bool) -> tuple[Value, ...]:
    return ops.qr(x, full_matrices)


@tensorflow_op(
    "Svd",
    op=ops.svd,
    limits="Vectors may differ from TensorFlow's in sign for complex input or 16 or more columns.",
)
def svd(x: Value, *, compute_uv: bool, full_matrices: bool) -> tuple[Value, Value, Value]:
    if not compute_uv:
        return ops.cast(ops.singular_values(x), x.dtype), ops.zero(x.dtype), ops.zero(x.dtype)
    s, u, v = ops.svd(x, full_matrices, eigen_signs=True)
    return ops.cast(s, x.dtype), u, v


@tensorflow_op(
    "SelfAdjointEigV2",
    op=ops.eigh,
    limits="Signs of vectors may differ from TensorFlow's, mostly if complex, singular or large.",
)
def self_adjoint_eig(x: Value, *, compute_v: bool) -> tuple[Value, Value]:
    values, vectors = ops.eigh(x, eigen_signs=compute_v)
    return ops.cast(values, x.dtype), vectors if compute_v else ops.zero(x.dtype)
