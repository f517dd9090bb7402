"""Weights of 2, 4 or 8 bits that are packed into bytes, with a scale for each block.

Stored weights are unpacked at import into a dtype of their own width, behind `dequantize`, so that
an export keeps them as narrow as its format allows.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32, INT64, as_dtype, is_integer
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.microsoft.fused import biased
from graphferry.mappings.table import choice
from graphferry.ops.rules import normalize_axis

_UINT8 = as_dtype("uint8")
_LEVELS = {bits: as_dtype(f"uint{bits}") for bits in (2, 4, 8)}
_INT8_ACCURACY = 4
_INT8_BLOCK_SIZES = (16, 32, 64, 128, 256)

# What each code of bitsandbytes' two formats stands for, as a share of its block's largest value.
_FP4 = [sign * n / 12 for sign in (1, -1) for n in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


def _unpacked(
    packed: Value, shape: Any, bits: int, count: int | Value, *, high_first: bool = False
) -> Value:
    """The first `count` fields of `bits` bits in each row of `packed`, once that has `shape`."""
    if packed.dtype != _UINT8:
        raise GraphFerryError(f"packed weights must be uint8, not {packed.type}")
    dtype = choice(bits, _LEVELS, "bits")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:: -1 if high_first else 1]
    packed = ops.reshape(ops.constant(packed.setting()) if packed.is_constant else packed, shape)
    if packed.is_constant:
        fields = (packed.known[..., None] >> shifts) & (2**bits - 1)
        length = packed.known.shape[-1] * len(shifts)
        levels = ops.constant(fields.reshape(*packed.known.shape[:-1], length).astype(dtype))
    else:
        spread = ops.bitwise_and(ops.right_shift(packed[..., None], shifts), 2**bits - 1)
        sizes = ops.shape_of(packed)
        levels = ops.reshape(spread, ops.concat(sizes[:-1], sizes[-1:] * len(shifts)))
    return levels[..., :count]


def _middle(levels: Value, bits: int) -> Value:
    return ops.constant(np.array(2 ** (bits - 1)).astype(levels.dtype))


def _block_count(length: int, block_size: int) -> int:
    if block_size < 1:
        raise GraphFerryError(f"block_size={block_size} must be positive")
    return -(-length // block_size)


def _rounded_to_int8(a: Value, length: int, block_size: int) -> Value:
    """`a`, rounded to 127 steps of the largest magnitude in each block of its rows."""
    count = _block_count(length, block_size)
    rows = ops.reshape(ops.widened(a), [-1, length])
    rows = ops.pad(rows, ops.integers([[0, 0], [0, count * block_size - length]]), 0)
    blocks = ops.reshape(rows, [-1, count, block_size])
    peak = ops.reduce_max(abs(blocks), -1, keepdims=True)
    rounded = ops.rint(blocks * (127 / ops.select(peak > 0, peak, 1))) * (peak / 127)
    rows = ops.reshape(rounded, [-1, count * block_size])[:, :length]
    return ops.cast(ops.reshape(rows, ops.shape_of(a)), a.dtype)


@onnx_op(
    "com.microsoft.MatMulNBits",
    limits="`accuracy_level=4` rounds the input to int8, as onnxruntime does on x86 and ARM. "
    "With `g_idx`, packed zero points count, though onnxruntime's CPU kernel overlooks them. "
    "Weights that are prepacked for CUDA are refused.",
)
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    block_ids: Value | None = None,
    bias: Value | None = None,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    choice(weight_prepacked, {0: None}, "weight_prepacked")
    count = _block_count(K, block_size)
    if 0 in (packed.shape or ()):
        # Empty weights stand for a projection that is left out.
        return biased(
            ops.broadcast_to(ops.zero(a.dtype), ops.concat(ops.shape_of(a)[:-1], [N])), bias
        )
    levels = _unpacked(packed, [N, count * block_size * bits // 8], bits, K)
    has_int8_kernel = block_ids is None and block_size in _INT8_BLOCK_SIZES
    if zeros is None:
        zeros = _middle(levels, bits)
    elif zeros.dtype == _UINT8:
        zeros = ops.transpose(_unpacked(zeros, [N, -1], bits, count), (1, 0))
    else:
        zeros, has_int8_kernel = ops.transpose(ops.reshape(zeros, [N, count]), (1, 0)), False
    levels, scales = (ops.transpose(x, (1, 0)) for x in (levels, ops.reshape(scales, [N, count])))
    if block_ids is None:
        w = ops.dequantize(levels, scales, zeros, axis=0, block_size=block_size)
    else:
        rows = block_ids[:K]
        scales, zeros = (ops.gather(p, rows, wrap=False) if p.ndim else p for p in (scales, zeros))
        w = ops.dequantize(levels, scales, zeros)
    if accuracy_level == _INT8_ACCURACY and has_int8_kernel:
        a = _rounded_to_int8(a, K, block_size)
    return biased(a @ w, bias)


@onnx_op("com.microsoft.MatMulBnb4", ignores=["training_mode"])
def matmul_bnb4(
    a: Value,
    packed: Value,
    peaks: Value,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
) -> Value:
    """The blocks run on through the rows of the weights."""
    table = ops.constant(choice(quant_type, {0: _FP4, 1: _NF4}, "quant_type"), a.dtype)
    count = _block_count(N * K, block_size)
    codes = _unpacked(packed, [-1], 4, N * K, high_first=True)
    shares = ops.gather(table, ops.cast(codes, INT32))
    shares = ops.pad(shares, ops.integers([[0, count * block_size - N * K]]), 0)
    blocks = ops.reshape(shares, [count, block_size]) * ops.reshape(peaks, [count, 1])
    w = ops.reshape(ops.flatten(blocks)[: N * K], [N, K])
    return a @ (ops.transpose(w, (1, 0)) if transB else w)


@onnx_op("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    levels: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    /,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index that is out of range gives zeros."""
    rank = levels.ndim
    along, axis = normalize_axis(gather_axis, rank), normalize_axis(quantize_axis, rank)
    if levels.dtype == _UINT8:
        choice(bits, _LEVELS, "bits")
        levels = _unpacked(
            levels, ops.shape_of(levels), bits, ops.size_of(levels, -1) * (8 // bits)
        )
        count = ops.size_of(scales, -1)
        zeros = (
            _middle(levels, bits)
            if zeros is None
            else _unpacked(zeros, ops.shape_of(zeros), bits, count)
        )
    elif zeros is None:
        zeros = ops.zero(levels.dtype)
    if not block_size and is_integer(levels.dtype):
        raise GraphFerryError("block_size=0 is only for levels that are floats")
    size, indices = ops.size_of(levels, along), ops.cast(indices, INT64)
    is_inside = (indices >= -size) & (indices < size)
    places = ops.select(is_inside, indices, 0)
    if along == axis or scales.dims[along] != levels.dims[along]:
        y = ops.gather(ops.dequantize(levels, scales, zeros, axis, block_size), places, along)
    else:
        # Only the rows that are read are dequantised.
        levels, scales, zeros = [
            ops.gather(x, places, along) if x.ndim else x for x in (levels, scales, zeros)
        ]
        y = ops.dequantize(
            levels, scales, zeros, axis=axis - rank if axis > along else axis, block_size=block_size
        )
    return ops.select(ops.expand_dims(is_inside, range(along + 1 - rank, 0)), y, 0)
