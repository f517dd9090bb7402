"""Telling what a file is from its contents, whatever its name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from graphferry.errors import GraphFerryError, printable, refusing_damage
from graphferry.formats.protobuf import read_head
from graphferry.formats.registry import FORMATS, Format, is_model_folder
from graphferry.importer.lookalikes import refuse_lookalike
from graphferry.importer.source import SourceModel


def open_source(source: Any) -> SourceModel:
    """Read the model at the path `source`, or in a protobuf message."""
    if not isinstance(source, str | os.PathLike):
        return _opened(_format_of_message(source), source)
    path = Path(source)
    try:
        with refusing_damage():
            file = _model_file(path)
            return _opened(_format_of_file(file), file)
    except GraphFerryError as error:
        if not isinstance(error.__cause__, OSError):
            error.args = (f"{printable(str(path))}: {error}",)
        raise


@refusing_damage()
def _opened(format: Format, source: Any) -> SourceModel:
    opened = format.open(source)
    opened.format = format
    return opened


def _format_of_message(proto: Any) -> Format:
    formats = {format.message: format for format in FORMATS.values() if format.message}
    name = getattr(getattr(proto, "DESCRIPTOR", None), "full_name", type(proto).__name__)
    if name not in formats:
        kinds = " or ".join(f"a {message.rpartition('.')[2]}" for message in formats)
        raise GraphFerryError(f"a model is a path, {kinds}, not {name}")
    return formats[name]


def _format_of_file(path: Path) -> Format:
    head = read_head(path)
    for format in FORMATS.values():
        if format.owns(path) or (format.has_magic and format.sniff(head)):
            return format
    refuse_lookalike(path, head)
    return next(f for f in FORMATS.values() if not f.has_magic and f.sniff(head))


def _model_file(path: Path) -> Path:
    """The file that `path` stands for, which is usually itself."""
    for format in FORMATS.values():
        if format.locate and (file := format.locate(path)):
            return file
    if path.is_dir():
        suffixes = {suffix for format in FORMATS.values() for suffix in format.suffixes}
        models = [p for p in path.iterdir() if p.suffix.lower() in suffixes or is_model_folder(p)]
        listing = ", ".join(repr(model.name) for model in sorted(models)[:5])
        raise GraphFerryError(
            "the folder is not a SavedModel (it has no saved_model.pb) or a checkpoint with one "
            ".meta file" + (f". Name one of the models in it: {listing}" if models else "")
        )
    if path.exists() and not path.is_file():
        raise GraphFerryError("this is not a regular file. Save the model to one, and load that")
    return path
