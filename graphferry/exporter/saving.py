"""Choosing the format to write a program in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from graphferry import ops
from graphferry.errors import GraphFerryError, suggestions
from graphferry.exporter.options import Options, Written
from graphferry.exporter.replacing import check_replaceable_folder, staged_model
from graphferry.graph import Builder, Program, TensorType
from graphferry.graph.feeds import spelling
from graphferry.graph.rewrite import replay


# Each writer is imported when it is used, since onnx is slow to load.
def _ferry(program: Program, path: Path, options: Options) -> Written:
    from graphferry.formats.ferry.writing import write_ferry

    write_ferry(program, path)
    return Written()


def _onnx(program: Program, path: Path, options: Options) -> Written:
    from graphferry.exporter.onnx.writer import write_onnx

    return write_onnx(program, path, options.opset)


def _graph_def(program: Program, path: Path, options: Options) -> Written:
    from graphferry.exporter.tensorflow.files import write_graph_def

    return write_graph_def(program, path)


def _saved_model(program: Program, path: Path, options: Options) -> Written:
    from graphferry.exporter.tensorflow.files import write_saved_model

    return write_saved_model(program, path)


class Exporter(NamedTuple):
    suffix: str | None
    """The suffix that stands for the format, if one does."""
    write: Callable[[Program, Path, Options], Written]


EXPORTERS = {
    "ferry": Exporter(".ferry", _ferry),
    "onnx": Exporter(".onnx", _onnx),
    "graph_def": Exporter(".pb", _graph_def),
    "saved_model": Exporter(None, _saved_model),
}


def choose_format(path: Path, format: str | None = None) -> str:
    """The key of `EXPORTERS` that `format` names, or else the suffix of `path`."""
    if format is not None:
        if format.lower() not in EXPORTERS:
            raise GraphFerryError(f"unknown format {format!r}; choose from {', '.join(EXPORTERS)}")
        return format.lower()
    by_suffix = {exporter.suffix: name for name, exporter in EXPORTERS.items() if exporter.suffix}
    if path.suffix.lower() not in by_suffix:
        raise GraphFerryError(
            f"cannot tell which format to write from the name {path.name!r}; "
            f"end it with {' or '.join(by_suffix)}, or give --format saved_model"
        )
    return by_suffix[path.suffix.lower()]


def check_destination(path: Path, options: Options) -> Exporter:
    """The exporter for `path`, once it is clear that writing there loses nothing but an old model."""
    format = choose_format(path, options.format)
    if options.opset is not None and format != "onnx":
        raise GraphFerryError("an opset applies only to ONNX files")
    if format != "saved_model" and path.is_dir():
        raise GraphFerryError(f"cannot write {path}: it is a folder")
    check_replaceable_folder(path)
    return EXPORTERS[format]


def save(program: Program, path: Path, options: Options) -> Written:
    """Write `program`. If that fails, whatever was at `path` is left as it was."""
    exporter = check_destination(path, options)
    if options.channels_first:
        program = _with_channels_first(program, options.channels_first)
    with staged_model(path) as temporary:
        return exporter.write(program, temporary, options)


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
