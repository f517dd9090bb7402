"""Replacing an old model, and nothing that merely lies in or beside it."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphferry.errors import GraphFerryError
from graphferry.files import staged, writing

_SAVED_MODEL_FOLDERS = ("variables", "assets")
_SAVED_MODEL_FILE = re.compile(
    r"saved_model\.pb|fingerprint\.pb|variables/variables\.(index|data-\d+-of-\d+)"
)


@contextmanager
def staged_model(destination: Path) -> Iterator[Path]:
    """Like `staged`, for a model, which may replace all the files of an old one."""
    with staged(destination, _is_external_data) as temporary:
        yield temporary
        # Files may have been put there while the model was written and checked.
        check_replaceable_folder(destination)


def check_replaceable_folder(path: Path) -> None:
    """Refuse a folder that holds anything but a SavedModel."""
    with writing(path):
        if not path.is_dir() or not any(path.iterdir()):
            return
        assets = _assets_of(path / "saved_model.pb")
        if assets is None:
            raise GraphFerryError(
                f"cannot write {path}: it is a folder that holds other files, and no SavedModel"
            )
        for item in path.rglob("*"):
            name = item.relative_to(path).as_posix()
            if item.is_dir():
                is_part = name in _SAVED_MODEL_FOLDERS
            else:
                is_part = name in assets or bool(_SAVED_MODEL_FILE.fullmatch(name))
            if not is_part:
                raise GraphFerryError(
                    f"cannot write {path}: it is a folder that holds other files, such as {name!r}"
                )


def _assets_of(file: Path) -> set[str] | None:
    """The paths of the assets that a SavedModel names, or `None` if `file` is not one."""
    from google.protobuf.message import DecodeError

    from graphferry.formats.payloads import Payloads
    from graphferry.formats.tensorflow.schema import message
    from graphferry.formats.wire import read_without_payloads

    if not file.is_file():
        return None
    try:
        content = read_without_payloads(file, message("SavedModel").DESCRIPTOR, Payloads())
        graphs = message("SavedModel").FromString(content).meta_graphs
        assets = [asset for graph in graphs for asset in graph.asset_file_def]
        for graph in graphs:
            packed = graph.collection_def["saved_model_assets"].any_list.value
            assets += (message("AssetFileDef").FromString(item.value) for item in packed)
    except DecodeError:
        return None
    return {f"assets/{asset.filename}" for asset in assets} if graphs else None


def _is_external_data(model: Path, data: Path) -> bool:
    """Whether the ONNX file `model` keeps weights in `data`, and no other in its folder does."""
    others = (path for path in data.parent.iterdir() if path.suffix.lower() == ".onnx")
    return _refers_to(model, data.name) and not any(
        _refers_to(path, data.name) and not path.samefile(model) for path in others
    )


def _refers_to(model: Path, location: str) -> bool:
    """Searching for the encoded entry spares parsing a file that may be 2 GB."""
    import onnx

    if not model.is_file() or not model.stat().st_size:
        return False
    entries = (
        onnx.StringStringEntryProto(key="location", value=spelled).SerializeToString()
        for spelled in (location, f"./{location}")
    )
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(entry) >= 0 for entry in entries)
