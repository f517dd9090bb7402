"""The zip archive around a program: its version, its checksum and the bytes of its tensors."""

from __future__ import annotations

import json
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.formats.ferry.migrations import VERSION, check_version, migrated
from graphferry.formats.ferry.records import TENSOR, checked
from graphferry.formats.memory_maps import memory_map
from graphferry.formats.payloads import array_chunks, maps_files
from graphferry.graph.dtypes import (
    BOOL,
    STRING,
    Array,
    DType,
    aligned_bytes,
    as_dtype,
    dtype_name,
    is_float,
    is_integer,
)
from graphferry.limits import check_limit

_VERSION_MEMBER = "graphferry.version"
_TENSORS_MEMBER = "tensors.bin"
_PROGRAM_MEMBER = "program.json"
_ALIGNMENT = 64
_ENCRYPTED = 1
_CHUNK_BYTES = 2**20
_CHECKSUM_DIGITS = 8
_LOCAL_HEADER = struct.Struct("<26xHH")
"""A member's header, of which only the lengths of the name and of the extra field matter here."""
_STRING_END = np.dtype("<u8")


def is_ferry(head: bytes) -> bool:
    """Whether a file that starts with `head` (48 bytes will do) is a `.ferry` file."""
    name = _VERSION_MEMBER.encode()
    return head.startswith(b"PK\x03\x04") and head.startswith(name, _LOCAL_HEADER.size)


def write_archive(path: Path, document: Mapping[str, Any], tensors: Sequence[Array]) -> None:
    """Write `document`, adding to it the table "tensors" that locates each of `tensors`."""
    with path.open("w+b") as file:
        # A bare ZipInfo has a fixed date, so one program always gives the same bytes.
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_VERSION_MEMBER), str(VERSION))
            table = []
            with archive.open(zipfile.ZipInfo(_TENSORS_MEMBER), "w", force_zip64=True) as member:
                start = file.tell()
                for tensor in tensors:
                    member.write(bytes(-file.tell() % _ALIGNMENT))
                    record, stored = _recorded(tensor)
                    offset = file.tell()
                    member.writelines(_chunks(stored))
                    table.append(
                        {**record, "offset": offset - start, "bytes": file.tell() - offset}
                    )
            text = json.dumps({**document, "tensors": table}, separators=(",", ":"))
            archive.writestr(zipfile.ZipInfo(_PROGRAM_MEMBER), text)
            archive.comment = b"crc32:" + bytes(_CHECKSUM_DIGITS)
        end, checksum = file.seek(-_CHECKSUM_DIGITS, os.SEEK_END), 0
        for done in range(file.seek(0), end, _CHUNK_BYTES):
            checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, end - done)), checksum)
        file.write(b"%08x" % checksum)


ZIP_DAMAGE = (zipfile.BadZipFile, struct.error, EOFError, NotImplementedError, OSError)
"""What `zipfile` raises for damaged headers, and so what `read_archive` can, beside `ValueError`."""


def read_archive(path: Path) -> tuple[dict[str, Any], list[Array]]:
    """The document, in the current version, and its tensors, which cannot be written to.

    The file is copied into memory, since mapped weights would change when it was overwritten; but
    see `mapping_files`.
    """
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        if any(info.compress_type != zipfile.ZIP_STORED for info in archive.infolist()):
            raise ValueError("its members are compressed")
        for name in {_VERSION_MEMBER, _TENSORS_MEMBER, _PROGRAM_MEMBER} - {*archive.namelist()}:
            raise ValueError(f"it lacks {name}")
        if archive.getinfo(_VERSION_MEMBER).flag_bits & _ENCRYPTED:
            raise ValueError("its members are encrypted")
        check_version(version := int(archive.read(_VERSION_MEMBER)))
        size = os.fstat(file.fileno()).st_size
        if maps_files() and size > _CHUNK_BYTES:
            contents = memory_map(file).data
            archive.read(_PROGRAM_MEMBER)  # which has a checksum of its own
        else:
            contents = aligned_bytes(size).data
            file.seek(0)
            is_whole = file.readinto(contents) == size
            if not is_whole or contents[-_CHECKSUM_DIGITS:] != _checksum(contents):
                raise ValueError("its checksum does not match")

    def member(name: str) -> memoryview:
        info = archive.getinfo(name)
        lengths = _LOCAL_HEADER.unpack_from(contents, info.header_offset)
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return contents[start : start + info.file_size].toreadonly()

    document = migrated(json.loads(bytes(member(_PROGRAM_MEMBER))), version)
    table = checked(document, {"tensors": list})["tensors"]
    return document, list(_tensors(table, member(_TENSORS_MEMBER)))


def stored_dtype(name: str) -> DType:
    """The dtype called `name`. NumPy's other spellings, and its dates and records, are refused."""
    dtype = as_dtype(str(name))
    is_supported = is_float(dtype) or is_integer(dtype) or dtype.kind in "bcO"
    if not is_supported or dtype_name(dtype) != name:
        raise GraphFerryError(f"a .ferry file cannot hold the dtype {name!r}")
    return dtype


def natural(number: Any, below: float = math.inf) -> int:
    """`number`, checked to be a size or an index: a negative one would count from the end."""
    if type(number) is not int or not 0 <= number < below:
        raise ValueError(f"{number!r:.40} is not a valid size or index")
    return number


def _checksum(contents: memoryview) -> bytes:
    # The zip format's own CRCs leave out its headers; this one covers every byte before itself.
    return b"%08x" % zlib.crc32(contents[:-_CHECKSUM_DIGITS])


def packed(tensor: Array) -> tuple[dict[str, Any], Any]:
    record, stored = _recorded(tensor)
    return record, _packed_strings(stored) if stored.dtype == STRING else stored.ravel().view(
        np.uint8
    )


def _chunks(stored: Array) -> Iterable[Any]:
    return [_packed_strings(stored)] if stored.dtype == STRING else array_chunks(stored)


def _packed_strings(strings: Array) -> bytes:
    ends = np.cumsum([len(item) for item in strings.flat], dtype=_STRING_END)
    return ends.tobytes() + b"".join(strings.flat)


def _recorded(tensor: Array) -> tuple[dict[str, Any], Array]:
    """Its record, and the part of it that is stored."""
    record: dict[str, Any] = {"dtype": dtype_name(tensor.dtype), "shape": tensor.shape}
    stored_dtype(record["dtype"])
    once = [slice(1) if stride == 0 else slice(None) for stride in tensor.strides]
    stored = tensor[(*once, ...)] if tensor.size else tensor
    if stored.shape != tensor.shape:
        record["stored_shape"] = stored.shape
    return record, stored


def _tensors(table: Sequence[Mapping[str, Any]], payloads: memoryview) -> Iterator[Array]:
    end = expanded = 0
    for record in table:
        start = natural(checked(record, TENSOR)["offset"])
        if start < end or (end := start + natural(record["bytes"])) > len(payloads):
            raise ValueError("a tensor overlaps another, or lies outside the file")
        tensor = unpacked(record, payloads[start:end])
        expanded += tensor.nbytes if "stored_shape" in record else 0
        check_limit("constant_bytes", expanded, "the sum of expanded constants")
        yield tensor


def unpacked(record: Mapping[str, Any], payload: memoryview) -> Array:
    dtype = stored_dtype(record["dtype"])
    shape = [natural(size) for size in record["shape"]]
    stored_shape = [natural(size) for size in record.get("stored_shape", shape)]
    if dtype == STRING:
        flat = _strings(payload, math.prod(stored_shape))
    else:
        flat = np.frombuffer(payload, dtype)
    if dtype == BOOL and flat.view(np.uint8).max(initial=0) > 1:
        raise ValueError("a bool is neither 0 nor 1")
    return np.broadcast_to(flat.reshape(stored_shape), shape)


def _strings(payload: memoryview, count: int) -> Array:
    bounds = [0, *np.frombuffer(payload, _STRING_END, count).tolist()]
    text = payload[count * _STRING_END.itemsize :]
    if bounds != sorted(bounds) or bounds[-1] != len(text):
        raise ValueError("the lengths of some strings do not add up")
    return np.array([bytes(text[start:end]) for start, end in pairwise(bounds)], STRING)
