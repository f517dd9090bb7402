"""Linear systems, determinants and decompositions of the matrices in the last two axes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, Shape, TensorType, Value, composite, primitive
from graphferry.graph.dtypes import INT64, Array, is_float, real_dtype
from graphferry.graph.traits import ITERATIVE, MATRIX_AXES
from graphferry.graph.types import Dim, broadcast_shapes, compatible, format_shape
from graphferry.ops.rotations import JACOBI_COLUMNS, jacobi_svd, shifted_qr_eigh
from graphferry.ops.rules import floats, require, sample

_SINGULAR = "the matrix is not invertible"
_MOST_STEPWISE_ROWS = 32


def adjoint(x: Value) -> Value:
    """The conjugate transpose of each matrix."""
    return ops.conj(ops.matrix_transpose(x))


def _sizes(x: Value) -> tuple[Shape, Dim, Dim]:
    """The batch shape, and the numbers of rows and columns."""
    require(x, "fc")
    if x.shape is None:
        return None, None, None
    if len(x.shape) < 2:
        raise GraphFerryError(f"expected matrices, got {x.type}")
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def _square_sizes(x: Value) -> tuple[Shape, Dim]:
    batch, rows, columns = _sizes(x)
    _require_square((rows, columns))
    return batch, columns if rows is None else rows


def _require_square(shape: tuple[Dim, ...]) -> None:
    if len(shape) < 2 or not compatible(shape[-1:], shape[-2:-1]):
        raise GraphFerryError(f"expected square matrices, got shape {format_shape(shape)}")


def _batched(dtype: Any, batch: Shape, *sizes: Dim) -> TensorType:
    return TensorType(dtype, None if batch is None else (*batch, *sizes))


def _smaller(rows: Dim, columns: Dim) -> Dim:
    return None if rows is None or columns is None else min(rows, columns)


def _definite(*batch: int) -> Array:
    """Sample matrices, well conditioned, whose lower triangles are those of definite ones."""
    return floats(*batch, 3, 3, low=-1, high=1) + np.diag([3.0, 5.0, 7.0])


def _square_samples() -> list[Any]:
    return [sample(_definite(2)), sample(_definite())]


def _onto_lower(g: Value) -> Value:
    """The gradient of a symmetric matrix, as that of the lower triangle from which it is read."""
    return ops.band_part(g + ops.matrix_transpose(g), -1, 0) - g * ops.eye_like(g)


def _solve_types(a: Value, b: Value, **attrs: Any) -> TensorType:
    (a_batch, size), (b_batch, rows, columns) = _square_sizes(a), _sizes(b)
    if not compatible((size,), (rows,)):
        raise GraphFerryError(f"cannot solve {a.type} for {b.type}")
    return _batched(a.dtype, broadcast_shapes(a_batch, b_batch), rows, columns)


def _operand_grads(b_grad: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return ops.unbroadcast(-b_grad @ ops.matrix_transpose(y), a), ops.unbroadcast(b_grad, b)


def _solve_grad(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return _operand_grads(solve(ops.matrix_transpose(a), g), y, a, b)


@primitive(
    "solve",
    types=_solve_types,
    grad=_solve_grad,
    samples=lambda: [sample(_definite(2), floats(3, 2)), sample(_definite(), floats(2, 3, 1))],
    same="all",
    widens=True,
)
def solve(a: Array, b: Array, /) -> Array:
    """The `x` for which `a @ x` is `b`. Batches broadcast, and a singular `a` is an error."""
    _require_square(a.shape)
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        raise GraphFerryError(_SINGULAR) from None


@composite("matrix_inverse", samples=_square_samples)
def matrix_inverse(x: Value, /) -> Value:
    return solve(x, ops.eye_like(x))


def _triangular_solve_grad(g: Value, y: Value, a: Value, b: Value, lower: bool) -> Any:
    a_grad, b_grad = _operand_grads(
        triangular_solve(ops.matrix_transpose(a), g, not lower), y, a, b
    )
    return ops.band_part(a_grad, *((-1, 0) if lower else (0, -1))), b_grad


@primitive(
    "triangular_solve",
    types=_solve_types,
    grad=_triangular_solve_grad,
    samples=lambda: [
        sample(_definite(2), floats(3, 2)),
        sample(_definite(), floats(2, 3, 1), lower=False),
    ],
    same="all",
    widens=True,
)
def triangular_solve(a: Array, b: Array, /, lower: bool = True) -> Array:
    """Like `solve`, reading only one triangle of `a`. A zero on its diagonal is divided by."""
    _require_square(a.shape)
    size = a.shape[-1]
    if b.shape[-2] != size:
        raise GraphFerryError(f"cannot solve {format_shape(a.shape)} for {format_shape(b.shape)}")
    x = np.empty((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), b.dtype)
    # Row by row, so that a large batch of small systems costs no more steps than one does.
    for i in range(size) if lower else reversed(range(size)):
        row, solved = slice(i, i + 1), slice(0, i) if lower else slice(i + 1, size)
        x[..., row, :] = (b[..., row, :] - a[..., row, solved] @ x[..., solved, :]) / a[
            ..., row, row
        ]
    return x


def _scalar_types(x: Value) -> TensorType:
    return TensorType(x.dtype, _square_sizes(x)[0])


def _log_determinant_grad(g: Value, x: Value) -> Value:
    return g[..., None, None] * ops.matrix_transpose(matrix_inverse(x))


@primitive(
    "matrix_determinant",
    types=_scalar_types,
    grad=lambda g, y, x: _log_determinant_grad(g * y, x),
    samples=_square_samples,
    widens=True,
    along=MATRIX_AXES,
)
def determinant(x: Array, /) -> Array:
    return np.asarray(np.linalg.det(x))


@primitive(
    "log_matrix_determinant",
    types=lambda x: (_scalar_types(x),) * 2,
    grad=lambda g, y, x: _log_determinant_grad(g[1], x),
    samples=_square_samples,
    widens=True,
    along=MATRIX_AXES,
)
def log_determinant(x: Array, /) -> tuple[Array, Array]:
    """The sign of the determinant, and the logarithm of its magnitude."""
    sign, logarithm = np.linalg.slogdet(x)
    return np.asarray(sign), np.asarray(logarithm, x.dtype)


def _cholesky_types(x: Value) -> TensorType:
    batch, size = _square_sizes(x)
    return _batched(x.dtype, batch, size, size)


def _cholesky_grad(g: Value, y: Value, x: Value) -> Value:
    inverse = triangular_solve(y, ops.eye_like(y))
    middle = ops.band_part(ops.matrix_transpose(y) @ g, -1, 0) * (1 - 0.5 * ops.eye_like(y))
    return _onto_lower(ops.matrix_transpose(inverse) @ middle @ inverse)


@primitive(
    "cholesky",
    types=_cholesky_types,
    grad=_cholesky_grad,
    samples=_square_samples,
    widens=True,
    along=MATRIX_AXES,
)
def cholesky(x: Array, /) -> Array:
    """The lower factor, from the lower triangle. It is NaN for a matrix that is not definite."""
    _require_square(x.shape)
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        if x.ndim == 2:
            return np.tril(np.full_like(x, np.nan))
        return np.stack([cholesky.function(part) for part in x])


def _lu_types(x: Value) -> tuple[TensorType, TensorType]:
    batch, size = _square_sizes(x)
    return _batched(x.dtype, batch, size, size), _batched(INT64, batch, size)


@primitive(
    "lu",
    types=_lu_types,
    grad=NoGradient("no rule is written for the factors; solve and determinant have one"),
    samples=_square_samples,
    widens=True,
    along=MATRIX_AXES,
)
def lu(x: Array, /) -> tuple[Array, Array]:
    """L (without its unit diagonal) and U in one matrix, and the order of the rows in `L @ U`."""
    _require_square(x.shape)
    if not x.size:
        return x, np.zeros(x.shape[:-1], INT64)
    # Not LAPACK, which does not choose complex pivots by their magnitude.
    size = x.shape[-1]
    work = x.reshape(-1, size, size).copy()
    batch, order = np.arange(len(work)), np.tile(np.arange(size, dtype=INT64), (len(work), 1))
    for k in range(size):
        pivot = k + abs(work[:, k:, k]).argmax(1)
        for rows in (work, order):
            rows[batch, k], rows[batch, pivot] = rows[batch, pivot], rows[batch, k]
        if not work[:, k, k].all():
            raise GraphFerryError(_SINGULAR)
        work[:, k + 1 :, k] /= work[:, k, k, None]
        work[:, k + 1 :, k + 1 :] -= work[:, k + 1 :, k, None] * work[:, None, k, k + 1 :]
    return work.reshape(x.shape), order.reshape(x.shape[:-1])


def _qr_types(x: Value, full: bool) -> tuple[TensorType, TensorType]:
    batch, rows, columns = _sizes(x)
    inner = rows if full else _smaller(rows, columns)
    return _batched(x.dtype, batch, rows, inner), _batched(x.dtype, batch, inner, columns)


@primitive(
    "qr",
    types=_qr_types,
    grad=NoGradient("no rule is written for the factors"),
    samples=lambda: [sample(floats(2, 4, 3)), sample(floats(4, 3), full=True)],
    widens=True,
    along=MATRIX_AXES,
)
def qr(x: Array, /, full: bool = False) -> tuple[Array, Array]:
    """Q and R, by Householder reflections. With `full`, Q is square."""
    q, r = np.linalg.qr(x, "complete" if full else "reduced")
    return q, r


def _finite(x: Array) -> tuple[Array, Array]:
    """Which matrices are finite, and `x` with zeros for the others, which LAPACK would reject."""
    finite = np.asarray(np.isfinite(x).all((-2, -1), keepdims=True))
    return finite, np.where(finite, x, 0)


def _singular_values_types(x: Value) -> TensorType:
    batch, rows, columns = _sizes(x)
    return _batched(real_dtype(x.dtype), batch, _smaller(rows, columns))


def _singular_values_grad(g: Value, y: Value, x: Value) -> Value:
    _, u, v = svd(x)
    return (u * g[..., None, :]) @ ops.matrix_transpose(v)


@primitive(
    "singular_values",
    types=_singular_values_types,
    grad=_singular_values_grad,
    samples=lambda: [sample(floats(2, 4, 3)), sample(floats(2, 3))],
    widens=True,
    along=MATRIX_AXES,
    accuracy=ITERATIVE,
)
def singular_values(x: Array, /) -> Array:
    """From the largest to the smallest."""
    finite, x = _finite(x)
    return np.where(finite[..., 0], np.linalg.svd(x, compute_uv=False), np.nan)


def _svd_types(x: Value, full: bool, eigen_signs: bool) -> tuple[TensorType, ...]:
    batch, *sides = _sizes(x)
    vectors = [_batched(x.dtype, batch, n, n if full else _smaller(*sides)) for n in sides]
    return _singular_values_types(x), *vectors


def _reciprocal_gaps(values: Value) -> Value:
    return ops.divide_no_nan(1, values[..., None, :] - values[..., None])


def _svd_grad(
    g: tuple[Value, ...], y: tuple[Value, ...], x: Value, full: bool, eigen_signs: bool
) -> Any:
    if full:
        return NoGradient("the vectors that complete a basis are not unique")
    (s_grad, u_grad, v_grad), (s, u, v), flip = g, y, ops.matrix_transpose
    gaps, row, column = _reciprocal_gaps(s * s), s[..., None, :], s[..., None]
    left, right = flip(u) @ u_grad, flip(v) @ v_grad
    turns = gaps * ((left - flip(left)) * row + column * (right - flip(right)))
    within = u @ (ops.diagonal_matrix(s_grad) + turns)
    beyond_u, beyond_v = (u_grad - u @ left) / row, (v_grad - v @ right) / row
    return (within + beyond_u) @ flip(v) + u @ flip(beyond_v)


@primitive(
    "svd",
    types=_svd_types,
    grad=_svd_grad,
    samples=lambda: [
        sample(floats(2, 4, 3)),
        sample(floats(2, 3)),
        sample(floats(2, 3), full=True),
        sample(floats(2, 3, 4), eigen_signs=True),
    ],
    widens=True,
    along=MATRIX_AXES,
    accuracy=ITERATIVE,
)
def svd(x: Array, /, full: bool = False, eigen_signs: bool = False) -> tuple[Array, ...]:
    """`s`, `u` and `v`, with `x = u @ diag(s) @ adjoint(v)`. With `full`, both are square.

    `eigen_signs` takes longer, to give the vectors of small real matrices the signs of Eigen's.
    """
    finite, x = _finite(x)
    if eigen_signs and x.size and is_float(x.dtype) and x.shape[-1] < JACOBI_COLUMNS:
        s, u, v = _unstacked(jacobi_svd(x.reshape(-1, *x.shape[-2:]), full), x)
    else:
        u, s, v_adjoint = np.linalg.svd(x, full)
        v = v_adjoint.conj().swapaxes(-1, -2)
    return np.where(finite[..., 0], s, np.nan), *(np.where(finite, m, np.nan) for m in (u, v))


def _unstacked(stacks: Iterable[Array], x: Array) -> list[Array]:
    """Results for a flat stack of matrices, given the batch shape and the dtype of `x`."""
    return [stack.reshape(x.shape[:-2] + stack.shape[1:]).astype(x.dtype) for stack in stacks]


def _eigh_types(x: Value, eigen_signs: bool) -> tuple[TensorType, TensorType]:
    batch, size = _square_sizes(x)
    return _batched(real_dtype(x.dtype), batch, size), _batched(x.dtype, batch, size, size)


def _eigh_grad(
    g: tuple[Value, Value], y: tuple[Value, Value], x: Value, eigen_signs: bool
) -> Value:
    values, vectors = y
    inverse = ops.matrix_transpose(vectors)
    middle = ops.diagonal_matrix(g[0]) + _reciprocal_gaps(values) * (inverse @ g[1])
    return _onto_lower(vectors @ middle @ inverse)


@primitive(
    "eigh",
    types=_eigh_types,
    grad=_eigh_grad,
    samples=lambda: [sample(_definite(2)), sample(_definite(), eigen_signs=True)],
    widens=True,
    along=MATRIX_AXES,
    accuracy=ITERATIVE,
)
def eigh(x: Array, /, eigen_signs: bool = False) -> tuple[Array, Array]:
    """The rising eigenvalues, and eigenvectors as columns, from a Hermitian lower triangle.

    `eigen_signs` is as for `svd`.
    """
    _require_square(x.shape)
    finite, x = _finite(np.tril(x))
    if eigen_signs and x.size and is_float(x.dtype) and x.shape[-1] <= _MOST_STEPWISE_ROWS:
        pairs = map(shifted_qr_eigh, x.reshape(-1, *x.shape[-2:]))
        values, vectors = _unstacked(map(np.stack, zip(*pairs, strict=True)), x)
    else:
        values, vectors = np.linalg.eigh(x)
    return np.where(finite[..., 0], values, np.nan), np.where(finite, vectors, np.nan)
