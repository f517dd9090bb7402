"""Reading and replacing a program's weights, by the names that the source gave them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError, suggestions
from graphferry.graph import Program, constant, rewrite
from graphferry.graph.dtypes import Array, is_float
from graphferry.graph.feeds import conform, spelling
from graphferry.graph.types import type_of


def weights_of(program: Program) -> dict[str, Array]:
    """Named float constants in the order of their use, then float defaults and starting state."""
    constants = {
        x.name: x.known
        for x in program.graph.constants()
        if x.name and x.is_weight and x.name not in program.graph.fixed_weights
    }
    return {
        name: np.broadcast_to(array, array.shape)  # a view that cannot be written
        for name, array in {**constants, **program.defaults, **program.state}.items()
        if isinstance(array, np.ndarray)
        and is_float(array.dtype)
        and name not in program.shared_names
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
