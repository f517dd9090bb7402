"""The files that Keras saves: `.keras`, zipped or as a folder, and HDF5."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from graphferry.errors import GraphFerryError
from graphferry.importer.keras.configs import (
    CONFIG,
    METADATA,
    WEIGHTS,
    parse_json,
    parse_version,
    read_model,
)
from graphferry.importer.keras.hdf5 import open_hdf5
from graphferry.importer.keras.source import KerasSource
from graphferry.importer.keras.weights import Folder, assign_by_path, assign_in_order
from graphferry.importer.paths import inside_folder
from graphferry.limits import check_limit


def open_keras(path: Path) -> KerasSource:
    with path.open("rb") as file:
        head = file.read(4)
    if head == b"\x89HDF":
        return _open_hdf5(path)
    return _open_archive(path) if head.startswith(b"PK") else _open_folder(path)


def _open_hdf5(path: Path) -> KerasSource:
    with open_hdf5(path) as file:
        if (config := file.text("/", "model_config")) is None:
            raise GraphFerryError(
                "this HDF5 file holds weights or other data, but no model. Build the model in Keras, "
                "call load_weights, and then save the whole of it with model.save('model.keras')"
            )
        root = "model_weights"
        if root not in file.paths:
            raise GraphFerryError("this HDF5 file describes a model, but has none of its weights")
        saved_by, backend = (
            file.text("/", key) or file.text(root, key) for key in ("keras_version", "backend")
        )
        version = parse_version(saved_by)
        if version < (3,) and backend in ("theano", "cntk"):
            raise GraphFerryError(
                f"this file is from Keras on {backend.title()}, whose layers compute differently. "
                "Load it in Keras 2.2 on TensorFlow and save it again"
            )
        stored = {}
        for name in file.names(root, "layer_names"):
            group = f"{root}/{name}"
            names = file.names(group, "weight_names")
            stored[name] = [(n, x) for n in names if (x := file.array(f"{group}/{n}")) is not None]
    model = read_model(parse_json(config, "the model's config"), version)
    for layer in model.children.get("layers", []):
        assign_in_order(layer, stored.get(layer.name, []))
    return KerasSource(path, model, f"Keras {saved_by} HDF5", "model.h5")


def _open_archive(path: Path) -> KerasSource:
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
            members = [member for member in archive.infolist() if not member.is_dir()]
            growth = sum(member.file_size for member in members) - path.stat().st_size
            check_limit("constant_bytes", growth, "the unpacked archive")
            if any(member.flag_bits & 1 for member in members):
                raise GraphFerryError("the archive is encrypted")

            def unpacked(name: str) -> Path:
                """HDF5 reads in many small pieces, which is slow inside an archive."""
                with archive.open(name) as packed, Path(scratch, "member").open("wb") as copy:
                    shutil.copyfileobj(packed, copy, 2**20)
                return Path(copy.name)

            return _open_members(path, [member.filename for member in members], unpacked)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise GraphFerryError(f"the Keras archive is truncated or damaged: {error}") from None


def _open_folder(config: Path) -> KerasSource:
    folder = config.parent
    files = [*folder.glob("*.json"), *folder.glob("model*.weights.h5"), *folder.glob("assets/**/*")]
    names = [file.relative_to(folder).as_posix() for file in files if file.is_file()]
    source = _open_members(config, names, lambda name: inside_folder(config, name, "file"))
    source.stored_as, source.others = f"keras/{CONFIG}", names
    return source


def _open_members(path: Path, names: list[str], file: Callable[[str], Path]) -> KerasSource:
    for name in sorted({CONFIG, METADATA, WEIGHTS} - set(names)):
        raise GraphFerryError(
            f"this is not a whole Keras model: it has no {name}. If it is a zip of a model, unpack it"
        )
    saved_by = parse_json(file(METADATA).read_bytes(), METADATA).get("keras_version")
    model = read_model(parse_json(file(CONFIG).read_bytes(), CONFIG), parse_version(saved_by))
    root = Folder()
    with open_hdf5(file(WEIGHTS)) as weights:
        for name in weights.paths:
            parts = _parts(name)
            if "optimizer" not in parts and not parts[0].endswith("metrics"):
                if (array := weights.array(name)) is None:
                    root.at(parts)
                else:
                    root.at(parts[:-1]).arrays[parts[-1]] = array
    for name in names:
        if (parts := _parts(name))[0] == "assets":
            root.at(parts[1:-1]).assets[parts[-1]] = file(name).read_bytes()
    assign_by_path(model, root)
    return KerasSource(path, model, f"Keras {saved_by}", "model.keras")


def _parts(path: str) -> list[str]:
    """On Windows, Keras 2 joins the names with backslashes."""
    return re.split(r"[/\\]", path)
