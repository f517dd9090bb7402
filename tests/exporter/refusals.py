"""What each exporter refuses, by op and form.

A model that holds a listed form must be refused with its reason. Any other must be written.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphferry.graph import TensorType
from graphferry.graph.dtypes import is_complex, is_integer
from graphferry.passes.lowering import lower


class Refusal(NamedTuple):
    ops: str
    """Names, with spaces between them."""
    reason: str
    """A pattern for the message, in which `{op}` stands for the op's name."""
    when: Callable = lambda node: True


def on_complex(node):
    types = [x.type for x in (*node.inputs, *node.outputs)]
    return any(isinstance(type, TensorType) and is_complex(type.dtype) for type in types)


def on(*dtypes):
    return lambda node: node.inputs[0].dtype in map(np.dtype, dtypes)


def _has_results(node):
    """A result that is known to be empty is written as a constant."""
    return not all(0 in (y.shape or ()) for y in node.outputs)


def _is_formatted(node):
    return node.attrs["format"] != "%d" or not is_integer(node.inputs[0].dtype)


def _combines_strings(node):
    return on(object)(node) and node.attrs["reduction"] != "update"


def _has_boxes_for_each_class(node):
    return node.inputs[0].dims[1] != 1


def _is_soft_or_pairwise(node):
    sigma = node.inputs[-1].known
    return node.attrs["pairwise"] or sigma is None or sigma > 0


def _is_beyond_decode_jpeg(node):
    attrs = node.attrs
    is_usual = attrs["shrink"] == 1 and attrs["fast_dct"] and attrs["smooth_chroma"]
    return not is_usual and (attrs["animation"] != "refuse" or attrs["dtype"] != "uint8")


def _has_settings_and_open_quality(node):
    return node.attrs["optimize"] and not node.inputs[1].is_constant


_NOT_IN_ONNX = "needs {op}: ONNX has no such op"
_CODECS = "encode_threshold decode_threshold encode_bitmap decode_bitmap"

ONNX = [
    Refusal("ctc_beam_search", _NOT_IN_ONNX),
    Refusal("decode_wav decode_image decode_image_stream parse_example", _NOT_IN_ONNX),
    Refusal(_CODECS, _NOT_IN_ONNX),
    Refusal("regex_tokenize murmur_hash3", _NOT_IN_ONNX),
    Refusal(
        "string_fingerprint murmur_hash_bucket sip_hash_bucket string_bytes encode_base64 "
        "decode_base64 decompress unicode_decode unicode_encode split_csv serialize_tensor "
        "parse_tensor encode_png encode_jpeg jpeg_shape decode_jpeg_window summarize "
        "parse_feature_lists",
        _NOT_IN_ONNX,
        lambda node: _has_results(node) or None in node.outputs[0].dims,
    ),
    Refusal("svd eigh", _NOT_IN_ONNX),
    Refusal(
        "string_length string_lower string_upper string_strip substring string_hash_bucket "
        "regex_replace reduce_join string_split string_split_any string_to_number",
        _NOT_IN_ONNX,
        _has_results,
    ),
    Refusal("as_string", "ONNX fixes the spelling of plain integers only", _is_formatted),
    Refusal("non_max_suppression", "ONNX suppresses only by intersection", _is_soft_or_pairwise),
    Refusal("non_max_suppression", r"no NonMaxSuppression on tensor\(double\)", on("float64")),
    Refusal("non_max_suppression", "ONNX needs all classes to share", _has_boxes_for_each_class),
    Refusal(
        "late_bound", "to be constant", lambda n: n.attrs["op"] in ("transpose", "reduce_join")
    ),
    Refusal("scatter_nd", "ONNX combines only numbers", _combines_strings),
    # These have no form on real and imaginary parts.
    Refusal(
        "sqrt pow log log1p expm1 sigmoid sign sin cos tan asin acos atan sinh cosh tanh asinh "
        "acosh atanh equals not_equals reduce_prod bitcast scatter_nd "
        "cholesky lu qr solve triangular_solve matrix_determinant log_matrix_determinant",
        "needs .*complex",
        on_complex,
    ),
]

TENSORFLOW = [
    Refusal("regex_tokenize murmur_hash3", "needs {op}: TensorFlow has no such op"),
    Refusal(f"{_CODECS} decode_image_stream", "needs {op}: TensorFlow has no such op"),
    Refusal("encode_jpeg", "needs a constant quality", _has_settings_and_open_quality),
    Refusal("decode_image", "only DecodeJpeg has these settings", _is_beyond_decode_jpeg),
    Refusal(
        "non_max_suppression", "no CPU kernel of NonMaxSuppressionV5 for float64", on("float64")
    ),
    Refusal("scatter_nd", "TensorScatterAdd for string", _combines_strings),
]

_NOT_IN_TFLITE = "TFLite has no such op|LiteRT has no CONCATENATION for string"
TFLITE = [
    Refusal(
        f"{_CODECS} ctc_beam_search svd eigh decode_wav decode_image decode_image_stream "
        "decode_jpeg_window encode_png encode_jpeg jpeg_shape parse_example parse_feature_lists "
        "serialize_tensor parse_tensor summarize regex_tokenize murmur_hash3 string_fingerprint "
        "murmur_hash_bucket sip_hash_bucket string_bytes encode_base64 decode_base64 decompress "
        "unicode_decode unicode_encode split_csv string_length string_lower string_upper "
        "string_strip substring string_hash_bucket regex_full_match regex_replace reduce_join "
        "string_split string_split_any string_to_number as_string",
        _NOT_IN_TFLITE,
        lambda node: _has_results(node) or None in node.outputs[0].dims,
    ),
    Refusal("late_bound", "to be constant", lambda node: node.attrs["op"] == "reduce_join"),
]
"""Beside these, most arithmetic on float64 and some on complex numbers and strings."""


def expected_refusal(table, model):
    """A pattern for the message that refuses `model`, or None if it must be written."""
    reasons = {
        refusal.reason.format(op=node.op.name)
        for node in lower(model.program.graph).walk()
        for refusal in table
        if node.op.name in refusal.ops.split() and refusal.when(node)
    }
    return "|".join(sorted(reasons)) or None
