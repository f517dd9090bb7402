"""ONNX's Loop: it counts its own steps, and stacks what each step gives as its scan outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Graph, Op, TensorType, Type, Value, inline, subgraph
from graphferry.graph.dtypes import BOOL, INT64, zeros
from graphferry.graph.rewrite import Rule
from graphferry.ops.control_flow import Inline, while_regions
from graphferry.passes.counting import counter_bounds, counters

ENDLESS = 2**63 - 1
"""The trip count of a loop that only its condition ends."""


def _not_runnable(*inputs: Any, body: Any, carried: int) -> Any:
    raise GraphFerryError("Loop only runs in an ONNX runtime")


def _types(trips: Value, going: Value, *others: Value, body: Graph, carried: int) -> Any:
    steps = int(trips.known) if trips.is_constant and body.outputs[0] is body.inputs[1] else None
    rows = [TensorType(y.dtype, (steps, *y.dims)) for y in body.outputs[1 + carried :]]
    return (*(x.type for x in body.inputs[2 : 2 + carried]), *rows)


def _rebuild(inline: Inline, *inputs: Value, body: Graph, carried: int) -> tuple[Value, ...]:
    given, captures = inputs[: 2 + carried], inputs[2 + carried :]
    types = [x.type for x in body.inputs[: 2 + carried]]
    return _loop(given, types, lambda *own: inline(body, [*own, *captures]))


LOOP: Op = Op(
    name="onnx_loop", kernel=_not_runnable, types=_types, rebuild=_rebuild, is_registered=False
)
"""Its inputs and those of its `body` are as in ONNX, followed by the values that `body` captures."""


def _loop(
    given: Sequence[Value], types: Sequence[Type], step: Callable[..., Sequence[Value]]
) -> tuple[Value, ...]:
    body, captures = subgraph(step, types)
    return LOOP(*given, *captures, body=body, carried=len(given) - 2)


def _trip_count(inputs: Sequence[Value], condition: Graph, body: Graph) -> Value | None:
    """The number of steps, if the condition only holds counters below fixed bounds."""
    if (bounds := counter_bounds(condition, body)) is None:
        return None
    outer = dict(zip(condition.inputs, inputs, strict=False))
    counts = [ops.cast(outer.get(b, b), INT64) - ops.cast(outer[c], INT64) for c, b in bounds]
    return ops.maximum(reduce(ops.minimum, counts), 0)


def as_loop(
    inputs: Sequence[Value],
    condition: Graph,
    body: Graph,
    scanned: Mapping[int, Value] | None = None,
    latest: Sequence[int] = (),
    rule: Rule | None = None,
) -> list[Value]:
    """The outputs of a `while`, from a Loop. `rule` applies within it.

    A position in `scanned` is not carried: its output stacks that value of each step instead,
    or only that of the last step if the position is also in `latest`.
    """
    scanned = scanned or {}
    test, loop = while_regions(condition, body)
    initial, tested, used = loop.initial(inputs), test.captures(inputs), loop.captures(inputs)
    trips = _trip_count(inputs, condition, body)
    # The Loop's own step number stands in for each counter that starts at zero.
    numbered = [p for p in counters(body) if trips is not None and initial[p].entries() == (0,)]
    carried = [p for p in range(len(initial)) if p not in scanned and p not in numbered]
    stacked = [*latest, *(p for p in scanned if p not in latest)]
    results = (*(body.outputs[p] for p in carried), *(scanned[p] for p in stacked))
    computed = Graph(body.inputs, body.nodes, results)

    def state(values: Sequence[Value]) -> list[Value]:
        given = dict(zip(carried, values, strict=False))
        return [given.get(position, first) for position, first in enumerate(initial)]

    def holds(values: Sequence[Value]) -> Value:
        return ops.scalar(inline(condition, [*values, *tested], rule)[0])

    def step(number: Value, going: Value, *values: Value) -> list[Value]:
        args = state(values)
        for position in numbered:
            args[position] = ops.cast(number, initial[position].dtype)
        new = inline(computed, [*args, *used], rule)
        for position in range(len(carried), len(carried) + len(latest)):
            new[position] = new[position][None]
        return [holds(state(new)) if trips is None else going, *new]

    types = [TensorType(INT64, ()), TensorType(BOOL, ()), *(body.inputs[p].type for p in carried)]
    types += [TensorType(scanned[p].dtype, (None, *scanned[p].dims)) for p in latest]
    no_rows = [
        ops.constant(zeros((0, *(n or 0 for n in scanned[p].dims)), scanned[p].dtype))
        for p in latest
    ]
    limits = [ops.constant(ENDLESS, INT64), holds(initial)] if trips is None else [trips, _TRUE]
    made = (
        _loop([*limits, *(initial[p] for p in carried), *no_rows], types, step) if results else ()
    )
    outputs = dict(zip([*carried, *stacked], made, strict=True))
    outputs.update({p: ops.cast(trips, initial[p].dtype) for p in numbered})
    return [outputs[position] for position in range(len(initial))]


_TRUE = ops.constant(True)
