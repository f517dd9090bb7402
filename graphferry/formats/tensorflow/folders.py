"""Finding the file that holds the graph of a SavedModel or a checkpoint."""

from __future__ import annotations

import re
from pathlib import Path, PureWindowsPath

from graphferry.errors import GraphFerryError
from graphferry.formats.protobuf import read_message
from graphferry.formats.tensorflow.schema import message


def saved_model_file(path: Path) -> Path | None:
    return next(filter(Path.is_file, (path / "saved_model.pb", path / "saved_model.pbtxt")), None)


def checkpoint_file(path: Path) -> Path | None:
    """The graph of the checkpoint that `path` names or, if it is a folder, of the latest in it."""
    if not path.is_dir():
        return _meta_file(path)
    if (path / "checkpoint").is_file():
        # The path that it records is often that of the machine where the model was trained.
        latest = read_message(path / "checkpoint", message("CheckpointState")).model_checkpoint_path
        if meta := _meta_file(path / PureWindowsPath(latest).name):
            return meta
    metas = list(path.glob("*.meta"))
    return metas[0] if len(metas) == 1 else None


def _meta_file(path: Path) -> Path | None:
    """The graph of the checkpoint that `path` names, by its prefix or by one of its other files."""
    prefix = re.sub(r"\.(index|data-\d+-of-\d+)$", "", path.name)
    if prefix == path.name and path.exists():
        return None
    if (meta := path.parent / f"{prefix}.meta").is_file():
        return meta
    if (path.parent / f"{prefix}.index").is_file():
        raise GraphFerryError(
            "this checkpoint holds weights but no graph (.meta file); "
            "rebuild the model in TensorFlow, restore it, and export a SavedModel"
        )
    return None
