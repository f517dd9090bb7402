"""Quantised operators, as dequantise, compute, quantise. An export writes that as QDQ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, Array, is_float
from graphferry.mappings import tflite_op

ON_LEVELS = frozenset(
    """ARG_MAX ARG_MIN ASSIGN_VARIABLE BATCH_TO_SPACE_ND BITCAST BITWISE_XOR BROADCAST_TO CALL CAST
    DENSIFY DEPTH_TO_SPACE DILATE DYNAMIC_UPDATE_SLICE EXPAND_DIMS FILL GATHER GATHER_ND
    HASHTABLE_LOOKUP IF LSH_PROJECTION MATRIX_DIAG MATRIX_SET_DIAG MAXIMUM MINIMUM MIRROR_PAD ONE_HOT
    PACK RANK REDUCE_MAX REDUCE_MIN REDUCE_WINDOW RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE
    REVERSE_V2 RIGHT_SHIFT SCATTER_ND SELECT SELECT_V2 SHAPE SLICE SPACE_TO_DEPTH SPARSE_TO_DENSE
    SPLIT SPLIT_V SQUEEZE STABLEHLO_CASE STABLEHLO_COMPOSITE STABLEHLO_WHILE STRIDED_SLICE TILE
    TOPK_V2 TRANSPOSE UNIQUE UNPACK WHERE WHILE ZEROS_LIKE""".split()  # noqa: SIM905
)
"""Operators that work on the stored integers, whatever those stand for."""
_KEEP_SCALE = frozenset(
    "AVERAGE_POOL_2D MAX_POOL_2D PAD PADV2 RESIZE_BILINEAR SPACE_TO_BATCH_ND".split()  # noqa: SIM905
)
"""LiteRT reads their inputs by the scale and the zero point of their output."""
_LAYERS = {
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"], (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}
"""The positions of the data, the weights and the bias."""
_RECURRENT = ("LSTM", "RNN", "SVDF")


@dataclass(frozen=True)
class Quantization:
    """`real = (level - zero) * scale`. Both broadcast, or go by blocks along the last axis."""

    scale: Array
    zero: Array
    """In the dtype of the levels."""
    block_size: int = 0

    def real(self, levels: Value) -> Value:
        blocks: Any = {"axis": -1, "block_size": self.block_size} if self.block_size else {}
        return ops.dequantize(levels, ops.constant(self.scale), ops.constant(self.zero), **blocks)

    def levels(self, real: Value) -> Value:
        if self.block_size:
            raise GraphFerryError("only weights can be quantised by blocks")
        return ops.quantize(ops.cast(real, FLOAT32), self.scale, self.zero)


def as_stored(real: Value, written: Quantization | None, read: Quantization | None = None) -> Value:
    """`real` after it is written as levels, and read back in the same way or in another."""
    return (read or written).real(written.levels(real)) if written else real


def real_inputs(
    op: str,
    inputs: Sequence[Any],
    declared: Sequence[Quantization | None],
    result: Quantization | None,
) -> list[Any]:
    """The inputs of an operator, dequantised as LiteRT's kernel for it understands them."""
    if op in ON_LEVELS:
        return list(inputs)
    has_weights = op in _LAYERS or op.endswith(_RECURRENT)
    # A scale on wide integers means nothing, except on a bias.
    used = [
        q if q and (has_weights or op == "DEQUANTIZE" or q.zero.itemsize < 4) else None
        for q in declared
    ]
    if op in _KEEP_SCALE and result:
        used = [q and result for q in used]
    data, weights, bias = _LAYERS.get(op, (0, 0, len(inputs)))
    if bias < len(inputs) and inputs[bias] is not None and not is_float(inputs[bias].dtype):
        used[bias] = _of_sums(used[data], used[weights], inputs[bias]) or used[bias]
    is_hybrid = (has_weights or op == "EMBEDDING_LOOKUP") and not (result or any(used[:1]))
    return [
        x if q is None else _hybrid_weights(x, q) if is_hybrid else q.real(x)
        for x, q in zip(inputs, used, strict=True)
    ]


def _of_sums(x: Quantization | None, w: Quantization | None, bias: Value) -> Quantization | None:
    """A bias is added to the sums of integer products, whatever scale it declares."""
    if x is None or w is None:
        return None
    scale = np.squeeze(x.scale * w.scale)
    return Quantization(np.asarray(scale), np.zeros((), bias.dtype))


def _hybrid_weights(w: Value, quantization: Quantization) -> Value:
    """The first dynamic-range files declared their signed weights as uint8."""
    if w.dtype != np.uint8:
        return quantization.real(w)
    return replace(quantization, zero=np.zeros((), np.int8)).real(ops.bitcast(w, np.dtype("int8")))


@tflite_op("DEQUANTIZE", "QUANTIZE")
def converted(x: Value) -> Value:
    """The importer does the rest, as for any operator. Float16 weights are widened here."""
    if not is_float(x.dtype):
        raise GraphFerryError(f"its input is {x.type}, but has no scale")
    return ops.cast(x, FLOAT32)
