"""The operators that mean what a TensorFlow op means, and so use its mapping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphferry.formats.tflite.schema import OPTIONS
from graphferry.graph import Op
from graphferry.mappings import tensorflow_table, tflite_op
from graphferry.mappings.table import OpMapping
from graphferry.mappings.tflite.site import Site

_SAME_NAME = """Abs Atan2 BatchToSpaceND BitwiseXor BroadcastArgs BroadcastTo Bucketize Ceil
    ComplexAbs Cos Cumsum Elu Exp ExpandDims Fill Floor FloorDiv FloorMod Greater GreaterEqual Imag
    LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr MatrixDiag MatrixSetDiag
    Maximum Minimum MirrorPad Neg OneHot Pad PadV2 Pow Range Rank Real Relu Relu6 ReverseSequence
    ReverseV2 RightShift Round Rsqrt SegmentSum Select SelectV2 Sign Sin Slice SpaceToBatchND
    SparseToDense Sqrt Square SquaredDifference Squeeze Tanh Tile Transpose Unpack UnsortedSegmentMax
    UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum Where ZerosLike"""


def tensorflow_mapping(name: str) -> OpMapping:
    return tensorflow_table().mappings[name][-1]


def _same_meaning(name: str, tensorflow_name: str) -> None:
    mapping = tensorflow_mapping(tensorflow_name)
    if isinstance(mapping.function, Op):
        tflite_op.renames({name: mapping.function})
    else:
        tflite_op(name, op=mapping.op, limits=mapping.limits)(mapping.function)


def _borrow(
    name: str,
    tensorflow_name: str,
    renamed: Mapping[str, str] = {},
    dtype_as: tuple[str, int] | None = None,
    ignores: Sequence[str] = (),
    **fixed: Any,
) -> None:
    """`dtype_as` names the attribute that takes the declared dtype of an output, and that output."""
    mapping = tensorflow_mapping(tensorflow_name)

    def translate(*inputs: Any, site: Site, **options: Any) -> Any:
        attrs = {renamed.get(k, k): option for k, option in options.items() if k not in ignores}
        if dtype_as:
            attrs[dtype_as[0]] = site.dtype(dtype_as[1])
        return mapping.apply(inputs, attrs | fixed)

    tflite_op(name, op=mapping.op, limits=mapping.limits)(translate)


_BUILTINS = {name.replace("_", ""): name for name in OPTIONS}
for _name in _SAME_NAME.split():
    _same_meaning(_BUILTINS[_name.upper()], _name)
_same_meaning("LOGISTIC", "Sigmoid")
_same_meaning("DYNAMIC_UPDATE_SLICE", "XlaDynamicUpdateSlice")
_same_meaning("FAKE_QUANT", "FakeQuantWithMinMaxArgs")
_same_meaning("RESIZE_BILINEAR", "ResizeBilinear")
_same_meaning("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")
_borrow("ARG_MAX", "ArgMax", dtype_as=("output_type", 0))
_borrow("ARG_MIN", "ArgMin", dtype_as=("output_type", 0))
_borrow("BITCAST", "Bitcast", dtype_as=("type", 0))
_borrow("CAST", "Cast", {}, ("DstT", 0), ["in_data_type", "out_data_type"], Truncate=False)
_borrow("DEPTH_TO_SPACE", "DepthToSpace", data_format="NHWC")
_borrow("GATHER_ND", "GatherNd", bad_indices_policy="")
_borrow("LOCAL_RESPONSE_NORMALIZATION", "LRN", {"radius": "depth_radius"})
_borrow("MULTINOMIAL", "Multinomial", dtype_as=("output_dtype", 0))
_borrow("NON_MAX_SUPPRESSION_V4", "NonMaxSuppressionV4", pad_to_max_output_size=True)
_borrow("NON_MAX_SUPPRESSION_V5", "NonMaxSuppressionV5", pad_to_max_output_size=True)
_borrow("RANDOM_STANDARD_NORMAL", "RandomStandardNormal", dtype_as=("dtype", 0))
_borrow("RANDOM_UNIFORM", "RandomUniform", dtype_as=("dtype", 0))
_borrow("SCATTER_ND", "ScatterNd", bad_indices_policy="")
_borrow("SHAPE", "Shape", dtype_as=("out_type", 0))
_borrow("SPACE_TO_DEPTH", "SpaceToDepth", data_format="NHWC")
_borrow("SPLIT", "Split", {"num_splits": "num_split"})
_borrow("SPLIT_V", "SplitV", {"num_splits": "num_split"})
_borrow("TOPK_V2", "TopKV2", dtype_as=("index_type", 1))
_borrow("UNIQUE", "Unique", dtype_as=("out_idx", 1), ignores=["idx_out_type"])
