"""Arrays that stay in a file, and take memory only for the pages that are looked at."""

from __future__ import annotations

import mmap
import sys
from typing import IO
from weakref import WeakSet

import numpy as np

from graphferry.graph.dtypes import Array

_MAPS: WeakSet[mmap.mmap] = WeakSet()


def memory_map(file: IO[bytes]) -> Array:
    """The bytes of `file`, which may be closed afterwards but must not change."""
    _MAPS.add(contents := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return np.frombuffer(contents, np.uint8)


def release_pages() -> None:
    """Give back the memory of every map. A page is read again when it is next looked at."""
    if sys.platform != "win32":
        for contents in list(_MAPS):
            contents.madvise(mmap.MADV_DONTNEED)
