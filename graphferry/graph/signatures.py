"""Checking the arguments that a model file chooses against the annotations of an op or a mapping.

A file decides how many inputs a node has, and what kind of value each input and attribute is.
Checking that here lets ops and mappings trust their own signatures, so a `TypeError` is a bug.
"""

from __future__ import annotations

import inspect
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import GraphFerryError, counted
from graphferry.graph.core import Graph, Value
from graphferry.graph.dtypes import Array, Integers, is_integer
from graphferry.graph.interpreter import Runner
from graphferry.graph.types import TensorType


class _Expected(NamedTuple):
    """The values that an annotation admits."""

    accepts: Callable[[Any], bool]
    description: str


_ANYTHING = _Expected(lambda value: True, "anything")

_CLASSES: dict[Any, tuple[Any, str]] = {
    types.NoneType: (types.NoneType, "absent"),
    # ONNX has no bool attributes, and gives integers in their place.
    bool: ((int, np.integer, np.bool_), "a bool"),
    int: ((int, np.integer), "an integer"),
    float: ((float, int, numbers.Real), "a number"),
    str: (str, "a string"),
    Value: (Value, "a tensor"),
    Graph: (Graph, "a graph"),
    Runner: (Graph, "a graph"),
    np.dtype: (np.dtype, "a dtype of numbers or strings"),
    np.ndarray: (np.ndarray, "a tensor"),
}


@cache
def _expected(annotation: Any) -> _Expected:
    annotation = getattr(annotation, "__value__", annotation)
    if typing.get_origin(annotation) is typing.Annotated:
        annotation = annotation.__origin__
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        options = [_expected(part) for part in parts]
        return _Expected(
            lambda value: any(option.accepts(value) for option in options),
            " or ".join(option.description for option in options),
        )
    if origin is tuple and ... not in parts:
        items = [_expected(part) for part in parts]
        return _Expected(
            lambda value: (
                isinstance(value, tuple | list)
                and len(value) == len(items)
                and all(item.accepts(x) for item, x in zip(items, value, strict=True))
            ),
            f"({', '.join(item.description for item in items)})",
        )
    if origin in (tuple, list, Sequence):
        item = _expected(parts[0])
        return _Expected(
            lambda value: isinstance(value, tuple | list) and all(map(item.accepts, value)),
            f"a list (each {item.description})",
        )
    kind = origin or annotation
    kind = getattr(kind, "__value__", kind)
    kind = typing.get_origin(kind) or kind
    if kind is Any or kind is inspect.Parameter.empty or not isinstance(kind, type):
        return _ANYTHING
    if typing.Protocol in kind.__bases__:
        is_called = "__call__" in vars(kind)
        return _Expected(callable, f"a {kind.__name__}") if is_called else _ANYTHING
    classes, description = _CLASSES.get(kind, (kind, f"a {kind.__name__}"))
    return _Expected(lambda value: isinstance(value, classes), description)


def fits(value: Any, annotation: Any) -> bool:
    return _expected(annotation).accepts(value)


class _Parameters(NamedTuple):
    positional: list[_Expected]
    fewest: int
    rest: _Expected | None
    """For `*args`."""
    named: dict[str, _Expected]
    required: list[str]
    """The keyword-only parameters that have no default."""
    takes_any_keyword: bool


@lru_cache(maxsize=4096)  # bounded, since importers make some functions for a single node
def _parameters(function: Callable[..., Any]) -> _Parameters:
    every = inspect.signature(function, eval_str=True).parameters.values()
    named = {p.name: _expected(p.annotation) for p in every}
    positional = [p for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return _Parameters(
        [named[p.name] for p in positional],
        sum(p.default is p.empty for p in positional),
        next((named[p.name] for p in every if p.kind is p.VAR_POSITIONAL), None),
        named,
        [p.name for p in every if p.kind is p.KEYWORD_ONLY and p.default is p.empty],
        any(p.kind is p.VAR_KEYWORD for p in every),
    )


def checked_attributes(
    owner: str, function: Callable[..., Any], attrs: dict[str, Any]
) -> dict[str, Any]:
    """`attrs`, each converted to its annotated kind. A `Value` is checked once it is known."""
    named = _parameters(function).named
    attrs = {name: _converted(attr, named[name]) for name, attr in attrs.items()}
    _check_attributes(owner, named, attrs)
    return attrs


def _converted(attr: Any, expected: _Expected) -> Any:
    """`None` stands for false, and a bool or a whole float for an integer."""
    if expected is _ANYTHING:
        return attr
    if expected is _expected(bool):
        return False if attr is None else attr
    if type(attr) is tuple and attr and type(attr[0]) is bool:
        return tuple(_converted(item, _expected(int)) for item in attr)
    is_whole = type(attr) is float and attr.is_integer() and not expected.accepts(attr)
    return int(attr) if is_whole or type(attr) is bool else attr


def _check_attributes(owner: str, named: Mapping[str, _Expected], attrs: Mapping[str, Any]) -> None:
    for name, attr in attrs.items():
        expected = named.get(name, _ANYTHING)
        if not isinstance(attr, Value) and not expected.accepts(attr):
            raise GraphFerryError(
                f"{owner} needs its attribute {name!r} to be {expected.description}, "
                f"but it is {described(attr)}"
            )


def check_call(
    function: Callable[..., Any], inputs: Sequence[Any], attrs: Mapping[str, Any]
) -> None:
    """Refuse `function(*inputs, **attrs)` unless the arguments fit its signature."""
    positional, fewest, rest, named, required, takes_any_keyword = _parameters(function)
    if len(inputs) < fewest:
        raise GraphFerryError(f"it has {counted(len(inputs), 'input')}, but needs {fewest}")
    for position, item in enumerate(inputs):
        expected = positional[position] if position < len(positional) else rest
        if expected is None:
            raise GraphFerryError(f"it has {counted(len(inputs), 'input')}, but takes {position}")
        if not expected.accepts(item):
            raise GraphFerryError(
                f"its input {position} must be {expected.description}, but is {described(item)}"
            )
    for name in required:
        if name not in attrs:
            raise GraphFerryError(f"the attribute {name!r} is missing")
    for name in () if takes_any_keyword else attrs.keys() - named.keys():
        raise GraphFerryError(f"it has no attribute {name!r}")
    _check_attributes("it", named, attrs)


@lru_cache(maxsize=4096)
def _operand_annotations(kernel: Callable[..., Any]) -> list[Any]:
    every = inspect.signature(kernel, eval_str=True).parameters.values()
    return [p.annotation for p in every if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)]


def check_operands(owner: str, kernel: Callable[..., Any], inputs: Sequence[Value]) -> None:
    """Refuse an input that `kernel` annotates as `Array` or `Integers`, if it is something else."""
    annotations = _operand_annotations(kernel)
    for position, x in enumerate(inputs):
        annotation = annotations[min(position, len(annotations) - 1)]
        if isinstance(x.type, TensorType):
            if annotation is Integers and not is_integer(x.type.dtype):
                raise GraphFerryError(f"{owner} needs integers as input {position}, got {x.type}")
        elif annotation is Array or annotation is Integers:
            raise GraphFerryError(f"{owner} expected a tensor as input {position}, got {x.type}")


def described(argument: Any) -> str:
    """A short phrase for an input or an attribute, for messages."""
    if argument is None:
        return "absent"
    if isinstance(argument, Value):
        return str(argument.type)
    if isinstance(argument, int | float | str | bytes | tuple | list):
        return f"{argument!r:.60}"
    return f"a {type(argument).__name__}"
