"""Finding the files of a SavedModel or a checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from graphferry.errors import GraphFerryError
from graphferry.formats.protobuf import read_message
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.sstable import MAGIC


def saved_model_file(path: Path) -> Path | None:
    return next(filter(Path.is_file, (path / "saved_model.pb", path / "saved_model.pbtxt")), None)


def checkpoint_file(path: Path) -> Path | None:
    """The file to open for the checkpoint that `path` names, or for the latest in that folder.

    That is its graph or, if it shares the graph of another step, its weights.
    """
    if not path.is_dir():
        return _file_to_open(path)
    if (path / "checkpoint").is_file():
        # The path that it records is often that of the machine where the model was trained.
        latest = read_message(path / "checkpoint", message("CheckpointState")).model_checkpoint_path
        if (name := PureWindowsPath(latest).name) and (file := _file_to_open(path / name)):
            return file
    if len(metas := list(path.glob("*.meta"))) != 1:
        return None
    steps = _steps(metas[0], holds_weights)
    return _file_to_open(steps[max(steps)]) if steps else metas[0]


def graph_and_prefix(path: Path) -> tuple[Path, str]:
    """A step that was saved without a `.meta` file takes the last before it, or else the first."""
    if not holds_weights(path):
        return path, path.stem
    prefix = _prefix(path)
    if not (metas := _steps(path, lambda other: other.suffix == ".meta")):
        raise GraphFerryError(
            f"the checkpoint {prefix!r} holds weights but no graph (.meta file). If it has one "
            f"under another name, copy that to {prefix + '.meta'!r}; or else rebuild the model "
            "in TensorFlow, restore it, and export a SavedModel"
        )
    own = _name_and_step(path)[1]
    return metas[max((step for step in metas if step <= own), default=min(metas))], prefix


def holds_weights(path: Path) -> bool:
    return path.suffix == ".index" or is_single_file_checkpoint(path)


def is_single_file_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint in TensorFlow's first format, which has no index."""
    if not path.is_file() or path.stat().st_size < len(MAGIC):
        return False
    with path.open("rb") as file:
        file.seek(-len(MAGIC), os.SEEK_END)
        return file.read() == MAGIC


def _file_to_open(path: Path) -> Path | None:
    """For the checkpoint that `path` names, by its prefix or by one of its other files."""
    prefix = re.sub(r"\.(index|data-\d+-of-\d+)$", "", path.name)
    meta, weights = (path.parent / f"{prefix}{suffix}" for suffix in (".meta", ".index"))
    if prefix == path.name and path.exists():
        if not is_single_file_checkpoint(path):
            return None
        weights = path
    return next(filter(Path.is_file, (meta, weights)), None)


def _prefix(file: Path) -> str:
    return file.stem if file.suffix in (".meta", ".index") else file.name


def _name_and_step(file: Path) -> tuple[str, int]:
    """A saver adds the step to its prefix, as in `model.ckpt-100`. A file with none comes first."""
    found = re.fullmatch(r"(.*)-([0-9]+)", _prefix(file))
    return (found[1], int(found[2])) if found else (_prefix(file), -1)


def _steps(file: Path, is_wanted: Callable[[Path], bool]) -> dict[int, Path]:
    """The wanted files that were saved under the same name as `file`, by their steps."""
    own = _name_and_step(file)[0]
    beside = {path: _name_and_step(path) for path in file.parent.iterdir()}
    return {step: path for path, (name, step) in beside.items() if name == own and is_wanted(path)}
