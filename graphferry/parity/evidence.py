"""Summing up sets of inputs on which nothing differed: did they show anything?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphferry.errors import counted
from graphferry.graph import Program, TensorType, Value
from graphferry.graph.dtypes import Array, is_inexact
from graphferry.graph.types import static_size
from graphferry.parity.comparison.distances import is_flat
from graphferry.parity.comparison.matching import varying_values
from graphferry.parity.comparison.tensors import thresholds
from graphferry.parity.reports.report import Comparison, Doubt, Report

_FEW = 8
_NOISE = 0.1
"""A relative error so large that the values are mostly rounding."""


class Evidence(NamedTuple):
    """What one set of inputs gave."""

    report: Report
    outputs: Sequence[Any]
    """The reference's."""
    chaotic: frozenset[str]
    """The outputs that rounding changed altogether, whatever the nodes then showed."""


def summarized(program: Program, sets: Sequence[Evidence], has_draws: bool) -> Report:
    """One report, which is verified only if every output was put to a test.

    `has_draws` tells that the nodes behind random ops were checked with the reference's draws.
    """
    report = _merged([each.report for each in sets])
    varying = varying_values(program.graph)
    outputs = [
        _Output.of(name, position, sets)
        for position, (name, value) in enumerate(program.output_values.items())
        # What no input can change has been compared in full, whatever it holds.
        if (value in varying or report.outputs[name].is_random) and not _is_always_empty(value)
    ]
    # Inputs can turn the draws off, but a match of flat values may be chance.
    drawn = [y.name for y in outputs if len(y.sets) < len(sets) and not y.is_distinctive]
    tested = [output for output in outputs if output.name not in drawn]
    gaps = [f"the output {y.name!r} {gap}" for y in tested if (gap := y.gap())]
    if drawn and not tested and not has_draws:
        gaps.append("the outputs depend on random draws, so only their types were compared")
    warnings = [*report.warnings, *(() if gaps else _weak_outputs(tested))]
    return replace(report, unproven=gaps[0] if gaps else None, warnings=warnings)


def _is_always_empty(value: Value) -> bool:
    return isinstance(value.type, TensorType) and static_size(value.shape) == 0


def _tensors(result: Any) -> list[Array]:
    return result if isinstance(result, list) else [] if result is None else [result]


class _Output(NamedTuple):
    name: str
    results: Sequence[Array]
    sets: Sequence[Evidence]

    @classmethod
    def of(cls, name: str, position: int, sets: Sequence[Evidence]) -> _Output:
        """With the sets in which its values were compared."""
        sets = [each for each in sets if not each.report.outputs[name].is_random]
        return cls(name, [y for each in sets for y in _tensors(each.outputs[position])], sets)

    @property
    def is_distinctive(self) -> bool:
        return any(y.size > _FEW and not is_flat(y) for y in self.results)

    def gap(self) -> str | None:
        """Why a wrong model could have matched as well."""
        if not any(y.size for y in self.results):
            return "is empty"
        if all(is_inexact(y.dtype) and not np.isfinite(y).any() for y in self.results):
            return "holds only NaN or infinity"
        is_chaotic = [self.name in each.chaotic for each in self.sets]
        if 2 * sum(is_chaotic) >= len(is_chaotic):
            return "is chaotic: rounding alone changes it altogether"
        if all(each.report.outputs[self.name].doubt for each in self.sets):
            return "is so sensitive to rounding that a fault could hide in its difference"
        return None

    @property
    def is_noise(self) -> bool:
        return all((each.report.outputs[self.name].error or 0) > _NOISE for each in self.sets)

    @property
    def is_flat(self) -> bool:
        values = np.concatenate([y.ravel() for y in self.results])
        # A single number proves as much as any, unless it is zero.
        is_alike = is_flat(values, thresholds(values.dtype).negligible)
        return is_alike and (values.size > 1 or not values.all())


def _weak_outputs(outputs: Sequence[_Output]) -> Iterator[str]:
    are_all_flat = all(output.is_flat for output in outputs)
    for output in outputs:
        if output.is_noise:
            why = "is nothing but rounding noise"
        # A class or a count follows from scores, which say more.
        elif output.is_flat and (are_all_flat or is_inexact(output.results[0].dtype)):
            why = "is flat: its values are all alike"
        else:
            continue
        yield f"the output {output.name!r} {why}, so its match proves little"


def chaotic_outputs(report: Report) -> frozenset[str]:
    return frozenset(name for name, row in report.outputs.items() if row.doubt is Doubt.CHAOTIC)


def _merged(reports: Sequence[Report]) -> Report:
    """Each tensor is shown where its error was largest, of the sets that decided it."""
    first = reports[0]
    if len(reports) == 1:
        return first

    def worst(rows: Sequence[Comparison]) -> dict[str, Comparison]:
        found: dict[str, Comparison] = {}
        for row in rows:
            pair = found.get(row.name, row), row
            found[row.name] = max(pair, key=lambda c: (c.is_random, not c.doubt, c.error or 0))
        return found

    return replace(
        first,
        inputs=f"{first.inputs}; and {counted(len(reports) - 1, 'more set')}",
        outputs=worst([output for report in reports for output in report.outputs.values()]),
        tensors=list(worst([tensor for report in reports for tensor in report.tensors]).values()),
        warnings=list(dict.fromkeys(warning for each in reports for warning in each.warnings)),
    )
