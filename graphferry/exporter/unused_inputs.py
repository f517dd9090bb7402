"""Declaring the source's unused inputs in an export, so that the source's feeds still fit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphferry.graph import Builder, OptionalType, Program, TensorType, Type
from graphferry.graph.dtypes import zeros
from graphferry.graph.rewrite import replay

_MOST_DEFAULT_SIZE = 2**18


def with_unused_inputs(program: Program, can_take: Callable[[Type], bool]) -> Program:
    """`program`, with each declared unused input as a real one, in its place in the source.

    One that the source lets a caller omit gets a default, whose open sizes are 0. Those whose
    types the target cannot take stay in `unused_inputs`.
    """
    added = {n: x for n, x in program.unused_inputs.items() if x and can_take(x.type)}
    if not added:
        return program
    names, defaults = list(program.inputs), dict(program.defaults)
    for name, unused in sorted(added.items(), key=lambda item: item[1].position):
        names.insert(unused.position, name)
        if not unused.is_required and isinstance(type := unused.type, TensorType):
            defaults[name] = np.broadcast_to(zeros((), type.dtype), _least_shape(type))
    graph, types = program.graph, {n: x.type for n, x in (program.input_values | added).items()}
    with Builder() as builder:
        fed = {name: builder.input(types[name]) for name in names}
        state = [builder.input(x.type) for x in graph.inputs[len(program.inputs) :]]
        new = replay(graph, [*(fed[name] for name in program.inputs), *state])
        named = {name: new[value] for name, value in graph.names.items()}
        graph = builder.finish([new[y] for y in graph.outputs], named)
    left = {name: x for name, x in program.unused_inputs.items() if name not in added}
    return replace(program, graph=graph, inputs=tuple(names), defaults=defaults, unused_inputs=left)


def _least_shape(type: TensorType) -> list[int]:
    return [size or 0 for size in type.shape or ()]


def with_optionals_for_defaults(program: Program) -> Program:
    """For ONNX, where a default would settle an open rank, and is stored in full however large."""
    unused = dict(program.unused_inputs)
    for name, x in unused.items():
        if x is None or not isinstance(x.type, TensorType):
            continue
        is_large = not x.is_required and math.prod(_least_shape(x.type)) > _MOST_DEFAULT_SIZE
        if is_large or x.type.shape is None:
            unused[name] = x._replace(type=OptionalType(x.type))
    return replace(program, unused_inputs=unused)


def with_optional_as_tensors(program: Program) -> Program:
    """TensorFlow has no optional inputs, but it has inputs with defaults."""
    unused = dict(program.unused_inputs)
    for name, x in unused.items():
        if x and isinstance(x.type, OptionalType):
            unused[name] = x._replace(type=x.type.element, is_required=False)
    return replace(program, unused_inputs=unused)


def dropped_input_notes(program: Program) -> list[str]:
    """A note for each input that `with_unused_inputs` could not add."""
    return [
        f"dropped the unused input {name!r}, since the format's runtime cannot take {x.type}"
        for name, x in program.unused_inputs.items()
        if x
    ]
