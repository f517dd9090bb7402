"""Element types. They are NumPy dtypes; a string tensor is an object array of `bytes`."""

from __future__ import annotations

import math
from functools import cache
from typing import Annotated, Any

import numpy as np

from graphferry.errors import GraphFerryError

Array = np.ndarray[Any, Any]
Integers = Annotated[Array, "integers"]
"""Annotates a kernel's indices or sizes. A call of the op refuses any other dtype for them."""
DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)
LEAST_INEXACT = 2**53
"""From here on, a float64 may be the rounding of another integer."""
CACHE_LINE = 64


def as_dtype(spec: Any) -> DType:
    """The dtype for a name such as "float32", "bfloat16" or "string", or for a NumPy type."""
    if isinstance(spec, str) and spec == "string":
        return STRING
    if isinstance(spec, str) and spec not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (registers its names with NumPy; slow, so on demand)
    try:
        dtype: DType = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        raise GraphFerryError(f"unknown dtype {spec!r}") from None
    return STRING if dtype.kind in "SUT" else dtype


@cache
def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


@cache
def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


@cache
def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or is_complex(dtype)


def is_narrow_float(dtype: DType) -> bool:
    """Whether arithmetic on `dtype` should be carried out in float32."""
    return dtype.itemsize < 4 and is_float(dtype)


def real_dtype(dtype: DType) -> DType:
    """The dtype of the real part."""
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


def lowest(dtype: DType) -> Any:
    """The identity of `maximum`."""
    return False if dtype == BOOL else np.iinfo(dtype).min if is_integer(dtype) else -np.inf


def highest(dtype: DType) -> Any:
    """The identity of `minimum`."""
    return True if dtype == BOOL else np.iinfo(dtype).max if is_integer(dtype) else np.inf


def _info(dtype: DType) -> Any:
    if dtype.isbuiltin != 2:
        return np.iinfo(dtype) if is_integer(dtype) else np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)


def finite_range(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest finite value, as Python numbers."""
    info, number = _info(dtype), int if is_integer(dtype) else float
    return number(info.min), number(info.max)


def overflow_threshold(dtype: DType) -> float:
    """Half a step past a float's greatest value. What lies beyond does not merely round to that."""
    info = _info(dtype)
    greatest = float(info.max)
    return greatest + math.ldexp(float(info.eps), math.frexp(greatest)[1] - 2)


def bit_width(dtype: DType) -> int:
    """The bits that a value needs, which may be fewer than the byte in which it is held."""
    return _info(dtype).bits if is_integer(dtype) or is_float(dtype) else 8 * dtype.itemsize


def zeros(shape: Any, dtype: DType) -> Array:
    """Like `numpy.zeros`, with empty strings for a string dtype."""
    return np.full(shape, b"", dtype) if dtype == STRING else np.zeros(shape, dtype)


def aligned_bytes(size: int) -> Array:
    """Uninitialised, and starting on a cache line."""
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size]


def as_array(data: Any, dtype: Any = None) -> Array:
    """`data` as a tensor. Python floats become float32, and text becomes UTF-8 `bytes`."""
    try:
        array = np.asarray(data)
    except UnicodeDecodeError:  # a list that mixes `str` and `bytes`
        array = np.asarray(data, object)
    if array.dtype.kind in "SUTO":
        # Not from `array`: a fixed-width dtype has already dropped trailing NUL bytes.
        return _as_strings(np.asarray(data, object))
    if dtype is not None and as_dtype(dtype) == STRING:
        if array.any():
            raise GraphFerryError(f"{data!r:.40} is not a value of string")
        return zeros(array.shape, STRING)
    if dtype is not None:
        return np.asarray(data, as_dtype(dtype))
    if array.dtype == FLOAT64 and not isinstance(data, np.ndarray | np.generic):
        numbers = large_numbers(data, array)
        if numbers and all(isinstance(number, int) for number in numbers):
            if min(numbers) < 0 and max(numbers) >= 2**63:
                raise GraphFerryError(f"no integer dtype holds {min(numbers)} and {max(numbers)}")
            return np.array(numbers, INT64 if max(numbers) < 2**63 else np.uint64).reshape(
                array.shape
            )
        return array.astype(FLOAT32)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def large_numbers(data: Any, array: Array) -> list[int | float] | None:
    """The items of a list or number `data`, if `array`, NumPy's reading of it, may be inexact.

    NumPy takes `[2**63, 1]` and `[2**60 + 1, 0.0]` as float64, and `[2**64]` as objects.
    """
    if isinstance(data, np.ndarray | np.generic) or not array.size:
        return None
    if array.dtype != object and not (
        array.dtype == FLOAT64 and (abs(array) >= LEAST_INEXACT).any()
    ):
        return None
    items = np.asarray(data, object).flat
    numbers = [
        x.item() if isinstance(x, np.ndarray | np.generic) and x.size == 1 else x for x in items
    ]
    return numbers if all(isinstance(number, int | float) for number in numbers) else None


def as_text(data: Any) -> Any:
    """A tensor, or a list of them, with `str` in place of `bytes`, as ONNX's tools expect."""
    if isinstance(data, list | None):
        return data and [as_text(item) for item in data]
    array = as_array(data)
    return np.vectorize(bytes.decode, [object])(array) if array.dtype == STRING else array


def _as_strings(items: Array) -> Array:
    strings = np.empty(items.size, STRING)
    for position, item in enumerate(items.flat):
        if not isinstance(item, str | bytes):
            raise GraphFerryError(f"expected only numbers or only strings, but found {item!r:.40}")
        strings[position] = item.encode(errors="surrogateescape") if isinstance(item, str) else item
    return strings.reshape(items.shape)
