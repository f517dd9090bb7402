"""A TFLite file as nested records, and back. `schema.Record` describes them."""

from __future__ import annotations

import struct
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from graphferry.errors import GraphFerryError
from graphferry.formats.tflite.schema import ENUMS, TABLES, Field, Record, defaults, member
from graphferry.graph.dtypes import Array

IDENTIFIER = b"TFL3"
UNKNOWN_FIELD = "unknown_field_"
"""Followed by a slot, it is the key for a field of a newer schema. Such a field is not written."""
_SCALARS = {
    name.removesuffix("Flags").lower(): flags
    for name, flags in vars(number_types).items()
    if name.endswith("Flags")
}
_OFFSET = 4
_ALIGNMENT = 16  # LiteRT computes on weights where they lie in the file.
MAX_SHARING = 16
"""How many times over the bytes of a file may be read, through offsets that share a target."""


def decode(data: bytes | Array) -> Record:
    """The `Model` in `data`, with every field present. Its arrays are views of `data`."""
    try:
        return _Decoder(memoryview(data)).table("Model", 0)  # type: ignore[arg-type]
    except (struct.error, TypeError, ValueError, OverflowError):
        raise GraphFerryError(
            "this TFLite file is truncated or damaged: an offset points outside it"
        ) from None


class _Decoder:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.root = Table(data, 0)
        # Offsets may share a target, so a small file could otherwise decode to any size.
        self.budget = MAX_SHARING * len(data)

    def _spend(self, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            raise GraphFerryError("this TFLite file is damaged: its tables overlap")

    def table(self, name: str, pointer: int) -> Record:
        table = Table(self.data, self.root.Indirect(pointer))
        vtable = table.Pos - table.Get(number_types.SOffsetTFlags, table.Pos)
        size = table.Get(number_types.VOffsetTFlags, vtable)
        offsets = np.frombuffer(self.data, "<u2", max(size // 2, 2), vtable)[2:].tolist()
        self._spend(16 + size)
        record, known = defaults(name), 0
        for key, field in TABLES[name].items():
            known = field.slot + 1
            if field.slot >= len(offsets) or not offsets[field.slot]:
                continue
            position = table.Pos + offsets[field.slot]
            if field.vector:
                record[key] = self._vector(field, position)
            elif field.type != "union":
                record[key] = self._item(field, position)
            elif record[f"{key}_type"] in TABLES:
                record[key] = self.table(record[f"{key}_type"], position)
        unknown = (slot for slot in range(known, len(offsets)) if offsets[slot])
        return record | {f"{UNKNOWN_FIELD}{slot}": True for slot in unknown}

    def _item(self, field: Field, position: int) -> Any:
        if field.type in TABLES:
            return self.table(field.type, position)
        if field.type == "string":
            return self._array("uint8", position).tobytes().decode(errors="backslashreplace")
        number = self.root.Get(_SCALARS[field.type], position)
        return member(field.enum, number) if field.enum else number

    def _array(self, dtype: str, pointer: int) -> Array:
        start = self.root.Indirect(pointer)
        length = self.root.Get(number_types.UOffsetTFlags, start)
        array: Array = np.frombuffer(self.data, dtype, length, start + _OFFSET)
        self._spend(array.nbytes)
        return array

    def _vector(self, field: Field, pointer: int) -> Any:
        if field.type in _SCALARS and not field.enum:
            return self._array(field.type, pointer)
        items = self._array(field.type if field.enum else "uint32", pointer)
        start = self.root.Indirect(pointer) + _OFFSET
        return [self._item(field, start + i * items.itemsize) for i in range(len(items))]


def encode(model: Record, size_hint: int = 1024) -> memoryview:
    """The file for a `Model`. Fields may be left out, and vectors may be any sequence or bytes.

    `size_hint` is the size to allocate at first, which saves copying a large model as it grows.
    """
    builder = flatbuffers.Builder(size_hint)
    builder.Finish(_encode_table(builder, "Model", model), IDENTIFIER)
    return memoryview(builder.Bytes)[builder.Head() :]


def _encode_table(builder: flatbuffers.Builder, name: str, record: Record) -> int:
    fields = TABLES[name]
    given = {k: v for k, v in record.items() if v is not None and not k.startswith(UNKNOWN_FIELD)}
    offsets = {}
    for key, value in given.items():
        field = fields[key]
        if field.vector:
            offsets[key] = _encode_vector(builder, field, value)
        elif field.type not in _SCALARS:
            kind = record[f"{key}_type"] if field.type == "union" else field.type
            offsets[key] = _encode_item(builder, kind, value)
    builder.StartObject(max((field.slot + 1 for field in fields.values()), default=0))
    for key, value in given.items():
        field = fields[key]
        if key in offsets:
            builder.PrependUOffsetTRelativeSlot(field.slot, offsets[key], 0)
        else:
            flags = _SCALARS[field.type]
            builder.PrependSlot(
                flags, field.slot, flags.py_type(_code(field, value)), field.default
            )
    return int(builder.EndObject())


def _code(field: Field, value: Any) -> Any:
    return ENUMS[field.enum][value] if field.enum and isinstance(value, str) else value


def _encode_item(builder: flatbuffers.Builder, kind: str, value: Any) -> int:
    return builder.CreateString(value) if kind == "string" else _encode_table(builder, kind, value)


def _encode_vector(builder: flatbuffers.Builder, field: Field, items: Any) -> int:
    if field.type not in _SCALARS:
        offsets = [_encode_item(builder, field.type, item) for item in items]
        builder.StartVector(_OFFSET, len(offsets), _OFFSET)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())
    if isinstance(items, bytes | bytearray | memoryview):
        items = np.frombuffer(items, np.uint8)
    array = np.asarray([_code(field, x) for x in items] if field.enum else items, field.type)
    if field.type == "uint8":
        builder.Prep(_ALIGNMENT, array.size)
    return int(builder.CreateNumpyVector(array))
