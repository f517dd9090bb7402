"""TensorFlow's linear algebra."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import DType
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice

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


@tensorflow_op("MatrixSolveLs", limits="With fast=False, the rank is judged by singular values.")
def least_squares(a: Value, b: Value, penalty: Value, *, fast: bool) -> Value:
    """The solution of least norm. Only the fast way, by the normal equations, reads `penalty`."""
    if not fast:
        s, u, v = ops.svd(a)
        size = ops.cast(ops.size_of(s, -1), s.dtype)
        floor = ops.reduce_max(s, -1, keepdims=True) * size * 2.0 ** -ops.fraction_bits(s.dtype)
        inverse = ops.cast(ops.select(s > floor, 1 / s, 0), a.dtype)
        return v @ (inverse[..., None] * (ops.adjoint(u) @ b))

    def solved(gram: Value, right: Value) -> Value:
        ridge = ops.broadcast_to(ops.cast(penalty, a.dtype), [ops.size_of(gram, -1)])
        factor = ops.cholesky(gram + ops.diagonal_matrix(ridge))
        return ops.triangular_solve(ops.adjoint(factor), ops.triangular_solve(factor, right), False)

    flipped = ops.adjoint(a)
    return ops.cond(
        ops.size_of(a, -2) >= ops.size_of(a, -1),
        lambda: [solved(flipped @ a, flipped @ b)],
        lambda: [flipped @ solved(a @ flipped, b)],
    )[0]


@tensorflow_op("TridiagonalMatMul")
def tridiagonal_matmul(above: Value, main: Value, below: Value, x: Value) -> Value:
    """Each diagonal is a row. The last of `above` and the first of `below` lie outside the matrix."""
    above, main, below = (row[..., 0, :, None] for row in (above, main, below))
    edge = ops.zeros_like(x[..., :1, :])
    upper = ops.concat(above[..., :-1, :] * x[..., 1:, :], edge, axis=-2)
    return upper + main * x + ops.concat(edge, below[..., 1:, :] * x[..., :-1, :], axis=-2)


@tensorflow_op(
    "TridiagonalSolve",
    ignores=["partial_pivoting"],
    limits="Solved as a dense system, which must not be singular. perturb_singular is refused.",
)
def tridiagonal_solve(diagonals: Value, b: Value, *, perturb_singular: bool) -> Value:
    choice(perturb_singular, {False: None}, "perturb_singular")
    return ops.solve(_banded(diagonals, 1), b)


@tensorflow_op("BandedTriangularSolve")
def banded_solve(bands: Value, b: Value, *, lower: bool, adjoint: bool) -> Value:
    a = _banded(bands, 0 if lower else ops.size_of(bands, -2) - 1)
    return matrix_triangular_solve(a, b, lower=lower, adjoint=adjoint)


def _banded(bands: Value, above: Value | int) -> Value:
    """The matrices with these diagonals, of which the first lies `above` the main one.

    Each diagonal has an entry for each row of the matrix.
    """
    count, size = ops.size_of(bands, -2), ops.size_of(bands, -1)
    places = ops.arange(0, size, 1)
    band = places[:, None] - places + above
    flat = ops.reshape(bands, ops.concat(ops.shape_of(bands)[:-2], (count * size)[None]))
    found = ops.gather(flat, ops.clip(band, 0, count - 1) * size + places[:, None], -1)
    return ops.select((band >= 0) & (band < count), found, ops.zero(bands.dtype))
