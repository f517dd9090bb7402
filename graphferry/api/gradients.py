"""Differentiating a model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from graphferry.api.model import Model
from graphferry.errors import GraphFerryError
from graphferry.graph import OptionalType, Value
from graphferry.graph.dtypes import STRING, is_complex, is_float, is_integer
from graphferry.graph.program import Metadata
from graphferry.graph.types import tensor_type
from graphferry.passes.gradients import differentiate


def grad(model: Model, of: str | None = None, wrt: str | Collection[str] | None = None) -> Model:
    """A model of the same inputs, giving the gradient of `sum(of)` for each of `wrt`, in order.

    Each name is that of an input, an output, an intermediate tensor or a weight. `of` defaults to
    the only output, and `wrt` to the float inputs. The gradient for "x" is the output "d_x".
    `wrt=model.weights` leaves the integer weights out.
    """
    if not isinstance(model, Model):
        raise GraphFerryError(f"grad takes a Model, from gf.load or gf.trace; got {model!r:.60}")
    program = model.program
    if of is None:
        if len(program.outputs) != 1:
            raise GraphFerryError(f"of= must name one of {', '.join(map(repr, program.outputs))}")
        of = program.outputs[0]
    if wrt is None:
        wrt = [name for name, type in model.inputs.items() if is_float(tensor_type(type).dtype)]
    elif isinstance(wrt, Mapping):
        wrt = [name for name, x in wrt.items() if not is_integer(np.asarray(x).dtype)]
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    if not names or len(set(names)) < len(names):
        raise GraphFerryError(f"wrt= must name one or more tensors, each once; got {names}")

    target = _checked(of, program.result(of))
    variables = [_checked(name, program.variable(name)) for name in names]
    new_state = program.graph.outputs[len(program.outputs) :]
    with model.limits.applied():
        graph = differentiate(program.graph, target, variables, new_state)
    prefix = "d_"
    while any(prefix + name in model.inputs for name in names):
        prefix = "d" + prefix
    outputs = tuple(prefix + name for name in names)
    return model.like(replace(program, graph=graph, outputs=outputs, metadata=Metadata()))


def _checked(name: str, value: Value) -> Value:
    dtype = tensor_type(value.type).dtype
    if isinstance(value.type, OptionalType) or dtype == STRING or is_complex(dtype):
        raise GraphFerryError(f"{name!r} is {value.type}; only real tensors are differentiated")
    return value
