"""Linear systems, determinants and factorisations of real matrices, as loops over rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64, INT64, DType
from graphferry.ops.rules import require


def _for_each_row(x: Value, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
    """Replace `state` by `step(k, *state)` for each row number of the square matrices `x`."""
    require(x, "f")
    size = ops.size_of(x, -1)

    def body(k: Value, *values: Value) -> list[Value]:
        results = zip(step(k, *values), state, strict=True)
        return [k + 1, *(ops.ensure_shape(new, old.shape) for new, old in results)]

    return list(ops.while_loop(lambda k, *values: k < size, body, [0, *state])[1:])


def _numbers(x: Value) -> Value:
    return ops.arange(0, ops.size_of(x, -1), 1)


def _row(x: Value, k: Value) -> Value:
    return ops.gather(x, k[None], -2)


def _column(x: Value, k: Value) -> Value:
    return ops.gather(x, k[None], -1)


def _factored(x: Value) -> list[Value]:
    """The results of `lu`, and the sign of its permutation."""
    at, batch_dims = _numbers(x), x.ndim - 2

    def step(k: Value, work: Value, order: Value, sign: Value) -> list[Value]:
        pivot = ops.argmax(ops.select(at < k, -1, abs(work[..., k])), -1, keepdims=True)
        swap = ops.select(ops.equal(at, k), pivot, ops.select(ops.equal(at, pivot), k, at))
        work = ops.gather(work, swap, batch_dims, batch_dims)
        top = _row(work, k)
        factors = _column(work, k) / ops.select(ops.equal(_column(top, k), 0), 1, _column(top, k))
        lower = ops.select(at > k, work - factors * top, ops.select(at < k, work, factors))
        return [
            ops.select(at[:, None] > k, lower, work),
            ops.gather_elements(order, swap, -1),
            ops.select(ops.equal(pivot[..., 0], k), sign, -sign),
        ]

    shape = ops.shape_of(x)
    order = ops.broadcast_to(ops.cast(at, INT64), shape[:-1])
    return _for_each_row(x, step, x, order, ops.broadcast_to(ops.constant(1, x.dtype), shape[:-2]))


@ops.lu.define_decomposition
def lu(x: Value) -> tuple[Value, ...]:
    return tuple(_factored(x)[:2])


@ops.determinant.define_decomposition
def determinant(x: Value) -> Value:
    factors, _, sign = _factored(x)
    return sign * ops.reduce_prod(ops.diagonal(factors), -1)


@ops.log_determinant.define_decomposition
def log_determinant(x: Value) -> tuple[Value, Value]:
    factors, _, sign = _factored(x)
    pivots = ops.diagonal(factors)
    return sign * ops.reduce_prod(ops.sign(pivots), -1), ops.reduce_sum(ops.log(abs(pivots)), -1)


def _with_batch_of(b: Value, a: Value) -> Value:
    return ops.broadcast_to(b, ops.concat(ops.shape_of(a)[:-2], [1, 1]))


@ops.triangular_solve.define_decomposition
def triangular_solve(a: Value, b: Value, lower: bool) -> Value:
    at = _numbers(a)[:, None]

    def step(k: Value, x: Value) -> list[Value]:
        k = k if lower else ops.size_of(a, -1) - 1 - k
        solved = _row(x, k) / _row(_column(a, k), k)
        rest = ops.select(at > k if lower else at < k, x - _column(a, k) * solved, x)
        return [ops.select(ops.equal(at, k), solved, rest)]

    return _for_each_row(a, step, _with_batch_of(b, a))[0]


@ops.solve.define_decomposition
def solve(a: Value, b: Value) -> Value:
    require(a, "f")
    factors, order = ops.lu(a)
    b = _with_batch_of(b, a)
    b = ops.gather_elements(b, ops.broadcast_to(order[..., None], ops.shape_of(b)), -2)
    unit = ops.select(ops.eye_like(a) > 0, 1, factors)
    return ops.triangular_solve(factors, ops.triangular_solve(unit, b), lower=False)


@ops.cholesky.define_decomposition
def cholesky(x: Value) -> Value:
    at = _numbers(x)

    def step(k: Value, work: Value) -> list[Value]:
        column = _column(work, k) / ops.sqrt(_row(_column(work, k), k))
        rest = ops.select(at > k, work - column * ops.matrix_transpose(column), work)
        return [ops.select(ops.equal(at, k), column, rest)]

    [factor] = _for_each_row(x, step, x)
    is_definite = ops.reduce_all(ops.diagonal(factor) > 0, -1)[..., None, None]
    return ops.band_part(ops.select(is_definite, factor, np.nan), -1, 0)


@ops.qr.define_decomposition
def qr(x: Value, full: bool, least: DType = FLOAT64) -> tuple[Value, Value]:
    """Householder reflections with LAPACK's signs, applied to `x` and an identity beside it."""
    require(x, "f")
    rows, columns = ops.size_of(x, -2), ops.size_of(x, -1)
    count, at = ops.minimum(rows, columns), ops.arange(0, rows, 1)[:, None]
    identity = _with_batch_of(ops.cast(ops.equal(at, at[:, 0]), least), x)
    start = ops.concat(ops.cast(x, least), identity, axis=-1)

    def step(k: Value, work: Value) -> list[Value]:
        column = _column(work, k)
        head, below = _row(column, k), ops.select(at > k, column, 0)
        rest = ops.reduce_sum(below * below, -2, keepdims=True)
        length = ops.sqrt(head * head + rest)
        length = ops.select(head < 0, -length, length)
        normal = ops.select(ops.equal(at, k), head + length, below)
        weight = ops.select(ops.equal(rest, 0), 0, 1 / (length * (head + length)))
        moved = weight * normal * ops.reduce_sum(normal * work, -2, keepdims=True)
        return [ops.ensure_shape(work - moved, start.shape)]

    work = ops.cast(ops.repeat(count, step, [start])[0], x.dtype)
    work = work if full else work[..., :count, :]
    return ops.matrix_transpose(work[..., columns:]), ops.band_part(work[..., :columns], 0, -1)


@ops.singular_values.define_decomposition
def singular_values(x: Value, least: DType = FLOAT64) -> Value:
    """Jacobi's one-sided method: turn pairs of columns, round robin, until all are orthogonal."""
    require(x, "f")
    is_finite = ops.reduce_all(ops.is_finite(x), (-2, -1), keepdims=True)
    work = ops.cast(ops.select(is_finite, x, 0), least)
    tiny, askew, faint = (1e-300, 1e-13, 1e-60) if least == FLOAT64 else (1e-36, 2e-6, 1e-14)
    scale = ops.maximum(ops.reduce_max(abs(work), (-2, -1), keepdims=True), tiny)
    half = ops.maximum((ops.size_of(x, -1) + 1) / 2, 2)
    work = ops.with_length(work / scale, 2 * half)
    seats = ops.arange(0, 2 * half, 1)
    moves = ops.concat([0, half], seats[1 : half - 1], seats[half + 1 :], [half - 1])

    def dot(a: Value, b: Value) -> Value:
        return ops.reduce_sum(a * b, -2, keepdims=True)

    def step(columns: Value, calm_rounds: Value) -> list[Value]:
        a, b = columns[..., :half], columns[..., half:]
        aa, bb, ab = dot(a, a), dot(b, b), dot(a, b)
        is_turned = abs(ab) > ops.maximum(askew * ops.sqrt(aa * bb), faint)
        ratio = (bb - aa) / (2 * ab)
        tangent = ops.select(ratio < 0, -1, ops.constant(1, least)) / (
            abs(ratio) + ops.sqrt(1 + ratio * ratio)
        )
        tangent = ops.select(is_turned, tangent, 0)
        cosine = ops.rsqrt(1 + tangent * tangent)
        turned = ops.concat(cosine * (a - tangent * b), cosine * (b + tangent * a), axis=-1)
        return [
            ops.ensure_shape(ops.gather(turned, moves, -1), work.shape),
            ops.select(ops.reduce_any(is_turned), 0, calm_rounds + 1),
        ]

    work, _ = ops.while_loop(lambda _, calm_rounds: calm_rounds < 2 * half, step, [work, 0])
    count = ops.minimum(ops.size_of(x, -2), ops.size_of(x, -1))
    values = ops.top_k(ops.sqrt(dot(work, work)) * scale, count)[0]
    return ops.cast(ops.select(is_finite, values, np.nan), x.dtype)[..., 0, :]
