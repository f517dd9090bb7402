"""Reading the tensors of a checkpoint, in either of TensorFlow's formats."""

from __future__ import annotations

import math
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphferry.errors import GraphFerryError
from graphferry.formats.payloads import Payloads, Span
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.sstable import damaged, masked_crc, read_table
from graphferry.formats.tensorflow.tensors import (
    cut_strings,
    decode_dtype,
    decode_tensor,
    encode_shape,
    from_bytes,
    read_varint,
    sized,
)
from graphferry.graph.dtypes import STRING, Array, zeros
from graphferry.graph.types import format_shape

_BIG_ENDIAN = 1
_BUNDLE_VERSION = 1
_WHOLE_AXIS = (0, -1)

Extents = Sequence[tuple[int, int]]
"""A slice of a tensor, as the start and the length along each axis."""


class Checkpoint(ABC):
    """Saved tensors by name. The contents of one are read only when it is asked for."""

    def __init__(self, table: Path) -> None:
        self._table = dict(read_table(table.read_bytes()))

    @abstractmethod
    def __contains__(self, name: bytes) -> bool: ...

    @abstractmethod
    def describe(self, name: bytes) -> tuple[int, Any, Sequence[Any]]:
        """A tensor's DataType, its TensorShapeProto, and the slices in which it was saved."""

    @abstractmethod
    def _stored(self, name: bytes, extents: Extents | None) -> Array:
        """One of the slices in which a tensor was saved, or all of one that was saved whole."""

    def read(self, name: bytes, spec: bytes = b"") -> Array:
        """A tensor, or the part of it that `spec` gives, with its checksums verified."""
        number, shape_proto, slices = self.describe(name)
        dtype = decode_dtype(number)
        shape = sized(shape_proto, dtype, limited=False)
        wanted = _ranges(_parsed_spec(spec, shape, name), shape, name)
        if not slices:
            whole = self._stored(name, None)
            return whole[_within(wanted)] if spec else whole
        parts = []
        for part in slices:
            extents = [(e.start, e.length if e.HasField("length") else -1) for e in part.extent]
            held = _ranges(extents, shape, name)
            if all(common := _intersection(held, wanted)):
                piece = self._stored(name, extents)
                if piece.shape != tuple(map(len, held)) or piece.dtype != dtype:
                    raise damaged(f"a slice of {_shown(name)} does not fit it")
                parts.append((_within(common, wanted), piece[_within(common, held)]))
        if sum(piece.size for _, piece in parts) != math.prod(map(len, wanted)):
            raise damaged(f"the slices of {_shown(name)} do not cover it")
        if len(parts) == 1:
            return parts[0][1]
        result = zeros(tuple(map(len, wanted)), dtype)
        for subscript, piece in parts:
            result[subscript] = piece
        return result

    def _parsed(self, kind: str, key: bytes) -> Any:
        if key not in self._table:
            raise _missing(key)
        try:
            return message(kind).FromString(self._table[key])
        except DecodeError:
            raise damaged(f"its entry {key!r} cannot be parsed") from None


class Bundle(Checkpoint):
    """An index, and the data shards that it points into. `locate` gives a file's checked path."""

    def __init__(
        self, prefix: str, locate: Callable[[str], Path], payloads: Payloads | None = None
    ) -> None:
        super().__init__(locate(f"{prefix}.index"))
        self._prefix, self._locate, self._payloads = prefix, locate, payloads or Payloads()
        self._header = self._parsed("BundleHeaderProto", b"")
        if self._header.version.min_consumer > _BUNDLE_VERSION:
            raise GraphFerryError("the checkpoint is in a newer format. Upgrade graphferry")

    def __contains__(self, name: bytes) -> bool:
        return name in self._table

    def describe(self, name: bytes) -> tuple[int, Any, Sequence[Any]]:
        entry = self._parsed("BundleEntryProto", name)
        return entry.dtype, entry.shape, entry.slices

    def _stored(self, name: bytes, extents: Extents | None) -> Array:
        key = name if extents is None else _slice_key(name, extents)
        entry = self._parsed("BundleEntryProto", key)
        dtype = decode_dtype(entry.dtype)
        shape = sized(entry.shape, dtype, limited=False)
        shard = self._locate(
            f"{self._prefix}.data-{entry.shard_id:05}-of-{self._header.num_shards:05}"
        )
        if min(entry.offset, entry.size) < 0 or entry.offset + entry.size > shard.stat().st_size:
            raise damaged(f"{shard.name} is truncated")
        content: Any = self._payloads.read(span := Span(shard, entry.offset, entry.size))
        order = ">" if self._header.endianness == _BIG_ENDIAN else "<"
        if dtype == STRING:
            content = content.tobytes()
            # Lengths as varints, a checksum of them, and the text. The checksum sees 32-bit lengths.
            lengths, offset = [], 0
            for _ in range(math.prod(shape)):
                length, offset = read_varint(content, offset)
                lengths.append(length)
            tensor = cut_strings(content[offset + 4 :], lengths).reshape(shape)
            content = struct.pack(f"{order}{len(lengths)}I", *lengths) + content[offset:]
        else:
            tensor = from_bytes(content, dtype, shape)
            tensor = tensor.byteswap() if order == ">" else tensor
        if not self._payloads.is_mapped(span) and masked_crc(content) != entry.crc32c:
            raise damaged(f"the checksum of {_shown(name)} is wrong")
        return tensor


class SingleFileCheckpoint(Checkpoint):
    """TensorFlow's first format, in which the table holds the tensors themselves."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        listed = self._parsed("SavedTensorSlices", b"").meta.tensor
        self._tensors = {tensor.name.encode(): tensor for tensor in listed}

    def __contains__(self, name: bytes) -> bool:
        return name in self._tensors

    def describe(self, name: bytes) -> tuple[int, Any, Sequence[Any]]:
        if name not in self._tensors or not (tensor := self._tensors[name]).slice:
            raise _missing(name)
        return tensor.type, tensor.shape, tensor.slice

    def _stored(self, name: bytes, extents: Extents | None) -> Array:
        assert extents is not None
        number, shape, _ = self.describe(name)
        held = _ranges(extents, [dim.size for dim in shape.dim], name)
        values = self._parsed("SavedTensorSlices", _slice_key(name, extents)).data.data
        sizes = encode_shape(tuple(map(len, held)))
        values.ClearField("tensor_shape")
        values.MergeFrom(message("TensorProto")(dtype=number, tensor_shape=sizes))
        return decode_tensor(values)


def _shown(name: bytes) -> str:
    return repr(name.decode(errors="replace"))


def _missing(name: bytes) -> GraphFerryError:
    return GraphFerryError(f"the checkpoint has no entry {_shown(name)}")


def _parsed_spec(spec: bytes, shape: tuple[int, ...], name: bytes) -> Extents:
    """A spec such as "10 4 0,5:-" is the whole shape, and then each start and length."""
    if not spec:
        return [_WHOLE_AXIS] * len(shape)
    if not re.fullmatch(rb"(\d{1,18} )+((-|\d{1,18},\d{1,18})(:|\Z))+", spec):
        raise GraphFerryError(f"{_shown(spec)} is not a slice to restore")
    *sizes, extents = spec.split()
    if (expected := tuple(map(int, sizes))) != shape:
        raise GraphFerryError(
            f"the graph takes {_shown(name)} to have the shape {format_shape(expected)}, "
            f"but in the checkpoint it has {format_shape(shape)}"
        )
    pairs = (extent.partition(b",") for extent in extents.split(b":") if extent)
    return [(int(start), int(length)) if length else _WHOLE_AXIS for start, _, length in pairs]


def _ranges(extents: Extents, shape: Sequence[int], name: bytes) -> list[range]:
    pairs = list(zip(extents, shape, strict=False))
    if len(extents) != len(shape) or any(a < 0 or a + max(n, 0) > size for (a, n), size in pairs):
        raise damaged(f"a slice of {_shown(name)} does not fit it")
    return [range(start, size if length < 0 else start + length) for (start, length), size in pairs]


def _intersection(first: Sequence[range], second: Sequence[range]) -> list[range]:
    pairs = zip(first, second, strict=True)
    return [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]


def _within(part: Sequence[range], outer: Sequence[range] | None = None) -> Any:
    """The subscript of `part` in an array that holds `outer`, or else the whole tensor."""
    starts = [axis.start for axis in outer] if outer else [0] * len(part)
    return (*(slice(r.start - s, r.stop - s) for r, s in zip(part, starts, strict=True)), ...)


def _slice_key(name: bytes, extents: Extents) -> bytes:
    """The key of one slice, in TensorFlow's order-preserving encoding."""
    escaped = b"".join(
        {0: b"\x00\xff", 0xFF: b"\xff\x00"}.get(byte, bytes([byte])) for byte in name
    )
    rank = bytes([1, len(extents) % 256]) if extents else b"\x00"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\x00" + escaped + b"\x00\x01" + rank + numbers


def _ordered(number: int) -> bytes:
    """Two's complement in the fewest bytes, under a prefix of as many flipped bits as bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    return int(number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")
