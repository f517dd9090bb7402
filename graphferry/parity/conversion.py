"""Writing a model, and keeping the file only if it gives the source's answers."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.exporter.options import Options, Written
from graphferry.exporter.replacing import staged_model
from graphferry.exporter.saving import channels_first_inputs, check_destination, save
from graphferry.graph import Program
from graphferry.graph.dtypes import as_text
from graphferry.graph.feeds import spelling
from graphferry.importer.request import Request
from graphferry.parity.references.runners import (
    FeedSets,
    Imported,
    NoReference,
    ReferenceFailed,
    Results,
    Runner,
    reference_for,
    run_on_core,
    second_opinion_for,
)
from graphferry.parity.reports.report import Report
from graphferry.parity.trials import Trial, summarized


class Verdict(enum.StrEnum):
    VERIFIED = "verified"
    EXPORT_CHECKED = "export checked, import not verified"
    NOT_VERIFIED = "not verified"
    DIFFERS = "results differ"


@dataclass(frozen=True)
class Conversion:
    verdict: Verdict
    reason: str | None = None
    """Why the check fell short, and what would help."""
    report: Report | None = None
    written: bool = True
    notes: Sequence[str] = ()


class _Rejected(Exception):
    """Leaves the staging block without publishing the file."""


def convert_unchecked(program: Program, destination: Path, options: Options) -> Conversion:
    notes = save(program, destination, options).notes
    return Conversion(Verdict.NOT_VERIFIED, "the check was turned off", notes=notes)


def convert(
    model: Imported,
    destination: Path,
    options: Options,
    feeds: Mapping[str, Any] | None = None,
    *,
    strict: bool = False,
) -> Conversion:
    """Write `model`, unless the file differs from it or, if `strict`, is not fully verified."""
    check_destination(destination, options)
    try:
        with staged_model(destination) as temporary:
            written = save(model.program, temporary, options)
            outputs = [written.renamed_outputs.get(n, n) for n in model.program.outputs]
            copy = Imported.open(temporary, Request(outputs), str(destination))
            moved = channels_first_inputs(model.program, options.channels_first)
            outcome = _Check(model, copy, written, moved).outcome(feeds)
            outcome = replace(outcome, notes=written.notes)
            is_lacking = strict and outcome.verdict is not Verdict.VERIFIED
            if outcome.verdict is Verdict.DIFFERS or is_lacking:
                raise _Rejected
    except _Rejected:
        return replace(outcome, written=False)
    return outcome


@dataclass(frozen=True)
class _Check:
    """The comparison of a model with the `copy` that was written of it."""

    model: Imported
    copy: Imported
    written: Written
    channels_first: Sequence[str]

    def outcome(self, feeds: Mapping[str, Any] | None) -> Conversion:
        try:
            trials = Trial.several(self.model, feeds, seed=0)
        except GraphFerryError as error:
            if feeds is not None:
                raise
            return Conversion(Verdict.NOT_VERIFIED, str(error))
        try:
            run = reference_for(self.model)
        except NoReference as error:
            return self._against(run_on_core, trials, Verdict.EXPORT_CHECKED, str(error))
        found = self._against(run, trials, Verdict.VERIFIED)
        if found.verdict is not Verdict.NOT_VERIFIED:
            return found
        # The core cannot vouch for the import, but it can still catch a faulty export.
        second = self._against(run_on_core, trials, Verdict.NOT_VERIFIED, found.reason)
        return second if second.report is not None else found

    def _against(
        self, run: Runner, trials: Sequence[Trial], success: Verdict, reason: str | None = None
    ) -> Conversion:
        """That of the first set of inputs that shows a difference, or else of all of them."""
        references = run.each(self.model, [trial.feeds for trial in trials], None)
        usable, refusals = [], []
        for trial, expected in zip(trials, references, strict=True):
            if isinstance(expected, GraphFerryError):
                refusals.append(expected)
            else:
                usable.append((trial, expected))
        if not usable:
            return Conversion(Verdict.NOT_VERIFIED, str(trials[0].refusal(refusals[0])))
        sets = [self._feeds(trial) for trial, _ in usable]
        subjects = _runner_for(self.copy, sets).each(self.copy, sets, None)
        reports = []
        for (trial, expected), actual in zip(usable, subjects, strict=True):
            if isinstance(actual, GraphFerryError):
                # The source ran on these inputs, so the fault is the file's.
                cause = f"the written file fails on {trial.description}: {actual}"
                return Conversion(Verdict.DIFFERS, cause)
            reports.append(report := self._compared(trial, expected, actual))
            if not report.ok:
                return Conversion(Verdict.DIFFERS, report=report)
        outputs = [expected.outputs for _, expected in usable]
        return Conversion(success, reason, summarized(reports, outputs, refusals))

    def _feeds(self, trial: Trial) -> dict[str, Any]:
        """Those of `trial`, as the copy takes them."""
        feeds = {
            self.written.renamed_inputs.get(name, name): (
                np.moveaxis(x, -1, 1) if name in self.channels_first else x
            )
            for name, x in trial.feeds.items()
        }
        return {name: x for name, x in feeds.items() if spelling(name, self.copy.program.inputs)}

    def _compared(self, trial: Trial, expected: Results, actual: Results) -> Report:
        if (report := trial.report(expected, actual)).ok:
            return report
        references = [expected, *_second_opinion(self.model, trial.feeds)]
        subjects = [actual, *_second_opinion(self.copy, self._feeds(trial))]
        for pair in list(product(references, subjects))[1:]:
            if (other := trial.report(*pair)).ok:
                differing = ", ".join(repr(n) for n, y in report.outputs.items() if not y.ok)
                warning = f"onnxruntime gives other results for {differing}; onnx.reference agrees"
                return replace(other, warnings=[warning])
        return report


def _runner_for(copy: Imported, sets: FeedSets) -> Runner:
    """The core stands in where onnxruntime could not be handed the data."""
    if copy.source.framework == "onnx":
        from graphferry.exporter.onnx.interface import is_passable

        graph = copy.program.graph
        has_dtypes = all(is_passable(x.type) for x in (*graph.inputs, *graph.outputs))
        if not (has_dtypes and all(_is_text(x) for feeds in sets for x in feeds.values())):
            return run_on_core
    try:
        return reference_for(copy)
    except NoReference:
        return run_on_core


def _is_text(data: Any) -> bool:
    """Whether its strings, if it has any, are UTF-8."""
    try:
        as_text(data)
    except UnicodeDecodeError:
        return False
    return True


def _second_opinion(model: Imported, feeds: Mapping[str, Any]) -> list[Results]:
    """onnx.reference's results, if it has any."""
    try:
        return [second_opinion_for(model)(model, feeds)]
    except (NoReference, ReferenceFailed):
        return []
