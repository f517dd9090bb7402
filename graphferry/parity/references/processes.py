"""Giving a framework a process of its own, since it is noisy and can crash."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graphferry.api.array_files import read_npz, write_npz
from graphferry.errors import GraphFerryError
from graphferry.formats.registry import Reference
from graphferry.parity.references import worker
from graphferry.parity.references.spilling import Spill

TIMEOUT_SECONDS = 600.0

Outcome = tuple[list[Any], str] | GraphFerryError
"""The results, and what gave them; or why there are none."""


class ReferenceFailed(GraphFerryError):
    """The reference could not run the model."""


class RunFailed(ReferenceFailed):
    """It loaded the model, so the inputs may be to blame."""


def in_worker(
    reference: Reference,
    write_model: Callable[[Path], object],
    plan: Mapping[str, Any],
    feed_sets: Sequence[Mapping[str, Any]],
    length: int,
) -> Iterator[Outcome]:
    """The `length` results of each set of feeds. The process starts now, and works meanwhile."""

    def outcomes() -> Iterator[Any]:
        with tempfile.TemporaryDirectory(prefix="graphferry-") as name:
            write_model(folder := Path(name))
            (folder / "plan.json").write_text(json.dumps({**plan, "sets": len(feed_sets)}))
            for number, feeds in enumerate(feed_sets):
                write_npz(folder / f"feeds{number}.npz", feeds)
            with _started(reference, folder) as wait:
                yield None
                cause = wait()
            for number in range(len(feed_sets)):
                if (folder / f"feeds{number}.npz").exists() and _can_resume(folder, cause):
                    with _started(reference, folder) as wait:
                        cause = wait()
                yield _outcome(reference.name, folder, number, length, cause)

    next(started := outcomes())
    return started


def _can_resume(folder: Path, cause: str) -> bool:
    """Whether the worker was lost to one set of feeds, and the others are worth a new one."""
    return (folder / "version.txt").exists() and cause.startswith("crashed")


def _outcome(framework: str, folder: Path, number: int, length: int, cause: str) -> Outcome:
    if not (version := folder / "version.txt").exists():
        return ReferenceFailed(f"{framework} {cause}")
    if (path := folder / f"results{number}.npz").exists():
        with Spill() as spill:
            arrays = read_npz(path, spill)
        path.unlink()
        results = [worker.plain(arrays.get(str(position))) for position in range(length)]
        return results, f"in {framework} {version.read_text()}"
    if (path := folder / f"failure{number}.json").exists():
        cause = f"could not run the model: {json.loads(path.read_text())}"
    return RunFailed(f"{framework} {cause}")


@contextmanager
def _started(reference: Reference, folder: Path) -> Iterator[Callable[[], str]]:
    """Start a worker. Yield a function that waits for it, and says how it ended."""
    if not isinstance(reference.start, str):
        cause = worker.serve(reference.start, folder)
        yield lambda: f"could not run the model: {cause}"
        return
    # -P: a file in the current folder must not be imported in place of the framework.
    command = [sys.executable, "-P", "-m", worker.__name__, reference.start, str(folder)]
    environment = {**os.environ, **reference.environment}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log
        ) as process,
    ):

        def wait() -> str:
            try:
                if (status := process.wait(TIMEOUT_SECONDS)) == 0:
                    return "gave no result"
            except subprocess.TimeoutExpired:
                return f"gave no answer in {TIMEOUT_SECONDS:g} s"
            log.seek(0)
            last_words = "".join(log.read().strip().splitlines()[-1:]) or "no message"
            what = f"crashed (signal {-status})" if status < 0 else "could not run the model"
            return f"{what}: {last_words}"

        try:
            yield wait
        finally:
            process.kill()
