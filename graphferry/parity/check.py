"""Running a source and a subject on several sets of inputs, and judging what they give.

The subject is graphferry's import of the source, or another file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError, InternalError, counted
from graphferry.graph.dtypes import is_inexact
from graphferry.limits import LimitExceeded
from graphferry.parity.cases.folders import write_case
from graphferry.parity.comparison.alignment import follow_conversion
from graphferry.parity.comparison.integer_kernels import is_quantized
from graphferry.parity.comparison.matching import Side
from graphferry.parity.comparison.node_by_node import DRIFTS, compare_nodes
from graphferry.parity.evidence import Evidence, chaotic_outputs, summarized
from graphferry.parity.pairing import Counterpart, in_layout
from graphferry.parity.references.processes import ReferenceFailed
from graphferry.parity.references.runners import (
    Imported,
    Outcomes,
    Results,
    Runner,
    run_on_core,
    second_opinion,
)
from graphferry.parity.references.tracing import Trace
from graphferry.parity.reports.report import Comparison, Report
from graphferry.parity.trials import PROGRESS, Trial


class SubjectFailed(GraphFerryError):
    """The other file cannot run inputs that its source can."""


@dataclass
class _Run:
    """One set of inputs that the source accepts, and what is known of it so far."""

    trial: Trial
    expected: Results
    actual: Results | GraphFerryError
    report: Report
    chaotic: frozenset[str] = frozenset()

    @property
    def differs(self) -> bool:
        return self.report.first_divergence is not None or not isinstance(self.actual, Results)

    @property
    def is_void(self) -> bool:
        """Runtimes differ in what they make of NaN, which is no fault if far-out inputs caused it."""
        results = chain(self.expected.outputs, self.expected.tensors.values())
        if not all(reference.defines_nan for reference in self.trial.model.references):
            results = chain(results, self.trial.feeds.values())
        return self.differs and self.trial.is_extreme and any(map(_has_nan, results))

    @property
    def is_in_doubt(self) -> bool:
        return any(row.doubt for row in self.report.outputs.values())


@dataclass
class Check:
    model: Imported
    run_reference: Runner
    trials: Sequence[Trial]
    other: Counterpart | None = None
    run_subject: Runner = run_on_core
    tolerance: float | None = None
    reproducer: Path | None = None
    is_own_export: bool = False
    """Whether graphferry wrote `other`. A second reference may then overrule the first."""
    _refusals: list[GraphFerryError] = field(default_factory=list, init=False)
    """The reference's, for the sets of inputs that it rejected."""

    def of_nodes(self) -> Report:
        """Compare every tensor. The report is that of the first set that differs, or of them all."""
        return self._concluded(self._with_nodes(self.trials, self._subjects(self.trials)))

    def of_outputs(self, *, settles: bool = False) -> Report:
        """Compare the outputs. With `settles`, a difference or a doubt goes to the nodes."""
        references = self.run_reference.each(self.model, [t.feeds for t in self.trials], None)
        runs = list(self._runs(self.trials, references, self._subjects(self.trials)))
        differing = [run for run in runs if run.differs and not run.is_void]
        unsettled = differing + [run for run in runs if run.is_in_doubt and not run.differs]
        if settles and unsettled:
            with suppress(ReferenceFailed):  # The outputs then have the last word.
                if failed := self._settle(unsettled):
                    return self._concluded([failed])
        return self._concluded(runs)

    def _settle(self, runs: Sequence[_Run]) -> _Run | None:
        """Compare the nodes of `runs`, up to the first that really differs, which is returned."""
        for new in self._with_nodes([run.trial for run in runs], (run.actual for run in runs)):
            run = next(run for run in runs if run.trial is new.trial)
            run.report, run.expected = _better(run.report, new.report), new.expected
            if run.differs and not run.is_void:
                return run
        return None

    def _subjects(self, trials: Sequence[Trial], trace: Trace | None = None) -> Outcomes:
        if self.other is None:
            return self.run_subject.each(self.model, [trial.feeds for trial in trials], trace)
        sets = [self.other.feeds(trial.feeds) for trial in trials]
        return self.run_subject.each(self.other.model, sets, trace)

    def _runs(
        self, trials: Sequence[Trial], references: Outcomes, subjects: Outcomes
    ) -> Iterator[_Run]:
        refusals = []
        for number, trial in enumerate(trials, 1):
            PROGRESS.info("running input set %d of %d", number, len(trials))
            expected, actual = next(references), next(subjects)
            if isinstance(expected, GraphFerryError):
                refusals.append(expected)
                continue
            what = "nodes" if expected.tensors else "outputs"
            PROGRESS.info("comparing the %s on input set %d of %d", what, number, len(trials))
            report = self._outputs(trial, expected, actual)
            yield _Run(trial, expected, actual, report, chaotic_outputs(report))
            del expected, actual  # or two sets of tensors are held at once
        if len(refusals) == len(trials):
            raise trials[0].refusal(refusals[0]) from refusals[0]
        self._refusals += refusals

    def _outputs(
        self, trial: Trial, expected: Results, actual: Results | GraphFerryError
    ) -> Report:
        if isinstance(actual, GraphFerryError):
            warning = f"the model gives no outputs: {actual}"
            subject = (self.other.model if self.other else self.model).label
            description = expected.description, trial.description
            return Report(subject, *description, {}, warnings=[warning], feeds=trial.feeds)
        report = self._compared(trial, expected, actual)
        if report.first_divergence is None or not (self.is_own_export and self.other):
            return report
        references = [expected, *second_opinion(self.model, trial.feeds)]
        subjects = [actual, *second_opinion(self.other.model, self.other.feeds(trial.feeds))]
        for pair in [(a, b) for a in references for b in subjects][1:]:
            second = self._compared(trial, *pair)
            if all(row.ok and not row.doubt for row in second.outputs.values()):
                differing = ", ".join(repr(n) for n, y in report.outputs.items() if not y.ok)
                overruled = self.other.model if pair[0] is expected else self.model
                usual, other, *_ = (reference.name for reference in overruled.references)
                warning = f"{usual} gives other results for {differing}; {other} agrees"
                return replace(second, warnings=[warning])
        return report

    def _compared(self, trial: Trial, expected: Results, actual: Results) -> Report:
        if self.other is None:
            return trial.report(expected, actual, self.tolerance)
        warnings = dict.fromkeys(self.other.remarks)

        def laid_out(results: Sequence[Any]) -> list[Any]:
            outputs = []
            rows = zip(self.model.program.outputs, results, expected.outputs, strict=False)
            for name, theirs, ours in rows:
                outputs.append(in_layout(theirs, getattr(ours, "shape", None)))
                if outputs[-1] is not theirs:
                    warnings[f"the other model's {name!r} has its channels on another axis"] = None
            return outputs

        first, *later = map(laid_out, map(self.other.restored, (actual.outputs, *actual.later)))
        report = trial.report(expected, actual._replace(outputs=first, later=later), self.tolerance)
        return replace(report, warnings=list(warnings))

    @cached_property
    def _trace(self) -> Trace:
        return self.model.trace()

    def _with_nodes(self, trials: Sequence[Trial], subjects: Outcomes) -> Iterator[_Run]:
        references = self.run_reference.each(self.model, [t.feeds for t in trials], self._trace)
        nodes = _OtherNodes(self, trials) if self.other else None
        for run in self._runs(trials, references, subjects):
            if nodes is None:
                run.report = self._own_nodes(run)
            else:
                run.report = nodes.compared(run)
                if run.differs and self.is_own_export:
                    # A fault of the import is located exactly, with no tensors to be matched.
                    tensors = self._own_nodes(run).tensors
                    if not all(tensor.ok for tensor in tensors):
                        run.report = replace(run.report, tensors=tensors)
            if not run.differs:
                run.expected = run.expected._replace(tensors={})
            elif not run.is_void:
                run.report = self._explained(run)
            yield run

    def _own_nodes(self, run: _Run) -> Report:
        tensors = compare_nodes(self._trace, run.trial.feeds, run.expected.tensors, self.tolerance)
        outputs = {name: replace(row, doubt=None) for name, row in run.report.outputs.items()}
        return replace(run.report, tensors=tensors, outputs=outputs)

    def _explained(self, run: _Run) -> Report:
        report, remarks = run.report, []
        faulty = next((tensor for tensor in report.tensors if not tensor.ok), None)
        if faulty and self.reproducer and faulty.name in run.expected.tensors:
            self._save_reproducer(self.reproducer, faulty.name, run)
        elif self.reproducer:
            remarks.append("no single node is at fault, so no reproducer was saved")
        if not faulty and self.other is None and report.outputs:
            drifting = next((t for t in report.tensors if (t.note or "").startswith(DRIFTS)), None)
            where = f", first at {drifting.node} ({drifting.op_type})" if drifting else ""
            remarks.append(f"each node is right on its own, but their errors add up{where}")
        return replace(report, warnings=[*report.warnings, *remarks])

    def _save_reproducer(self, folder: Path, name: str, run: _Run) -> None:
        """Write the node that computes `name`, with the reference's inputs and result for it."""
        isolate, tensors = self.model.source.format.isolate, run.expected.tensors
        assert isolate is not None
        known = {**self.model.request.fixed, **run.trial.feeds, **tensors}
        write_case(
            folder, *isolate(self.model.part(self._trace), name, known), {name: tensors[name]}
        )

    def _concluded(self, runs: Iterable[_Run]) -> Report:
        passed = []
        for run in runs:
            if run.is_void:
                continue
            if run.report.first_divergence is not None:
                return run.report
            if isinstance(error := run.actual, GraphFerryError):
                if self.other is None or isinstance(error, LimitExceeded):
                    raise error
                label = self.other.model.label
                raise SubjectFailed(f"{label} fails on {run.trial.description}: {error}") from error
            passed.append(Evidence(run.report, run.expected.outputs, run.chaotic))
        if not passed:
            raise self.trials[0].refusal(GraphFerryError("the model gives NaN on all the inputs"))
        has_draws = self.other is None and bool(passed[0].report.tensors)
        report = summarized(self.model.program, passed, has_draws)
        if self._refusals and passed[0].report.feeds is not self.trials[0].feeds:
            left_out = f"{counted(len(self._refusals), 'set')} of inputs left out"
            report = replace(
                report, warnings=[*report.warnings, f"{left_out}: {self._refusals[0]}"]
            )
        return report


class _OtherNodes:
    """Compares the tensors of another file with those of the source."""

    def __init__(self, check: Check, trials: Sequence[Trial]) -> None:
        assert check.other is not None
        self.check, self.other, self.trials = check, check.other, trials
        self.trace = self.other.model.trace()

    def compared(self, run: _Run) -> Report:
        report, check = run.report, self.check
        if not report.outputs:
            return report
        feeds = self.other.feeds(run.trial.feeds)
        trace, expected = self._followed(run)
        source = Side(trace, expected.tensors, run.trial.feeds, check.tolerance)
        try:
            tensors, rows = follow_conversion(
                source,
                expected.outputs,
                self.trace,
                feeds,
                list(report.outputs.values()),
                self.other.restored,
            )
        except InternalError:
            raise
        except GraphFerryError as error:
            return replace(report, warnings=[*report.warnings, f"no nodes compared, since {error}"])
        found = replace(report, tensors=tensors, outputs={row.name: row for row in rows})
        is_open = run.differs or run.is_in_doubt
        if not is_open or not all(row.ok for row in tensors) or check.run_subject is run_on_core:
            return found
        # So far the file was read as graphferry reads it. Its own runtime may disagree.
        if (remark := self._runtime_remark(run, feeds)) is None:
            return found
        return replace(found, outputs=report.outputs, warnings=[*found.warnings, remark])

    def _followed(self, run: _Run) -> tuple[Trace, Results]:
        """The source's tensors that the other file is to match.

        Those of integer kernels are too coarse to be matched by value. The core's stand in for
        them, once each of its nodes has been held to the reference's.
        """
        check, trace = self.check, self.check._trace
        is_coarse = trace.has_integer_kernels and is_quantized(trace.program.graph)
        if is_coarse and all(row.ok for row in check._own_nodes(run).tensors):
            (exact,) = run_on_core.each(check.model, [run.trial.feeds], trace)
            if isinstance(exact, Results):
                return replace(trace, has_integer_kernels=False), exact
        return trace, run.expected

    def _runtime_remark(self, run: _Run, feeds: Any) -> str | None:
        """What the file's own runtime does to spoil the result, if anything."""
        traced = next(outcome for trial, outcome in self._traced if trial is run.trial)
        if isinstance(traced, GraphFerryError):
            return f"its runtime did not give the tensors of {self.other.model.label}: {traced}"
        rows = compare_nodes(self.trace, feeds, traced.tensors, self.check.tolerance)
        if faulty := next((row for row in rows if not row.ok), None):
            node = f"{faulty.node} ({faulty.op_type})"
            return f"{traced.description} differs from graphferry at {node}: {faulty.problem}"
        if run.differs and self.check._compared(run.trial, run.expected, traced).ok:
            return f"{traced.description} is right only with the runtime's graph optimiser off"
        return None

    @cached_property
    def _traced(self) -> Iterator[tuple[Trial, Results | GraphFerryError]]:
        return zip(self.trials, self.check._subjects(self.trials, self.trace), strict=True)


def _better(first: Report, second: Report) -> Report:
    """`second`, of a closer look. Its reference ran unoptimised, which must not count against it."""
    if not all(row.ok for row in second.tensors):
        return second

    def better(name: str, row: Comparison) -> Comparison:
        was_plausible = name in first.outputs and first.outputs[name].ok
        return first.outputs[name] if was_plausible and not row.ok else row

    return replace(second, outputs={n: better(n, row) for n, row in second.outputs.items()})


def _has_nan(result: Any) -> bool:
    is_floats = isinstance(result, np.ndarray) and is_inexact(result.dtype)
    return is_floats and bool(np.isnan(result).any())
