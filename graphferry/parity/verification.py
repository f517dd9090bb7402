"""Checking a model against its own framework, or against another file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.formats.registry import FORMATS
from graphferry.importer.request import InputSpec, Request
from graphferry.parity.cases.folders import check_case_destination
from graphferry.parity.check import Check
from graphferry.parity.comparison.tensors import check_tolerance
from graphferry.parity.pairing import Counterpart
from graphferry.parity.references.processes import ReferenceFailed
from graphferry.parity.references.runners import (
    Imported,
    NoReference,
    Runner,
    reference_for,
    run_on_core,
    second_opinion_for,
)
from graphferry.parity.reports.report import Report
from graphferry.parity.trials import ADVICE, Trial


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
    generated from `seed`. `nodes=False` compares the outputs alone. `tolerance` replaces the
    measured one for floats. The first node at fault is saved in the case folder `reproducer`. The
    other keywords are those of `load`.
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
        if (format := model.source.format).isolate is None:
            able = ", ".join(name for name, other in FORMATS.items() if other.isolate)
            raise GraphFerryError(
                f"a reproducer cannot be cut from the format {format.name}, only from {able}"
            )
        check_case_destination(reproducer := Path(reproducer))
    other = None if against is None else Counterpart.of(against, model)
    if other is None:
        run = reference_for(model)
    else:
        model, run = other.original, _runner_for(model)
    trials = Trial.several(model, feeds, seed)
    run_subject = run_on_core if other is None else _runner_for(other.model)
    check = Check(model, run, trials, other, run_subject, tolerance, reproducer)
    compare = Check.of_nodes if nodes else Check.of_outputs
    try:
        return compare(check)
    except ReferenceFailed as error:
        fallbacks = [(check.of_outputs, "only the outputs were compared")] * nodes
        with suppress(NoReference):
            second = replace(check, run_reference=second_opinion_for(model))
            fallbacks.append((partial(compare, second), f"{model.references[1].name} was used"))
        for fallback, remark in fallbacks:
            with suppress(ReferenceFailed):
                report = fallback()
                warning = f"{remark}, since {str(error).removesuffix(ADVICE)}"
                return replace(report, warnings=[*report.warnings, warning])
        raise


def _runner_for(model: Imported) -> Runner:
    return reference_for(model) if model.references else run_on_core
