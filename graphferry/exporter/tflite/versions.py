"""The lowest version of each operator that has what a node needs, so that old runtimes load it."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry.exporter.tflite.target import Operator, data_input
from graphferry.graph import Value
from graphferry.graph.dtypes import dtype_name

_BY_DTYPE = {
    "ABS": {"int8": 2, "uint8": 2, "int16": 4, "int32": 5},
    "ADD": {"int8": 2, "int64": 4, "int16": 5},
    "ARG_MAX ARG_MIN GATHER": {"int8": 2, "bool": 3, "int16": 4},
    "BROADCAST_TO": {"int8": 3, "int16": 3},
    "CAST": {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "bfloat16": 7},
    "CONCATENATION PACK": {"int8": 2, "int16": 3, "uint32": 4},
    "CONV_2D DEPTHWISE_CONV_2D": {"int8": 3},
    "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3, "int4": 6},
    "DYNAMIC_UPDATE_SLICE": {"int16": 4},
    "EQUAL": {"int8": 2, "string": 3, "int16": 5},
    "EXP LOG REDUCE_PROD SQRT": {"int8": 2, "int16": 2},
    "FILL": {"bool": 2, "string": 2, "int8": 3, "int16": 3},
    "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
    "FLOOR_MOD": {"int8": 2, "int16": 2},
    "FULLY_CONNECTED": {"int8": 4},
    "GATHER_ND": {"string": 2, "int16": 3, "bool": 5},
    "GELU": {"int8": 2, "uint8": 2},
    "LEAKY_RELU": {"int16": 2},
    "MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {"int8": 2, "int16": 4},
    "MUL": {"int8": 2, "int64": 5, "complex64": 6, "int16": 7, "uint32": 7},
    "NOT_EQUAL": {"int8": 2, "string": 3, "int16": 4},
    "PAD PADV2": {"int8": 2, "int16": 3, "bool": 5},
    "RANGE": {"int64": 2},
    "RELU": {"int8": 2, "uint8": 2, "int16": 3},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "SELECT_V2": {"uint32": 2},
    "SIGN": {"int32": 2},
    "SLICE": {"int8": 2, "string": 3, "int16": 4, "uint32": 6},
    "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": {"int8": 2, "int16": 4},
    "SPLIT": {"int8": 2, "int32": 3, "int16": 4},
    "SQUEEZE": {"string": 2},
    "STRIDED_SLICE": {"int8": 2, "bool": 3, "string": 5, "uint32": 7},
    "SUB": {"int8": 2, "int64": 4, "int16": 5},
    "TILE": {"string": 2, "int8": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5},
    "UNPACK": {"int8": 2, "uint8": 2, "bool": 3, "int16": 4},
    (
        "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL SOFTMAX MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN "
        "RELU6 RSQRT TANH LOGISTIC LESS GREATER_EQUAL TOPK_V2"
    ): {"int8": 2, "int16": 3},
    (
        "SPACE_TO_DEPTH DEPTH_TO_SPACE SPLIT_V SUM LOG_SOFTMAX GREATER LESS_EQUAL "
        "SQUARED_DIFFERENCE L2_NORMALIZATION TRANSPOSE_CONV"
    ): {"int8": 2},
}
_DTYPE_VERSIONS = {name: row for names, row in _BY_DTYPE.items() for name in names.split()}
_RANK_VERSIONS = {
    **{name: {5: 4} for name in ("PAD", "PADV2", "STRIDED_SLICE")},
    **{name: {5: 3} for name in ("MAXIMUM", "MINIMUM", "SUB")},
    "DIV": {5: 2},
    "SLICE": {5: 5},
    "TRANSPOSE": {5: 4, 6: 6, 7: 8},
}
"""The version that is needed from each rank on."""
_OPTION_VERSIONS = {
    "FULLY_CONNECTED": {"keep_num_dims": 5},
    "GATHER": {"batch_dims": 5},
    "RESIZE_BILINEAR": {"half_pixel_centers": 3},
    "RESIZE_NEAREST_NEIGHBOR": {"half_pixel_centers": 3, "align_corners": 3},
    "STRIDED_SLICE": {"ellipsis_mask": 6, "new_axis_mask": 6},
}
"""The version that is needed if an option is set."""


def lowest_version(
    op_type: str, inputs: Sequence[Value | None], outputs: Sequence[Value], operator: Operator
) -> int:
    options, data = operator.options, data_input(op_type, inputs)
    typed = [data, *outputs] if op_type == "CAST" else [data]
    rank = max(x.rank or 0 for x in inputs if x is not None)
    needs = [
        *(_DTYPE_VERSIONS.get(op_type, {}).get(dtype_name(x.dtype), 1) for x in typed),
        *(n for least, n in _RANK_VERSIONS.get(op_type, {}).items() if rank >= least),
        *(n for name, n in _OPTION_VERSIONS.get(op_type, {}).items() if options.get(name)),
    ]
    is_per_axis = any(q and len(q.scale) > 1 for q in (*operator.reads, operator.writes))
    match op_type:
        case "BROADCAST_TO":
            needs.append(2)
        case "DEQUANTIZE" if is_per_axis:
            needs.append(5)
        case "QUANTIZE":
            needs.append(3 if is_per_axis else 2 if outputs[0].dtype == "int16" else 1)
        case "DEPTHWISE_CONV_2D" if any(options.get(f"dilation_{x}_factor", 1) > 1 for x in "hw"):
            needs.append(2)
        case "FULLY_CONNECTED" if len(inputs) == 2:
            needs.append(6)
        case "TRANSPOSE_CONV" if options.get("fused_activation_function", "NONE") != "NONE":
            needs.append(4)
        case "TRANSPOSE_CONV" if len(inputs) == 4:
            needs.append(3)
        case "SPACE_TO_BATCH_ND" | "BATCH_TO_SPACE_ND" if data.rank != 4:
            needs.append(3)
        case "WHERE" if data.dtype != bool:
            needs.append(2)
    return max(operator.version, *needs)
