"""Conditionals, loops and assertions. Build the first two with `cond` and `while_loop`.

Their gradients follow from their subgraphs, in `passes.control_gradients`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import (
    Builder,
    Graph,
    NoGradient,
    TensorType,
    Type,
    Value,
    primitive,
    subgraph,
)
from graphferry.graph.calls import Operands
from graphferry.graph.dtypes import BOOL, Array
from graphferry.graph.interpreter import Runner
from graphferry.graph.op import as_value
from graphferry.graph.regions import Region
from graphferry.graph.types import join_types
from graphferry.limits import LimitExceeded
from graphferry.ops.loop_limits import NEVER_ENDS, LoopGuard
from graphferry.ops.rules import floats, like_input, require, sample

Inline = Callable[[Graph, Sequence[Value]], list[Value]]


def cond(
    predicate: Value, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]
) -> tuple[Value, ...]:
    """The values that `then` or `otherwise` returns. Only the branch that is taken runs."""
    predicate = as_value(predicate)
    if predicate.is_constant:
        return _values((then if predicate.known.item() else otherwise)())
    then_branch, then_captures = subgraph(lambda: _values(then()))
    else_branch, else_captures = subgraph(lambda: _values(otherwise()))
    return if_op(
        predicate, *then_captures, *else_captures, then_branch=then_branch, else_branch=else_branch
    )


class LoopBody:
    """`body(*own, *state)`, traced into a graph whose types hold in every step.

    `own` are the types of the inputs that the loop itself supplies. `body` gives the new state and,
    if it `stacks`, more. A variable that it leaves unchanged is captured, and so stays known.
    """

    def __init__(
        self,
        body: Callable[..., Sequence[Any]],
        initial: Sequence[Any],
        own: Sequence[Type] = (),
        stacks: bool = False,
    ) -> None:
        self._state = state = _values(initial)
        self._carried = {position: value.type for position, value in enumerate(state)}

        def step(*values: Value) -> list[Value]:
            results = _values(body(*values[: len(own)], *self.merged(values[len(own) :])))
            if len(results) < len(state) or (len(results) > len(state) and not stacks):
                raise GraphFerryError(
                    f"a loop body takes {len(state)} values, but gives {len(results)}"
                )
            return [*(results[position] for position in self._carried), *results[len(state) :]]

        # A shape that the body changes is not known inside it: loosen the types until they hold.
        while True:
            carried = self._carried
            self.graph, self.captures = subgraph(step, [*own, *carried.values()])
            steps = zip(carried, self.graph.inputs[len(own) :], self.graph.outputs, strict=False)
            changed = {p: join_types(x.type, y.type) for p, x, y in steps if y is not x}
            loosened = {p: changed.get(p, type) for p, type in carried.items()}
            if changed == carried:
                break
            # A variable may only seem unchanged while the shapes are still too exact.
            self._carried = changed if loosened == carried else loosened
        self.initial, self.types = [state[p] for p in carried], list(carried.values())

    def merged(self, values: Sequence[Value]) -> tuple[Value, ...]:
        """The whole state, given `values` for the variables that the graph carries."""
        given = dict(zip(self._carried, values, strict=True))
        return tuple(given.get(position, value) for position, value in enumerate(self._state))


def while_loop(
    condition: Callable[..., Value], body: Callable[..., Sequence[Any]], initial: Sequence[Any]
) -> tuple[Value, ...]:
    """Replace `state` by `body(*state)` while `condition(*state)` holds; return the last state."""
    loop = LoopBody(body, initial)
    test, tested = subgraph(lambda *state: _values([condition(*loop.merged(state))]), loop.types)
    if test.outputs[0].is_constant and test.outputs[0].known.all():
        # Not raised here, since the loop may be in a branch that never runs.
        check(as_value(False), message=NEVER_ENDS)
    inputs = (*loop.initial, *tested, *loop.captures)
    return loop.merged(while_op(*inputs, condition=test, body=loop.graph))


def _values(items: Sequence[Any]) -> tuple[Value, ...]:
    if isinstance(items, Value):
        raise GraphFerryError("a branch or a loop body must return a list or tuple of values")
    return tuple(map(as_value, items))


def _if_regions(then_branch: Graph, else_branch: Graph) -> tuple[Region, Region]:
    """The inputs are the predicate, and then the captures of each branch."""
    split = 1 + len(then_branch.inputs)
    return (
        Region(then_branch, range(1, split)),
        Region(else_branch, range(split, split + len(else_branch.inputs))),
    )


def _if_types(
    predicate: Value, *captures: Value, then_branch: Graph, else_branch: Graph
) -> tuple[Type, ...]:
    require(predicate, "b")
    pairs = zip(then_branch.outputs, else_branch.outputs, strict=True)
    return tuple(join_types(a.type, b.type) for a, b in pairs)


def _if_rebuild(
    inline: Inline, predicate: Value, *captures: Value, then_branch: Graph, else_branch: Graph
) -> tuple[Value, ...]:
    split = len(then_branch.inputs)
    then = partial(inline, then_branch, captures[:split])
    return cond(predicate, then, partial(inline, else_branch, captures[split:]))


def traced_samples(function: Callable[..., Sequence[Value]], *calls: Sequence[Any]) -> list[Any]:
    """Samples of the control-flow node that `function` ends with."""
    samples = []
    for arrays in calls:
        with Builder() as builder:
            given = {builder.input(TensorType(a.dtype, a.shape)): a for a in arrays}
            node = function(*given)[0].node
        assert node is not None
        samples.append(sample(*(given.get(v, v.known) for v in node.inputs), **node.attrs))
    return samples


@primitive(
    "if",
    types=_if_types,
    rebuild=_if_rebuild,
    regions=_if_regions,
    samples=lambda: traced_samples(
        lambda p, a, b: cond(p, lambda: [a * b], lambda: [ops.sin(a)]),
        (np.array(True), floats(3), floats(3, seed=1)),
        (np.array(False), floats(3), floats(3, seed=1)),
    ),
)
def if_op(predicate: Array, /, *captures: Any, then_branch: Runner, else_branch: Runner) -> Any:
    """The inputs of `then_branch` come first in `captures`, and those of `else_branch` follow."""
    split = len(then_branch.graph.inputs)
    return then_branch(*captures[:split]) if predicate.item() else else_branch(*captures[split:])


def while_regions(condition: Graph, body: Graph) -> tuple[Region, Region]:
    """The inputs are the initial state, and then the captures of the condition and of the body."""
    count, split = len(body.outputs), len(condition.inputs)
    used = range(split, split + len(body.inputs) - count)
    return (
        Region(condition, range(split), count, slice(count), is_condition=True),
        Region(body, [*range(count), *used], count, slice(count)),
    )


def _while_types(*inputs: Value, condition: Graph, body: Graph) -> tuple[Type, ...]:
    require(condition.outputs[0], "b")
    return tuple(value.type for value in body.inputs[: len(body.outputs)])


def _while_rebuild(
    inline: Inline, *inputs: Value, condition: Graph, body: Graph
) -> tuple[Value, ...]:
    test, loop = while_regions(condition, body)
    return while_loop(
        lambda *state: inline(condition, [*state, *test.captures(inputs)])[0],
        lambda *state: inline(body, [*state, *loop.captures(inputs)]),
        loop.initial(inputs),
    )


@primitive(
    "while",
    types=_while_types,
    rebuild=_while_rebuild,
    regions=while_regions,
    samples=lambda: traced_samples(
        lambda x, w: while_loop(lambda i, y: i < 3, lambda i, y: [i + 1, ops.tanh(y * w)], [0, x]),
        (floats(3), floats(3, seed=1)),
    ),
)
def while_op(*inputs: Any, condition: Runner, body: Runner) -> Any:
    """Each subgraph takes the state and then its own captures."""
    test, loop = regions = while_regions(condition.graph, body.graph)
    state: Sequence[Any] = loop.initial(inputs)
    tested, used = test.captures(inputs), loop.captures(inputs)
    with LoopGuard(lambda: (*state, *tested, *used), regions) as guard:
        while condition(*state, *tested)[0].item():
            guard.step()
            state = body(*state, *used)
    return state


def _settled(condition: Value, *details: Value, message: str) -> Value | None:
    return ops.constant(True) if condition.is_constant and condition.known.all() else None


@primitive(
    "assert",
    types=lambda condition, *details, message: TensorType(BOOL, ()),
    grad=NoGradient("it only checks"),
    samples=lambda: [sample(np.array([True, True]), floats(2), message="must hold")],
    simplify=_settled,
    has_effect=True,
)
def check(condition: Array, /, *details: Operands, message: str = "assertion failed") -> Array:
    """Stop the run, showing `message` and the start of each of `details`, unless all are true."""
    if not condition.all():
        refusal = LimitExceeded if message == NEVER_ENDS else GraphFerryError
        raise refusal(" ".join([message, *map(_excerpt, details)]))
    return np.array(True)


def _excerpt(detail: Array) -> str:
    items = [
        x.decode(errors="replace") if isinstance(x, bytes) else x for x in detail.flat[:3].tolist()
    ]
    return repr(items[0] if detail.ndim == 0 else items) + ("..." if detail.size > 3 else "")


@primitive(
    "stop_gradient",
    types=like_input,
    grad=lambda g, y, x: None,
    samples=lambda: [sample(np.arange(3))],
    elementwise=True,
    moves=(0,),
    never_fails=True,
)
def stop_gradient(x: Array, /) -> Array:
    """`x`, as a constant for gradients."""
    return x
