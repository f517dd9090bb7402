"""TFLite's element types, and the bytes of its tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.formats.tflite.schema import ENUMS
from graphferry.graph.dtypes import STRING, Array, DType, as_dtype, dtype_name

DTYPE_NAMES = {
    name: name.lower() for name in ENUMS["TensorType"] if name not in ("RESOURCE", "VARIANT")
}
"""Our name for each `TensorType` that holds data."""
_TENSOR_TYPES = {ours: theirs for theirs, ours in DTYPE_NAMES.items()}
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}


def to_dtype(tensor_type: str | int) -> DType:
    if not isinstance(tensor_type, str) or tensor_type not in DTYPE_NAMES:
        raise GraphFerryError(f"TFLite's tensor type {tensor_type} is not supported here")
    return as_dtype(DTYPE_NAMES[tensor_type])


def to_tensor_type(dtype: DType) -> str:
    if dtype_name(dtype) not in _TENSOR_TYPES:
        raise GraphFerryError(f"TFLite has no tensor type for {dtype_name(dtype)}")
    return _TENSOR_TYPES[dtype_name(dtype)]


def to_array(data: Array, dtype: DType, shape: Sequence[int]) -> Array:
    """The tensor in a buffer's bytes. It is a view of them, unless it holds strings or is packed."""
    count = math.prod(shape)
    if dtype == STRING:
        return _strings(data, count).reshape(shape)
    bits = _PACKED_BITS.get(dtype_name(dtype), 8 * dtype.itemsize)
    if len(data) < (needed := -(-count * bits // 8)):
        raise GraphFerryError(f"its shape needs {needed} bytes, but its buffer has {len(data)}")
    if bits >= 8:
        elements = data[:needed] != 0 if dtype.kind == "b" else data[:needed].view(dtype)
        return np.require(elements, requirements="A").reshape(shape)
    # The first element is in the lowest bits. Shifting it to the top and back extends its sign.
    raised = data[:needed, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    lowered = raised.view(np.uint8 if dtype_name(dtype) == "uint4" else np.int8) >> (8 - bits)
    return lowered.reshape(-1)[:count].astype(dtype).reshape(shape)


def _strings(data: Array, count: int) -> Array:
    """The buffer holds their number, the offset of each and of the end, and then their bytes."""
    header = data[: min(4 * (count + 2), len(data) // 4 * 4)].view("<i4").tolist()
    bounds = [0, *header[1:], len(data)]
    if len(header) != count + 2 or header[0] != count or bounds != sorted(bounds):
        raise GraphFerryError(f"its buffer does not hold {count} strings")
    return np.array([data[a:b].tobytes() for a, b in itertools.pairwise(header[1:])], STRING)


def to_bytes(array: Array) -> Array:
    """The contents of the buffer for `array`, as a vector of uint8."""
    flat = np.ascontiguousarray(array).reshape(-1)
    if array.dtype == STRING:
        offsets = np.cumsum([4 * (flat.size + 2), *map(len, flat)])
        return np.frombuffer(
            np.array([flat.size, *offsets], "<i4").tobytes() + b"".join(flat), "u1"
        )
    if bits := _PACKED_BITS.get(dtype_name(array.dtype)):
        low = np.pad(flat.astype(np.int8).view(np.uint8), (0, -flat.size % (8 // bits)))
        placed = (low % 2**bits).reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
        return placed.sum(axis=1, dtype=np.uint8)
    return flat.view(np.uint8)
