"""Recognising the loops whose number of steps is known before they start."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Graph, Value
from graphferry.graph.dtypes import is_integer
from graphferry.ops.loop_limits import conjuncts


def counters(body: Graph) -> list[int]:
    """The positions of the integer scalars to which each step of a `while` adds one."""
    return [
        position
        for position, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=False))
        if (added := after.made_by(ops.add))
        and before.shape == after.shape == ()
        and is_integer(before.dtype)
        and any(a is before and b.entries() == (1,) for a, b in (added.inputs, added.inputs[::-1]))
    ]


def counter_bounds(condition: Graph, body: Graph) -> list[tuple[Value, Value]] | None:
    """Each counter and its bound, as `condition` sees them, if all it does is hold them below those."""
    counting = [condition.inputs[position] for position in counters(body)]
    fixed = condition.inputs[len(body.outputs) :]
    bounds = []
    for term in conjuncts(condition.outputs[0]):
        if (test := term.made_by(ops.less)) is None:
            return None
        counter, bound = test.inputs
        is_fixed = bound.shape == () and (bound.is_constant or bound in fixed)
        if counter not in counting or not is_fixed or counter.dtype.kind == "u":
            return None
        bounds.append((counter, bound))
    return bounds
