"""Matrix products, through BLAS."""

from __future__ import annotations

import math

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import TensorType, Value, composite, primitive
from graphferry.graph.dtypes import INT64, Array, is_integer
from graphferry.graph.types import broadcast_shapes, compatible
from graphferry.ops.rules import floats, ints, require, sample


def matrix_transpose(x: Value) -> Value:
    """Swap the last two axes."""
    return ops.move_axis(x, -1, -2)


def _matmul_types(a: Value, b: Value) -> TensorType:
    require(a, "ifc")
    if a.shape is None or b.shape is None:
        return TensorType(a.dtype)
    if not a.shape or not b.shape or not compatible(a.shape[-1:], b.shape[-2:][:1]):
        raise GraphFerryError(f"cannot multiply {a.type} by {b.type}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()
    return TensorType(a.dtype, (*batch, *a.shape[-2:-1], *b.shape[-2:][1:]))


def _matmul_grad(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    right, g = (b[:, None], g[..., None]) if b.ndim == 1 else (b, g)
    left, g = (a[None], g[..., None, :]) if a.ndim == 1 else (a, g)
    if right.ndim == 2 and left.ndim > 2:
        rows = [ops.reshape(value, [-1, ops.size_of(value, -1)]) for value in (left, g)]
        right_grad = matrix_transpose(rows[0]) @ rows[1]
    else:
        right_grad = ops.unbroadcast(matrix_transpose(left) @ g, right)
    left_grad = ops.unbroadcast(g @ matrix_transpose(right), left)
    return ops.reshape(left_grad, ops.shape_of(a)), ops.reshape(right_grad, ops.shape_of(b))


def exact_float_dtype(a: Array, b: Array, terms: int) -> type | None:
    """A float dtype in which sums of `terms` products of the integers `a` and `b` are exact."""
    peaks = [max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in (a, b)]
    bound = peaks[0] * peaks[1] * terms
    return np.float32 if bound < 2**24 else np.float64 if bound < 2**53 else None


@primitive(
    "matmul",
    types=_matmul_types,
    grad=_matmul_grad,
    samples=lambda: [
        sample(floats(2, 1, 3, 4), floats(5, 4, 2)),
        sample(floats(2, 3, 4), floats(4, 2)),
        sample(floats(4), floats(2, 4, 3)),
        sample(floats(3, 4), floats(4)),
        sample(floats(4), floats(4, seed=1)),
        sample(ints(2, 3), ints(3, 0)),
    ],
    same="all",
    widens=True,
    modular=True,
    never_fails=True,
)
def matmul(a: Array, b: Array, /) -> Array:
    """`a @ b`, by NumPy's rules."""
    if is_integer(a.dtype) and (exact := exact_float_dtype(a, b, a.shape[-1])):
        return _product(a.astype(exact), b.astype(exact)).astype(np.int64).astype(a.dtype)
    return _product(a, b)


def _product(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:
        # One large GEMM in place of one for each leading index.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return (rows @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)


@composite(
    "grouped_matmul",
    same=(0, 1),
    samples=lambda: [sample(floats(4, 3), floats(3, 3, 2), ints(4, 2, low=0, high=3))],
)
def grouped_matmul(x: Value, weights: Value, groups: Value, /) -> Value:
    """`y[m, s] = x[m] @ weights[groups[m, s]]`, by one product for each group.

    No matrix is copied for each row, and no row meets a matrix that it did not choose.
    """
    chosen = ops.flatten(ops.cast(groups, INT64))
    count, width = ops.size_of(weights, 0), ops.size_of(weights, 2)
    ops.check(ops.reduce_all((chosen >= 0) & (chosen < count)), message="a group is out of range")

    def fill(group: Value, y: Value) -> tuple[Value, Value]:
        places = ops.flatten(ops.nonzero(ops.equal(chosen, group)))
        rows = ops.gather(x, places // ops.size_of(groups, 1))
        return group + 1, ops.scatter_nd(y, places[:, None], rows @ ops.gather(weights, group))

    empty = ops.broadcast_to(ops.zero(x.dtype), [ops.size_of(chosen), width])
    _, y = ops.while_loop(lambda group, y: group < count, fill, [ops.constant(0, INT64), empty])
    return ops.reshape(y, [ops.size_of(x, 0), ops.size_of(groups, 1), width])
