"""Reading and replacing a program's weights, by the names that the source gave them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, suggestions
from graphferry.graph import Program, constant, rewrite
from graphferry.graph.dtypes import Array
from graphferry.graph.feeds import conform, spelling
from graphferry.graph.types import type_of


def weights_of(program: Program) -> dict[str, Array]:
    """Named constants in the order of their use, then defaults and starting state."""
    graph = program.graph
    # A quantised bias looks like a shape, but for what reads it.
    dequantized = {node.inputs[0] for node in graph.walk() if node.op is ops.dequantize}
    found = {value: value for value in graph.constants()}
    for name, array in {**program.defaults, **program.state}.items():
        if isinstance(array, np.ndarray):
            found[program.tensors[name]] = constant(array, name=name)
    closed = graph.fixed_weights | program.shared_names
    return {
        x.name: np.broadcast_to(x.known, x.known.shape)  # a view that cannot be written
        for value, x in found.items()
        if x.name and (x.is_weight or value in dequantized) and x.name not in closed
    }


def with_weights(program: Program, given: Mapping[str, Any]) -> Program:
    old, new = weights_of(program), {}
    for name, data in given.items():
        program.check_replaceable(name)
        if (ours := spelling(name, old)) is None:
            raise GraphFerryError(
                f"the model has no weight named {name!r}.{suggestions(name, old)}"
            )
        if ours in new:
            raise GraphFerryError(f"the weight {ours!r} is given twice")
        new[ours] = conform(ours, data, type_of(old[ours]), "weight").copy()
    constants = [x for x in program.graph.constants() if x.name in new]
    swap = {x: constant(new[x.name], name=x.name) for x in constants if x.name}
    return replace(
        program,
        graph=rewrite(program.graph, swap=swap),
        defaults={name: new.get(name, array) for name, array in program.defaults.items()},
        state={name: new.get(name, array) for name, array in program.state.items()},
    )
