"""Making a model from a Python function of ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from graphferry.api.model import Model
from graphferry.errors import GraphFerryError
from graphferry.graph import Builder, Program, Type
from graphferry.graph.feeds import spelling
from graphferry.graph.op import as_value


def trace(function: Callable[..., Any], /, **input_types: Type) -> Model:
    """Call `function` with a value for each keyword, and keep the ops that it applies.

    It returns its outputs in a dict by name; a single value is named "output".
    """
    for name, type in input_types.items():
        if not isinstance(type, Type):
            raise GraphFerryError(f"input {name!r} needs a TensorType, got {type!r}")
    with Builder() as builder:
        inputs = {name: builder.input(type) for name, type in input_types.items()}
        result = function(**inputs)
        if isinstance(result, tuple | list | None):
            raise GraphFerryError("the traced function must return a value, or a dict of them")
        named = result if isinstance(result, Mapping) else {"output": result}
        outputs = {name: as_value(output) for name, output in named.items()}
        own = {**outputs, **inputs}
        inner = {name: x for name, x in builder.names.items() if spelling(name, own) is None}
        graph = builder.finish(list(outputs.values()), {**inner, **own})
    return Model(Program(graph, tuple(inputs), tuple(outputs)))
