"""Choosing the format to write a program in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from graphferry.errors import GraphFerryError
from graphferry.exporter.ends import Ends
from graphferry.exporter.options import Options, Written
from graphferry.exporter.replacing import check_replaceable_folder, staged_model
from graphferry.formats.registry import FORMATS, Format
from graphferry.graph import Program
from graphferry.passes.float16 import with_float16_weights


def choose_format(path: Path, name: str | None = None) -> Format:
    """The format to write that `name` names, or else the suffix of `path`."""
    writable = {key: format for key, format in FORMATS.items() if format.write}
    if name is not None:
        if name.lower() not in writable:
            raise GraphFerryError(f"unknown format {name!r}; choose from {', '.join(writable)}")
        return writable[name.lower()]
    by_suffix = {suffix: format for format in writable.values() for suffix in format.suffixes[:1]}
    if path.suffix.lower() not in by_suffix:
        others = " or ".join(key for key, format in writable.items() if not format.suffixes)
        raise GraphFerryError(
            f"cannot tell which format to write from the name {path.name!r}; "
            f"end it with {' or '.join(by_suffix)}, or give --format {others}"
        )
    return by_suffix[path.suffix.lower()]


def check_destination(path: Path, options: Options) -> Format:
    """The format for `path`, once it is clear that writing there loses nothing but an old model."""
    format = choose_format(path, options.format)
    if options.opset is not None and "opset" not in format.write_options:
        raise GraphFerryError("an opset applies only to ONNX files")
    if not format.markers and path.is_dir():
        raise GraphFerryError(f"cannot write {path}: it is a folder")
    check_replaceable_folder(path)
    return format


def save(program: Program, path: Path, options: Options) -> Written:
    """Write `program`. If that fails, whatever was at `path` is left as it was."""
    format = check_destination(path, options)
    assert format.write is not None
    settings = {name: getattr(options, name) for name in format.write_options}
    ends = Ends.of(program, options)
    changed = ends.applied(program)
    if options.float16 and "float16" not in settings:
        changed = replace(changed, graph=with_float16_weights(changed.graph))
    with staged_model(path) as temporary:
        written = format.write(changed, temporary, **settings) or Written()

    def in_file(names: Iterable[str], by_format: Mapping[str, str]) -> dict[str, str]:
        asked = {name: ends.names.get(name, name) for name in names}
        final = {name: by_format.get(new, new) for name, new in asked.items()}
        return {name: new for name, new in final.items() if new != name}

    if not ends.names:
        return written
    return replace(
        written,
        renamed_inputs=in_file([*program.inputs, *program.unused_inputs], written.renamed_inputs),
        renamed_outputs=in_file(program.outputs, written.renamed_outputs),
    )
