"""TensorFlow's lookup tables, kept as sorted keys with their values."""

from __future__ import annotations

import codecs
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, counted
from graphferry.graph import Shape, Value
from graphferry.graph.dtypes import INT32, INT64, STRING, Array, DType, zeros
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.state import Site, Slot
from graphferry.mappings.tensorflow.variables import shared_name_of

_LINE_NUMBER, _WHOLE_LINE = -1, -2
_SHARING = ["use_node_name_sharing"]


@dataclass(eq=False)
class Table:
    keys: Slot
    values: Slot
    key_dtype: DType
    value_dtype: DType
    is_mutable: bool
    value_shape: tuple[int, ...] = ()
    reserved: Array | None = None
    """The keys that mark the empty and the deleted buckets of a dense table."""

    def read(self) -> tuple[Value, Value]:
        if not self.keys.has_value:
            raise GraphFerryError(
                "its lookup table is never filled; freeze the graph together with the table's "
                "initialiser, or load the SavedModel that it came from"
            )
        return self.keys.read(), self.values.read()

    def entries(self, keys: Value, values: Value) -> tuple[Value, Value]:
        """`keys` as a vector, and `values` with a row for each."""
        keys = ops.flatten(keys)
        values = ops.reshape(values, [-1, *self.value_shape])
        fits = ops.equal(ops.size_of(keys), ops.size_of(values, 0))
        ops.check(fits, message="each key of the table needs one value")
        return keys, values

    def write(self, keys: Value, values: Value) -> None:
        """Of equal keys the last wins, but in a table that is filled once they must agree."""
        keys, values = keys[::-1], values[::-1]
        distinct, first, inverse, _ = ops.unique(keys, ascending=True)
        kept = ops.gather(values, first)
        if not self.is_mutable:
            agree = ops.equal(ops.gather(kept, inverse), values) | ops.equal(
                ops.gather(first, inverse), ops.arange(0, ops.size_of(keys), 1)
            )
            ops.check(agree, message="the table has different values for the same key")
        self.keys.write(distinct)
        self.values.write(kept)

    def is_usable(self, keys: Value) -> Value:
        return ops.reduce_all(ops.not_equal(keys[..., None], ops.constant(self.reserved)), -1)

    def check_keys(self, keys: Value) -> None:
        if self.reserved is not None:
            ops.check(self.is_usable(keys), message="the empty and the deleted key cannot be used")


def _declared(
    site: Site, container: str, shared_name: str, dtypes: tuple[DType, DType], **details: Any
) -> Table:
    name, shape = shared_name_of(site, shared_name), details.get("value_shape", ())
    if shape is None or len(shape) > 1 or not all(shape):
        raise GraphFerryError("a table's values must be scalars, or vectors of a known length")

    def slot(part: str, dtype: DType, *sizes: int) -> Slot:
        empty = ops.constant(zeros((0, *sizes), dtype)) if details["is_mutable"] else None
        return site.store.slot(f"{name}/{part}:0", empty)

    def make() -> Table:
        return Table(slot("keys", dtypes[0]), slot("values", dtypes[1], *shape), *dtypes, **details)

    return site.store.shared(("table", container, name), make)


@tensorflow_op("HashTableV2", "HashTable", "AnonymousHashTable", ignores=_SHARING)
def fixed_table(
    *, key_dtype: DType, value_dtype: DType, site: Site, container: str = "", shared_name: str = ""
) -> Table:
    return _declared(site, container, shared_name, (key_dtype, value_dtype), is_mutable=False)


@tensorflow_op(
    "MutableHashTableV2",
    "MutableHashTable",
    "MutableHashTableOfTensorsV2",
    "MutableHashTableOfTensors",
    ignores=_SHARING,
)
def mutable_table(
    *,
    container: str,
    shared_name: str,
    key_dtype: DType,
    value_dtype: DType,
    site: Site,
    value_shape: Shape = (),
) -> Table:
    dtypes = key_dtype, value_dtype
    return _declared(site, container, shared_name, dtypes, is_mutable=True, value_shape=value_shape)


@tensorflow_op(
    "MutableDenseHashTableV2",
    ignores=[*_SHARING, "initial_num_buckets", "max_load_factor"],
    limits="Keys must be scalars, and the empty and the deleted key constant.",
)
def dense_table(
    empty: Value,
    deleted: Value,
    *,
    container: str,
    shared_name: str,
    value_dtype: DType,
    value_shape: Shape,
    site: Site,
) -> Table:
    if empty.rank or deleted.rank:
        raise GraphFerryError("a dense table whose keys are vectors is not supported")
    reserved = ops.stack([empty, deleted]).static("the empty and the deleted key")
    details = {"value_shape": value_shape, "reserved": np.array(reserved, empty.dtype)}
    dtypes = empty.dtype, value_dtype
    return _declared(site, container, shared_name, dtypes, is_mutable=True, **details)


@tensorflow_op("LookupTableImportV2", "LookupTableImport", "InitializeTableV2", "InitializeTable")
def fill(table: Table, keys: Value, values: Value) -> None:
    keys, values = table.entries(keys, values)
    if table.reserved is not None:
        # A dense table is saved with all its buckets, used or not.
        keys, values = ops.compress_rows(table.is_usable(keys), keys, values)
    # A table that cannot change keeps its first contents.
    if table.is_mutable or not table.keys.has_value:
        table.write(keys, values)


@tensorflow_op("LookupTableInsertV2", "LookupTableInsert")
def insert(table: Table, keys: Value, values: Value) -> None:
    table.check_keys(keys)
    pairs = zip(table.read(), table.entries(keys, values), strict=True)
    table.write(*(ops.concat(old, new) for old, new in pairs))


@tensorflow_op("LookupTableRemoveV2")
def remove(table: Table, unwanted: Value) -> None:
    if not table.is_mutable:
        raise GraphFerryError("keys can be removed only from a mutable table")
    table.check_keys(unwanted)
    keys, values = table.read()
    table.write(*ops.compress_rows(~ops.is_in(keys, unwanted), keys, values))


@tensorflow_op("LookupTableFindV2", "LookupTableFind")
def find(table: Table, queries: Value, default: Value) -> Value:
    table.check_keys(queries)
    keys, values = table.read()
    places = ops.find_sorted(keys, queries)
    # A query that is not found reads one more row, which is the default if all share it.
    if default.rank == len(table.value_shape):
        return ops.gather(ops.concat(values, default[None]), places)
    widths = [[0, 1], *[[0, 0]] * len(table.value_shape)]
    found = ops.gather(ops.pad(values, widths, ops.zero(values.dtype)), places)
    return ops.select(places[..., None] >= 0 if table.value_shape else places >= 0, found, default)


@tensorflow_op("LookupTableSizeV2", "LookupTableSize")
def size(table: Table) -> Value:
    return ops.size_of(table.read()[0]) if table.keys.has_value else ops.constant(0, INT64)


@tensorflow_op(
    "LookupTableExportV2",
    "LookupTableExport",
    limits="Keys come in ascending order; TensorFlow promises none. A dense table is refused.",
)
def export(table: Table) -> tuple[Value, Value]:
    if table.reserved is not None:
        raise GraphFerryError("a dense table exports its buckets, whose layout is not kept")
    return table.read()


@tensorflow_op(
    "InitializeTableFromTextFileV2",
    "InitializeTableFromTextFile",
    limits="The file must be in the model's folder.",
)
def fill_from_file(
    table: Table,
    filename: Value,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int,
    delimiter: str,
    offset: int,
    site: Site,
) -> None:
    path = site.asset(os.fsdecode(filename.static("the name of the file")))
    lines = _lines_of(path, vocab_size)

    def column(index: int, dtype: DType) -> Value:
        if index == _LINE_NUMBER:
            return ops.constant(np.arange(len(lines)) + offset, dtype)
        fields = [
            line if index == _WHOLE_LINE else line.split(delimiter.encode())[index]
            for line in lines
        ]
        text = ops.constant(np.array(fields, STRING))
        if dtype == STRING:
            return text
        # TensorFlow adds the offset to int32 columns, and to no others.
        return ops.string_to_number(text, dtype) + (offset if dtype == INT32 else 0)

    fill(table, column(key_index, table.key_dtype), column(value_index, table.value_dtype))


def _lines_of(path: Path, count: int) -> list[bytes]:
    """The first `count` lines of a vocabulary, or all of them if `count` is negative."""
    if not (content := path.read_bytes()):
        raise GraphFerryError(f"{path.name} is empty")
    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise GraphFerryError(
            f"{path.name} begins with a byte order mark, which TensorFlow would take for part of "
            "the first entry; save the file as UTF-8 without one"
        )
    lines = [line.removesuffix(b"\r") for line in content.removesuffix(b"\n").split(b"\n")]
    if len(lines) < count:
        raise GraphFerryError(f"{path.name} has {counted(len(lines), 'line')}, but needs {count}")
    lines = lines if count < 0 else lines[:count]
    for number, line in enumerate(lines, 1):
        if not line:
            raise GraphFerryError(f"line {number} of {path.name} is empty; remove it")
        if b"\r" in line:
            raise GraphFerryError(
                f"line {number} of {path.name} holds a carriage return, where TensorFlow does not "
                "end a line; save the file with LF or CRLF line endings"
            )
    return lines
