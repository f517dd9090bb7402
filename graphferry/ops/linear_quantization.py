"""Linear quantisation, `real = (level - zero) * scale`, and products of the levels.

A scale and a zero point broadcast against their tensor: scalars serve all of it, and a shape such
as [channels, 1, 1] gives each slice its own. With a `block_size` they have the tensor's shape, but
for one entry to each block along `axis`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, composite
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT32, Array, DType, is_integer
from graphferry.ops.rules import floats, ints, require, sample
from graphferry.ops.windows import Padding, Steps


def _levels(*shape: int, dtype: str = "int8") -> Array:
    return ints(*shape, low=-128, high=128).astype(dtype)


def _scales(*shape: int) -> Array:
    return floats(*shape, low=0.01, high=0.1)


def _is_plain_zero(zero: Value) -> bool:
    return zero.is_constant and not zero.is_weight and zero.shape == () and not zero.known


def _centered(x: Value, zero: Value, dtype: DType) -> Value:
    return (
        ops.cast(x, dtype) if _is_plain_zero(zero) else ops.cast(x, dtype) - ops.cast(zero, dtype)
    )


def _by_blocks(
    compute: Callable[..., Value], x: Value, parameters: list[Value], axis: int, size: int
) -> Value:
    """`compute(x, *parameters)`, with `axis` split so that each parameter meets its block."""
    if size < 0:
        raise GraphFerryError(f"a block cannot have {size} elements")
    if not size:
        return compute(x, *parameters)
    shape = ops.shape_of(x)
    before, length, after = shape[:axis], ops.size_of(x, axis), shape[axis:][1:]
    count = (length + size - 1) // size
    for position, parameter in enumerate(parameters):
        if parameter.rank != 0:
            fits = ops.equal(ops.size_of(parameter, axis), count)
            message = f"there must be one scale and zero point for each block of {size}"
            if fits.is_constant and not fits.known:
                raise GraphFerryError(message)
            ops.check(fits, message=message)
            ranked = parameter if x.rank is None else ops.ensure_rank(parameter, x.rank)
            parameters[position] = ops.expand_dims(ranked, axis + (axis >= 0))
    is_split = ops.equal(ops.arange(0, ops.rank_of(x), 1), ops.size_of(before, 0))
    whole = ops.pad(
        x, ops.select(is_split[:, None], ops.integers([0, count * size - length]), 0), 0
    )
    y = compute(ops.reshape(whole, ops.concat(before, [count, size], after)), *parameters)
    y = ops.reshape(y, ops.concat(before, [count * size], after))
    return ops.ensure_shape(y if whole is x else ops.slice_axis(y, axis, 0, length), x.shape)


@composite(
    "quantize",
    same=(0, 1),
    samples=lambda: [
        sample(floats(3, 4), _scales(), _levels(dtype="uint8")),
        sample(floats(2, 3, 4), _scales(3, 1), _levels(3, 1), rounding="half_away"),
        sample(floats(2, 5), _scales(2, 3), _levels(2, 3), axis=1, block_size=2),
    ],
)
def quantize(
    x: Value,
    scale: Value,
    zero: Value,
    /,
    axis: int = 0,
    block_size: int = 0,
    rounding: str = "half_even",
    saturate: bool = True,
) -> Value:
    """The level nearest to `x / scale + zero`, in the dtype of `zero`.

    For integers, `rounding` applies before the sum. What is out of range becomes the nearest end,
    unless the levels are floats and `saturate` is false.
    """
    require(x, "f")
    require(zero, "if")
    dtype = zero.dtype
    if dtype.itemsize > 4:
        raise GraphFerryError(f"levels have at most 32 bits, not {8 * dtype.itemsize}")

    def levels(x: Value, scale: Value, zero: Value) -> Value:
        y = ops.widened(x / scale)
        y = ops.rounded(y, rounding) if is_integer(dtype) else y
        y = ops.cast(y, FLOAT64) if dtype.itemsize == 4 else y
        return y if _is_plain_zero(zero) else y + ops.cast(zero, y.dtype)

    y = _by_blocks(levels, x, [scale, zero], axis, block_size)
    return ops.saturating_cast(y, dtype) if saturate or is_integer(dtype) else ops.cast(y, dtype)


@composite(
    "dequantize",
    samples=lambda: [
        sample(_levels(3, 4, dtype="uint8"), _scales(), _levels(dtype="uint8")),
        sample(_levels(2, 3, 4), _scales(3, 1), _levels(3, 1)),
        sample(ints(2, 5), _scales(2, 3), np.int32(0), axis=-1, block_size=2),
    ],
)
def dequantize(x: Value, scale: Value, zero: Value, /, axis: int = 0, block_size: int = 0) -> Value:
    """`(x - zero) * scale`, in the dtype of `scale`. The difference is exact."""
    require(x, "if")
    require(scale, "f")
    real = FLOAT64 if scale.dtype == FLOAT64 else FLOAT32
    exact = x.dtype if is_integer(x.dtype) and x.dtype.itemsize >= 4 else real

    def reals(x: Value, scale: Value, zero: Value) -> Value:
        return ops.cast(_centered(x, zero, exact), real) * ops.cast(scale, real)

    y = _by_blocks(reals, ops.cast(x, exact), [scale, zero], axis, block_size)
    return ops.cast(y, scale.dtype)


@composite("dynamic_quantize", samples=lambda: [sample(floats(3, 4))])
def dynamic_quantize(x: Value, /) -> tuple[Value, Value, Value]:
    """`x` as uint8, with the scale and the zero point that fit its range and 0 into 256 levels."""
    require(x, "f")
    low, high = ops.minimum(ops.reduce_min(x), 0), ops.maximum(ops.reduce_max(x), 0)
    scale = ops.select(ops.equal(low, high), 1, (high - low) / 255)
    zero = quantize(-low, scale, np.uint8(0))
    return quantize(x, scale, zero), scale, zero


def _integer_operands(a: Value, b: Value, a_zero: Value, b_zero: Value) -> tuple[Value, Value]:
    for x in (a, b, a_zero, b_zero):
        require(x, "i")
    return _centered(a, a_zero, INT32), _centered(b, b_zero, INT32)


@composite(
    "integer_matmul",
    samples=lambda: [
        sample(_levels(2, 3, 4, dtype="uint8"), _levels(4, 2), np.uint8(7), _levels(2)),
        sample(_levels(3, 4), _levels(4, 2), _levels(3, 1), np.int8(0)),
    ],
)
def integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value, /) -> Value:
    """`(a - a_zero) @ (b - b_zero)`, in int32."""
    return ops.matmul(*_integer_operands(a, b, a_zero, b_zero))


@composite(
    "integer_conv",
    samples=lambda: [
        sample(
            _levels(1, 4, 3, 2), _levels(2, 2, 2, 3), _levels(), _levels(), padding="same_upper"
        ),
        sample(
            _levels(2, 5, 2, dtype="uint8"), _levels(2, 1, 4), np.uint8(7), _levels(4), groups=2
        ),
    ],
)
def integer_conv(
    x: Value,
    w: Value,
    x_zero: Value,
    w_zero: Value,
    /,
    strides: Steps = 1,
    dilations: Steps = 1,
    padding: Padding = "valid",
    groups: int | None = 1,
) -> Value:
    """`conv(x - x_zero, w - w_zero)`, in int32. The padding therefore stands for a real zero."""
    return ops.conv(*_integer_operands(x, w, x_zero, w_zero), strides, dilations, padding, groups)


def rearranged_weights(
    w: Value, rearrange: Callable[[Value], Value], new_axis: Callable[[int], int]
) -> Value | None:
    """If `w` is a constant behind a cast or `dequantize`, `rearrange(w)` in that same form.

    Runtimes fuse the dequantisation of weights only where it leads straight into their layer.
    `rearrange` may reorder and add axes, and `new_axis` tells where it puts each.
    """
    node = w.made_by(ops.cast) or w.made_by(dequantize)
    if node is None or not all(x.is_constant for x in node.inputs):
        return None
    inputs = [
        rearrange(ops.expand_dims(x, range(w.ndim - x.ndim))) if x.ndim else x for x in node.inputs
    ]
    moved = {"axis": new_axis(node.attrs["axis"] % w.ndim)} if "axis" in node.attrs else {}
    return node.op(*inputs, **{**node.attrs, **moved})


def transposed_weights(w: Value, perm: Any) -> Value | None:
    return rearranged_weights(w, lambda x: ops.transpose(x, perm), perm.index)
