"""Reading an untrusted HDF5 file: nothing outside it is opened, and nothing expands without bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph.dtypes import Array, as_array, as_dtype
from graphferry.limits import check_limit

_FILTERS = {
    h5py.h5z.FILTER_DEFLATE,
    h5py.h5z.FILTER_SHUFFLE,
    h5py.h5z.FILTER_FLETCHER32,
    h5py.h5z.FILTER_LZF,
}
"""Any other would have HDF5 look for a plug-in."""


class Hdf5:
    def __init__(self, file: h5py.File, size: int) -> None:
        self.file, self._expanded = file, -size
        self.paths: list[str] = []
        """Of every group and dataset."""
        links: list[tuple[bytes, int]] = []
        file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        for name, kind in links:
            self.paths.append(path := name.decode())
            if kind != h5py.h5l.TYPE_HARD:
                raise GraphFerryError(
                    f"{path!r} is an external or soft link, which is not followed"
                )

    def text(self, group: str, name: str) -> str | None:
        found = self.file[group].attrs.get(name)
        return None if found is None else _text(found)

    def names(self, group: str, name: str) -> list[str]:
        """A list of names, which Keras splits over several attributes if it is long."""
        attrs, keys = self.file[group].attrs, [name]
        if name not in attrs:
            keys = [key for number in range(len(attrs)) if (key := f"{name}{number}") in attrs]
        return [_text(item) for key in keys for item in np.ravel(attrs[key])]

    def array(self, path: str) -> Array | None:
        """The contents of a dataset. A group has none."""
        if not isinstance(dataset := self.file[path], h5py.Dataset):
            return None
        layout = dataset.id.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
            raise GraphFerryError(f"{path!r} has external storage, which is not read")
        if {layout.get_filter(n)[0] for n in range(layout.get_nfilters())} - _FILTERS:
            raise GraphFerryError(f"{path!r} is compressed by an HDF5 plug-in, which is not loaded")
        # A chunk is unpacked whole, and may be larger than its dataset.
        chunk = math.prod(dataset.chunks or [0]) * dataset.dtype.itemsize
        self._expanded += max(dataset.nbytes, chunk)
        check_limit("constant_bytes", self._expanded, "the sum of expanded weights")
        array = np.asarray(dataset[()])
        if array.dtype.kind == "V" and array.dtype.itemsize == 2:
            return array.view(as_dtype("bfloat16"))
        if array.dtype.kind not in "biufc" and not h5py.check_string_dtype(dataset.dtype):
            raise GraphFerryError(f"{path!r} holds neither numbers nor strings")
        return as_array(array)


def _text(item: Any) -> str:
    return item.decode() if isinstance(item, bytes) else str(item)


@contextmanager
def open_hdf5(path: Path) -> Iterator[Hdf5]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield Hdf5(file, path.stat().st_size)
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        # The classes into which h5py sorts the library's errors.
        raise GraphFerryError(f"the HDF5 data is truncated or damaged: {error}") from None
