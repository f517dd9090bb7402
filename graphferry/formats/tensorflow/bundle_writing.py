"""Writing a checkpoint: one data shard, and the index that points into it."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np

from graphferry.formats.payloads import array_chunks
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.sstable import encode_table, masked, masked_crc
from graphferry.formats.tensorflow.tensors import encode_dtype, encode_shape
from graphferry.formats.wire import varints
from graphferry.graph.dtypes import STRING, Array


def write_bundle(prefix: Path, tensors: Mapping[str, Array]) -> None:
    """Each array is streamed from where it lies, so none is copied whole."""
    header = message("BundleHeaderProto")(num_shards=1, version={"producer": 1})
    rows = {b"": header.SerializeToString()}
    with Path(f"{prefix}.data-00000-of-00001").open("wb") as file:
        for key, array in tensors.items():
            offset = file.tell()
            checksum = (_write_strings if array.dtype == STRING else _write_numbers)(file, array)
            rows[key.encode()] = message("BundleEntryProto")(
                dtype=encode_dtype(array.dtype),
                shape=encode_shape(array.shape),
                offset=offset,
                size=file.tell() - offset,
                crc32c=checksum,
            ).SerializeToString()
    Path(f"{prefix}.index").write_bytes(encode_table(rows))


def _write_numbers(file: BinaryIO, array: Array) -> int:
    crc = 0
    for chunk in array_chunks(array):
        file.write(chunk)
        crc = google_crc32c.extend(crc, np.frombuffer(chunk.toreadonly(), np.uint8))
    return masked(crc)


def _write_strings(file: BinaryIO, array: Array) -> int:
    """Lengths as varints, a checksum of them, and the text. The checksums see 32-bit lengths."""
    lengths = [len(text) for text in array.flat]
    fixed = struct.pack(f"<{len(lengths)}I", *lengths)
    rest = struct.pack("<I", masked_crc(fixed)) + b"".join(array.flat)
    file.write(varints(*lengths) + rest)
    return masked_crc(fixed + rest)
