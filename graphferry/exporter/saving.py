"""Choosing the format to write a program in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphferry import ops
from graphferry.errors import GraphFerryError, suggestions
from graphferry.exporter.options import Options, Written
from graphferry.exporter.replacing import check_replaceable_folder, staged_model
from graphferry.formats.registry import FORMATS, Format
from graphferry.graph import Builder, Program, TensorType
from graphferry.graph.feeds import spelling
from graphferry.graph.rewrite import replay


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
    if options.channels_first:
        program = _with_channels_first(program, options.channels_first)
    with staged_model(path) as temporary:
        return format.write(program, temporary, **settings) or Written()


def channels_first_inputs(program: Program, names: Sequence[str]) -> list[str]:
    """`names` as the program spells them."""
    found = [spelling(name, program.inputs) for name in names]
    for name, ours in zip(names, found, strict=True):
        if ours is None:
            hint = suggestions(name, program.inputs)
            raise GraphFerryError(f"the model has no input named {name!r}.{hint}")
        if (program.input_values[ours].rank or 0) < 3 or ours in program.defaults:
            raise GraphFerryError(
                f"{name!r} is not a required input with spatial axes and channels"
            )
    return list(dict.fromkeys(filter(None, found)))


def _with_channels_first(program: Program, names: Sequence[str]) -> Program:
    moved = {program.input_values[name] for name in channels_first_inputs(program, names)}
    with Builder() as builder:
        args = []
        for value in program.graph.inputs:
            if value in moved:
                batch, *spatial, channels = value.tensor.labelled_shape or ()
                first = builder.input(TensorType(value.dtype, (batch, channels, *spatial)))
                args.append(ops.move_axis(first, 1, -1))
            else:
                args.append(builder.input(value.type))
        new = replay(program.graph, args)
        named = {
            name: new[value] for name, value in program.graph.names.items() if value not in moved
        }
        return replace(
            program, graph=builder.finish([new[y] for y in program.graph.outputs], named)
        )
