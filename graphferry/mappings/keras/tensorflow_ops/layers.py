"""TensorFlowOpLayer and TFOpLambda, with the functions that only call one op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format

from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.schema import message, signatures
from graphferry.formats.tensorflow.tensors import decode_attr
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.operations.operands import call_with
from graphferry.mappings.keras.operations.raw import apply_op
from graphferry.mappings.keras.site import Site
from graphferry.mappings.keras.tensorflow_ops.functions import FUNCTIONS


@keras_layer("TensorFlowOpLayer")
def op_layer(xs: Any, *, node_def: dict[str, Any], constants: dict[str, Any]) -> Any:
    try:
        node = json_format.ParseDict(node_def, message("NodeDef")(), ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError) as error:
        raise GraphFerryError(f"its node_def is damaged: {error}") from None
    flat = list(xs) if isinstance(xs, list | tuple) else [xs]
    for position in sorted(constants, key=int):
        flat.insert(int(position), constants[position])
    attrs = {name: decode_attr(attr) for name, attr in node.attr.items() if name[:1] != "_"}
    inputs: list[Any] = []
    for arg in getattr(signatures().get(node.op), "input_arg", ()):
        listed = attrs.get(arg.type_list_attr)
        count = len(listed) if isinstance(listed, tuple) else attrs.get(arg.number_attr)
        inputs.append(flat[:count] if isinstance(count, int) else flat[0])
        del flat[: count if isinstance(count, int) else 1]
    return apply_op(node.op, inputs + flat, attrs)


def _call_op(op: str, renames: Mapping[str, str], *args: Any, **kwargs: Any) -> Any:
    """A function that takes the inputs and attributes of `op`, by their own names or `renames`."""
    named = {renames.get(name, name): x for name, x in kwargs.items()}
    rest = [arg.name for arg in signatures()[op].input_arg][len(args) :]
    for name in sorted(set(rest) - named.keys()):
        raise GraphFerryError(f"its argument {name!r} is missing")
    return apply_op(op, [*args, *(named.pop(name) for name in rest)], named)


# Functions whose op has their name in camel case, by their module.
_SAME_NAME = {
    "": """broadcast_to ensure_shape expand_dims fill identity reshape
        reverse_sequence scatter_nd slice stop_gradient tile""",
    "bitwise.": "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift",
    "image.": "adjust_hue adjust_saturation",
    "linalg.": "cholesky cross",
    "math.": """acos acosh add_n asin asinh atan atan2 atanh betainc ceil conj cos cosh digamma
        equal erf erfc erfinv exp expm1 floor greater greater_equal igamma igammac imag is_finite
        is_inf is_nan less less_equal lgamma log log1p logical_and logical_not logical_or maximum
        minimum not_equal polygamma pow real reciprocal rint round rsqrt segment_max segment_mean
        segment_min segment_prod segment_sum sigmoid sign sin sinh softplus sqrt square
        squared_difference tan tanh unsorted_segment_max unsorted_segment_min unsorted_segment_prod
        unsorted_segment_sum xdivy xlog1py xlogy zeta""",
    "nn.": "bias_add depth_to_space elu leaky_relu relu relu6 selu softsign space_to_depth",
    "compat.v1.": "depth_to_space shape size space_to_depth",
    "quantization.": "fake_quant_with_min_max_args fake_quant_with_min_max_vars",
}
_OPS = {
    **{
        module + name: name.title().replace("_", "").replace("1P", "1p")
        for module, names in _SAME_NAME.items()
        for name in names.split()
    },
    "__operators__.add": "AddV2",
    "__operators__.eq": "Equal",
    "__operators__.ne": "NotEqual",
    "bitcast": "Bitcast",
    "compat.v1.floor_div": "FloorDiv",
    "image.hsv_to_rgb": "HSVToRGB",
    "image.rgb_to_hsv": "RGBToHSV",
    "image.extract_patches": "ExtractImagePatches",
    "linalg.band_part": "MatrixBandPart",
    "linalg.det": "MatrixDeterminant",
    "linalg.inv": "MatrixInverse",
    "linalg.solve": "MatrixSolve",
    "math.add": "AddV2",
    "math.divide_no_nan": "DivNoNan",
    "math.floordiv": "FloorDiv",
    "math.floormod": "FloorMod",
    "math.multiply": "Mul",
    "math.multiply_no_nan": "MulNoNan",
    "math.negative": "Neg",
    "math.subtract": "Sub",
    "nn.local_response_normalization": "LRN",
    "realdiv": "RealDiv",
    "reverse": "ReverseV2",
    "shape": "Shape",
    "signal.fft": "FFT",
    "signal.fft2d": "FFT2D",
    "signal.ifft": "IFFT",
    "signal.ifft2d": "IFFT2D",
    "size": "Size",
    "tensor_scatter_nd_add": "TensorScatterAdd",
    "tensor_scatter_nd_update": "TensorScatterUpdate",
    "truncatediv": "TruncateDiv",
    "truncatemod": "TruncateMod",
}
_RENAMES = {
    "Equal": {"other": "y"},
    "NotEqual": {"other": "y"},
    "ExtractImagePatches": {"sizes": "ksizes"},
    "ExpandDims": {"axis": "dim"},
    "ReverseSequence": {"seq_axis": "seq_dim", "batch_axis": "batch_dim"},
}


@keras_layer(
    "TFOpLambda", "SlicingOpLambda", limits="Only the functions that docs/keras.md describes."
)
def function_layer(*args: Any, function: str, site: Site, **attrs: Any) -> Any:
    # The call's keywords hide the config's of the same name, such as "dtype".
    own = {key: x for key, x in site.keywords.items() if x is not None and key != "name"}
    if function in FUNCTIONS:
        return call_with(FUNCTIONS[function], args, own)
    op = _OPS.get(function, function.removeprefix("raw_ops.") if "raw_ops." in function else "")
    if op not in signatures():
        raise GraphFerryError(
            f"the function tf.{function} has no mapping; "
            "replace the layer with overrides=, as in docs/keras.md"
        )
    return _call_op(op, _RENAMES.get(op, {}), *args, **own)


@keras_layer("InstanceMethod", "InstanceProperty", "ClassMethod", limits="It is always refused.")
def composite_member(*args: Any, **attrs: Any) -> Any:
    name = attrs.get("attr_name", attrs.get("method_name"))
    raise GraphFerryError(f"{name!r} belongs to ragged or sparse tensors, which are not supported")
