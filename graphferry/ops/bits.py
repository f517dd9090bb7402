"""Ops on the bits of numbers."""

from __future__ import annotations

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, primitive
from graphferry.graph.dtypes import STRING, Array, DType, dtype_name
from graphferry.graph.traits import COUNT, EXACT
from graphferry.graph.types import Shape, format_shape
from graphferry.ops.elementwise import binary, unary
from graphferry.ops.rules import DISCRETE, ints, sample

bitwise_and = binary("bitwise_and", np.bitwise_and, DISCRETE, "i", modular=True)
bitwise_or = binary("bitwise_or", np.bitwise_or, DISCRETE, "i", modular=True)
bitwise_xor = binary("bitwise_xor", np.bitwise_xor, DISCRETE, "i", modular=True)
bitwise_not = unary("bitwise_not", np.invert, DISCRETE, "i", modular=True)
# A shift by the width or more moves every bit out. A signed right shift copies the sign in.
left_shift = binary(
    "left_shift", np.left_shift, DISCRETE, "i", depends_on_width=True, domain={1: COUNT}
)
right_shift = binary(
    "right_shift", np.right_shift, DISCRETE, "i", depends_on_width=True, domain={1: COUNT}
)
population_count = unary(
    "population_count",
    lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
    DISCRETE,
    "i",
    result=lambda dtype: np.dtype(np.uint8),
    depends_on_width=True,
)


@population_count.define_decomposition
def _count_by_fields(x: Value) -> Value:
    """Add neighbouring fields of 1, 2, 4... bits."""
    if x.dtype.kind not in "iu":
        raise GraphFerryError(f"the bits of {dtype_name(x.dtype)} cannot be reached")
    bits, width = ops.cast(x, f"u{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    for field in (2**k for k in range(width.bit_length() - 1)):
        mask = ops.constant((2**width - 1) // (2**field + 1), bits.dtype)
        bits = bitwise_and(bits, mask) + bitwise_and(right_shift(bits, field), mask)
    return ops.cast(bits, np.uint8)


def _bitcast_shape(shape: Shape, source: DType, target: DType) -> Shape:
    if shape is None or source.itemsize == target.itemsize:
        return shape
    if source.itemsize > target.itemsize:
        return (*shape, source.itemsize // target.itemsize)
    parts = target.itemsize // source.itemsize
    if not shape or shape[-1] not in (parts, None):
        raise GraphFerryError(
            f"a bitcast from {dtype_name(source)} to {dtype_name(target)} needs a last axis "
            f"of {parts}, got shape {format_shape(shape)}"
        )
    return shape[:-1]


def _bitcast_types(x: Value, dtype: DType) -> TensorType:
    if STRING in (x.dtype, dtype):
        raise GraphFerryError("bitcast does not convert to or from strings")
    return TensorType(dtype, _bitcast_shape(x.shape, x.dtype, dtype))


@primitive(
    "bitcast",
    types=_bitcast_types,
    grad=NoGradient("it reads bits as another type"),
    simplify=lambda x, dtype: x if x.dtype == dtype else None,
    samples=lambda: [sample(ints(3, 2), dtype=dtype) for dtype in ("uint8", "uint32", "int64")],
    accuracy=EXACT,
    discontinuous=True,
    depends_on_width=True,
)
def bitcast(x: Array, /, dtype: DType) -> Array:
    """The same bytes as `dtype`. A narrower one adds a last axis, and a wider one consumes it."""
    shape = _bitcast_shape(x.shape, x.dtype, dtype)
    return x.ravel().view(dtype).reshape(shape)
