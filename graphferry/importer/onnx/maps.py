"""The maps of ai.onnx.ml, for which the graph has no type.

An output of ZipMap becomes a matrix. An input that is a map must be cut away with its reader.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphferry.formats.onnx.tensors import decode_type
from graphferry.graph import TensorType
from graphferry.graph.dtypes import FLOAT32, INT64, STRING
from graphferry.importer.onnx.nodes import Body

_ZIP_MAP = "ai.onnx.ml.ZipMap"
_CASTS = {b"TO_FLOAT": FLOAT32, b"TO_INT64": INT64, b"TO_STRING": STRING}


def class_labels(body: Body) -> dict[str, list[int | str]]:
    """For each value of `body` that ZipMap makes or an Identity copies, the keys of its maps."""
    found: dict[str, list[int | str]] = {}
    copies: dict[str, list[str]] = {}
    for node in body.nodes:
        if node.op == _ZIP_MAP:
            attrs = [a for a in node.proto.attribute if a.name.startswith("classlabels_")]
            labels = [number for attr in attrs for number in attr.ints]
            labels += [text.decode(errors="replace") for attr in attrs for text in attr.strings]
            found |= dict.fromkeys(node.outputs, labels)
        elif node.op == "Identity" and node.reads:
            copies.setdefault(node.reads[0], []).extend(node.outputs)
    pending = list(found)
    for name in pending:
        for copy in copies.pop(name, ()):
            found[copy] = found[name]
            pending.append(copy)
    return found


def vectorized_types(body: Body, declared: Mapping[str, Any]) -> dict[str, TensorType]:
    """The types of the rows that are made of maps, which a cut there cannot get by inference."""
    found: dict[str, TensorType] = {}
    for node in body.nodes:
        attrs = {attr.name: attr for attr in node.proto.attribute}
        if node.op == "ai.onnx.ml.DictVectorizer" and node.reads and node.reads[0] in declared:
            values = decode_type(declared[node.reads[0]].map_type.value_type)
            if isinstance(values, TensorType):
                width = sum(len(attr.ints) + len(attr.strings) for attr in attrs.values())
                found |= dict.fromkeys(node.outputs, TensorType(values.dtype, (None, width)))
        elif node.op == "ai.onnx.ml.CastMap":
            dtype = _CASTS.get(attrs["cast_to"].s, FLOAT32) if "cast_to" in attrs else FLOAT32
            found |= dict.fromkeys(node.outputs, TensorType(dtype, (None, None)))
    return found
