"""Keeping the tensors of a traced run on disk: together they can far outweigh the model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from graphferry.formats.memory_maps import memory_map, release_pages
from graphferry.formats.payloads import BULKY_BYTES, array_chunks
from graphferry.graph.dtypes import STRING

MOST_RESIDENT_BYTES = 2**24
"""How much is kept in memory at first, and how much is looked at before the pages are released."""
_FILE_BYTES = 2**28
_ALIGNMENT = 64


class Spill(ExitStack):
    """Moves arrays to nameless files. They outlive the block, and a file goes with its last array."""

    def __init__(self) -> None:
        super().__init__()
        self._file: IO[bytes] | None = None
        self._map = np.empty(0, np.uint8)
        self._used = self._total = 0

    def __call__(self, data: Any) -> Any:
        """`data`, or a read-only copy of it on disk."""
        if not isinstance(data, np.ndarray) or data.dtype == STRING or data.nbytes < BULKY_BYTES:
            return data
        self._total += data.nbytes
        if self._total <= MOST_RESIDENT_BYTES:
            return data
        start = self._used + -self._used % _ALIGNMENT
        if self._file is None or start + data.nbytes > self._map.size:
            self._file, start = self.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115
            self._file.truncate(max(data.nbytes, _FILE_BYTES))
            self._map = memory_map(self._file)
        self._file.seek(start)
        self._file.writelines(array_chunks(data))
        self._file.flush()
        release_pages()
        self._used = start + data.nbytes
        return self._map[start : self._used].view(data.dtype).reshape(data.shape)


class PagedTensors(Mapping[str, Any]):
    """Tensors by name, which may be spilled. Looking up more releases those looked at before."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors, self._looked_at = tensors, 0

    def __getitem__(self, name: str) -> Any:
        if self._looked_at > MOST_RESIDENT_BYTES:
            release_pages()
            self._looked_at = 0
        self._looked_at += getattr(data := self._tensors[name], "nbytes", 0)
        return data

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
