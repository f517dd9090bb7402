"""ONNX's Loop: it counts its own steps, and stacks what each step gives as its scan outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Graph, Op, TensorType, Type, Value, inline, subgraph
from graphferry.graph.dtypes import BOOL, INT64
from graphferry.graph.rewrite import Rule
from graphferry.ops.control_flow import Inline, LoopBody, while_regions

ENDLESS = 2**63 - 1
"""The trip count of a loop that only its condition ends."""
_OWN = (TensorType(INT64, ()), TensorType(BOOL, ()))
"""The types of the step number and the condition, which a body takes first."""


def _not_runnable(*inputs: Any, body: Any, carried: int) -> Any:
    raise GraphFerryError("Loop only runs in an ONNX runtime")


def _types(trips: Value, going: Value, *others: Value, body: Graph, carried: int) -> Any:
    is_counted = trips.is_constant and body.outputs[0] is body.inputs[1]
    steps = max(int(trips.known), 0) if is_counted else None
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


def counted(
    trips: Value, initial: Sequence[Value], types: Sequence[Type], step: Callable[..., list[Value]]
) -> tuple[Value, ...]:
    """A Loop of `step(number, *state)`, which gives the new state and then the values to stack."""
    given = [trips, ops.constant(True), *initial]
    return _loop(given, [*_OWN, *types], lambda n, going, *state: [going, *step(n, *state)])


def as_loop(
    inputs: Sequence[Value],
    condition: Graph,
    body: Graph,
    stacked: Mapping[int, Value],
    rule: Rule | None = None,
) -> list[Value]:
    """The outputs of a `while`, from a Loop that its condition ends; see `StackingLoop`."""
    test, loop = while_regions(condition, body)
    initial = loop.initial(inputs)
    carried = [p for p in range(len(initial)) if p not in stacked]
    results = (*(body.outputs[p] for p in carried), *stacked.values())
    computed = Graph(body.inputs, body.nodes, results)

    def state(values: Sequence[Value]) -> list[Value]:
        given = dict(zip(carried, values, strict=False))
        return [given.get(position, first) for position, first in enumerate(initial)]

    def holds(values: Sequence[Value]) -> Value:
        return ops.scalar(inline(condition, [*values, *test.captures(inputs)], rule)[0])

    def step(number: Value, going: Value, *values: Value) -> list[Value]:
        new = inline(computed, [*state(values), *loop.captures(inputs)], rule)
        return [holds(state(new)), *new]

    first = [holds(initial), *(initial[p] for p in carried)]
    traced = LoopBody(step, first, _OWN[:1], stacks=True)
    count = len(traced.initial) - 1
    given = [ops.constant(ENDLESS, INT64), *traced.initial, *traced.captures]
    made = LOOP(*given, body=traced.graph, carried=count)
    final = traced.merged([first[0], *made[:count]])[1:]
    outputs = dict(zip([*carried, *stacked], [*final, *made[count:]], strict=True))
    return [outputs[position] for position in range(len(initial))]
