"""The process that runs a reference: `python -m` this module, a `Start` by name, and a folder."""

from __future__ import annotations

import json
import os
import pkgutil
import shutil
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphferry.api.array_files import read_npz, write_npz
from graphferry.errors import GraphFerryError
from graphferry.formats.registry import Run, Start
from graphferry.graph.dtypes import as_array


def main(start: str, folder: Path) -> None:
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    sys.exit(serve(pkgutil.resolve_name(start), folder))  # The parent reports the last line.


def _end_with_parent(folder: Path) -> None:
    """The parent holds standard input open, so that it ends however the parent does."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def serve(start: Start, folder: Path) -> str | None:
    """Run each set of feeds in `folder` that has no outcome yet, and leave its outcome there.

    If the model cannot even be loaded, the cause is returned.
    """
    plan = json.loads((folder / "plan.json").read_text())
    try:
        run, version = start(folder, plan)
    except Exception as error:
        return _cause(error)
    (folder / "version.txt").write_text(version)
    for number in range(plan["sets"]):
        if not (path := folder / f"feeds{number}.npz").exists():
            continue
        feeds = read_npz(path)
        path.unlink()  # If this set crashes the framework, the next worker goes on without it.
        try:
            results = run_steps(run, feeds, plan["steps"], plan["count"], plan["carried"])
            arrays = {str(position): plain(result) for position, result in enumerate(results)}
            write_npz(folder / f"results{number}.npz", arrays)
            del results, arrays
        except Exception as error:
            (folder / f"failure{number}.json").write_text(json.dumps(_cause(error)))
    return None


def run_steps(
    run: Run, feeds: dict[str, Any], steps: int, count: int, carried: Sequence[tuple[int, str]]
) -> list[Any]:
    """The results of the first step, and then the first `count` of each later one."""
    results = last = run(feeds, True)
    for _ in range(1, steps):
        last = run(feeds | {name: last[position] for position, name in carried}, False)
        results = [*results, *last[:count]]
    return results


def _cause(error: Exception) -> str:
    cause = str(error) if isinstance(error, GraphFerryError) else f"{type(error).__name__}: {error}"
    return " ".join(cause.split())[:600]


def plain(result: Any) -> Any:
    """`result` as the core would hold it."""
    if result is None or isinstance(result, list):
        return result and [plain(item) for item in result]
    return as_array(result)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
