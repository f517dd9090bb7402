"""What the processes that run a reference have in common."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from graphferry.api.array_files import read_npz, write_npz
from graphferry.graph.dtypes import as_array

Run = Callable[[dict[str, Any], bool], list[Any]]
"""Takes feeds, and whether to begin from the model's saved state."""
Start = Callable[[Path, dict[str, Any]], tuple[Run, str]]
"""Takes a folder and its plan; gives a function that runs the model, and the framework's version."""


def main(start: Start) -> None:
    folder = Path(sys.argv[1])
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    serve(start, folder)


def _end_with_parent(folder: Path) -> None:
    """The parent holds standard input open, so that it ends however the parent does."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def serve(start: Start, folder: Path) -> None:
    """Run each set of feeds in `folder` that has no outcome yet, and leave its outcome there."""
    plan = json.loads((folder / "plan.json").read_text())
    try:
        run, version = start(folder, plan)
    except Exception as error:
        sys.exit(_cause(error))  # the parent reports the last line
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
    # TensorFlow's own errors keep the cause in `message`.
    cause = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
    # It puts a Python stack before the node's name and the cause.
    return " ".join(re.sub(r"(?s)^Graph execution error:.*?\nNode: ", "at ", cause).split())[:600]


def plain(result: Any) -> Any:
    """`result` as the core would hold it."""
    if result is None or isinstance(result, list):
        return result and [plain(item) for item in result]
    array = as_array(result)
    # TensorFlow gives a quantised result as a record, whose one field holds the integers.
    return array.view(array.dtype[0]) if array.dtype.names else array
