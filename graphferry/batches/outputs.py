"""Keeping finished parts on disk, and joining them into .npz files.

A part is named by a digest of all that went into it, so one that is found is never stale.
"""

from __future__ import annotations

import hashlib
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.api.array_files import DAMAGE, write_unstaged_npz
from graphferry.files import staged, writing
from graphferry.graph.dtypes import STRING, Array

_PARTS = ".graphferry-parts"
_LENGTHS = "#lengths"


def digest(*things: Any) -> str:
    """A name for the contents of arrays, plain data, and lists and dicts of those."""
    total = hashlib.sha256()
    for thing in things:
        if isinstance(thing, dict):
            thing = sorted(map(list, thing.items()), key=lambda pair: pair[0])
        if isinstance(thing, list):
            total.update(f"[{digest(*thing)}]".encode())
        elif not isinstance(thing, np.ndarray):
            total.update(f"{thing!r};".encode())
        else:
            total.update(f"{thing.dtype}{thing.shape}".encode())
            flat = thing.ravel()
            is_text = thing.dtype == STRING
            total.update(repr(flat.tolist()).encode() if is_text else flat.view(np.uint8).data)
    return total.hexdigest()


def comment_of(path: Path) -> bytes | None:
    """The comment of a zip file; `None` if the file is absent or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            return None if archive.testzip() else archive.comment
    except (OSError, *DAMAGE):
        return None


class Parts:
    """The folder in which parts wait, inside an output folder or beside an output file."""

    def __init__(self, output: Path, is_folder: bool) -> None:
        self.folder = output / _PARTS if is_folder else output.with_name(output.name + _PARTS)
        with writing(output):
            if is_folder:
                output.mkdir(exist_ok=True)
            elif output.exists() and not output.is_file():
                raise OSError("it is not a regular file")
            self.folder.mkdir(exist_ok=True)

    def has(self, key: str) -> bool:
        return comment_of(self.folder / key) is not None

    def add(self, key: str, results: Mapping[str, Array]) -> None:
        # Staging makes and removes folders, which can take longer than computing the part.
        unfinished = self.folder / f".{key}"
        with writing(self.folder):
            write_unstaged_npz(unfinished, results)
            unfinished.replace(self.folder / key)

    def join(self, keys: Sequence[str], destination: Path, comment: bytes) -> None:
        """Write what `write_npz` would for the joined results, holding one part at a time."""
        paths = [self.folder / key for key in keys]
        # Unlike a temporary file beside the destination, this is cleared up even after a kill.
        joined = self.folder / digest(*keys)
        with writing(destination):
            with zipfile.ZipFile(joined, "w") as archive:
                archive.comment = comment
                for name, (dtype, shape) in _layout(paths).items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        descr = np.lib.format.dtype_to_descr(dtype)
                        header = {"descr": descr, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(member, header)
                        for path in paths if shape else paths[:1]:
                            member.write(_member(path, name).astype(dtype, copy=False).tobytes())
            with staged(destination) as temporary:
                shutil.move(joined, temporary)
            for path in paths:
                path.unlink()

    def remove(self) -> None:
        shutil.rmtree(self.folder)


def _layout(paths: Sequence[Path]) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """The dtype and shape of each joined member. Parts differ in how they hold strings."""
    layout: dict[str, tuple[Any, tuple[int, ...]]] = {}
    with_lengths = set()
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            for file in archive.namelist():
                with archive.open(file) as member:
                    np.lib.format.read_magic(member)
                    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                name = file.removesuffix(".npy")
                if name.endswith(_LENGTHS) and name.removesuffix(_LENGTHS) in layout:
                    with_lengths.add(name.removesuffix(_LENGTHS))
                elif name not in layout:
                    layout[name] = dtype, shape
                elif shape:
                    widest, so_far = layout[name]
                    layout[name] = (
                        np.promote_types(widest, dtype),
                        (so_far[0] + shape[0], *shape[1:]),
                    )
    members = {}
    for name, (dtype, shape) in layout.items():
        members[name] = dtype, shape
        if name in with_lengths:
            members[name + _LENGTHS] = np.dtype(np.int64), shape
    return members


def _member(path: Path, name: str) -> Array:
    with np.load(path) as part:
        # With the suffix, since the name of one output may be that of another's file.
        if name in part.files:
            return part[f"{name}.npy"]
        return np.strings.str_len(part[f"{name.removesuffix(_LENGTHS)}.npy"])
