"""The things that can run a model for a comparison. A new reference is a row in `_REFERENCES`."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from graphferry.api.model import Model
from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Program
from graphferry.graph.feeds import spelling
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request, SourceModel
from graphferry.importer.tensorflow.extraction import SessionJob
from graphferry.importer.tensorflow.inlining import inline_calls
from graphferry.parity.references.processes import ReferenceFailed, in_subprocess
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
        program = opened.translate(request)
        return cls(label, opened, request, program, _STEPS if program.state else 1)

    def trace(self) -> Trace:
        if has_framework(self):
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
    program, tensors = (trace.program, trace.tensors) if trace else (model.program, {})
    count, graph = len(program.outputs), program.graph
    outputs = (*graph.outputs[:count], *(t.value for t in tensors.values()), *graph.outputs[count:])
    if trace:
        names = tuple(map(str, range(count + len(tensors))))
        program = replace(program, graph=replace(graph, outputs=outputs), outputs=names)
    runnable = Model(program)
    carried = _carried(model)

    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        if is_first:
            runnable.reset()
        return list(runnable.run(feeds, seed=0).values())

    for feeds in feed_sets:
        try:
            results = run_steps(run, dict(feeds), model.steps, count, carried)
        except InternalError:
            raise
        except GraphFerryError as error:
            yield error
        else:
            yield _results(model, trace, results, "on graphferry's NumPy core")


def _carried(model: Imported) -> list[tuple[int, str]]:
    """The position of each output that is fed to the next step, and the input that takes it."""
    outputs, inputs = model.program.outputs, model.program.inputs
    pairs = ((spelling(y, outputs), spelling(x, inputs)) for y, x in model.carried.items())
    return [(outputs.index(y), x) for y, x in pairs if y and x]


def _results(model: Imported, trace: Trace | None, results: list[Any], where: str) -> Results:
    count, names = len(model.program.outputs), list(trace.tensors if trace else ())
    end = count + len(names)
    later = [results[start : start + count] for start in range(end, len(results), count or 1)]
    tensors = dict(zip(names, results[count:end], strict=True))
    return Results(results[:count], f"{model.label} {where}", tensors, later)


class _TensorFlowSource(Protocol):
    def session_job(self, request: Request) -> SessionJob: ...


def session_job(model: Imported, trace: Trace | None) -> SessionJob:
    """What TensorFlow is given: with `trace`, a graph in which its tensors can be fetched."""
    request = replace(model.request, outputs=list(model.program.outputs))
    job = cast(_TensorFlowSource, model.source).session_job(request)
    if trace:
        inline_calls(job.graph_def, trace.calls)
    return job


@Runner
def run_in_tensorflow(model: Imported, feed_sets: FeedSets, trace: Trace | None) -> Outcomes:
    job = session_job(model, trace)

    def tensor(name: str) -> str:
        return job.inputs.get(spelling(name, job.inputs) or name, name)

    plan = {
        "folder": job.folder and str(job.folder.resolve()),
        "setups": [
            [[step.node for step in setup.steps], {str(e): path for e, path in setup.feeds.items()}]
            for setup in job.setups
        ],
        "outputs": [*job.outputs, *(trace.tensors if trace else ())],
        "has_state": bool(model.program.state),
        "carried": [(position, tensor(name)) for position, name in _carried(model)],
    }

    def write(folder: Path) -> None:
        (folder / "graph.pb").write_bytes(job.graph_def.SerializeToString())

    sets = [{**job.fixed, **{tensor(n): x for n, x in feeds.items()}} for feeds in feed_sets]
    return _in_worker(model, trace, "TensorFlow", "tensorflow_worker", write, plan, sets)


class _OnnxSource(Protocol):
    def extract(self, request: Request, program: Program) -> tuple[Any, dict[str, Any]]: ...


def _run_onnx(engine: str, model: Imported, feed_sets: FeedSets, trace: Trace | None) -> Outcomes:
    """`engine` is onnxruntime, or onnx.reference for a second opinion."""
    from graphferry.formats.onnx.writing import write_model

    proto, fixed = cast(_OnnxSource, model.source).extract(model.request, model.program)
    outputs = [*model.program.outputs, *(trace.tensors if trace else ())]
    for name in list(dict.fromkeys(outputs))[len(model.program.outputs) :]:
        proto.graph.output.add(name=name)
    absent = [name for feeds in feed_sets for name, data in feeds.items() if data is None]
    plan = {"engine": engine, "outputs": outputs, "absent": absent, "carried": _carried(model)}

    def write(folder: Path) -> None:
        write_model(proto, folder / "model.onnx")

    sets = [{**fixed, **feeds} for feeds in feed_sets]
    return _in_worker(model, trace, engine, "onnx_worker", write, plan, sets)


run_onnx = Runner(partial(_run_onnx, "onnxruntime"))


def _in_worker(
    model: Imported,
    trace: Trace | None,
    framework: str,
    worker: str,
    write_model: Callable[[Path], None],
    plan: Mapping[str, Any],
    feed_sets: FeedSets,
) -> Outcomes:
    count = len(model.program.outputs)
    # An optimiser may rewrite the very nodes that are to be looked at.
    plan = {**plan, "optimise": trace is None, "steps": model.steps, "count": count}
    length = len(plan["outputs"]) + (model.steps - 1) * count
    outcomes = in_subprocess(framework, worker, write_model, plan, feed_sets, length)

    def named(outcome: tuple[list[Any], str] | GraphFerryError) -> Results | GraphFerryError:
        return _results(model, trace, *outcome) if isinstance(outcome, tuple) else outcome

    return map(named, outcomes)


class _Reference(NamedTuple):
    extra: str
    """Both the package extra that installs it and the module that it imports as."""
    run: Runner


_REFERENCES = {
    "tensorflow": _Reference("tensorflow", run_in_tensorflow),
    "onnx": _Reference("onnxruntime", run_onnx),
}


def has_framework(model: Imported) -> bool:
    return model.source.framework.lower() in _REFERENCES


def reference_for(model: Imported) -> Runner:
    """What runs `model` in its own framework."""
    if not has_framework(model):
        raise NoReference(
            f"{model.label} has no framework of its own to be checked in; "
            "use `graphferry verify ORIGINAL --against CONVERTED`"
        )
    reference = _REFERENCES[model.source.framework.lower()]
    if importlib.util.find_spec(reference.extra) is None:
        raise NoReference(
            f"{reference.extra} is not installed; to check against it, install the extra: "
            f"pip install 'graphferry[{reference.extra}]'"
        )
    return reference.run


def second_opinion_for(model: Imported) -> Runner:
    """onnxruntime departs from the specification in places, so ONNX's own evaluator gets a say."""
    if model.source.framework != "onnx":
        raise NoReference(f"{model.label} has only one reference")
    return Runner(partial(_run_onnx, "onnx.reference"))


def second_opinion(model: Imported, feeds: Mapping[str, Any]) -> list[Results]:
    """The results of the second reference, if there is one and it has any."""
    try:
        return [second_opinion_for(model)(model, feeds)]
    except (NoReference, ReferenceFailed):
        return []
