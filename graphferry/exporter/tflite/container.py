"""The bytes of a TFLite file. Large weights are streamed in after the tables, and never copied."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from importlib import metadata
from typing import BinaryIO

from flatbuffers.table import Table

from graphferry.exporter.tflite.subgraphs import Tables
from graphferry.formats.payloads import BULKY_BYTES, array_chunks
from graphferry.formats.tflite.flatbuffer import encode
from graphferry.formats.tflite.schema import TABLES, Record, operator_code
from graphferry.formats.tflite.tensors import to_bytes
from graphferry.graph.dtypes import STRING, Array, bit_width

MOST_BYTES = 2**31 - 2
"""The size of the largest flatbuffer. In a larger file, the weights lie outside it."""
_ALIGNMENT = 16
_WORD = 4


def write_model(
    tables: Tables, inputs: Sequence[str], outputs: Sequence[str], file: BinaryIO
) -> None:
    """`inputs` and `outputs` are the signature's names for the ends of the first subgraph."""
    stored = {number: _as_stored(array) for number, array in enumerate(tables.buffers, 1)}
    bulky = {number: array for number, array in stored.items() if array.nbytes >= BULKY_BYTES}
    model = _model(tables, inputs, outputs)

    def encoded(placeholder: Record) -> memoryview:
        buffers = [placeholder if n in bulky else {"data": to_bytes(x)} for n, x in stored.items()]
        return encode(model | {"buffers": [{}, *buffers]})

    head = encoded({"data": b""})
    if is_outside := _starts(len(head), list(bulky.values()))[-1] > MOST_BYTES:
        head = encoded({"offset": 1, "size": 1})
    starts = _starts(len(head), list(bulky.values()))
    for (number, array), start in zip(bulky.items(), starts, strict=False):
        if is_outside:
            struct.pack_into("<Q", head, _field(head, number, "offset"), start)
            struct.pack_into("<Q", head, _field(head, number, "size"), array.nbytes)
        else:
            pointer = _field(head, number, "data")
            struct.pack_into("<I", head, pointer, start - _WORD - pointer)
    file.write(head)
    for array, start in zip(bulky.values(), starts, strict=False):
        file.write(
            struct.pack("<I", 0 if is_outside else array.nbytes).rjust(start - file.tell(), b"\0")
        )
        file.writelines(array_chunks(array))
    file.write(bytes(_ALIGNMENT))  # XNNPACK reads a little past the end of a tensor.


def _as_stored(array: Array) -> Array:
    is_packed = array.dtype == STRING or (array.dtype.isbuiltin == 2 and bit_width(array.dtype) < 8)
    return to_bytes(array) if is_packed else array


def _starts(end: int, arrays: Sequence[Array]) -> list[int]:
    """Where each array begins, aligned and after a word for its length, and where the last ends."""
    starts = []
    for array in arrays:
        starts.append(-(-(end + _WORD) // _ALIGNMENT) * _ALIGNMENT)
        end = starts[-1] + array.nbytes
    return [*starts, end + _ALIGNMENT]


def _field(data: memoryview, buffer: int, name: str) -> int:
    """The position in `data` of a field of one of the model's buffers."""

    def offset(table: Table, kind: str, field: str) -> int:
        return int(table.Offset(4 + 2 * TABLES[kind][field].slot))

    model = Table(data, Table(data, 0).Indirect(0))
    first = model.Vector(offset(model, "Model", "buffers"))
    table = Table(data, model.Indirect(first + _WORD * buffer))
    return int(table.Pos) + offset(table, "Buffer", name)


def _model(tables: Tables, inputs: Sequence[str], outputs: Sequence[str]) -> Record:
    def named(names: Sequence[str], tensors: Sequence[int]) -> list[Record]:
        return [{"name": n, "tensor_index": t} for n, t in zip(names, tensors, strict=True)]

    main = tables.subgraphs[0]
    signature = {
        "signature_key": "serving_default",
        "inputs": named(inputs, main.inputs),
        "outputs": named(outputs, main.outputs),
    }
    return {
        "version": 3,
        "description": f"graphferry {metadata.version('graphferry')}",
        "operator_codes": [operator_code(*code) for code in tables.versions.items()],
        "subgraphs": [subgraph.record() for subgraph in tables.subgraphs],
        "signature_defs": [signature],
    }
