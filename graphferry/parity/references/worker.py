"""What the processes that run a reference have in common."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphferry.api.array_files import read_npz, write_npz
from graphferry.graph.dtypes import as_array

Run = Callable[[dict[str, Any]], list[Any]]


def serve(start: Callable[[Path, dict[str, Any]], tuple[Run, str]], folder: Path) -> None:
    """Run each set of feeds in `folder`, and leave the results there.

    `start` takes the folder and its plan, and gives a function that runs the model, and a version.
    """
    plan = json.loads((folder / "plan.json").read_text())
    try:
        run, version = start(folder, plan)
    except Exception as error:
        sys.exit(_cause(error))  # the parent reports the last line
    failures: list[str | None] = []
    for number in range(plan["sets"]):
        try:
            results = run(read_npz(folder / f"feeds{number}.npz"))
            arrays = {str(position): plain(result) for position, result in enumerate(results)}
            write_npz(folder / f"results{number}.npz", arrays)
            del results, arrays
            failures.append(None)
        except Exception as error:
            failures.append(_cause(error))
    (folder / "outcome.json").write_text(json.dumps({"version": version, "failures": failures}))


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
