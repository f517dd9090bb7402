"""Checking graphferry against recorded cases. No framework is needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphferry.api.array_files import read_feeds
from graphferry.errors import GraphFerryError, InternalError, counted, printable
from graphferry.parity.cases.folders import EXPECTED, INPUTS, model_names, read_notes, request_in
from graphferry.parity.comparison.tensors import check_tolerance
from graphferry.parity.references.runners import Imported, Results, run_on_core
from graphferry.parity.reports.report import Report
from graphferry.parity.trials import Trial


@dataclass(frozen=True)
class Replay:
    """What became of one case: it has a report, or else the reason why it was refused."""

    case: Path
    report: Report | None = None
    refusal: str | None = None

    @property
    def status(self) -> str:
        return "refused" if self.report is None else "passed" if self.report.ok else "differs"

    def as_dict(self) -> dict[str, Any]:
        found = {"ok": False} if self.report is None else self.report.as_dict()
        return {"case": str(self.case), "status": self.status, "refusal": self.refusal, **found}

    def __str__(self) -> str:
        if self.report is None:
            details = str(self.refusal).splitlines()
        else:
            details = [str(output) for output in self.report.outputs.values() if not output.ok]
        lines = [f"{self.status}  {self.case}", *(f"  {detail}" for detail in details)]
        return "\n".join(map(printable, lines))


def replay(case: Path, tolerance: float | None = None) -> Replay:
    check_tolerance(tolerance)
    try:
        return Replay(case, _compared(case, tolerance))
    except InternalError:
        raise
    except (GraphFerryError, OSError) as error:
        return Replay(case, refusal=str(error))


def _compared(case: Path, tolerance: float | None) -> Report:
    models = [name for name in model_names() if (case / name).exists()]
    if len(models) != 1:
        raise GraphFerryError(
            f"a case holds one of {', '.join(model_names())}; this has {' and '.join(models) or 'none'}"
        )
    feeds, expected = (read_feeds([(None, case / name)], {}) for name in (INPUTS, EXPECTED))
    if not expected:
        raise GraphFerryError(f"{EXPECTED} holds no outputs, so there is nothing to compare")
    notes = read_notes(case)
    model = Imported.open(case / models[0], request_in(notes, expected))
    model = replace(model, steps=1)
    origin = f", recorded from {notes['reference']}" if "reference" in notes else ""
    recorded = Results([expected.get(name) for name in model.program.outputs], EXPECTED + origin)
    trial = Trial.given(model, feeds)
    return trial.report(recorded, run_on_core(model, trial.feeds), tolerance)


def tally(replays: Sequence[Replay]) -> dict[str, int]:
    counts = Counter(each.status for each in replays)
    return {status: counts[status] for status in ("passed", "differs", "refused")}


def summary(replays: Sequence[Replay]) -> str:
    """Each case that did not pass, and the totals."""
    passed, different, refused = tally(replays).values()
    totals = f"{passed:,} passed, {different:,} different, {refused:,} refused"
    failures = [str(each) for each in replays if each.status != "passed"]
    return "\n".join([*failures, f"{counted(len(replays), 'case')}: {totals}"])
