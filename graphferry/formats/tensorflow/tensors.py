"""TensorFlow's dtypes, shapes, tensors and attribute values, as NumPy and Python values."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.formats.payloads import BULKY_BYTES, Payloads
from graphferry.formats.tensorflow.schema import data_types
from graphferry.graph import Shape
from graphferry.graph.builder import count_expansion
from graphferry.graph.dtypes import STRING, Array, DType, as_dtype, dtype_name, is_complex, zeros
from graphferry.graph.types import format_shape
from graphferry.limits import check_limit

_RENAMED = {"float": "float32", "double": "float64", "half": "float16"}
_REFERENCE_OFFSET = 100
_STRING_OVERHEAD = sys.getsizeof(b"")
HANDLES = ("resource", "variant")
"""Types that hold no numbers. `decode_dtype` gives these names in place of a dtype."""


class Function(NamedTuple):
    """The value of an attribute that names a function."""

    name: str


@cache
def decode_dtype(number: int) -> Any:
    """The dtype for a DataType. A quantised type becomes the integer type that stores it."""
    entry = data_types().values_by_number.get(number % _REFERENCE_OFFSET)
    if entry is None or entry.number == 0:
        raise GraphFerryError(f"unknown TensorFlow dtype {number}")
    name = entry.name.removeprefix("DT_").lower()
    return name if name in HANDLES else as_dtype(_RENAMED.get(name, name.removeprefix("q")))


def encode_dtype(dtype: DType | str) -> int:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    name = next((theirs for theirs, ours in _RENAMED.items() if ours == name), name)
    entry = data_types().values_by_name.get(f"DT_{name.upper()}")
    if entry is None:
        raise GraphFerryError(f"TensorFlow has no dtype {name}")
    return entry.number


def decode_shape(proto: Any) -> Shape:
    if proto.unknown_rank:
        return None
    return tuple(None if dim.size < 0 else dim.size for dim in proto.dim)


def sized(proto: Any, dtype: Any, limited: bool = True) -> tuple[int, ...]:
    """The shape of a stored tensor. One that the file holds in full need not be `limited`."""
    shape = tuple(dim.size for dim in proto.dim)
    if isinstance(dtype, str):
        raise GraphFerryError(f"a constant of type {dtype} is not supported")
    if proto.unknown_rank or min(shape, default=0) < 0 or len(shape) > 64:
        raise GraphFerryError(f"a stored tensor has the invalid shape {format_shape(shape)}")
    size = math.prod(filter(None, shape)) * dtype.itemsize
    if limited or 0 in shape:
        check_limit("constant_bytes", size, f"a constant of shape {format_shape(shape)}")
    return shape


def decode_tensor(proto: Any, payloads: Payloads | None = None) -> Array:
    """`payloads` are those with which the model was read."""
    dtype = decode_dtype(proto.dtype)
    shape = sized(proto.tensor_shape, dtype)
    size = math.prod(shape)
    if content := proto.tensor_content:
        return from_bytes(payloads.content(content) if payloads else content, dtype, shape)
    values = _listed_values(proto, dtype)
    if values.size > size:
        raise GraphFerryError(f"a constant of shape {format_shape(shape)} has {values.size} values")
    if values.size == size:
        return values.reshape(shape)
    text_bytes = _STRING_OVERHEAD + sum(map(len, values[-1:])) if dtype == STRING else 0
    count_expansion(size * (dtype.itemsize + text_bytes))
    if values.size <= 1:
        return np.broadcast_to(values.reshape(()) if values.size else zeros((), dtype), shape)
    # A short list repeats its last value.
    return np.pad(values, (0, size - values.size), "edge").reshape(shape)


def from_bytes(content: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    """A tensor from its packed form. The array shares memory with `content`."""
    if dtype == STRING:
        return _unpack_strings(bytes(content), math.prod(shape)).reshape(shape)
    expected = math.prod(shape) * dtype.itemsize
    if isinstance(content, np.ndarray):
        content = content.reshape(-1).view(np.uint8)
    if len(content) != expected:
        raise GraphFerryError(
            f"a {dtype_name(dtype)}{format_shape(shape)} constant needs {expected:,} bytes, "
            f"but its content has {len(content):,}"
        )
    if dtype == np.bool_:
        return np.frombuffer(content, np.uint8).reshape(shape).astype(bool)
    return np.frombuffer(content, dtype).reshape(shape)


def read_varint(data: Any, offset: int) -> tuple[int, int]:
    """A base-128 integer, and the offset after it."""
    value = 0
    for position, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, offset + position + 1
    raise GraphFerryError("the data is damaged: a length is cut short")


def _unpack_strings(content: bytes, count: int) -> Array:
    lengths, offset = [], 0
    for _ in range(count):
        length, offset = read_varint(content, offset)
        lengths.append(length)
    return cut_strings(content[offset:], lengths)


def cut_strings(content: bytes, lengths: list[int]) -> Array:
    if sum(lengths) != len(content):
        raise GraphFerryError("a string constant is damaged: its lengths do not fit its content")
    strings, offset = np.empty(len(lengths), STRING), 0
    for position, length in enumerate(lengths):
        strings[position] = content[offset : offset + length]
        offset += length
    return strings


_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    "string": "string_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
}


def _listed_values(proto: Any, dtype: DType) -> Array:
    name = dtype_name(dtype)
    if name in ("float16", "bfloat16"):
        return np.array(proto.half_val, np.int32).astype(np.uint16).view(dtype)
    if name.startswith(("float8", "float4")):
        return np.frombuffer(proto.float8_val, dtype)
    if name not in _FIELDS:
        return np.array(proto.int_val, np.int32).astype(dtype)
    values = list(getattr(proto, _FIELDS[name]))
    if is_complex(dtype):
        if len(values) % 2:
            raise GraphFerryError("a complex constant has an odd number of parts")
        return np.array(values, f"f{dtype.itemsize // 2}").view(dtype)
    return np.array(values, dtype)


def decode_text(data: bytes) -> str:
    """Attribute text. `dtypes.as_array` turns it back into exactly the same bytes."""
    return data.decode(errors="surrogateescape")


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": decode_text,
    "i": int,
    "f": float,
    "b": bool,
    "type": decode_dtype,
    "shape": decode_shape,
    "func": lambda proto: Function(proto.name),
}


def decode_attr(proto: Any, payloads: Payloads | None = None) -> Any:
    """An AttrValue as a Python value; a list becomes a tuple."""
    field = proto.WhichOneof("value")
    if field == "tensor":
        return decode_tensor(proto.tensor, payloads)
    if field in _DECODERS:
        return _DECODERS[field](getattr(proto, field))
    if field == "placeholder":
        raise GraphFerryError("a function whose attributes are templates is not supported")
    if tensors := proto.list.tensor:
        return tuple(decode_tensor(tensor, payloads) for tensor in tensors)
    lists = proto.list.ListFields()
    return tuple(map(_DECODERS[lists[0][0].name], lists[0][1])) if lists else ()


def encode_shape(shape: Shape) -> dict[str, Any]:
    """The fields of a TensorShapeProto."""
    if shape is None:
        return {"unknown_rank": True}
    return {"dim": [{"size": -1 if size is None else size} for size in shape]}


def encode_tensor(array: Array, payloads: Payloads | None = None) -> dict[str, Any]:
    """The fields of a TensorProto. With `payloads`, they hold a token for a large array."""
    fields = {"dtype": encode_dtype(array.dtype), "tensor_shape": encode_shape(array.shape)}
    if array.dtype == STRING:
        return {**fields, "string_val": array.ravel().tolist()}
    if payloads and array.nbytes >= BULKY_BYTES:
        return {**fields, "tensor_content": payloads.token(array)}
    return {**fields, "tensor_content": array.tobytes()}


_ENCODERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "string": ("s", lambda text: text.encode(errors="surrogateescape")),
    "int": ("i", int),
    "float": ("f", float),
    "bool": ("b", bool),
    "type": ("type", encode_dtype),
    "shape": ("shape", encode_shape),
    "tensor": ("tensor", encode_tensor),
    "func": ("func", lambda function: {"name": function.name}),
}


def encode_attr(kind: str, value: Any, payloads: Payloads | None = None) -> dict[str, Any]:
    """The fields of an AttrValue. `kind` is its type as an OpDef spells it, such as "list(int)"."""
    if kind == "tensor":
        return {"tensor": encode_tensor(value, payloads)}
    field, encode = _ENCODERS[kind.removeprefix("list(").removesuffix(")")]
    if kind.startswith("list"):
        return {"list": {field: list(map(encode, value))}}
    return {field: encode(value)}
