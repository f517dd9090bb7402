"""Checking a model against its own framework, or against another file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.importer.request import InputSpec, Request
from graphferry.parity.cases.folders import check_case_destination
from graphferry.parity.cases.reproducer import save_reproducer
from graphferry.parity.comparison.matching import Side, match_tensors
from graphferry.parity.comparison.node_by_node import compare_nodes
from graphferry.parity.comparison.tensors import check_tolerance
from graphferry.parity.pairing import Counterpart, in_layout
from graphferry.parity.references.runners import (
    FeedSets,
    Imported,
    ReferenceFailed,
    Results,
    Runner,
    has_framework,
    reference_for,
    run_on_core,
    second_opinion_for,
)
from graphferry.parity.references.tracing import Trace
from graphferry.parity.reports.report import Comparison, Report
from graphferry.parity.trials import ADVICE, Trial, summarized


def verify(
    source: Any,
    feeds: Mapping[str, Any] | None = None,
    against: Any = None,
    *,
    inputs: Sequence[str] | Mapping[str, InputSpec] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    overrides: Mapping[str, Callable[..., Any]] | None = None,
    fixed: Mapping[str, Any] | None = None,
    tags: Sequence[str] | None = None,
    seed: int = 0,
    nodes: bool = True,
    tolerance: float | None = None,
    reproducer: Path | None = None,
) -> Report:
    """Compare graphferry's tensors for `source` with those of the source's own framework.

    With `against`, that model is compared with `source` instead. Without `feeds`, inputs are
    generated from `seed`. `nodes=False` compares the outputs alone. `tolerance` replaces those
    of all float dtypes. The first node at fault is saved in the case folder `reproducer`. The other
    keywords are those of `load`.
    """
    request = Request.of(inputs, outputs, signature, overrides, fixed, tags)
    return verify_imported(
        Imported.open(source, request),
        feeds,
        against,
        seed,
        nodes=nodes,
        tolerance=tolerance,
        reproducer=reproducer,
    )


def verify_imported(
    model: Imported,
    feeds: Mapping[str, Any] | None,
    against: Any = None,
    seed: int = 0,
    *,
    nodes: bool = True,
    tolerance: float | None = None,
    reproducer: Path | None = None,
) -> Report:
    if not model.program.outputs:
        raise GraphFerryError("there are no outputs to compare")
    check_tolerance(tolerance)
    if reproducer is not None:
        if not nodes:
            raise GraphFerryError("a reproducer needs the node-by-node check, not outputs alone")
        if not has_framework(model):
            raise GraphFerryError("a reproducer is cut from a TensorFlow or ONNX model")
        check_case_destination(reproducer := Path(reproducer))
    other = None if against is None else Counterpart.of(against, model)
    if other is None:
        run = reference_for(model)
    else:
        model, run = other.original, _runner_for(model)
    trials = Trial.several(model, feeds, seed)
    check = _Check(model, run, other, trials, tolerance, reproducer)
    trace = _trace_of(model) if nodes else None
    try:
        return check.report(trace)
    except ReferenceFailed as error:
        fallbacks: list[tuple[_Check, Trace | None, str]] = []
        if nodes:
            fallbacks.append((check, None, "only the outputs were compared"))
        if model.source.framework == "onnx":
            second = replace(check, run_reference=second_opinion_for(model))
            fallbacks.append((second, trace, "onnx.reference was used"))
        for fallback, fallback_trace, remark in fallbacks:
            with suppress(ReferenceFailed):
                report = fallback.report(fallback_trace)
                warning = f"{remark}, since {str(error).removesuffix(ADVICE)}"
                return replace(report, warnings=[*report.warnings, warning])
        raise


def _runner_for(model: Imported) -> Runner:
    return reference_for(model) if has_framework(model) else run_on_core


@dataclass(frozen=True)
class _Check:
    """One verification: of our import of `model` or, if there is one, of `other`."""

    model: Imported
    run_reference: Runner
    other: Counterpart | None
    trials: Sequence[Trial]
    tolerance: float | None
    reproducer: Path | None

    def report(self, trace: Trace | None) -> Report:
        """That of the first set of inputs that shows a difference, or else of all of them."""
        sets = [trial.feeds for trial in self.trials]
        other_trace = _trace_of(self.other.model) if trace and self.other else None
        references = self.run_reference.each(self.model, sets, trace)
        subjects = self._subjects(sets, other_trace)
        reports, outputs, refusals = [], [], []
        for trial in self.trials:
            expected, actual = next(references), next(subjects)
            if isinstance(expected, GraphFerryError):
                refusals.append(expected)
                continue
            report = self._compare(trial, expected, actual, trace, other_trace)
            report = replace(report, feeds=trial.feeds)
            if not report.ok:
                return self._failed(report, trial, expected, trace)
            reports.append(report)
            outputs.append(expected.outputs)
            del expected, actual  # or two sets of tensors are held at once
        if not reports:
            raise self.trials[0].refusal(refusals[0]) from refusals[0]
        return summarized(reports, outputs, refusals)

    def _subjects(self, sets: FeedSets, trace: Trace | None) -> Iterator[Results | GraphFerryError]:
        if self.other is None:
            return run_on_core.each(self.model, sets, None)
        other = self.other.model
        return _runner_for(other).each(other, [self.other.feeds(feeds) for feeds in sets], trace)

    def _compare(
        self,
        trial: Trial,
        expected: Results,
        actual: Results | GraphFerryError,
        trace: Trace | None,
        other_trace: Trace | None,
    ) -> Report:
        tensors: Sequence[Comparison] = ()
        if trace and self.other is None:
            tensors = compare_nodes(trace, trial.feeds, expected.tensors, self.tolerance)
        if isinstance(actual, GraphFerryError):
            if all(tensor.ok for tensor in tensors):
                raise actual
            warning = f"the model gives no outputs: {actual}"
            subject = self.model.label
            return Report(subject, expected.description, trial.description, {}, tensors, [warning])
        if self.other is None:
            return replace(trial.report(expected, actual, self.tolerance), tensors=tensors)
        warnings, outputs = list(self.other.remarks), []
        rows = zip(self.model.program.outputs, actual.outputs, expected.outputs, strict=True)
        for name, theirs, ours in rows:
            outputs.append(in_layout(theirs, getattr(ours, "shape", None)))
            if outputs[-1] is not theirs:
                warnings.append(f"the other model's {name!r} has its channels on another axis")
        report = trial.report(expected, actual._replace(outputs=outputs), self.tolerance)
        if trace and other_trace:
            sides = (
                Side(trace, expected.tensors, trial.feeds, self.tolerance),
                Side(other_trace, actual.tensors, self.other.feeds(trial.feeds), self.tolerance),
            )
            tensors = match_tensors(*sides, report.outputs.values())
        return replace(report, tensors=tensors, warnings=warnings)

    def _failed(
        self, report: Report, trial: Trial, expected: Results, trace: Trace | None
    ) -> Report:
        faulty = next((tensor for tensor in report.tensors if not tensor.ok), None)
        remarks = []
        if trace and faulty and self.reproducer:
            name, tensors = faulty.name, expected.tensors
            save_reproducer(self.reproducer, self.model, trace, name, trial.feeds, tensors)
        elif self.reproducer:
            remarks.append("no single node is at fault, so no reproducer was saved")
        if trace and not faulty and self.other is None:
            drifting = next((t for t in report.tensors if t.note), None)
            where = f", first at {drifting.node} ({drifting.op_type})" if drifting else ""
            remarks.append(f"each node is right on its own, but their errors add up{where}")
        return replace(report, warnings=[*report.warnings, *remarks])


def _trace_of(model: Imported) -> Trace:
    if has_framework(model):
        return Trace.of(model.source, model.request)
    return Trace.of_program(model.program)
