"""Products of tensors, and linear algebra."""

from __future__ import annotations

import math
from collections.abc import Sequence
from string import ascii_letters
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32
from graphferry.mappings.keras.operations.operands import (
    Axes,
    Ints,
    binary,
    floating,
    operation,
    operations,
    promoted,
    unary,
)
from graphferry.mappings.keras.operations.shapes import listed
from graphferry.mappings.table import choice


def _factors(*operands: Value) -> list[Value]:
    """A product of int8 alone is summed in int32."""
    return [ops.cast(x, INT32) if x.dtype == np.int8 else x for x in promoted(*operands)]


@operation("Einsum", ignores=["optimize"])
def einsum(*operands: Value, subscripts: str) -> Value:
    return ops.einsum(*_factors(*operands), equation=subscripts)


@operation("Tensordot")
def tensordot(x1: Value, x2: Value, axes: int | tuple[Ints, Ints] = 2) -> Value:
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = list(ascii_letters[: x1.ndim]), list(ascii_letters[x1.ndim :][: x2.ndim])
    for a, b in zip(listed(ours), listed(theirs), strict=True):
        second[b] = first[a]
    kept = "".join(letter for letter in first + second if (first + second).count(letter) == 1)
    return ops.einsum(*promoted(x1, x2), equation=f"{''.join(first)},{''.join(second)}->{kept}")


def _kronecker(a: Value, b: Value) -> Value:
    rank = max(a.ndim, b.ndim)
    a, b = (ops.expand_dims(x, range(rank - x.ndim)) for x in (a, b))
    y = ops.expand_dims(a, range(1, 2 * rank, 2)) * ops.expand_dims(b, range(0, 2 * rank, 2))
    return ops.reshape(y, ops.shape_of(a) * ops.shape_of(b))


operations(
    {
        "CDist": lambda a, b: ops.norm2(floating(a[..., None, :] - b[..., None, :, :]), -1),
        "Dot": lambda a, b: tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b,
        "Inner": lambda a, b: tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b,
        "Kron": _kronecker,
        "Matmul": lambda a, b: ops.matmul(*_factors(a, b)),
        "Outer": lambda a, b: ops.flatten(a)[:, None] * ops.flatten(b),
        "Vdot": lambda a, b: ops.flatten(a) @ ops.flatten(b),
    },
    binary(),
)


@operation("Cross")
def cross(
    x1: Value, x2: Value, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promoted(ops.move_axis(x1, axisa, -1), ops.move_axis(x2, axisb, -1))
    is_flat = a.dims[-1] == b.dims[-1] == 2
    a, b = (ops.with_length(x, 3, -1) for x in (a, b))
    y = ops.roll(a * ops.roll(b, -1, -1) - ops.roll(a, -1, -1) * b, -1, -1)
    return y[..., 2] if is_flat else ops.move_axis(y, -1, axisc)


@operation("Correlate", limits="The lengths must be known.")
def correlate(x1: Value, x2: Value, mode: str = "valid") -> Value:
    x, w = map(floating, promoted(x1, x2))
    n, m = (ops.size_of(each, 0).static("the length") for each in (x, w))
    y = ops.conv(x[None, :, None], w[:, None, None], padding=[(m - 1, m - 1)])[0, :, 0]
    short, long = sorted((n, m))
    middle = (short - 1 + (n < m)) // 2
    parts = {"full": (0, None), "same": (middle, middle + long), "valid": (short - 1, long)}
    return ops.slice_axis(y, 0, *choice(mode, parts, "mode"))


def _covariance(x: Value) -> Value:
    centred = x - ops.reduce_mean(x, -1, keepdims=True)
    return tensordot(centred, centred, (-1, -1)) / ops.cast(ops.size_of(x, -1) - 1, x.dtype)


def _correlation(x: Value) -> Value:
    covariance = _covariance(x)
    spread = ops.sqrt(ops.diagonal(covariance) if x.ndim > 1 else covariance)
    return ops.clip(covariance / tensordot(spread, spread, 0), -1, 1)


def _lu_factor(x: Value) -> tuple[Value, Value]:
    lu, order = ops.lu(x)
    return lu, ops.cast(ops.argsort(order, -1), INT32)


operations(
    {
        "Corrcoef": _correlation,
        "Cov": _covariance,
        "Det": ops.determinant,
        "Eigh": ops.eigh,
        "Inv": ops.matrix_inverse,
        "Logdet": lambda x: 2 * ops.reduce_sum(ops.log(ops.diagonal(ops.cholesky(x))), -1),
        "LuFactor": _lu_factor,
        "Slogdet": ops.log_determinant,
    },
    unary(floating),
)


@operation("Cholesky")
def cholesky(x: Value, upper: bool = False) -> Value:
    return ops.adjoint(ops.cholesky(x)) if upper else ops.cholesky(x)


@operation("CholeskyInverse")
def cholesky_inverse(x: Value, upper: bool = False) -> Value:
    x = ops.matrix_transpose(x) if upper else x
    inverse = ops.triangular_solve(x, ops.broadcast_to(ops.eye_like(x), ops.shape_of(x)))
    return ops.matrix_transpose(inverse) @ inverse


@operation("Qr")
def qr(x: Value, mode: str = "reduced") -> Any:
    return ops.qr(x, choice(mode, {"reduced": False, "complete": True}, "mode"))


@operation("Solve")
def solve(a: Value, b: Value) -> Value:
    return solve(a, b[..., None])[..., 0] if b.ndim == a.ndim - 1 else ops.solve(a, b)


@operation("SolveTriangular")
def solve_triangular(a: Value, b: Value, lower: bool = False) -> Value:
    if b.ndim == a.ndim - 1:
        return solve_triangular(a, b[..., None], lower)[..., 0]
    return ops.triangular_solve(a, b, lower)


@operation("SVD")
def svd(x: Value, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return ops.singular_values(x)
    values, left, right = ops.svd(x, full_matrices)
    return left, values, ops.adjoint(right)


def _rounding(x: Value) -> Value:
    """The share of the largest singular value below which others count as zero."""
    size = ops.maximum(ops.size_of(x, -1), ops.size_of(x, -2))
    return ops.cast(size, x.dtype) * 2.0 ** -ops.fraction_bits(x.dtype)


def _pseudo_inverse(x: Value, cutoff: Any) -> Value:
    values, left, right = ops.svd(x)
    values = ops.select(values > cutoff * values[..., :1], values, math.inf)
    return right / values[..., None, :] @ ops.adjoint(left)


@operation("Pinv")
def pinv(x: Value, rcond: float | None = None) -> Value:
    return _pseudo_inverse(x, 10 * _rounding(x) if rcond is None else rcond)


@operation("Lstsq")
def least_squares(a: Value, b: Value, rcond: float | None = None) -> Value:
    if rcond is not None and rcond < 0:
        rcond = 2.0 ** -ops.fraction_bits(a.dtype)
    return _pseudo_inverse(a, _rounding(a) if rcond is None else rcond) @ b


@operation("MatrixRank")
def matrix_rank(x: Value, tol: float | None = None) -> Value:
    values = ops.singular_values(x)
    is_large = values > (_rounding(x) * values[..., :1] if tol is None else tol)
    return ops.reduce_sum(ops.cast(is_large, INT32), -1)


@operation("MatrixPower")
def matrix_power(x: Value, n: int) -> Value:
    if n <= 0:
        identity = ops.broadcast_to(ops.eye_like(x), ops.shape_of(x))
        return matrix_power(ops.matrix_inverse(floating(x)), -n) if n else identity
    y = x
    for bit in f"{n:b}"[1:]:
        y = y @ y @ x if bit == "1" else y @ y
    return y


def _vector_norm(x: Value, order: float, axis: int) -> Value:
    if math.isinf(order):
        return (ops.reduce_max if order > 0 else ops.reduce_min)(abs(x), axis, True)
    if order == 0:
        return ops.reduce_sum(ops.cast(ops.not_equal(x, 0), x.dtype), axis, True)
    if order in (1, 2):
        return (ops.norm1 if order == 1 else ops.norm2)(x, axis, True)
    return ops.reduce_sum(abs(x) ** order, axis, True) ** (1 / order)


def _matrix_norm(x: Value, order: float | str, axes: Sequence[int]) -> Value:
    choice(order, dict.fromkeys(["fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf]), "ord")
    if order == "fro":
        return ops.norm2(x, axes, True)
    pick = (
        ops.reduce_sum
        if isinstance(order, str)
        else ops.reduce_max
        if order > 0
        else ops.reduce_min
    )
    if order in ("nuc", 2, -2):
        x = ops.transpose(x, [*(each for each in range(x.ndim) if each not in axes), *axes])
        return ops.expand_dims(pick(ops.singular_values(x), -1), axes)
    return pick(ops.norm1(x, axes[order not in (1, -1)], True), axes, True)


@operation("Norm")
def norm(
    x: Value, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Value:
    x = floating(x)
    axes = [ops.normalize_axis(a, x.ndim) for a in listed(range(x.ndim) if axis is None else axis)]
    if ord is None:
        y = ops.norm2(x, axes, True)
    elif len(axes) == 2:
        y = _matrix_norm(x, ord, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        y = _vector_norm(x, ord, axes[0])
    else:
        raise GraphFerryError(f"there is no norm of order {ord!r} over the axes {axes}")
    return y if keepdims else ops.squeeze(y, axes)
