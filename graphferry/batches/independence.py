"""Showing that a model treats each row on its own, or saying which node does not.

A trial batch is run node by node, and each value gets a fact that holds whatever the data are.
Comparing numbers instead would miss a model that mixes rows only for some data.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.api.model import Model
from graphferry.batches.facts import (
    USES_SIZE,
    Fact,
    Mixed,
    Rows,
    Sized,
    Step,
    Traced,
    Trial,
    Unproven,
    described,
)
from graphferry.batches.numbering import slope_of, with_guards
from graphferry.batches.rules import GROWTH_RULES, SEQUENCE_RULES, rule_for
from graphferry.errors import BAD_DATA, GraphFerryError, InternalError, counted
from graphferry.graph import Graph, Node, Op, TensorType, constant, rewrite
from graphferry.graph.dtypes import Array
from graphferry.graph.interpreter import Runner, run_node
from graphferry.graph.types import compatible, format_shape
from graphferry.limits import check_limit

TRIAL_ROWS = 3
"""The fewest in which a reversal differs from a rotation."""
_RANDOM = "draws random numbers, which would differ from those of a single run"


class Proof(NamedTuple):
    results: dict[str, Array]
    """What the first row gives for each output."""
    guarded: Model | None
    """The model to run instead, if its rows stand alone only while its indices pass a check."""


def prove_independent(
    model: Model, feeds: Mapping[str, Any], streamed: Collection[str], trial: Trial
) -> Proof:
    """Refuse `model` unless every row stands alone."""
    program = model.program
    if program.state:
        raise _refusal(
            f"each run updates the variable {next(iter(program.state))!r}, "
            "so one batch would affect the next"
        )
    args = dict(zip(model.inputs, model.arguments(feeds), strict=True))
    try:
        graph = program.graph if trial.rows == 1 else _in_primitives(program.graph, args, streamed)
        outputs = _one_row(model, feeds) if trial.rows == 1 else _many(graph, args, streamed, trial)
    except InternalError:
        raise
    except GraphFerryError as error:
        raise _refusal(f"it fails on a trial of {counted(trial.rows, 'row')}: {error}") from error
    results = {}
    for name, y in zip(model.outputs, outputs, strict=True):
        if cause := _fault(y, trial.rows):
            hint = "\nTo leave that output out, name the others with --output."
            raise _refusal(f"output {name!r} {cause}{hint * (len(outputs) > 1)}")
        results[name] = y.data[: len(y.data) // trial.rows]
    if not trial.guards:
        return Proof(results, None)
    return Proof(results, model.like(replace(program, graph=with_guards(graph, trial.guards))))


def _refusal(cause: str) -> GraphFerryError:
    return GraphFerryError(f"the model cannot be run in batches: {cause}")


def _fault(y: Traced, rows: int) -> str | None:
    if isinstance(y.fact, Mixed):
        return f"depends on {y.fact.cause}"
    if not isinstance(y.data, np.ndarray):
        return "is not a tensor"
    if not isinstance(y.fact, Rows):
        return f"has no batch axis: its shape is {format_shape(y.data.shape)}"
    if y.fact.numbered_by:
        return f"depends on each row's place in its batch, through {y.fact.numbered_by}"
    if y.fact.axis:
        return f"has the batch on axis {y.fact.axis}, and results are joined on axis 0"
    return None if len(y.data) == rows * y.fact.run else "interleaves the rows"


def _one_row(model: Model, feeds: Mapping[str, Any]) -> list[Traced]:
    """A model that only takes one row at a time has nothing to mix it with."""
    drawing = next((node for node in model.program.graph.walk() if node.is_random), None)
    fact = Mixed(f"{described(drawing)}, which {_RANDOM}") if drawing else Rows(0)
    return [
        Traced(y, fact if getattr(y, "shape", ())[:1] == (1,) else None)
        for y in model.run(feeds).values()
    ]


def _in_primitives(graph: Graph, args: Mapping[str, Any], streamed: Collection[str]) -> Graph:
    """`graph`, for any number of rows like those of `args`."""
    types, constants = [], {}
    for x, (name, data) in zip(graph.inputs, args.items(), strict=True):
        types.append(TensorType(x.dtype, (None, *data.shape[1:])) if name in streamed else x.type)
        if name not in streamed and isinstance(x.type, TensorType):
            # This settles the ops whose axes are inputs.
            constants[x] = constant(data)
    return rewrite(
        graph, input_types=types, swap=constants, expands=lambda op: True, decomposes=_has_no_rule
    )


def _has_no_rule(op: Op) -> bool:
    """Whether to follow the rows through its decomposition. A `scan` is followed as a `while`."""
    has_rule = rule_for(op) or op in SEQUENCE_RULES or op in GROWTH_RULES
    return bool(op.is_judged_by_parts or op.regions) and not has_rule


def _many(
    graph: Graph, args: Mapping[str, Any], streamed: Collection[str], trial: Trial
) -> list[Traced]:
    inputs = [Traced(data, Rows(0) if name in streamed else None) for name, data in args.items()]
    with np.errstate(all="ignore"):
        return _tracer(graph, trial)(inputs)


def _tracer(graph: Graph, trial: Trial) -> Callable[[Sequence[Traced]], list[Traced]]:
    """`graph` as a function of data with facts."""
    runner = Runner(graph, partial(_trace_node, trial))
    return lambda inputs: _with_constants(runner(*inputs))


def _with_constants(items: Sequence[Any]) -> list[Traced]:
    """The interpreter gives constants as bare arrays."""
    return [x if isinstance(x, Traced) else Traced(x, None) for x in items]


def _trace_node(trial: Trial, node: Node, inputs: Sequence[Any]) -> list[Traced]:
    trace = _branch if node.op is ops.if_op else _loop if node.op is ops.while_op else _plain
    return trace(node, _with_constants(inputs), trial)


def _branch(node: Node, inputs: Sequence[Traced], trial: Trial) -> list[Traced]:
    if (predicate := inputs[0]).fact is not None:
        return _steered(node, inputs, predicate.fact)
    taken = node.regions[0 if predicate.data.item() else 1]
    return _tracer(taken.graph, trial)(taken.captures(inputs))


def _loop(node: Node, inputs: Sequence[Traced], trial: Trial) -> list[Traced]:
    condition, body = (_tracer(region.graph, trial) for region in node.regions)
    tested, used = (region.captures(inputs) for region in node.regions)
    state, iterations = node.regions[0].initial(inputs), 0
    while (goes_on := condition([*state, *tested])[0]).fact is None:
        if not goes_on.data.item():
            return state
        iterations += 1
        check_limit("loop_iterations", iterations, "the number of iterations")
        state = body([*state, *used])
    return _steered(node, inputs, goes_on.fact)


def _steered(node: Node, inputs: Sequence[Traced], predicate: Fact) -> list[Traced]:
    what = "number of rows" if isinstance(predicate, Sized) else "data of the whole batch"
    fact = Mixed(f"{described(node)}, whose course depends on the {what}")
    return [Traced(y, fact) for y in run_node(node, [x.data for x in inputs])]


def _plain(node: Node, inputs: Sequence[Traced], trial: Trial) -> list[Traced]:
    results = run_node(node, [x.data for x in inputs])
    step = Step(node, inputs, results, trial)
    try:
        facts = _facts(step)
    except Unproven as cause:
        facts = [Mixed(f"{described(node)}, which {cause}")] * len(results)
    if len(results) == 1:
        return [Traced(results[0], facts[0], slope_of(step, facts[0]))]
    return list(map(Traced, results, facts))


def _facts(step: Step) -> Sequence[Fact]:
    op = step.node.op
    given, count = [x.fact for x in step.inputs], len(step.results)
    if step.node.is_random:
        raise Unproven(_RANDOM)
    # An assertion either stops the run or gives true.
    if op is ops.check or all(fact is None for fact in given):
        return [None] * count
    if mixed := [fact for fact in given if isinstance(fact, Mixed)]:
        return mixed[:1] * count
    if op in SEQUENCE_RULES:
        return [SEQUENCE_RULES[op](step)]
    if op is ops.shape_of:
        shapes = [np.array(step.shape_at(step.inputs[0], n), np.int64) for n in step.trial.sizes]
        return [_sized(shapes, step.results[0])]
    are_tensors = all(
        isinstance(x.type, TensorType) for x in (*step.node.inputs, *step.node.outputs)
    )
    has_rows = any(isinstance(fact, Rows) for fact in given)
    rule = rule_for(op)
    if not are_tensors or op is ops.late_bound or (has_rows and rule is None):
        raise Unproven("is not known to keep the rows of a batch apart")
    try:
        if rule and has_rows:
            return _at_every_size(step, rule(step))
        return _without_rows(step)
    except InternalError:
        raise
    except (GraphFerryError, *BAD_DATA) as error:
        raise Unproven(f"only fits some numbers of rows: {error}") from None


def _without_rows(step: Step) -> Sequence[Fact]:
    """The outputs of a node that sees the number of rows, but none of their data."""
    shapes = [y.shape for y in step.results]
    if not all(all(map(compatible, shapes, other)) for other in step.result_shapes()):
        if step.node.op not in GROWTH_RULES:
            raise Unproven(USES_SIZE)
        return _at_every_size(step, GROWTH_RULES[step.node.op](step))
    results = [
        run_node(
            step.node,
            [x.fact.contents[i] if isinstance(x.fact, Sized) else x.data for x in step.inputs],
        )
        for i in range(len(step.trial.sizes))
    ]
    return list(map(_sized, zip(*results, strict=True), step.results))


def _sized(contents: Sequence[Array], on_trial: Array) -> Sized | None:
    if any(other.shape != on_trial.shape for other in contents):
        raise Unproven(USES_SIZE)
    return None if all(np.array_equal(other, on_trial) for other in contents) else Sized(contents)


def _at_every_size(step: Step, fact: Fact) -> Sequence[Fact]:
    """`fact` for each output, if their shapes grow with the batch as it says."""
    for size, shapes in zip(step.trial.sizes, step.result_shapes(), strict=True):
        for y, shape in zip(step.results, shapes, strict=True):
            if not compatible(shape, step.shape_at(Traced(y, fact), size)):
                raise Unproven(
                    f"does not follow the batch: it gives shape {format_shape(y.shape)} for "
                    f"{step.trial.rows} rows, but {format_shape(shape)} for {size:,}"
                )
    return [fact] * len(step.results)
