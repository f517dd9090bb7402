"""Discrete Fourier transforms, and cutting a signal into frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, composite, primitive
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT64, Array, DType, dtype_name
from graphferry.ops.rules import complexes, floats, normalize_axes, normalize_axis, require, sample

_COMPLEX = NoGradient("its output is complex")


def with_length(x: Value, length: Any, axis: int = -1) -> Value:
    """`x`, cut or padded with zeros at the end of `axis`."""
    widths = [[0, 0] for _ in x.dims]
    widths[normalize_axis(axis, x.ndim)][1] = length - ops.size_of(x, axis)
    return ops.pad(x, widths, 0)


def frames(x: Value, length: Any, step: Any) -> Value:
    """The whole windows along the last axis, which becomes two: windows, and their samples."""
    starts = ops.arange(0, ops.size_of(x, -1) - length + 1, step)
    return ops.gather(x, starts[:, None] + ops.arange(0, length, 1), -1)


def _fft_types(x: Value, axes: Sequence[int], inverse: bool) -> TensorType:
    require(x, "c")
    if x.rank is not None:
        normalize_axes(axes, x.rank)
    return x.tensor


@primitive(
    "fft",
    types=_fft_types,
    grad=_COMPLEX,
    simplify=lambda x, axes, inverse: None if axes else x,
    samples=lambda: [
        sample(complexes(2, 3)),
        sample(complexes(2, 3, 4), axes=(0, -1), inverse=True),
    ],
    along="axes",
)
def fft(x: Array, /, axes: Sequence[int] = (-1,), inverse: bool = False) -> Array:
    """The transform of complex `x` over `axes`. The inverse divides by the number of points."""
    transform = np.fft.ifftn if inverse else np.fft.fftn
    return transform(x, axes=axes) if x.size else x


def _spectrum_dtype(dtype: DType) -> DType:
    if dtype not in (FLOAT32, FLOAT64):
        raise GraphFerryError(f"expected float32 or float64 input, got {dtype_name(dtype)}")
    return np.result_type(dtype, np.complex64)


def _rfft_types(x: Value, axis: int) -> TensorType:
    if x.shape is None:
        return TensorType(_spectrum_dtype(x.dtype))
    sizes = list(x.shape)
    length = sizes[normalize_axis(axis, len(sizes))]
    sizes[axis] = length and length // 2 + 1
    return TensorType(_spectrum_dtype(x.dtype), sizes)


@primitive(
    "rfft",
    types=_rfft_types,
    grad=_COMPLEX,
    samples=lambda: [sample(floats(2, 5)), sample(floats(4, 2), axis=0), sample(floats(2, 0))],
    along="axis",
)
def rfft(x: Array, /, axis: int = -1) -> Array:
    """The non-negative frequencies of the transform of real `x`: `n // 2 + 1` of `n` points."""
    return np.fft.rfft(x, axis=axis) if x.shape[axis] else x.astype(_spectrum_dtype(x.dtype))


@rfft.define_decomposition
def _half_of_fft(x: Value, axis: int) -> Value:
    whole = fft(ops.cast(x, _spectrum_dtype(x.dtype)), [axis])
    return ops.slice_axis(whole, axis, 0, ops.size_of(x, axis) // 2 + 1)


@composite("irfft", samples=lambda: [sample(complexes(2, 3), n) for n in (4, 5)])
def irfft(x: Value, length: Value, /, axis: int = -1) -> Value:
    """The real signal of `length` points whose `rfft` is `x`, cut or padded with zeros to fit."""
    length = ops.cast(length, INT64)
    x = ops.move_axis(with_length(x, length // 2 + 1, axis), axis, -1)
    # Each frequency also stands for its negative, unless the two are the same.
    bins = ops.arange(0, ops.size_of(x, -1), 1)
    doubled = ops.select((bins > 0) & (2 * bins < length), x + x, x)
    return ops.move_axis(ops.real(fft(with_length(doubled, length), inverse=True)), -1, axis)
