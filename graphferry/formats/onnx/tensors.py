"""ONNX's dtypes, types and tensors, as NumPy and graphferry values."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphferry.errors import GraphFerryError
from graphferry.formats.payloads import TOKEN_BYTES, Payloads, Span
from graphferry.graph import OptionalType, SequenceType, TensorType, Type
from graphferry.graph.builder import count_expansion
from graphferry.graph.dtypes import STRING, Array, DType, dtype_name, zeros
from graphferry.graph.types import format_shape
from graphferry.limits import check_limit

Locate = Callable[[str], Path]
"""Turns the name of a file of external data into its checked path."""


def decode_dtype(number: int) -> DType:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(number))
    except KeyError:
        raise GraphFerryError(f"unknown ONNX element type {number}") from None


def encode_dtype(dtype: DType) -> int:
    try:
        return helper.np_dtype_to_tensor_dtype(dtype)
    except (KeyError, ValueError):
        raise GraphFerryError(f"ONNX has no element type {dtype_name(dtype)}") from None


def decode_type(proto: Any) -> Type | None:
    """`None` if the type is not given."""
    kind = proto.WhichOneof("value")
    if kind == "tensor_type":
        tensor = proto.tensor_type
        shape = [_dim(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
        return TensorType(decode_dtype(tensor.elem_type), shape) if tensor.elem_type else None
    if kind in ("sequence_type", "optional_type"):
        element = decode_type(getattr(proto, kind).elem_type)
        return element and (SequenceType if kind == "sequence_type" else OptionalType)(element)
    if kind is None:
        return None
    raise GraphFerryError(f"values of {kind.replace('_', ' ')} are not supported")


def _dim(dim: Any) -> int | str | None:
    return (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
    )


def encode_type(type: Type) -> Any:
    if isinstance(type, SequenceType):
        return helper.make_sequence_type_proto(encode_type(type.element))
    if isinstance(type, OptionalType):
        return helper.make_optional_type_proto(encode_type(type.element))
    return helper.make_tensor_type_proto(encode_dtype(type.dtype), type.labelled_shape)


def decode_tensor(proto: Any, locate: Locate, payloads: Payloads | None = None) -> Array:
    """`payloads` are those with which the model was read."""
    shape, dtype = tuple(proto.dims), decode_dtype(proto.data_type)
    if min(shape, default=0) < 0 or len(shape) > 64:
        raise GraphFerryError(f"tensor {proto.name!r} has the invalid shape {format_shape(shape)}")
    content = _stored_bytes(proto, locate, payloads or Payloads())
    if isinstance(content, np.ndarray):
        is_unpacked = dtype.kind in "iufc" or dtype.itemsize > 1
        if is_unpacked and dtype != STRING and len(content) == math.prod(shape) * dtype.itemsize:
            return np.frombuffer(content, dtype).reshape(shape)
        proto = onnx.TensorProto(name=proto.name, dims=shape, data_type=proto.data_type)
        proto.raw_data = content.tobytes()
    try:
        if dtype == STRING:
            return np.array(list(proto.string_data), STRING).reshape(shape)
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, OverflowError):
        described = f"{dtype_name(dtype)}{format_shape(shape)}"
        raise GraphFerryError(
            f"the data of tensor {proto.name!r} does not have the size of {described}"
        ) from None


def _stored_bytes(proto: Any, locate: Locate, payloads: Payloads) -> bytes | Array:
    """An array, if the data lies outside the message."""
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        return payloads.read(external_span(proto, locate))
    return payloads.content(raw_field(proto))


def raw_field(proto: Any) -> bytes:
    """Its `raw_data`; or its `float_data`, which is packed alike, if that may be a token."""
    if proto.HasField("raw_data") or 4 * len(proto.float_data) != TOKEN_BYTES:
        return bytes(proto.raw_data)
    holds_floats = proto.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.COMPLEX64)
    return np.array(proto.float_data, "<f4").tobytes() if holds_floats else b""


def external_span(proto: Any, locate: Locate) -> Span:
    entries = {entry.key: entry.value for entry in proto.external_data}
    path = locate(entries.get("location", ""))
    size, numbers = path.stat().st_size, [entries.get(key, "0") for key in ("offset", "length")]
    if all(text.isdecimal() for text in numbers):
        # The length is optional, since the shape implies it.
        offset, length = int(numbers[0]), int(numbers[1]) or _packed_size(proto)
        if 0 <= length <= size - offset:
            return Span(path, offset, length)
    raise GraphFerryError(f"{path.name} is truncated: tensor {proto.name!r} does not lie in it")


def _packed_size(proto: Any) -> int:
    """The bytes that a tensor's elements take, of which several may share one."""
    dtype = decode_dtype(proto.data_type)
    narrow = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return (math.prod(proto.dims) * (int(narrow[1]) if narrow else 8 * dtype.itemsize) + 7) // 8


def decode_sparse(proto: Any, locate: Locate, payloads: Payloads) -> Array:
    values, indices = (decode_tensor(x, locate, payloads) for x in (proto.values, proto.indices))
    size = math.prod(filter(None, proto.dims)) * values.itemsize
    check_limit("constant_bytes", size, f"the sparse tensor {proto.values.name!r}")
    count_expansion(size)
    try:
        dense = zeros(tuple(proto.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise GraphFerryError(
            f"the sparse tensor {proto.values.name!r} is damaged: {error}"
        ) from None
    return dense
