"""Reading a checkpoint: an index in LevelDB's table format, and the data shards that it points into."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from graphferry.errors import GraphFerryError
from graphferry.formats.payloads import Payloads, Span
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import (
    cut_strings,
    decode_dtype,
    from_bytes,
    read_varint,
    sized,
)
from graphferry.graph.dtypes import STRING, Array, zeros

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_LITTLE_ENDIAN = 0


def masked_crc(data: bytes | Array) -> int:
    crc = google_crc32c.value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _damaged(what: str) -> GraphFerryError:
    return GraphFerryError(f"the checkpoint is damaged: {what}")


class Bundle:
    """The tensors saved under `prefix`. `locate` turns a file's name into its checked path."""

    def __init__(
        self, prefix: str, locate: Callable[[str], Path], payloads: Payloads | None = None
    ) -> None:
        self._prefix, self._locate, self._payloads = prefix, locate, payloads or Payloads()
        self._entries = dict(_table(locate(f"{prefix}.index").read_bytes()))
        self._header = self._parsed("BundleHeaderProto", b"")
        if self._header.endianness != _LITTLE_ENDIAN:
            raise GraphFerryError("a big-endian checkpoint is not supported")

    def read(self, name: bytes) -> Array:
        """A whole tensor, with its checksum verified, even if it was saved in slices."""
        entry = self._parsed("BundleEntryProto", name)
        if not entry.slices:
            return self._stored(entry, name)
        dtype = decode_dtype(entry.dtype)
        whole, filled = zeros(sized(entry.shape, dtype), dtype), 0
        for part in entry.slices:
            extents = [(e.start, e.length if e.HasField("length") else -1) for e in part.extent]
            piece = self._stored(self._parsed("BundleEntryProto", _slice_key(name, extents)), name)
            key = tuple(slice(start, None if size < 0 else start + size) for start, size in extents)
            if len(key) != whole.ndim or whole[key].shape != piece.shape or piece.dtype != dtype:
                raise _damaged(f"a slice of {name!r} does not fit it")
            whole[key], filled = piece, filled + piece.size
        if filled != whole.size:
            raise _damaged(f"the slices of {name!r} do not cover it")
        return whole

    def _parsed(self, kind: str, key: bytes) -> Any:
        if key not in self._entries:
            raise GraphFerryError(f"the checkpoint has no entry {key.decode(errors='replace')!r}")
        try:
            return message(kind).FromString(self._entries[key])
        except DecodeError:
            raise _damaged(f"its entry {key!r} cannot be parsed") from None

    def _stored(self, entry: Any, name: bytes) -> Array:
        dtype = decode_dtype(entry.dtype)
        shape = sized(entry.shape, dtype, limited=False)
        shard = self._locate(
            f"{self._prefix}.data-{entry.shard_id:05}-of-{self._header.num_shards:05}"
        )
        if min(entry.offset, entry.size) < 0 or entry.offset + entry.size > shard.stat().st_size:
            raise _damaged(f"{shard.name} is truncated")
        content: Any = self._payloads.read(span := Span(shard, entry.offset, entry.size))
        if dtype == STRING:
            content = content.tobytes()
            # Lengths as varints, a checksum of them, and the text. The checksum sees 32-bit lengths.
            lengths, offset = [], 0
            for _ in range(math.prod(shape)):
                length, offset = read_varint(content, offset)
                lengths.append(length)
            tensor = cut_strings(content[offset + 4 :], lengths).reshape(shape)
            content = struct.pack(f"<{len(lengths)}I", *lengths) + content[offset:]
        else:
            tensor = from_bytes(content, dtype, shape)
        if not self._payloads.is_mapped(span) and masked_crc(content) != entry.crc32c:
            raise _damaged(f"the checksum of {name.decode(errors='replace')!r} is wrong")
        return tensor


def _table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise _damaged("its index is truncated, or is not an index")
    footer = data[-_FOOTER_BYTES:]
    _, past_metadata = read_varint(footer, read_varint(footer, 0)[1])
    for _, handle in _block(data, footer[past_metadata:]):
        yield from _block(data, handle)


def _block(data: bytes, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The pairs in the block whose offset and size `handle` gives. Keys share prefixes."""
    start, position = read_varint(handle, 0)
    stop = start + read_varint(handle, position)[0]
    block, trailer = data[start:stop], data[stop : stop + 5]
    if len(block) < 4 or trailer[1:] != struct.pack("<I", masked_crc(block + trailer[:1])):
        raise _damaged("a checksum in its index is wrong")
    if trailer[0]:
        raise GraphFerryError("a checkpoint with a compressed index is not supported")
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    key, position = b"", 0
    while position < end:
        shared, position = read_varint(block, position)
        unshared, position = read_varint(block, position)
        size, position = read_varint(block, position)
        key = key[:shared] + block[position : position + unshared]
        position += unshared + size
        yield key, block[position - size : position]


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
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
