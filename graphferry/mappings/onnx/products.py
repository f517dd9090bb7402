"""ONNX's matrix products and determinants."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64, is_integer
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.site import Site

_FIRST_BATCHED_GEMM = 29

onnx_op.renames({"MatMul": ops.matmul, "Det": ops.determinant})


@onnx_op("Gemm", ignores=["broadcast"])
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    /,
    *,
    site: Site,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    # A plain layer stays in its dtype, so that an export writes it as it came.
    widened = ops.identity if alpha == beta == 1 else ops.widened
    left = widened(a if site.version >= _FIRST_BATCHED_GEMM else ops.ensure_rank(a, 2))
    left = ops.matrix_transpose(left) if transA and left.ndim > 1 else left
    right = ops.transpose(widened(b), (1, 0) if transB else (0, 1))
    fractional = is_integer(a.dtype) and (alpha % 1 or beta % 1)

    def scaled(x: Value, factor: float) -> Value:
        x = ops.cast(x, FLOAT64) if fractional else widened(x)
        return x if factor == 1 else x * factor

    y = scaled(left @ right, alpha)
    if c is not None and beta != 0:
        y = ops.ensure_shape(y + scaled(c, beta), y.shape)
    return ops.cast(y, a.dtype)


@onnx_op("Einsum", op=ops.einsum)
def einsum(*operands: Value, equation: str) -> Value:
    return ops.einsum(*operands, equation=equation)


@onnx_op("GroupedMatMul")
def grouped_matmul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, /, *, transB: int
) -> Value:
    x, weights, groups = map(ops.ensure_rank, (x, weights, groups), (2, 3, 2))
    y = ops.grouped_matmul(x, ops.matrix_transpose(weights) if transB else weights, groups)
    return y if bias is None else y + ops.gather(ops.ensure_rank(bias, 2), groups, wrap=False)
