"""The bulky data of a model, kept out of its messages so that it is in memory at most once.

Protobuf copies a field when it parses, reads, sets or serialises it. So a message holds a short
token in place of each large tensor's bytes, and `wire.py` exchanges the two in files.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.formats.memory_maps import memory_map
from graphferry.graph.dtypes import Array

BULKY_BYTES = 4096
"""Anything smaller stays in its message, and is always read."""
TOKEN_BYTES = 40
_CHUNK_BYTES = 2**22
_MAPS_FILES = ContextVar("maps_files", default=False)


@contextmanager
def mapping_files(is_wanted: bool = True) -> Iterator[None]:
    """Models that are opened in the block map their weights, and do not read or checksum them.

    Such a model depends on its files, so it must not reach the user.
    """
    previous = _MAPS_FILES.set(is_wanted)
    try:
        yield
    finally:
        _MAPS_FILES.reset(previous)


def maps_files() -> bool:
    return _MAPS_FILES.get()


class Span(NamedTuple):
    """Some bytes of a file."""

    path: Path
    offset: int
    nbytes: int


class Payloads:
    """The data of one model. It is read on demand, and shared for as long as anything holds it."""

    def __init__(self) -> None:
        self.marker = os.urandom(12).hex().encode()
        """Begins each token. It is random, so that no file holds it."""
        self._is_mapped = maps_files()
        self._items: dict[bytes, Span | Array] = {}
        self._arrays: WeakValueDictionary[Span, Array] = WeakValueDictionary()
        self._maps: dict[Path, Array] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}

    def token(self, item: Span | Array) -> bytes:
        """What a message holds in place of `item`."""
        token = self.marker + b"%016d" % len(self._items)
        self._items[token] = item
        return token

    def content(self, field: bytes) -> bytes | Array:
        """The bytes that the value of a field stands for, which are its own unless it is a token."""
        item = self._items.get(field, field) if len(field) == TOKEN_BYTES else field
        return self.read(item) if isinstance(item, Span) else item

    def size(self, field: bytes) -> int:
        item = self._items.get(field) if len(field) == TOKEN_BYTES else None
        return len(field) if item is None else item.nbytes

    def is_mapped(self, span: Span) -> bool:
        return self._is_mapped and span.nbytes >= BULKY_BYTES

    def read(self, span: Span) -> Array:
        """The bytes of `span`, which cannot be written to."""
        if self.is_mapped(span):
            if span.path not in self._maps:
                with self.open(span.path) as file:
                    self._maps[span.path] = memory_map(file)
            return self._maps[span.path][span.offset : span.offset + span.nbytes]
        if (array := self._arrays.get(span)) is None:
            array = np.empty(span.nbytes, np.uint8)
            with self.open(span.path) as file:
                file.seek(span.offset)
                _fill(array, file, span.path)
            array.flags.writeable = False
            self._arrays[span] = array
        return array

    def chunks(self, field: bytes) -> Iterator[Any]:
        """`content(field)`, a few megabytes at a time. Each chunk lasts until the next is taken."""
        item = self._items.get(field, field) if len(field) == TOKEN_BYTES else field
        if isinstance(item, Span):
            buffer = np.empty(min(item.nbytes, _CHUNK_BYTES), np.uint8)
            with self.open(item.path) as file:
                file.seek(item.offset)
                for done in range(0, item.nbytes, _CHUNK_BYTES):
                    yield _fill(buffer[: item.nbytes - done], file, item.path)
        else:
            yield from [item] if isinstance(item, bytes) else array_chunks(item)

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        """One of the model's files, which must be as it was when it was first opened."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            stamp = status.st_size, status.st_mtime_ns
            if self._stamps.setdefault(path, stamp) != stamp:
                raise _changed(path)
            yield file


def array_chunks(array: Array) -> Iterator[memoryview]:
    """The bytes of `array` in row-major order, without a whole copy of one that is transposed."""
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif rows := _CHUNK_BYTES * len(array) // array.nbytes:
        for start in range(0, len(array), rows):
            yield from array_chunks(array[start : start + rows])
    else:
        for row in array:
            yield from array_chunks(row)


def _fill(buffer: Array, file: Any, path: Path) -> Array:
    if file.readinto(buffer) != buffer.size:
        raise _changed(path)
    return buffer


def _changed(path: Path) -> GraphFerryError:
    return GraphFerryError(f"{path.name} changed while the model was being read; try again")
