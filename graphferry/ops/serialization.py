"""Tensors as strings, in the wire format of `TensorProto`."""

from __future__ import annotations

import math
import re
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, primitive
from graphferry.graph.dtypes import STRING, Array, DType, as_array, dtype_name, zeros
from graphferry.graph.traits import EXACT
from graphferry.limits import check_limit
from graphferry.ops.rules import floats, require, sample

_VARINT = re.compile(rb"[\x80-\xff]{0,4}[\x00-\x7f]")
_LISTS = {
    **{"float": 5, "double": 6, "int32": 7, "bytes": 8, "float_pairs": 9, "int64": 10, "bool": 11},
    **{"double_pairs": 12, "int32_bits": 13, "uint32": 16, "uint64": 17},
}
"""The numbers of the fields that list elements. Each name starts with the field's type."""
_DTYPES = {
    "float32": (1, "float"),
    "float64": (2, "double"),
    "int32": (3, "int32"),
    "uint8": (4, "int32"),
    "int16": (5, "int32"),
    "int8": (6, "int32"),
    "string": (7, "bytes"),
    "complex64": (8, "float_pairs"),
    "int64": (9, "int64"),
    "bool": (10, "bool"),
    "bfloat16": (14, "int32_bits"),
    "uint16": (17, "int32"),
    "complex128": (18, "double_pairs"),
    "float16": (19, "int32_bits"),
    "uint32": (22, "uint32"),
    "uint64": (23, "uint64"),
}
"""The number of each dtype, and the field that lists its elements."""


@cache
def _tensor_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tensor.proto", syntax="proto3")
    add, repeated = file.message_type.add, field.LABEL_REPEATED
    add(name="Axis").field.add(name="size", number=1, type=field.TYPE_INT64)
    add(name="Shape").field.add(name="axes", number=2, type_name=".Axis", label=repeated)
    tensor = add(name="Tensor")
    tensor.field.add(name="dtype", number=1, type=field.TYPE_INT32)
    tensor.field.add(name="shape", number=2, type_name=".Shape")
    tensor.field.add(name="content", number=4, type=field.TYPE_BYTES)
    for name, number in _LISTS.items():
        type = getattr(field, f"TYPE_{name.partition('_')[0].upper()}")
        tensor.field.add(name=name, number=number, type=type, label=repeated)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Tensor"))


def _layout(dtype: DType) -> tuple[int, str]:
    if dtype_name(dtype) not in _DTYPES:
        raise GraphFerryError(f"a serialised tensor cannot hold {dtype_name(dtype)}")
    return _DTYPES[dtype_name(dtype)]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)


def _unpacked(content: bytes, count: int) -> Array | None:
    """The `count` strings that follow their lengths, if that is just what `content` holds."""
    lengths: list[int] = []
    at = 0
    while len(lengths) < count and (match := _VARINT.match(content, at)):
        lengths.append(sum(byte % 128 << 7 * place for place, byte in enumerate(match[0])))
        at = match.end()
    bounds = list(accumulate(lengths, initial=at))
    if len(lengths) < count or bounds[-1] != len(content):
        return None
    return np.array([content[start:stop] for start, stop in pairwise(bounds)], STRING)


def _serialize_types(x: Value, packed: bool) -> TensorType:
    _layout(x.dtype)
    return TensorType(STRING, ())


@primitive(
    "serialize_tensor",
    types=_serialize_types,
    grad=NoGradient("its result is a string"),
    samples=lambda: [
        sample(floats(2, 3)),
        *(sample(as_array(["a", ""]), packed=p) for p in (False, True)),
    ],
    accuracy=EXACT,
    discontinuous=True,
    depends_on_width=True,
)
def serialize_tensor(x: Array, /, packed: bool = False) -> Array:
    """One string that holds the dtype, the shape and the elements of `x`.

    Strings are listed one by one or, if `packed`, joined behind their lengths.
    """
    elements: dict[str, Any]
    if x.dtype != STRING:
        elements = {"content": x.tobytes()}
    elif packed:
        elements = {"content": b"".join([*(_varint(len(text)) for text in x.flat), *x.flat])}
    else:
        elements = {"bytes": x.ravel().tolist()}
    shape = {"axes": [{"size": size} for size in x.shape]}
    tensor = _tensor_class()(dtype=_layout(x.dtype)[0], shape=shape, **elements)
    return as_array(tensor.SerializeToString())


def _parse_types(x: Value, dtype: DType) -> TensorType:
    require(x, "s")
    _layout(dtype)
    return TensorType(dtype)


def _elements(tensor: Any, dtype: DType, count: int) -> Array:
    if tensor.content and count:
        if dtype == STRING and (texts := _unpacked(tensor.content, count)) is not None:
            return texts
        if dtype != STRING and len(tensor.content) == count * dtype.itemsize:
            return np.frombuffer(tensor.content, dtype).copy()
        raise GraphFerryError(f"the serialised tensor does not hold its {count} elements")
    field = _layout(dtype)[1]
    listed = np.array(getattr(tensor, field), STRING if dtype == STRING else None)
    if field.endswith("pairs"):
        listed = listed[: len(listed) // 2 * 2].astype(float).view(complex)
    listed = listed.astype(np.uint16).view(dtype) if field.endswith("bits") else listed
    if not listed.size:
        return zeros(count, dtype)
    # The last element stands for all those that are left out.
    return listed.astype(dtype).take(np.arange(count), mode="clip")


@primitive(
    "parse_tensor",
    types=_parse_types,
    grad=NoGradient("its input is a string"),
    samples=lambda: [sample(serialize_tensor(floats(2, 3)), dtype="float64")],
    accuracy=EXACT,
)
def parse_tensor(x: Array, /, dtype: DType) -> Array:
    """The inverse of `serialize_tensor`. It also reads elements that are listed one by one."""
    from google.protobuf.message import DecodeError

    if x.ndim:
        raise GraphFerryError("a tensor is parsed from a scalar string")
    problem = f"{x.item()[:60]!r:.60} is not a serialised tensor of {dtype_name(dtype)}"
    try:
        tensor = _tensor_class().FromString(x.item())
    except DecodeError:
        raise GraphFerryError(problem) from None
    shape = [axis.size for axis in tensor.shape.axes]
    if tensor.dtype != _layout(dtype)[0] or min(shape, default=0) < 0:
        raise GraphFerryError(problem)
    check_limit("constant_bytes", math.prod(shape) * dtype.itemsize, "the serialised tensor")
    return _elements(tensor, dtype, math.prod(shape)).reshape(shape)
