"""Comparing outputs on one set of inputs, and summing up several sets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from graphferry.api.model import Model
from graphferry.errors import GraphFerryError, counted
from graphferry.graph.types import type_of
from graphferry.parity.comparison.rounding import rounding_noise
from graphferry.parity.comparison.tensors import compare, is_flat, is_rounding, leeways
from graphferry.parity.inputs import generate_feed_sets, generate_feeds
from graphferry.parity.references.runners import (
    Imported,
    ReferenceFailed,
    Results,
    Runner,
)
from graphferry.parity.reports.report import Comparison, Report

ADVICE = "\nThe inputs were generated; give real ones with --input, or sizes with --shape."
_NOISE = "is nothing but rounding noise"


@dataclass(frozen=True)
class Trial:
    """A model, and the inputs on which it is to be compared."""

    model: Imported
    feeds: Mapping[str, Any]
    origin: str
    advice: str
    """What may help if the reference rejects the inputs."""

    @classmethod
    def of(cls, model: Imported, feeds: Mapping[str, Any] | None, seed: int = 0) -> Trial:
        if feeds is not None:
            return cls(model, model.conformed(feeds), "the given inputs", "")
        return cls._generated(model, generate_feeds(model.program, seed), seed)

    @classmethod
    def several(cls, model: Imported, feeds: Mapping[str, Any] | None, seed: int) -> list[Trial]:
        if feeds is not None:
            return [cls.of(model, feeds)]
        return [
            cls._generated(model, s.feeds, seed) for s in generate_feed_sets(model.program, seed)
        ]

    @classmethod
    def _generated(cls, model: Imported, feeds: Mapping[str, Any], seed: int) -> Trial:
        return cls(model, feeds, f"generated inputs (seed {seed})", ADVICE)

    def expected(self, run: Runner) -> Results:
        try:
            return run(self.model, self.feeds)
        except GraphFerryError as error:
            raise self.refusal(error) from error

    def refusal(self, error: GraphFerryError) -> ReferenceFailed:
        failed_to_load = type(error) is ReferenceFailed
        return ReferenceFailed(f"{error}{'' if failed_to_load else self.advice}")

    def report(self, expected: Results, actual: Results, tolerance: float | None = None) -> Report:
        """The comparison of the outputs."""
        program = self.model.program
        leeway = leeways(program.graph, tolerance)

        @cache
        def noises() -> list[Any]:
            args = [*Model(program).arguments(self.feeds), *program.state.values()]
            return rounding_noise(program.graph, args)

        def compared(position: int, name: str) -> Comparison:
            value = program.graph.outputs[position]
            node, op_type = value.node.source if value.node else ("", "")
            ours, theirs = actual.outputs[position], expected.outputs[position]
            found = compare(name, node or name, ours, theirs, leeway[value])
            found = replace(found, op_type=op_type)
            if found.ok or not is_rounding(
                found, ours, theirs, lambda: noises()[position], wholly=True
            ):
                return found
            return replace(found, problem=None, note=f"what differs {_NOISE}")

        outputs = {name: compared(position, name) for position, name in enumerate(program.outputs)}
        return Report(actual.description, expected.description, self.description, outputs)

    @property
    def description(self) -> str:
        fed = ", ".join(
            name if isinstance(data, list | None) else f"{name} {type_of(data)}"
            for name, data in self.feeds.items()
        )
        return f"{self.origin}: {fed}" if fed else "no inputs"


def summarized(
    reports: Sequence[Report],
    outputs: Sequence[Sequence[Any]],
    refusals: Sequence[GraphFerryError],
) -> Report:
    """Passing `reports` as one, with a warning for whatever makes it prove less.

    `outputs` are the reference's for each report, and `refusals` its errors on the other trials.
    """
    report = _merged(reports)
    warnings = list(dict.fromkeys(warning for each in reports for warning in each.warnings))
    warnings += _weaknesses(report, outputs)
    if refusals:
        warnings.append(f"{counted(len(refusals), 'set')} of inputs left out: {refusals[0]}")
    return replace(report, warnings=warnings)


def _merged(reports: Sequence[Report]) -> Report:
    """Each tensor is shown where its error was largest."""
    first = reports[0]
    if len(reports) == 1:
        return first

    def worst(rows: Sequence[Comparison]) -> dict[str, Comparison]:
        found: dict[str, Comparison] = {}
        for row in rows:
            found[row.name] = max(found.get(row.name, row), row, key=lambda c: c.error or 0)
        return found

    return replace(
        first,
        inputs=f"{first.inputs}; and {counted(len(reports) - 1, 'more set')}",
        outputs=worst([output for report in reports for output in report.outputs.values()]),
        tensors=list(worst([tensor for report in reports for tensor in report.tensors]).values()),
    )


def _weaknesses(report: Report, outputs: Sequence[Sequence[Any]]) -> Iterator[str]:
    """A warning for each output that a wrong model could have matched as well."""
    for found, *results in zip(report.outputs.values(), *outputs, strict=True):
        if found.is_random or not all(isinstance(y, np.ndarray) for y in results):
            continue
        tolerance = found.tolerance or 0.0
        values = np.concatenate([y.ravel() for y in results])
        if found.note:
            why = _NOISE
        elif not values.size:
            why = "is empty"
        elif is_flat(values, tolerance) and (values.size > 1 or not values.all()):
            why = "is flat: its values are all alike"
        else:
            continue
        yield f"the output {found.name!r} {why}, so its match proves little"
