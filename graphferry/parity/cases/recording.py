"""Saving a model with the reference's answers, so that it can be checked without the reference."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphferry.errors import GraphFerryError, InternalError
from graphferry.parity.cases.folders import check_case_destination, request_in, write_case
from graphferry.parity.references.runners import Imported, reference_for


def check_recordable(model: Imported, folder: Path) -> None:
    reference_for(model)
    check_case_destination(folder)
    if model.source.path is None:
        raise GraphFerryError("only a model that is loaded by path can be recorded")
    if model.source.path.resolve().is_relative_to(folder.resolve()):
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
    name, files = Path(model.source.case_name()).parts[0], model.source.case_files()

    def copy(destination: Path) -> None:
        for relative, source in files.items():
            if relative.is_absolute() or ".." in relative.parts:
                raise GraphFerryError(
                    f"the model names {str(relative)!r}, which would not move with it"
                )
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
