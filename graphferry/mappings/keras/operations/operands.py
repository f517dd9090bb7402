"""Registering an operation, and Keras's rules for the dtypes of its operands."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    as_dtype,
    is_integer,
)
from graphferry.graph.signatures import check_call, described
from graphferry.mappings import keras_layer

F = TypeVar("F", bound=Callable[..., Any])
Axes = int | Sequence[int] | None
Ints = int | Sequence[int]

_NARROWED = {INT64: INT32, FLOAT64: FLOAT32}


def tensor(x: Any, dtype: DType | None = None) -> Value:
    """`x` as a value. Python's numbers have 32 bits, unless a `dtype` is given."""
    if isinstance(x, list | tuple) and any(isinstance(item, Value | list | tuple) for item in x):
        x = ops.stack(promoted(*(tensor(item, dtype) for item in x)))
    elif isinstance(x, np.ndarray):
        x = constant(x)
    elif isinstance(x, list | tuple | int | float | str | bytes):
        x = constant(x)
        dtype = dtype or _NARROWED.get(x.dtype)
    if not isinstance(x, Value):
        raise GraphFerryError(f"an operand must be a tensor, but is {described(x)}")
    return x if dtype is None else ops.cast(x, dtype)


def _joined(a: DType, b: DType) -> DType:
    if a == b or a.hasobject:
        return a
    is_a_whole, is_b_whole = (dtype == BOOL or is_integer(dtype) for dtype in (a, b))
    if is_a_whole != is_b_whole:
        return b if is_a_whole else a
    if not is_a_whole:
        return np.result_type(*(FLOAT32 if dtype.itemsize < 4 else dtype for dtype in (a, b)))
    dtype = np.result_type(a, b)
    return dtype if 8 in (a.itemsize, b.itemsize) else _NARROWED.get(dtype, dtype)


def promoted(*operands: Any) -> list[Value]:
    """The operands in one dtype. An integer never widens a float, and a Python number nothing."""
    numbers = {type(x) for x in operands if isinstance(x, int | float)}
    dtypes = [tensor(x).dtype for x in operands if not isinstance(x, int | float)]
    dtype = reduce(_joined, dtypes) if dtypes else BOOL
    if float in numbers and (dtype == BOOL or is_integer(dtype)):
        dtype = FLOAT32
    elif int in numbers and dtype == BOOL:
        dtype = INT32
    return [tensor(x, dtype) for x in operands]


def floating(x: Value) -> Value:
    if x.dtype == BOOL or is_integer(x.dtype):
        return ops.cast(x, FLOAT64 if x.dtype.itemsize == 8 else FLOAT32)
    return x


def counting(x: Value) -> Value:
    """Bools as int32."""
    return ops.cast(x, INT32) if x.dtype == BOOL else x


def converted(x: Value, dtype: str | None) -> Value:
    return x if dtype is None else ops.cast(x, as_dtype(dtype))


def along(x: Value, axis: int | None) -> tuple[Value, int]:
    """With no axis, an operation works on the flattened tensor."""
    return (ops.flatten(x), 0) if axis is None else (x, ops.normalize_axis(axis, x.ndim))


def call_with(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `function` as a file does. Data becomes a value where the annotation asks for one."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise GraphFerryError(f"its arguments are not supported: {error}") from None
    for name, x in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.annotation == "Sequence[Value]" or parameter.kind is parameter.VAR_POSITIONAL:
            bound.arguments[name] = [tensor(item) for item in _listed(x)]
        elif parameter.annotation in ("Value", "Value | None") and x is not None:
            bound.arguments[name] = tensor(x)
    check_call(function, bound.args, bound.kwargs)
    return function(*bound.args, **bound.kwargs)


def _listed(items: Any) -> Sequence[Any]:
    if not isinstance(items, list | tuple) or not items:
        raise GraphFerryError(f"it needs a list of tensors, but is given {described(items)}")
    return items


def operation(*names: str, ignores: Sequence[str] = (), limits: str = "") -> Callable[[F], F]:
    """Register a function for classes of `keras.ops`.

    Versions differ in which arguments are in the config and which in the call, so any may be either.
    """

    def register(function: F) -> F:
        def mapping(*args: Any, name: Any = None, **attrs: Any) -> Any:
            attrs = {key: x for key, x in attrs.items() if key not in ignores}
            if attrs.get("dtype") is None:
                attrs.pop("dtype", None)
            return call_with(function, args, attrs)

        keras_layer(*(f"ops.{name}" for name in names), limits=limits)(mapping)
        return function

    return register


def operations(rows: Mapping[str, Any], adapt: Callable[..., Any]) -> None:
    """Register `adapt(function)` for each row, whose key holds one name or several."""
    for names, function in rows.items():
        operation(*names.split())(adapt(function))


def unary(prepare: Callable[[Value], Value] = lambda x: x) -> Callable[..., Any]:
    def adapt(function: Callable[[Value], Any]) -> Callable[..., Any]:
        def apply(x: Value) -> Any:
            return function(prepare(x))

        return apply

    return adapt


def binary(prepare: Callable[[Value], Value] = lambda x: x) -> Callable[..., Any]:
    def adapt(function: Callable[[Value, Value], Any]) -> Callable[..., Any]:
        return lambda x1, x2: function(*map(prepare, promoted(x1, x2)))

    return adapt
