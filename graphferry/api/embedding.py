"""Calling a model while another is being traced, such as to put a loss on top of it."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain, count
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Program, TensorType, Type, Value, constant, current_builder
from graphferry.graph.feeds import conform
from graphferry.graph.rewrite import replay
from graphferry.graph.types import compatible, tensor_type


def embed(program: Program, given: Mapping[str, Any]) -> list[Value]:
    """Add the nodes of `program` to the graph being built. Its tensors keep their names."""
    if program.state:
        raise GraphFerryError("a model that keeps state between runs cannot be traced")
    given = {**program.defaults, **given}
    args = []
    for name, value in program.input_values.items():
        if name not in given:
            raise GraphFerryError(f"no value was given for input {name!r} ({value.type})")
        args.append(_fitted(name, given[name], value.type))
    new = replay(program.graph, args)
    builder, named = current_builder(), {**program.graph.names, **program.output_values}
    for name, value in named.items():
        # A model that is called again, or one with the same names, gets them numbered.
        labels = chain([name], (f"{name}#{n}" for n in count(2)))
        builder.names[next(label for label in labels if label not in builder.names)] = new[value]
    return [new[y] for y in program.graph.outputs]


def _fitted(name: str, x: Any, type: Type) -> Value:
    if not isinstance(x, Value):
        return constant(conform(name, x, type).copy(), name=name)
    ours, theirs = tensor_type(type), tensor_type(x.type)
    is_alike = x.type.__class__ is type.__class__ and ours.dtype == theirs.dtype
    if not (is_alike and compatible(ours.shape, theirs.shape)):
        raise GraphFerryError(f"input {name!r} must be {type}, got {x.type}")
    return ops.ensure_shape(x, ours.shape) if isinstance(type, TensorType) else x
