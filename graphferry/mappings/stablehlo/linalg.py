"""Fourier transforms, solvers and factorisations, with the LAPACK routines that JAX calls on a CPU.

A routine's options are the codes of LAPACK's letters, and its last result is its status.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.axes import Ints, sizes_of
from graphferry.mappings.stablehlo.elementwise import imag, real
from graphferry.mappings.stablehlo.site import Site
from graphferry.mappings.table import choice

_SIGNS = "The vectors' signs are LAPACK's, and so may differ from one build of it to another."


def _lapack(routine: str, complex_routine: str = "", **details: Any) -> Callable[[Any], Any]:
    names = [f"{kind}{routine}" for kind in "sd"] + [
        f"{kind}{complex_routine or routine}" for kind in "cz"
    ]
    return stablehlo_op(*(f"@lapack_{name}_ffi" for name in names), **details)


def _status(has_failed: Value) -> Value:
    """Nonzero for each row of flags that has any."""
    return ops.cast(ops.reduce_any(has_failed, -1), INT32)


def _is_nan(x: Value) -> Value:
    return ops.is_nan(real(x))


def _offsets(a: Value) -> Value:
    return ops.diagonal_offsets(ops.size_of(a, -2), ops.size_of(a, -1))


@stablehlo_op("stablehlo.fft")
def fft(x: Value, *, fft_type: str, fft_length: Ints) -> Value:
    is_inverse = choice(
        fft_type, {"FFT": False, "RFFT": False, "IFFT": True, "IRFFT": True}, "fft_type"
    )
    axes = list(range(-len(fft_length), 0 if fft_type in ("FFT", "IFFT") else -1))
    x = ops.rfft(x) if fft_type == "RFFT" else x
    x = ops.fft(x, axes, is_inverse) if axes else x
    return ops.irfft(x, fft_length[-1]) if fft_type == "IRFFT" else x


@stablehlo_op("stablehlo.triangular_solve")
def triangular_solve(
    a: Value, b: Value, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Value:
    is_transposed = choice(
        transpose_a, {"NO_TRANSPOSE": False, "TRANSPOSE": True, "ADJOINT": True}, "transpose_a"
    )
    a = ops.conj(a) if transpose_a == "ADJOINT" else a
    if unit_diagonal:
        a = ops.select(ops.equal(_offsets(a), 0), 1, a)
    # On the right, `x @ a = b` is `a.T @ x.T = b.T`.
    if is_transposed == left_side:
        a, lower = ops.matrix_transpose(a), not lower
    if left_side:
        return ops.triangular_solve(a, b, lower)
    return ops.matrix_transpose(ops.triangular_solve(a, ops.matrix_transpose(b), lower))


@_lapack("trsm")
def trsm(
    a: Value, b: Value, alpha: Value | None = None, *, side: int, uplo: int, trans_x: int, diag: int
) -> Value:
    return triangular_solve(
        a,
        b if alpha is None else b * alpha,
        left_side=side == ord("L"),
        lower=uplo == ord("L"),
        unit_diagonal=diag == ord("U"),
        transpose_a=choice(
            chr(trans_x), {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}, "trans_x"
        ),
    )


@stablehlo_op("stablehlo.cholesky")
def cholesky(a: Value, *, lower: bool = False) -> Value:
    return ops.cholesky(a) if lower else ops.adjoint(ops.cholesky(ops.adjoint(a)))


@_lapack("potrf")
def potrf(a: Value, *, uplo: int) -> list[Value]:
    """The other triangle keeps what it held."""
    lower, offsets = uplo == ord("L"), _offsets(a)
    factor = cholesky(a, lower=lower)
    return [
        ops.select(offsets > 0 if lower else offsets < 0, a, factor),
        _status(_is_nan(ops.diagonal(factor))),
    ]


@_lapack("syevd", "heevd", limits=_SIGNS)
def syevd(a: Value, *, mode: int, uplo: int) -> list[Value]:
    values, vectors = ops.eigh(a if uplo == ord("L") else ops.adjoint(a))
    return [vectors if mode == ord("V") else a, values, _status(_is_nan(values))]


@_lapack("gesdd", limits=_SIGNS)
def gesdd(a: Value, *, mode: int, site: Site) -> list[Any]:
    if (is_full := choice(chr(mode), {"A": True, "S": False, "N": None}, "mode")) is None:
        # The vectors are declared, but never written or read.
        shapes = ([size or 1 for size in site.result(at).shape or ()] for at in (2, 3))
        values, vectors = (
            ops.singular_values(a),
            [ops.broadcast_to(ops.zero(a.dtype), s) for s in shapes],
        )
    else:
        values, left, right = ops.svd(a, is_full)
        vectors = [left, ops.adjoint(right)]
    return [a, values, *vectors, _status(_is_nan(values))]


def _for_each_column(
    count: Any, step: Callable[..., Sequence[Value]], *state: Value
) -> list[Value]:
    def body(k: Value, *state: Value) -> list[Value]:
        pairs = zip(step(k, *state), state, strict=True)
        return [k + 1, *(ops.ensure_shape(new, old.shape) for new, old in pairs)]

    return list(ops.while_loop(lambda k, *state: k < count, body, [0, *state])[1:])


def _column(x: Value, k: Value) -> Value:
    return ops.gather(x, k[None], -1)


def _row(x: Value, k: Value) -> Value:
    return ops.gather(x, k[None], -2)


def _layout(a: Value) -> tuple[list[Any], Value, Value, Value]:
    """The batch sizes, each row's and each column's number, and the length of the diagonal."""
    *batch, height, width = sizes_of(a)
    rows, columns = ops.arange(0, height, 1)[:, None], ops.arange(0, width, 1)
    return batch, rows, columns, ops.minimum(ops.size_of(a, -2), ops.size_of(a, -1))


@_lapack("getrf")
def getrf(a: Value) -> list[Value]:
    """Unlike `ops.lu`, it takes any shape and singular matrices, and gives each exchange of rows."""
    batch, rows, columns, count = _layout(a)

    def step(k: Value, work: Value, pivots: Value) -> list[Value]:
        column = _column(work, k)
        sizes = abs(real(column)) + abs(imag(column))
        pivot = ops.argmax(ops.select(rows < k, -1, sizes), -2, keepdims=True)
        order = ops.select(ops.equal(rows, k), pivot, ops.select(ops.equal(rows, pivot), k, rows))
        work = ops.gather(work, order[..., 0], len(batch), len(batch))
        top, corner = _row(work, k), _row(_column(work, k), k)
        factors = _column(work, k) / ops.select(ops.equal(abs(corner), 0), 1, corner)
        below = ops.select(
            columns > k, work - factors * top, ops.select(columns < k, work, factors)
        )
        is_current = ops.equal(ops.arange(0, count, 1), k)
        return [
            ops.select(rows > k, below, work),
            ops.select(is_current, pivot[..., 0] + 1, pivots),
        ]

    factors, pivots = _for_each_column(count, step, a, ops.broadcast_to(0, [*batch, count]))
    return [factors, ops.cast(pivots, INT32), _status(ops.equal(abs(ops.diagonal(factors)), 0))]


def _reflected(x: Value, packed: Value, k: Value, rows: Value, tau: Value) -> Value:
    """`x`, times the Householder reflector whose vector lies below the diagonal of column `k`."""
    vector = ops.select(rows > k, _column(packed, k), ops.cast(ops.equal(rows, k), x.dtype))
    return x - tau * vector * (ops.adjoint(vector) @ x)


@stablehlo_op("@Qr")
@_lapack("geqrf")
def geqrf(a: Value) -> list[Value]:
    batch, rows, columns, count = _layout(a)

    def step(k: Value, work: Value, taus: Value) -> list[Value]:
        column = ops.select(rows < k, 0, _column(work, k))
        alpha, peak = _row(column, k), ops.reduce_max(abs(column), -2, keepdims=True)
        # Scaled by the largest element, so that the squares neither overflow nor vanish.
        norm = peak * ops.sqrt(ops.reduce_sum(ops.square(abs(column) / peak), -2, keepdims=True))
        has_rest = ops.reduce_any((rows > k) & ops.not_equal(abs(column), 0), -2, keepdims=True)
        is_needed = has_rest | ops.not_equal(imag(alpha), 0)
        beta = ops.cast(ops.select(real(alpha) < 0, norm, -norm), a.dtype)
        tau = ops.select(is_needed, (beta - alpha) / beta, 0)
        packed = ops.select(rows > k, column / (alpha - beta), beta)
        work = ops.select(is_needed & ops.equal(columns, k) & (rows >= k), packed, work)
        work = ops.select(columns > k, _reflected(work, work, k, rows, ops.conj(tau)), work)
        return [work, ops.select(ops.equal(ops.arange(0, count, 1), k), tau[..., 0], taus)]

    return _for_each_column(count, step, a, ops.broadcast_to(ops.zero(a.dtype), [*batch, count]))


@stablehlo_op("@ProductOfElementaryHouseholderReflectors")
@_lapack("orgqr", "ungqr")
def orgqr(a: Value, taus: Value) -> list[Value]:
    rows, count = _layout(a)[1], ops.size_of(taus, -1)

    def step(done: Value, q: Value) -> list[Value]:
        k = count - 1 - done
        return [_reflected(q, a, k, rows, _column(taus, k)[..., None])]

    return _for_each_column(count, step, ops.broadcast_to(ops.eye_like(a), ops.shape_of(a)))


@_lapack("gtsv", limits="It solves the whole matrix, so memory grows with the length squared.")
def gtsv(below: Value, middle: Value, above: Value, b: Value) -> list[Value]:
    """Each diagonal has an element for each row."""
    offsets, matrix = ops.diagonal_offsets(*[ops.size_of(middle, -1)] * 2), ops.zero(b.dtype)
    for offset, diagonal in enumerate((below, middle, above), -1):
        matrix = ops.select(ops.equal(offsets, offset), diagonal[..., None], matrix)
    x = ops.solve(matrix, b)
    return [below, middle, above, x, _status(ops.reduce_any(_is_nan(x), -1))]
