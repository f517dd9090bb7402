"""LevelDB's sorted table, which holds a checkpoint's index or, in the first format, all of it."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

import google_crc32c

from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.tensors import read_varint
from graphferry.formats.wire import varints
from graphferry.graph.dtypes import Array

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
"""The last bytes of a table."""
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_UNCOMPRESSED, _SNAPPY = 0, 1
_MOST_SNAPPY_RATIO = 22
"""Three bytes copy at most 64."""


def masked_crc(data: bytes | Array) -> int:
    return masked(google_crc32c.value(data))


def masked(crc: int) -> int:
    """A checksum as it is stored."""
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def damaged(what: str) -> GraphFerryError:
    return GraphFerryError(f"the checkpoint is damaged: {what}")


def read_table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key, with its value."""
    if len(data) < _FOOTER_BYTES or not data.endswith(MAGIC):
        raise damaged("its index is truncated, or is not an index")
    footer = data[-_FOOTER_BYTES:]
    _, past_metadata = read_varint(footer, read_varint(footer, 0)[1])
    for _, handle in _pairs(_block(data, footer[past_metadata:])):
        yield from _pairs(_block(data, handle))


def encode_table(rows: Mapping[bytes, bytes]) -> bytes:
    """One block of rows, an empty one of metadata, and an index that lists the first."""
    data, metadata = _encoded_block(rows), _encoded_block({})
    index = _encoded_block({max(rows): varints(0, len(data) - _TRAILER_BYTES)})
    handles = varints(
        *(len(data), len(metadata) - _TRAILER_BYTES),
        *(len(data) + len(metadata), len(index) - _TRAILER_BYTES),
    )
    return data + metadata + index + handles.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def _encoded_block(rows: Mapping[bytes, bytes]) -> bytes:
    """No key shares a prefix with the one before it, so a search can start at any row."""
    block, starts = bytearray(), []
    for key, value in sorted(rows.items()):
        starts.append(len(block))
        block += varints(0, len(key), len(value)) + key + value
    starts = starts or [0]
    block += struct.pack(f"<{len(starts) + 1}IB", *starts, len(starts), _UNCOMPRESSED)
    return bytes(block) + struct.pack("<I", masked_crc(bytes(block)))


def _block(data: bytes, handle: bytes) -> bytes:
    """The contents of the block whose offset and size `handle` gives."""
    start, position = read_varint(handle, 0)
    stop = start + read_varint(handle, position)[0]
    block, trailer = data[start:stop], data[stop : stop + _TRAILER_BYTES]
    if len(block) < 4 or trailer[1:] != struct.pack("<I", masked_crc(block + trailer[:1])):
        raise damaged("a checksum in its index is wrong")
    if trailer[0] == _UNCOMPRESSED:
        return block
    if trailer[0] != _SNAPPY or read_varint(block, 0)[0] > _MOST_SNAPPY_RATIO * len(block):
        raise damaged("its index is not validly compressed")
    import cramjam

    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError:
        raise damaged("its index is not validly compressed") from None


def _pairs(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key shares a prefix with the one before it."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    key, position = b"", 0
    while position < end:
        shared, position = read_varint(block, position)
        unshared, position = read_varint(block, position)
        size, position = read_varint(block, position)
        key = key[:shared] + block[position : position + unshared]
        position += unshared + size
        yield key, block[position - size : position]
