"""The things that can run a model for a comparison. A new reference is a row in `_REFERENCES`."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from graphferry.api.array_files import read_npz, write_npz
from graphferry.api.model import Model
from graphferry.errors import GraphFerryError
from graphferry.graph import Program
from graphferry.graph.feeds import spelling
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request, SourceModel
from graphferry.importer.tensorflow.extraction import SessionJob
from graphferry.importer.tensorflow.inlining import inline_calls
from graphferry.parity.references.tracing import Trace
from graphferry.parity.references.worker import plain

TIMEOUT_SECONDS = 600.0
_QUIET_CPU = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "-1"}


class NoReference(GraphFerryError):
    """The model's own framework is not installed, or it has none."""


class ReferenceFailed(GraphFerryError):
    """The reference could not run the model."""


class RunFailed(ReferenceFailed):
    """It loaded the model, so the inputs may be to blame."""


@dataclass(frozen=True)
class Imported:
    """A model that the importer has accepted. No framework is handed any other."""

    label: str
    source: SourceModel
    request: Request
    program: Program

    @classmethod
    def open(cls, source: Any, request: Request, label: str | None = None) -> Imported:
        if label is None:
            label = str(source) if isinstance(source, str | os.PathLike) else "the model"
        opened = open_source(source)
        return cls(label, opened, request, opened.translate(request))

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
    for feeds in feed_sets:
        runnable.reset()
        try:
            results = list(runnable.run(feeds, seed=0).values())
        except GraphFerryError as error:
            yield error
        else:
            yield _results(model, trace, results, "on graphferry's NumPy core")


def _results(model: Imported, trace: Trace | None, results: list[Any], where: str) -> Results:
    count = len(model.program.outputs)
    tensors = dict(zip(trace.tensors if trace else (), results[count:], strict=True))
    return Results(results[:count], f"{model.label} {where}", tensors)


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
    plan = {
        "folder": job.folder and str(job.folder.resolve()),
        "setups": [
            [[step.node for step in setup.steps], {str(e): path for e, path in setup.feeds.items()}]
            for setup in job.setups
        ],
        "outputs": [*job.outputs, *(trace.tensors if trace else ())],
        "has_state": bool(model.program.state),
    }

    def tensors(feeds: Mapping[str, Any]) -> dict[str, Any]:
        fed = {job.inputs.get(spelling(n, job.inputs) or n, n): data for n, data in feeds.items()}
        return {**job.fixed, **fed}

    def write(folder: Path) -> None:
        (folder / "graph.pb").write_bytes(job.graph_def.SerializeToString())

    sets = [tensors(feeds) for feeds in feed_sets]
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
    plan = {"engine": engine, "outputs": outputs, "absent": absent}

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
    """A framework gets a process of its own: it is noisy, and can crash."""
    with tempfile.TemporaryDirectory(prefix="graphferry-") as name:
        folder = Path(name)
        write_model(folder)
        # An optimiser may rewrite the very nodes that are to be looked at.
        plan = {**plan, "sets": len(feed_sets), "optimise": trace is None}
        (folder / "plan.json").write_text(json.dumps(plan))
        for number, feeds in enumerate(feed_sets):
            write_npz(folder / f"feeds{number}.npz", feeds)
        try:
            _run_worker(framework, f"graphferry.parity.references.{worker}", folder)
        except ReferenceFailed as error:
            yield from [error] * len(feed_sets)
            return
        outcome = json.loads((folder / "outcome.json").read_text())
        where = f"in {framework} {outcome['version']}"
        for number, failure in enumerate(outcome["failures"]):
            if failure:
                yield RunFailed(f"{framework} could not run the model: {failure}")
            else:
                path = folder / f"results{number}.npz"
                yield _results(model, trace, _read(path, len(plan["outputs"])), where)


def _read(path: Path, count: int) -> list[Any]:
    results = read_npz(path)
    return [plain(results.get(str(position))) for position in range(count)]


def _run_worker(framework: str, module: str, folder: Path) -> None:
    try:
        process = subprocess.run(
            # -P: a file in the current folder must not be imported in place of the framework.
            [sys.executable, "-P", "-m", module, str(folder)],
            env={**os.environ, **_QUIET_CPU},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ReferenceFailed(f"{framework} gave no answer in {TIMEOUT_SECONDS:g} s") from None
    if process.returncode:
        last_words = "".join(process.stderr.strip().splitlines()[-1:]) or "no message"
        what = "could not run the model"
        if process.returncode < 0:
            what = f"crashed (signal {-process.returncode})"
        raise ReferenceFailed(f"{framework} {what}: {last_words}")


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
