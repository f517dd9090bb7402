"""Finding the shards of a job's inputs, and reading a few of their rows at a time."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.api.array_files import read_feeds, reading, sole_input
from graphferry.api.model import Model
from graphferry.errors import GraphFerryError, counted, suggestions
from graphferry.graph import TensorType
from graphferry.graph.dtypes import Array
from graphferry.graph.feeds import conform, spelling
from graphferry.graph.types import format_shape

Given = Sequence[tuple[str | None, Any]]
"""Paths and arrays, each with the name of its input or `None`."""


@dataclass(frozen=True, eq=False)
class Table:
    """An array in memory or in an .npy file."""

    source: Path | Array
    shape: tuple[int, ...]

    @classmethod
    def of(cls, source: Path | Array) -> Table:
        return cls(source, _mapped(source).shape)

    def read(self, rows: Any) -> Array:
        # The file is mapped afresh each time: the pages that a map has touched count as memory.
        array = _mapped(self.source)
        if array.shape != self.shape:
            raise GraphFerryError(f"{self.source} changed during the run; run it again")
        if isinstance(self.source, Path) and isinstance(rows, slice) and array.flags.c_contiguous:
            return _read_rows(array, rows)
        return np.array(array[rows], order="C")


def _read_rows(array: Any, rows: slice) -> Array:
    """Not through the map, which would kill the process if the file were cut short meanwhile."""
    shape, path = array[rows].shape, Path(array.filename)
    offset = array.offset + rows.start * math.prod(shape[1:]) * array.itemsize
    with reading(path):
        return np.fromfile(path, array.dtype, math.prod(shape), offset=offset).reshape(shape)


def _mapped(source: Path | Array) -> Array:
    if not isinstance(source, Path):
        return source
    with reading(source):
        return np.lib.format.open_memmap(source, "r")


@dataclass(frozen=True, eq=False)
class Shard:
    """Consecutive rows of all the streamed inputs."""

    name: str
    rows: int
    places: Mapping[str, tuple[Table, int]]
    """For each input, where the shard's first row lies."""

    @property
    def row_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(table.shape[1:] for table, _ in self.places.values())

    def read(self, rows: range | Array) -> dict[str, Array]:
        def moved(by: int) -> Any:
            return slice(rows.start + by, rows.stop + by) if isinstance(rows, range) else rows + by

        return {name: table.read(moved(first)) for name, (table, first) in self.places.items()}


@dataclass(frozen=True)
class Inputs:
    shards: Sequence[Shard]
    whole: Mapping[str, Any]
    """The feeds that every batch gets in full."""
    fixed_rows: int | None
    """The only number of rows that the model takes, if there is one."""
    has_folder: bool


def open_inputs(model: Model, given: Given, whole: Collection[str]) -> Inputs:
    feeds: dict[str, Any] = {}
    for name, data in _named(model, given):
        name = spelling(name, model.inputs) or name
        if name in feeds:
            raise GraphFerryError(f"input {name!r} is fed twice")
        if name in model.inputs:
            feeds[name] = data
        elif spelling(name, model.program.unused_inputs) is None:
            model.arguments({name: None})  # which refuses it, with suggestions
    tensors = {n: x for n, x in feeds.items() if isinstance(model.inputs[n], TensorType)}
    folders = {n: _listed(x) for n, x in tensors.items() if isinstance(x, Path) and x.is_dir()}
    tables = {n: Table.of(x) for n, x in feeds.items() if _is_array(x) and n not in folders}
    rows = {n: sum(table.shape[0] for table in folder.values()) for n, folder in folders.items()}
    rows |= {n: table.shape[0] for n, table in tables.items() if table.shape and n in tensors}
    rows = _streamed(model, rows, folders, {_known(name, feeds, folders) for name in whole})
    shared = {n: tables[n].read(...) if n in tables else feeds[n] for n in feeds if n not in rows}
    shards = _shards({n: tables[n] for n in rows if n in tables}, folders)
    fixed = next(filter(None, (_declared_rows(model, name) for name in rows)), None)
    return Inputs(shards, shared, fixed, bool(folders))


def _is_array(data: Any) -> bool:
    return isinstance(data, Path | np.ndarray)


def _named(model: Model, given: Given) -> Iterator[tuple[str, Any]]:
    """Folders and .npy files stay paths; anything else is read now."""
    for name, data in given:
        if isinstance(data, str | os.PathLike):
            data = Path(data)
            if not data.is_dir() and data.suffix.lower() != ".npy":
                feeds = read_feeds([(name, data)], model.inputs)
                yield from ((n, _in_memory(model, n, x)) for n, x in feeds.items())
                continue
        name = name or sole_input(model.inputs, data if isinstance(data, Path) else "the array")
        yield name, _in_memory(model, name, data)


def _in_memory(model: Model, name: str, data: Any) -> Any:
    type = model.inputs.get(spelling(name, model.inputs) or name)
    if _is_array(data) or not isinstance(type, TensorType):
        return data
    return conform(name, data, TensorType(type.dtype))


def _known(name: str, feeds: Collection[str], folders: Collection[str]) -> str:
    ours = spelling(name, feeds)
    if ours is None:
        raise GraphFerryError(f"--whole {name!r} is not a given input.{suggestions(name, feeds)}")
    if ours in folders:
        raise GraphFerryError(f"--whole {name!r} needs a file, not a folder")
    return ours


def _listed(folder: Path) -> dict[str, Table]:
    """The shards by file name, with numbers in the names ordered by value."""

    def natural(path: Path) -> tuple[list[Any], str]:
        words = re.split(r"(\d+)", path.stem.casefold())
        return [int(word) if i % 2 else word for i, word in enumerate(words)], path.name

    with reading(folder):
        paths = [p for p in folder.iterdir() if p.suffix.lower() == ".npy" and p.name[0] != "."]
    if not paths:
        raise GraphFerryError(f"{folder} holds no .npy files")
    tables = {path.name: Table.of(path) for path in sorted(paths, key=natural)}
    for table in tables.values():
        if not table.shape:
            raise GraphFerryError(f"{table.source} holds a scalar, and so has no rows")
    return tables


def _declared_rows(model: Model, name: str) -> int | None:
    type: Any = model.inputs[name]
    return type.shape[0] if type.shape else None


def _streamed(
    model: Model, rows: Mapping[str, int], folders: Collection[str], whole: Collection[str]
) -> dict[str, int]:
    """The inputs to split into batches, with their rows."""
    rows = {name: count for name, count in rows.items() if name not in whole}
    if not rows:
        raise GraphFerryError("no input has a batch axis; give an array or a folder with --input")
    # An input that already has its declared size is a parameter, unless all of them do.
    rows = {n: c for n, c in rows.items() if n in folders or c != _declared_rows(model, n)} or rows
    longest = max(rows, key=rows.__getitem__)
    if not rows[longest]:
        raise GraphFerryError(f"input {longest!r} has no rows")
    for name, count in rows.items():
        if count != rows[longest] and (count != 1 or name in folders):
            raise GraphFerryError(
                f"input {longest!r} has {counted(rows[longest], 'row')}, but {name!r} has "
                f"{count:,}; if one of them has no batch axis, name it with --whole"
            )
    return {name: count for name, count in rows.items() if count == rows[longest]}


def _shards(tables: Mapping[str, Table], folders: Mapping[str, Mapping[str, Table]]) -> list[Shard]:
    if not folders:
        rows = next(iter(tables.values())).shape[0]
        return [Shard("the input", rows, {name: (table, 0) for name, table in tables.items()})]
    (leader, names), *_ = folders.items()
    columns = {name: list(folder.values()) for name, folder in folders.items()}
    sizes = [table.shape[0] for table in columns[leader]]
    for name, column in columns.items():
        if [table.shape[0] for table in column] != sizes:
            raise GraphFerryError(
                f"the shards of {leader!r} and {name!r} do not pair up: "
                "the folders need as many files, with as many rows in each pair"
            )
    return [
        Shard(
            file,
            sizes[i],
            {name: (column[i], 0) for name, column in columns.items()}
            | {name: (table, first) for name, table in tables.items()},
        )
        for i, (file, first) in enumerate(zip(names, accumulate([0, *sizes]), strict=False))
    ]


def require_alike(shards: Sequence[Shard]) -> None:
    for shard in shards:
        if shard.row_shapes != shards[0].row_shapes:
            found = [" and ".join(map(format_shape, s.row_shapes)) for s in (shards[0], shard)]
            raise GraphFerryError(
                f"{shards[0].name} has rows of shape {found[0]}, but {shard.name} has {found[1]}; "
                "give -o a folder, to get a result for each shard"
            )
