"""Writing an ONNX file, with its weights beside it if they are too large for one protobuf."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import onnx

from graphferry.formats.onnx.tensors import encode_dtype, raw_field
from graphferry.formats.payloads import Payloads
from graphferry.formats.wire import Encoded
from graphferry.graph.dtypes import Array

MOST_INLINE_BYTES = 2**31 - 2**26
"""A protobuf message must stay under 2 GiB; this leaves room for the graph."""
_LEAST_EXTERNAL_BYTES = 1024
_ALIGNMENT = 4096


def stored_tensors(graph: Any) -> Iterator[Any]:
    """Every TensorProto in a graph or a function."""
    yield from getattr(graph, "initializer", ())
    for sparse in getattr(graph, "sparse_initializer", ()):
        yield from (sparse.values, sparse.indices)
    for attr in (attr for node in graph.node for attr in node.attribute):
        yield from attr.tensors
        if attr.HasField("t"):
            yield attr.t
        if attr.HasField("sparse_tensor"):
            yield from (attr.sparse_tensor.values, attr.sparse_tensor.indices)
        if attr.HasField("g"):
            yield from stored_tensors(attr.g)


def is_bulky(array: Array) -> bool:
    """Whether `array` is worth keeping out of the messages, and is stored as it lies in memory."""
    return (
        array.nbytes >= _LEAST_EXTERNAL_BYTES
        and array.dtype.kind in "biuf"
        and array.dtype.isbuiltin != 2
    )


def write_model(
    model: Any, path: Path, weights: Mapping[str, Array] = {}, payloads: Payloads | None = None
) -> None:
    """Write `model`, whose tokens are those of `payloads`, with `weights` as further initialisers.

    If all of the data is too large for a protobuf, it goes to `path` + ".data".
    """
    payloads = payloads or Payloads()
    for name, array in weights.items():
        model.graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=encode_dtype(array.dtype),
            raw_data=payloads.token(array),
        )
    tensors = list(stored_tensors(model.graph))
    if sum(max(t.ByteSize(), payloads.size(raw_field(t))) for t in tensors) > MOST_INLINE_BYTES:
        with path.with_name(f"{path.name}.data").open("wb") as file:
            for tensor in tensors:
                if payloads.size(raw_field(tensor)) >= _LEAST_EXTERNAL_BYTES:
                    _move_out(tensor, payloads, file)
    Encoded(model, payloads).write(path)


def _move_out(tensor: Any, payloads: Payloads, file: BinaryIO) -> None:
    offset, field = file.seek(-file.tell() % _ALIGNMENT, 1), raw_field(tensor)
    file.writelines(payloads.chunks(field))
    entries = {"location": Path(file.name).name, "offset": offset, "length": payloads.size(field)}
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    tensor.ClearField("raw_data")
    tensor.ClearField("float_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
