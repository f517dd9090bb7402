"""Counted loops, which read a row of each input and stack a row of each output in every step.

Gradients and batching see a scan as its decomposition, a `while` over lists.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Graph, TensorType, Type, Value, inline, primitive
from graphferry.graph.dtypes import INT32, INT64, Array, Integers, zeros
from graphferry.graph.interpreter import Runner
from graphferry.graph.op import as_value
from graphferry.graph.regions import Region
from graphferry.ops.control_flow import Inline, LoopBody, traced_samples
from graphferry.ops.loop_limits import LoopGuard
from graphferry.ops.rules import floats, require

Step = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]


def scan(
    step: Step, initial: Sequence[Value], xs: Sequence[Value], reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """Apply `state, y = step(state, x)` along the first axis of `xs`; give the state and all `y`."""

    def body(index: Value, *state: Value) -> list[Value]:
        new, ys = step(list(state), [ops.gather(x, index) for x in xs])
        if len(new) != len(state):
            raise GraphFerryError(f"a scan's step takes {len(state)} values, but gives {len(new)}")
        return [*new, *ys]

    results = counted_loop(ops.size_of(xs[0], 0), body, initial, reverse)
    return list(results[: len(initial)]), list(results[len(initial) :])


def counted_loop(
    count: Value, body: Callable[..., Sequence[Any]], initial: Sequence[Any], reverse: bool = False
) -> tuple[Value, ...]:
    """A scan of `body(index, *state)`, which gives the new state and then the values to stack.

    Wherever `body` gathers row `index` of an outer tensor, that tensor becomes a sliced input.
    """
    traced = LoopBody(body, initial, [TensorType(INT64, ())], stacks=True)
    carried = len(traced.initial)
    graph, xs, captures = _with_sliced_inputs(traced.graph, traced.captures, carried)
    attrs: dict[str, Any] = {"carried": carried, "sliced": len(xs), "reverse": reverse}
    results = scan_op(as_value(count), *traced.initial, *xs, *captures, body=graph, **attrs)
    return (*traced.merged(results[:carried]), *results[carried:])


def uncast(n: Value) -> Value:
    """`n` before any casts between int32 and int64, both of which hold any count of steps."""
    while (cast := n.made_by(ops.cast)) and {n.dtype, cast.inputs[0].dtype} <= {INT32, INT64}:
        n = cast.inputs[0]
    return n


def _with_sliced_inputs(
    body: Graph, captures: Sequence[Value], carried: int
) -> tuple[Graph, list[Value], list[Value]]:
    """`body` with inputs for the rows that it gathers, the tensors of those, and its captures."""
    outer = dict(zip(body.inputs[1 + carried :], captures, strict=True))
    nodes, rows, live = [], {}, set(body.outputs)
    for node in reversed(body.nodes):
        if not node.has_effect and live.isdisjoint(node.outputs):
            continue
        if node.op is ops.gather and node.attrs["axis"] == node.attrs["batch_dims"] == 0:
            (x, index), (row,) = node.inputs, node.outputs
            if uncast(index) is body.inputs[0] and (x.is_constant or x in outer):
                rows[row], row.maker = outer.get(x, x), None
                continue
        nodes.append(node)
        live.update(node.inputs)
    captured = [x for x in outer if x in live]
    inputs = (*body.inputs[: 1 + carried], *rows, *captured)
    graph = Graph(inputs, tuple(reversed(nodes)), body.outputs)
    return graph, list(rows.values()), [outer[x] for x in captured]


def _regions(body: Graph, carried: int, sliced: int, reverse: bool) -> tuple[Region]:
    return (Region(body, range(len(body.inputs)), 1 + carried + sliced, slice(1, 1 + carried)),)


def _types(count: Value, *inputs: Value, body: Graph, carried: int, **attrs: Any) -> Any:
    require(count, "i")
    steps = None if count.known is None else max(count.known.item(), 0)
    types: list[Type] = [x.type for x in body.inputs[1 : 1 + carried]]
    for y in body.outputs[carried:]:
        types.append(TensorType(y.dtype, None if y.shape is None else (steps, *y.shape)))
    return tuple(types)


def scan_step(
    inline: Inline, inputs: Sequence[Value], body: Graph, carried: int, sliced: int
) -> Callable[..., list[Value]]:
    """The body of a scan with these `inputs`, as a function of the index and the state alone."""
    xs, captures = inputs[carried : carried + sliced], inputs[carried + sliced :]

    def step(index: Value, *state: Value) -> list[Value]:
        return inline(body, [index, *state, *(ops.gather(x, index) for x in xs), *captures])

    return step


def _rebuild(
    inline: Inline,
    count: Value,
    *inputs: Value,
    body: Graph,
    carried: int,
    sliced: int,
    reverse: bool,
) -> tuple[Value, ...]:
    step = scan_step(inline, inputs, body, carried, sliced)
    return counted_loop(count, step, inputs[:carried], reverse)


def _sample(x: Value, start: Value, w: Value, reverse: bool = False) -> tuple[Value, ...]:
    def step(index: Value, total: Value) -> list[Value]:
        total = ops.tanh(total * w + ops.gather(x, index))
        return [total, ops.select(index > 0, total, -total)]

    return counted_loop(ops.constant(3, INT64), step, [start], reverse)


@primitive(
    "scan",
    types=_types,
    rebuild=_rebuild,
    regions=_regions,
    samples=lambda: [
        *traced_samples(_sample, (floats(3, 2), floats(2), floats(2, seed=1))),
        *traced_samples(partial(_sample, reverse=True), (floats(4, 2), floats(2), floats(1))),
    ],
)
def scan_op(
    count: Integers, /, *inputs: Any, body: Runner, carried: int, sliced: int, reverse: bool
) -> Any:
    """Run `body` for each index below `count`, from the last to the first if `reverse`.

    `inputs` are the `carried` state, the `sliced` tensors and the captures. `body` takes the index
    in place of `count`, and that row of each sliced tensor. It gives the new state, and then a row
    of each stacked output.
    """
    state: Sequence[Any] = inputs[:carried]
    xs, captures = inputs[carried : carried + sliced], inputs[carried + sliced :]
    ys: list[list[Array]] = [[] for _ in body.graph.outputs[carried:]]
    regions = _regions(body.graph, carried, sliced, reverse)
    with LoopGuard(lambda: (count, *inputs), regions) as guard:
        for index in scan_indices(count, xs, reverse, guard):
            results = body(np.array(index, INT64), *state, *(x[index, ...] for x in xs), *captures)
            state = results[:carried]
            for rows, row in zip(ys, results[carried:], strict=True):
                rows.append(row)
    pairs = zip(ys, body.graph.outputs[carried:], strict=True)
    return [*state, *(stack_rows(rows, y.tensor, reverse) for rows, y in pairs)]


def scan_indices(count: Array, xs: Sequence[Array], reverse: bool, guard: LoopGuard) -> range:
    """The indices of a scan's steps, once it is sure that `xs` and the loop limit allow them."""
    steps = max(count.item(), 0)
    for x in xs if steps else ():
        if (length := len(x) if x.ndim else 0) < steps:
            raise GraphFerryError(f"index {length} is out of range for size {length}")
    guard.count_all(steps)
    return range(steps)[::-1] if reverse else range(steps)


def stack_rows(rows: Sequence[Array], row: TensorType, reverse: bool) -> Array:
    """A stacked output of a scan. With no steps, each size that `row` leaves open is 0."""
    if not rows:
        return zeros((0, *(size or 0 for size in row.shape or ())), row.dtype)
    return np.stack(rows[::-1] if reverse else rows)


@scan_op.define_decomposition
def _as_while(count: Value, *inputs: Value, **attrs: Any) -> tuple[Value, ...]:
    def blank(length: Value, row: Value) -> Value:
        return ops.sequence_resize(ops.sequence_empty(dtype=row.dtype), length)

    return scan_by_lists(blank, count, *inputs, **attrs)


def scan_by_lists(
    blank: Callable[[Value, Value], Value],
    count: Value,
    *inputs: Value,
    body: Graph,
    carried: int,
    sliced: int,
    reverse: bool,
) -> tuple[Value, ...]:
    """A scan as a `while`. `blank(count, row)` makes the list that it fills for a stacked output."""
    count = ops.maximum(ops.cast(ops.scalar(count), INT64), 0)
    step, rows = scan_step(inline, inputs, body, carried, sliced), body.outputs[carried:]

    def advance(done: Value, *variables: Value) -> list[Value]:
        index = count - 1 - done if reverse else done
        results = step(index, *variables[:carried])
        pairs = zip(variables[carried:], results[carried:], strict=True)
        return [*results[:carried], *(ops.sequence_set(items, index, y) for items, y in pairs)]

    def stacked(items: Value, row: Value) -> Value:
        y = ops.sequence_stack(items, [size or 0 for size in row.shape or ()])
        return ops.ensure_shape(y, y.shape and (*(count.entries() or ()), *y.shape[1:]))

    blanks = [blank(count, y) for y in rows]
    final = ops.repeat(count, advance, [*inputs[:carried], *blanks])
    return (*final[:carried], *map(stacked, final[carried:], rows))
