"""The things that can run a model for a comparison: the core, and its format's references."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphferry.api.model import Model
from graphferry.errors import GraphFerryError, InternalError
from graphferry.formats.registry import Reference, Run
from graphferry.graph import Node, Program
from graphferry.graph.feeds import spelling
from graphferry.graph.interpreter import Runner as Interpreter
from graphferry.graph.interpreter import run_node
from graphferry.graph.randomness import seeded
from graphferry.importer.detection import open_source
from graphferry.importer.extraction import Part, whole_model
from graphferry.importer.request import Request
from graphferry.importer.source import SourceModel
from graphferry.parity.references.processes import Outcome, ReferenceFailed, in_worker
from graphferry.parity.references.spilling import PagedTensors, Spill
from graphferry.parity.references.tracing import Trace
from graphferry.parity.references.worker import run_steps

_STEPS = 3


class NoReference(GraphFerryError):
    """The model's own framework is not installed, or it has none."""


@dataclass(frozen=True)
class Imported:
    """A model that the importer has accepted. No framework is handed any other."""

    label: str
    source: SourceModel
    request: Request
    program: Program
    steps: int = 1
    """How often it is run on each set of inputs, so that its state shows."""
    carried: Mapping[str, str] = field(default_factory=dict)
    """Outputs that are fed to the next step, with the inputs that take them."""

    @classmethod
    def open(cls, source: Any, request: Request, label: str | None = None) -> Imported:
        if label is None:
            label = str(source) if isinstance(source, str | os.PathLike) else "the model"
        opened = open_source(source)
        program = opened.translate(request := opened.explicit(request))
        return cls(label, opened, request, program, _STEPS if program.state else 1)

    @property
    def references(self) -> Sequence[Reference]:
        """Its own framework, if it has one, and then any second opinion."""
        return self.source.format.references

    def part(self, trace: Trace | None) -> Part:
        tensors, calls = (trace.tensors, trace.calls) if trace else ({}, ())
        return Part(self.source, self.request, self.program, tensors, calls)

    def trace(self) -> Trace:
        if self.references:
            return Trace.of(self.source, self.request)
        return Trace.of_program(self.program)

    def conformed(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds under the model's own names and dtypes. Defaults are left to each runner."""
        arguments = zip(self.program.inputs, Model(self.program).arguments(feeds), strict=True)
        return {name: data for name, data in arguments if spelling(name, feeds)}


class Results(NamedTuple):
    outputs: list[Any]
    """In the order of the program's outputs."""
    description: str
    """The model, and what ran it."""
    tensors: Mapping[str, Any] = {}
    """Those of the trace, if one was given."""
    later: Sequence[list[Any]] = ()
    """The outputs of each step after the first."""


FeedSets = Sequence[Mapping[str, Any]]
Outcomes = Iterator[Results | GraphFerryError]
"""For each set of feeds, its results or why there are none. They can be large, so come one by one."""


@dataclass(frozen=True)
class Runner:
    """Something that runs models."""

    each: Callable[[Imported, FeedSets, Trace | None], Outcomes]
    """Runs several sets of feeds, each from the model's starting state."""

    def __call__(self, model: Imported, feeds: Mapping[str, Any]) -> Results:
        (outcome,) = self.each(model, [feeds], None)
        if isinstance(outcome, GraphFerryError):
            raise outcome
        return outcome


@Runner
def run_on_core(model: Imported, feed_sets: FeedSets, trace: Trace | None) -> Outcomes:
    outcomes = _run_on_core(model, feed_sets, trace)
    # Outputs alone are computed all at once, so that the plan's weights are soon freed.
    yield from outcomes if trace else list(outcomes)


def _run_on_core(model: Imported, feed_sets: FeedSets, trace: Trace | None) -> Outcomes:
    run = _planned(model.program) if trace is None else _interpreted(trace)
    count, carried = len(model.program.outputs), _carried(model)
    for feeds in feed_sets:
        try:
            results = run_steps(run, dict(feeds), model.steps, count, carried)
        except InternalError:
            raise
        except GraphFerryError as error:
            yield error
        else:
            yield _results(model, trace, results, "on graphferry's NumPy core")


def _planned(program: Program) -> Run:
    runnable = Model(program)

    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        if is_first:
            runnable.reset()
        return list(runnable.run(feeds, seed=0).values())

    return run


def _interpreted(trace: Trace) -> Run:
    """Gives the tensors after the outputs. A plan would hold them all in memory."""
    program, graph = trace.program, trace.program.graph
    count, values = len(program.outputs), [tensor.value for tensor in trace.tensors.values()]
    graph = replace(graph, outputs=(*graph.outputs[:count], *values, *graph.outputs[count:]))
    named, state = set(values), list[Any]()

    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        def spilling(node: Node, inputs: Sequence[Any]) -> list[Any]:
            results = zip(node.outputs, run_node(node, inputs), strict=True)
            return [spill(y) if value in named else y for value, y in results]

        if is_first:
            state[:] = program.state.values()
        with Spill() as spill, seeded(0), np.errstate(all="ignore"):
            results = list(Interpreter(graph, spilling)(*Model(program).arguments(feeds), *state))
        state[:] = results[count + len(values) :]
        return results[: count + len(values)]

    return run


def _carried(model: Imported) -> list[tuple[int, str]]:
    """The position of each output that is fed to the next step, and the input that takes it."""
    outputs, inputs = model.program.outputs, model.program.inputs
    pairs = ((spelling(y, outputs), spelling(x, inputs)) for y, x in model.carried.items())
    return [(outputs.index(y), x) for y, x in pairs if y and x]


def _results(model: Imported, trace: Trace | None, results: list[Any], where: str) -> Results:
    count, names = len(model.program.outputs), list(trace.tensors if trace else ())
    end = count + len(names)
    later = [results[start : start + count] for start in range(end, len(results), count or 1)]
    tensors = PagedTensors(dict(zip(names, results[count:end], strict=True)))
    return Results(results[:count], f"{model.label} {where}", tensors, later)


def _run_in(
    reference: Reference, model: Imported, feed_sets: FeedSets, trace: Trace | None
) -> Outcomes:
    part = model.part(trace)
    extract = (model.source.format.extract or whole_model)(part)

    def its_name(name: str) -> str:
        return extract.inputs.get(spelling(name, extract.inputs) or name, name)

    sets = [{**extract.fixed, **{its_name(n): x for n, x in feeds.items()}} for feeds in feed_sets]
    outputs, count = [*extract.outputs, *part.tensors], len(extract.outputs)
    plan = {
        **extract.plan,
        "outputs": outputs,
        "count": count,
        "steps": model.steps,
        "carried": [(position, its_name(name)) for position, name in _carried(model)],
        "absent": [name for feeds in sets for name, data in feeds.items() if data is None],
        # An optimiser may rewrite the very nodes that are to be looked at.
        "optimise": trace is None,
    }
    length = len(outputs) + (model.steps - 1) * count

    def named(outcome: Outcome) -> Results | GraphFerryError:
        return _results(model, trace, *outcome) if isinstance(outcome, tuple) else outcome

    return map(named, in_worker(reference, extract.write, plan, sets, length))


def reference_for(model: Imported) -> Runner:
    """What runs `model` in its own framework."""
    if not model.references:
        raise NoReference(
            f"there is no reference framework to check {model.label} in; "
            "use `graphferry verify ORIGINAL --against CONVERTED`"
        )
    reference = model.references[0]
    if reference.extra and importlib.util.find_spec(reference.module or reference.extra) is None:
        raise NoReference(
            f"{reference.extra} is not installed; to check against it, install the extra: "
            f"pip install 'graphferry[{reference.extra}]'"
        )
    return Runner(partial(_run_in, reference))


def second_opinion_for(model: Imported) -> Runner:
    if not model.references[1:]:
        raise NoReference(f"{model.label} has only one reference")
    return Runner(partial(_run_in, model.references[1]))


def second_opinion(model: Imported, feeds: Mapping[str, Any]) -> list[Results]:
    """The results of the second reference, if there is one and it has any."""
    try:
        return [second_opinion_for(model)(model, feeds)]
    except (NoReference, ReferenceFailed):
        return []
