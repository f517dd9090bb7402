"""Functions that need care to be accurate in float32, and Fourier transforms."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.complex_numbers import dft
from graphferry.exporter.targets import MissingKernel, only_if
from graphferry.exporter.tflite.target import int32, node, require_kernel, to_tflite
from graphferry.graph import Op, TensorType, Value
from graphferry.graph.dtypes import FLOAT32, dtype_name

_WORK_IN_FLOAT64 = (
    *(ops.erfinv, ops.lgamma, ops.digamma, ops.zeta, ops.polygamma, ops.bessel_i0e, ops.bessel_i1e),
    *(ops.igamma, ops.igammac, ops.betainc, ops.qr, ops.singular_values),
    *(ops.random_gamma, ops.random_poisson),
)


def _in_float32(op: Op, *inputs: Value, **attrs: Any) -> Any:
    """As the frameworks' own float32 kernels do. A model's float64 is never narrowed."""
    if inputs[0].dtype != FLOAT32:
        raise MissingKernel(f"LiteRT cannot compute in {dtype_name(inputs[0].dtype)}")
    assert op.decomposition is not None
    return op.decomposition(*inputs, **attrs, least=FLOAT32)


for _op in _WORK_IN_FLOAT64:
    to_tflite(_op)(partial(_in_float32, _op))


def _small_log1p(x: Value, terms: int) -> Value:
    """By the series of atanh, since XNNPACK's logarithm has an absolute error of 1e-7 near 1."""
    ratio = x / (2 + x)
    square, total = ratio * ratio, ops.constant(2 / (2 * terms - 1), x.dtype)
    for n in reversed(range(terms - 1)):
        total = total * square + 2 / (2 * n + 1)
    return total * ratio


@to_tflite(ops.log1p)
def log1p(x: Value) -> Value:
    require_kernel("LOG", x.dtype)
    return ops.select(abs(x) < 0.1, _small_log1p(x, 3), ops.log(1 + x))


@to_tflite(ops.softplus)
def softplus(x: Value) -> Value:
    """Without a SELECT, which would split a delegate's part of the graph."""
    require_kernel("EXP", x.dtype)
    return ops.maximum(x, 0) + _small_log1p(ops.exp(-abs(x)), 6)


@to_tflite(dft)
def transform(rows: Value) -> Value:
    """RFFT2D gives half the spectrum of a real signal, whose length must be a power of two."""
    count, points = rows.dims[0], rows.dims[1] or 0
    only_if(rows.dtype == FLOAT32 and points.bit_count() == 1)
    signals = ops.transpose(rows, (2, 0, 1))[:, :, None]
    result = TensorType("complex64", (2, count, 1, points // 2 + 1))
    half = node("RFFT2D", signals, int32([1, points]), result=result)[:, :, 0]
    # The other half is its mirror image, conjugated.
    steps = np.arange(points)
    mirrored = np.minimum(steps, points - steps)
    real, imag = (ops.gather(part(half), mirrored, 2) for part in (ops.real, ops.imag))
    imag = imag * np.where(steps == mirrored, 1, -1).astype(FLOAT32)
    return ops.stack([real[0] - imag[1], imag[0] + real[1]], -1)
