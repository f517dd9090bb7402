"""Recorded cases as tests, for any test runner. See docs/recording.md."""

from __future__ import annotations

import os
from pathlib import Path

from graphferry.errors import GraphFerryError
from graphferry.parity.cases.folders import find_cases
from graphferry.parity.cases.replay import replay, summary

__all__ = ["cases", "check"]


def cases(folder: str | os.PathLike[str]) -> list[Path]:
    """The cases in `folder`, by name. Finding none is an error, so that a suite cannot pass empty."""
    if not (found := find_cases(Path(folder))):
        raise GraphFerryError(
            f"there are no cases in {folder}; make one with `graphferry verify MODEL --record DIR`"
        )
    return found


def check(folder: str | os.PathLike[str], tolerance: float | None = None) -> None:
    """Replay a case, or a folder of them. Raise `AssertionError` if any differs or is refused."""
    __tracebackhide__ = True
    replays = [replay(case, tolerance) for case in cases(folder)]
    if any(each.status != "passed" for each in replays):
        raise AssertionError(summary(replays))
