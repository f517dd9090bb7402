"""Turning what a user supplies into data of a value's type, or saying why it cannot be."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph.dtypes import (
    FLOAT64,
    LEAST_INEXACT,
    STRING,
    Array,
    DType,
    as_array,
    dtype_name,
    finite_range,
    is_complex,
    is_float,
    is_integer,
    large_numbers,
    overflow_threshold,
)
from graphferry.graph.types import OptionalType, SequenceType, Type, compatible, format_shape

_fits = lru_cache(maxsize=1024)(compatible)
"""Comparing shapes takes as long as a small layer does to run."""

UNNAMED = "unnamed_"
"""What comes before the index of a tensor that its file gives no name."""


def spelling(name: str, known: Collection[str]) -> str | None:
    """The one of `known` that `name` means, where a bare node name stands for its output 0.

    A file may be stripped of its names. The empty name then means the only one that was made up.
    """
    if not name and len(unnamed := [s for s in known if s.startswith(UNNAMED)]) == 1:
        return name if name in known else unnamed[0]
    return next((s for s in (name, f"{name}:0", name.removesuffix(":0")) if s in known), None)


def parse_float(text: str) -> float:
    """For a JSON parser, which would read `1e400` as infinity."""
    if math.isinf(number := float(text)):
        raise GraphFerryError(f"{text:.40} is a number that float64 cannot hold")
    return number


def conform(name: str, data: Any, type: Type, role: str = "input") -> Any:
    """`data` as the input `name` of `type`. Only float rounding may be lost on the way."""
    if isinstance(type, OptionalType):
        return None if data is None else conform(name, data, type.element)
    if isinstance(type, SequenceType):
        if not isinstance(data, list | tuple):
            raise GraphFerryError(f"input {name!r} is {type}, and must be a list")
        return [conform(name, item, type.element) for item in data]
    array = data
    if data.__class__ is not np.ndarray or data.dtype != type.dtype or type.dtype == STRING:
        array = _converted(f"{role} {name!r}", data, type.dtype)
    if not _fits(array.shape, type.shape):
        raise GraphFerryError(
            f"{role} {name!r} must have shape {format_shape(type.shape)}, "
            f"got {format_shape(array.shape)}"
        )
    return array


def _converted(what: str, data: Any, dtype: DType) -> Array:
    try:
        array = np.asarray(data)
        numbers = None if dtype == STRING else large_numbers(data, array)
        if numbers is None:
            array = as_array(data if array.dtype.kind in "SUTO" else array)
    except (ValueError, GraphFerryError) as error:
        raise GraphFerryError(f"{what} is not an array: {error}") from None
    if numbers is not None:
        array = _exact(what, numbers, dtype).reshape(array.shape)
    if array.dtype == dtype:
        return array
    problem = f"{what} must be {dtype_name(dtype)}, got {dtype_name(array.dtype)}"
    if array.size and (
        STRING in (dtype, array.dtype) or array.dtype.kind in "mM" or array.dtype.names
    ):
        raise GraphFerryError(problem)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if not array.size or _same_values(array, converted):
            return converted
    raise GraphFerryError(f"{problem}, with values that {dtype_name(dtype)} cannot hold")


def _exact(what: str, numbers: Sequence[int | float], dtype: DType) -> Array:
    """`numbers` as integers if `dtype` is one, each converted on its own; otherwise as float64."""
    problem = f"{what} must be {dtype_name(dtype)}, got values that {dtype_name(dtype)} cannot hold"
    if not is_integer(dtype):
        try:
            return np.array(numbers, FLOAT64)
        except OverflowError:
            raise GraphFerryError(problem) from None
    low, high = finite_range(dtype)
    for number in numbers:
        if not low <= number <= high or number != int(number):
            raise GraphFerryError(problem)
        if isinstance(number, float) and abs(number) >= LEAST_INEXACT:
            raise GraphFerryError(
                f"{what} must be {dtype_name(dtype)}, got the float {number!r}, which may have "
                "lost its last digits; write it as an integer"
            )
    return np.array([int(number) for number in numbers], dtype)


def _same_values(array: Array, converted: Array) -> bool:
    if is_complex(array.dtype):
        parts = (array.real, converted.real), (array.imag, converted.imag)
        if is_complex(converted.dtype):
            return all(_same_values(*pair) for pair in parts)
        return not array.imag.any() and _same_values(array.real, converted)
    if is_float(converted.dtype) or is_complex(converted.dtype):
        return _only_rounded(array, converted.real)
    if is_float(array.dtype) and is_integer(converted.dtype):
        # Some processors saturate such a cast, and 2**63 - 1 then compares equal to 2.0**63.
        low, high = finite_range(converted.dtype)
        if not low <= float(array.min()) <= float(array.max()) <= high:
            return False
    return bool((converted == array).all())


def _only_rounded(array: Array, converted: Array) -> bool:
    """Whether no value overflowed: to infinity, to NaN or, in the narrowest floats, to the limit."""
    if converted.itemsize > 1 and np.isfinite(converted).all():
        return True
    before, after = array.astype(FLOAT64), converted.astype(FLOAT64)
    is_finite = np.isfinite(array)
    return (
        np.array_equal(before[~is_finite], after[~is_finite], equal_nan=True)
        and bool(np.isfinite(after[is_finite]).all())
        and bool((abs(before[is_finite]) <= overflow_threshold(converted.dtype)).all())
    )
