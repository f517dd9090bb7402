"""Writing a model, and keeping the file only if it gives the source's answers."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.api.inspection import model_notes
from graphferry.errors import GraphFerryError, suppress_refusal
from graphferry.exporter.ends import Ends
from graphferry.exporter.options import Options, Written
from graphferry.exporter.replacing import staged_model
from graphferry.exporter.saving import check_destination, save
from graphferry.formats.memory_maps import release_pages
from graphferry.formats.payloads import BULKY_BYTES, mapping_files
from graphferry.formats.registry import Format
from graphferry.graph import Program, TensorType, Value
from graphferry.graph.dtypes import as_text
from graphferry.graph.feeds import spelling
from graphferry.graph.types import tensor_type
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request
from graphferry.parity.check import Check, SubjectFailed
from graphferry.parity.comparison.tensors import check_tolerance
from graphferry.parity.pairing import Counterpart
from graphferry.parity.references.processes import ReferenceFailed, RunFailed
from graphferry.parity.references.runners import (
    FeedSets,
    Imported,
    NoReference,
    Runner,
    reference_for,
    run_on_core,
)
from graphferry.parity.reports.report import Report, Verdict
from graphferry.parity.trials import Trial

_LARGE_BYTES = 2**30
"""No format refuses the size of a model whose files are smaller."""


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


def refuse_oversized(path: Path, request: Request, format: Format) -> None:
    """Refuse a model that is too large for `format`, before its weights are read."""
    if format.check_size is None:
        return
    program = None
    with suppress_refusal(), mapping_files():  # Any other problem is for the real import to tell.
        source = open_source(path)
        files = {file.resolve() for file in source.files() if file.is_file()}
        if sum(file.stat().st_size for file in files) > _LARGE_BYTES:
            program = source.translate(source.explicit(request))
    if program is not None:
        format.check_size(program)


def convert_unchecked(program: Program, destination: Path, options: Options) -> Conversion:
    notes = [*save(program, destination, options).notes, *model_notes(program)]
    return Conversion(Verdict.NOT_VERIFIED, "the check was turned off", notes=notes)


def convert(
    model: Imported,
    destination: Path,
    options: Options,
    feeds: Mapping[str, Any] | None = None,
    *,
    strict: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
) -> Conversion:
    """Write `model`, unless the file differs from it or, if `strict`, is not fully verified."""
    check_tolerance(tolerance)
    check_destination(destination, options)
    try:
        with staged_model(destination) as temporary:
            written = save(model.program, temporary, options)
            copy = _reopened(model, temporary, str(destination), options, written)
            outcome = _checked(model, copy, feeds, tolerance, seed, options.float16)
            outcome = replace(outcome, notes=[*written.notes, *model_notes(model.program)])
            is_lacking = strict and outcome.verdict is not Verdict.VERIFIED
            if outcome.verdict is Verdict.DIFFERS or is_lacking:
                raise _Rejected
    except _Rejected:
        return replace(outcome, written=False)
    return outcome


def _reopened(
    model: Imported, path: Path, label: str, options: Options, written: Written
) -> Counterpart:
    """The file at `path`, which was written of `model`."""
    program = model.program
    outputs = [*(written.renamed_outputs.get(n, n) for n in program.outputs), *written.carried]
    # Windows could not rename a file that is still mapped.
    with mapping_files(sys.platform != "win32"):
        copy = Imported.open(path, Request(outputs), label)
    if not copy.references:
        _share_constants(copy.program, program)
    copy = replace(copy, steps=model.steps, carried=written.carried)
    renamed = {name: written.renamed_inputs.get(name, name) for name in program.inputs}
    inputs = {
        name: its for name, new in renamed.items() if (its := spelling(new, copy.program.inputs))
    }
    moves = Ends.of(program, options).moves
    return Counterpart(copy, model, inputs, input_moves=moves, output_moves=moves)


def _share_constants(copy: Program, original: Program) -> None:
    """Give `copy`, which the core is about to run, the arrays of `original` that equal its own."""

    def bulky(program: Program) -> list[tuple[Any, Value]]:
        tensors = (x for x in program.graph.constants() if isinstance(x.type, TensorType))
        numbers = (x for x in tensors if x.dtype.kind in "iuf" and x.known.nbytes >= BULKY_BYTES)
        return [((x.type, x.name, x.known.flat[:8].tobytes()), x) for x in numbers]

    originals = dict(bulky(original))
    for key, value in bulky(copy):
        if (match := originals.get(key)) is not None:
            bits = f"u{value.dtype.itemsize}"
            if np.array_equal(value.known.view(bits), match.known.view(bits)):
                value.known = match.known
        release_pages()


def _checked(
    model: Imported,
    copy: Counterpart,
    feeds: Mapping[str, Any] | None,
    tolerance: float | None,
    seed: int,
    float16: bool,
) -> Conversion:
    in_fixed_point = any(each.has_integer_kernels for each in copy.model.references) and any(
        node.op is ops.quantize for node in copy.model.program.graph.walk()
    )
    try:
        trials = Trial.several(model, feeds, seed, float16=float16, integer_kernels=in_fixed_point)
    except GraphFerryError as error:
        if feeds is not None or error.keeps_class:
            raise
        return Conversion(Verdict.NOT_VERIFIED, str(error))
    run_copy = _runner_for(copy.model, [trial.feeds for trial in trials])

    def against(run: Runner, best: Verdict, reason: str | None = None) -> Conversion:
        check = Check(model, run, trials, copy, run_copy, tolerance, is_own_export=True)
        try:
            # With other weights, no node of the file can be held to the source's own rounding.
            report = check.of_outputs(settles=not float16)
        except SubjectFailed as error:
            return Conversion(Verdict.DIFFERS, str(error))
        except RunFailed as error:
            # The source rejects the inputs, so they can tell nothing of the file.
            return Conversion(Verdict.NOT_VERIFIED, reason or str(error))
        if report.ok:
            return Conversion(best, reason, report)
        return Conversion(report.verdict, report.unproven, report)

    try:
        return against(reference_for(model), Verdict.VERIFIED)
    except NoReference as error:
        return against(run_on_core, Verdict.EXPORT_CHECKED, str(error))
    except ReferenceFailed as error:
        # The core cannot vouch for the import, but it can still catch a faulty export.
        return against(run_on_core, Verdict.NOT_VERIFIED, str(error))


def _runner_for(copy: Imported, sets: FeedSets) -> Runner:
    """The core stands in where the file's own framework could not be handed the data."""
    graph = copy.program.graph
    for reference in copy.references[:1]:
        if not all(
            reference.passes(tensor_type(x.type).dtype) for x in (*graph.inputs, *graph.outputs)
        ):
            return run_on_core
        if reference.needs_utf8 and not all(_is_text(x) for feeds in sets for x in feeds.values()):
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
