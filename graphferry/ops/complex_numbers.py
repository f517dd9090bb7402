"""Taking complex numbers apart, and putting them together."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.graph import Value, composite
from graphferry.graph.dtypes import Array, DType, is_complex, real_dtype
from graphferry.graph.traits import EXACT
from graphferry.ops.elementwise import binary, unary
from graphferry.ops.rules import Sample, complexes, floats, sample


def _complex_dtype(part: DType) -> DType:
    return np.dtype(np.complex128 if part.itemsize == 8 else np.complex64)


def _from_parts(real: Array, imaginary: Array) -> Array:
    # Not real + 1j * imaginary, which makes NaN of an infinite part.
    joined = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), _complex_dtype(real.dtype))
    joined.real, joined.imag = real, imaginary
    return joined


# As in the other gradient rules, a complex gradient is not conjugated.
def _imag_grad(g: Value, y: Value, x: Value) -> Value:
    return complex_from_parts(0, -g)


def _from_parts_grad(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return real(g), -imag(g)


imag = unary("imag", np.imag, _imag_grad, "c", result=real_dtype, accuracy=EXACT)
complex_from_parts = binary("complex", _from_parts, _from_parts_grad, "f", result=_complex_dtype)


def _samples() -> list[Sample]:
    return [sample(complexes(2, 3)), sample(floats(3))]


@composite("real", samples=_samples)
def real(x: Value, /) -> Value:
    return ops.cast(x, real_dtype(x.dtype))


@composite("conj", samples=_samples)
def conj(x: Value, /) -> Value:
    return complex_from_parts(real(x), -imag(x)) if is_complex(x.dtype) else x


@composite("angle", samples=_samples)
def angle(x: Value, /) -> Value:
    return ops.atan2(imag(x) if is_complex(x.dtype) else 0, real(x))
