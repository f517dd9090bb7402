"""The copy of a model that Keras is given.

Keras builds every layer of a file that it loads, and imports the modules that the file names. So
it gets only a model that can be imported whole, without the settings that serve in training.
"""

from __future__ import annotations

import json
import shutil
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from graphferry.errors import GraphFerryError, InternalError
from graphferry.importer.extraction import Extract, Part, whole_model
from graphferry.importer.keras.configs import CONFIG, METADATA, WEIGHTS
from graphferry.importer.keras.source import KerasSource
from graphferry.importer.request import Request
from graphferry.mappings.keras.site import FOR_TRAINING, MODELS

_PACKAGES = ("keras", "tf_keras", "tensorflow")


def extract(part: Part) -> Extract:
    source: KerasSource = part.source
    try:
        _check_whole(source, part.request)
        config = json.dumps(_for_inference(source.model.record))
    except InternalError:
        raise
    except GraphFerryError as error:
        return Extract(part.program.outputs, {}, plan={"withheld": str(error)})
    is_hdf5 = source.stored_as.endswith(".h5")
    entries = [call.name for call in source.nodes() if call.op in MODELS and "type" in call.attrs]
    plan = {
        "file": "model.h5" if is_hdf5 else "model.keras",
        "package": "keras" if source.model.version >= (3,) else "tf_keras",
        "entries": [*source.inputs(), *entries],
    }
    write = partial(_write_hdf5 if is_hdf5 else _write_archive, source, config)
    return replace(whole_model(part), write=write, plan=plan)


def _check_whole(source: KerasSource, request: Request) -> None:
    for layer in source.model.walk():
        if layer.op not in (*MODELS, "InputLayer") and not source.table.find(layer.op):
            raise GraphFerryError(f"the layer {layer.name!r} is {layer.op!r}")
    shapes = {name: spec for name, spec in request.inputs.items() if name in source.inputs()}
    source.translate(Request([call.name for call in source.nodes()], shapes))


def _for_inference(item: Any) -> Any:
    if isinstance(item, list):
        return [_for_inference(part) for part in item]
    if not isinstance(item, dict):
        return item
    package = str(item.get("module") or "keras").partition(".")[0]
    is_function = item.get("class_name") == "function" and package == "builtins"
    if item.get("class_name") == "__lambda__" or not (package in _PACKAGES or is_function):
        raise GraphFerryError(f"its config names code in {item.get('module', 'a lambda')!r:.80}")
    unused = (*FOR_TRAINING, "compile_config")
    return {key: _for_inference(part) for key, part in item.items() if not key.endswith(unused)}


def _write_hdf5(source: KerasSource, config: str, folder: Path) -> None:
    assert source.path is not None
    with h5py.File(shutil.copyfile(source.path, folder / "model.h5"), "r+", locking=False) as file:
        file.attrs["model_config"] = config


def _write_archive(source: KerasSource, config: str, folder: Path) -> None:
    assert source.path is not None

    def is_needed(name: str) -> bool:
        return name in (METADATA, WEIGHTS) or name.startswith("assets")

    with zipfile.ZipFile(folder / "model.keras", "w") as copy:
        copy.writestr(CONFIG, config)
        for name in filter(is_needed, source.others):
            copy.write(source.path.parent / name, name)
        if not source.others:
            with zipfile.ZipFile(source.path) as archive:
                for name in filter(is_needed, dict.fromkeys(archive.namelist())):
                    with archive.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                        shutil.copyfileobj(old, new)
