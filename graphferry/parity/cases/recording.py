"""Saving a model with the reference's answers, so that it can be checked without the reference."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphferry.errors import GraphFerryError, InternalError
from graphferry.formats.tensorflow.tensors import decode_tensor
from graphferry.importer.paths import inside_folder
from graphferry.importer.tensorflow.meta_graph import CheckpointSource, SavedModelSource
from graphferry.parity.cases.folders import check_case_destination, request_in, write_case
from graphferry.parity.references.runners import Imported, reference_for


def check_recordable(model: Imported, folder: Path) -> None:
    reference_for(model)
    check_case_destination(folder)
    if _path(model).resolve().is_relative_to(folder.resolve()):
        raise GraphFerryError(f"{folder} holds the model itself; record into another folder")


def record(model: Imported, folder: Path, feeds: Mapping[str, Any]) -> None:
    """Write `model` as a case, with the reference's outputs for `feeds`."""
    check_recordable(model, folder)
    feeds = model.conformed(feeds)
    expected = reference_for(model)(model, feeds)
    request = model.request
    options = {"outputs": model.program.outputs, "inputs": request.inputs, "fixed": request.fixed}
    notes = {
        "reference": expected.description.removeprefix(f"{model.label} in "),
        "options": {**options, "signature": request.signature, "tags": request.tags},
    }
    name, files = _layout(model)

    def copy(destination: Path) -> None:
        for relative, source in files.items():
            if Path(relative).is_absolute() or ".." in Path(relative).parts:
                raise GraphFerryError(f"the model names {relative!r}, which would not move with it")
            (destination.parent / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination.parent / relative)
        try:
            Imported.open(destination, request_in(notes, ()))
        except InternalError:
            raise
        except GraphFerryError as error:
            raise GraphFerryError(f"a copy of the model would not load: {error}") from error

    outputs = dict(zip(model.program.outputs, expected.outputs, strict=True))
    write_case(folder, name, copy, feeds, outputs, notes)


def _path(model: Imported) -> Path:
    path: Path | None = getattr(model.source, "path", None)
    if path is None:
        raise GraphFerryError("only a model that is loaded by path can be recorded")
    return path


def _layout(model: Imported) -> tuple[str, dict[str, Path]]:
    """The model's name in a case, and the source of each of its files by its path in the case."""
    source: Any = model.source
    path = _path(model)

    def beside(names: Iterator[str], under: str = "") -> dict[str, Path]:
        return {under + name: inside_folder(path, name, "file") for name in names}

    if isinstance(source, SavedModelSource):
        found = (p for part in ("variables", "assets") for p in (path.parent / part).rglob("*"))
        parts = (p.relative_to(path.parent).as_posix() for p in found if p.is_file())
        graph = "saved_model.pbtxt" if path.suffix.lower() == ".pbtxt" else "saved_model.pb"
        return "saved_model", {**beside(parts, "saved_model/"), f"saved_model/{graph}": path}
    if isinstance(source, CheckpointSource):
        starts = (f"{source.prefix}.index", f"{source.prefix}.data-")
        shards = (p.name for p in path.parent.iterdir() if p.name.startswith(starts))
        files = beside(shards, "checkpoint/") | beside(_tables(source.graph_def), "checkpoint/")
        return "checkpoint", {**files, f"checkpoint/{source.prefix}.meta": path}
    if source.framework == "onnx":
        return "model.onnx", {**beside(_external_data(source.model)), "model.onnx": path}
    name = "model.pbtxt" if "text" in source.format else "model.pb"
    return name, {**beside(_tables(source.graph_def)), name: path}


def _external_data(proto: Any) -> Iterator[str]:
    from graphferry.formats.onnx.writing import stored_tensors

    tensors = (t for part in (proto.graph, *proto.functions) for t in stored_tensors(part))
    return (entry.value for t in tensors for entry in t.external_data if entry.key == "location")


def _tables(graph_def: Any) -> Iterator[str]:
    """The text files from which a graph fills its lookup tables."""
    constants = {node.name: node for node in graph_def.node if node.op == "Const"}
    for node in graph_def.node:
        if node.op.startswith("InitializeTableFromTextFile"):
            for edge in node.input[1:2]:
                if constant := constants.get(edge.partition(":")[0]):
                    yield decode_tensor(constant.attr["value"].tensor).item().decode()
