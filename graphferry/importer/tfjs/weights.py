"""The weights manifest. Each group's weights lie end to end, in files that are cut anywhere."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph.dtypes import STRING, Array
from graphferry.importer.paths import inside_folder
from graphferry.mappings.table import choice

_DTYPES = {
    name: np.dtype(name)
    for name in ("float32", "int32", "bool", "complex64", "float16", "uint8", "uint16")
}
_QUANTIZED = {name: _DTYPES[name] for name in ("uint8", "uint16", "float16")}
_LENGTH_BYTES = 4
_JSON_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", float: "a number"}


def field(parent: Any, key: str, kind: type, default: Any = None) -> Any:
    """A member of a JSON object. Without a `default`, it must be there."""
    value = parent.get(key) if isinstance(parent, dict) else None
    value = default if value is None else value
    if not isinstance(value, int | float if kind is float else kind):
        raise GraphFerryError(f"the file is damaged: {key!r} must be {_JSON_KINDS[kind]}")
    return value


def shard_names(manifest: list[Any]) -> list[str]:
    names = [name for group in manifest for name in field(group, "paths", list)]
    if not all(isinstance(name, str) for name in names):
        raise GraphFerryError("the file is damaged: 'paths' must hold file names")
    return names


def read_weights(model_file: Path, manifest: list[Any]) -> dict[str, Array]:
    """Every weight by its name, in the manifest's order. Quantised ones are expanded."""
    files = {n: inside_folder(model_file, n, "weights file") for n in shard_names(manifest)}
    if len(files) < len(shard_names(manifest)):
        raise GraphFerryError("the file is damaged: it lists a weights file twice")
    return {
        name: array
        for group in manifest
        for name, array in _group(field(group, "weights", list), [files[n] for n in group["paths"]])
    }


def _group(specs: list[Any], files: list[Path]) -> Iterator[tuple[str, Array]]:
    shards = _Shards(files)
    for spec in specs:
        name = field(spec, "name", str)
        try:
            array = _weight(spec, shards)
        except GraphFerryError as error:
            raise GraphFerryError(f"the weight {name!r} cannot be read: {error}") from None
        if spec.get("group") != "optimizer":
            yield name, array
    if left := len(shards.data) - shards.offset:
        raise GraphFerryError(
            f"{shards.label} has {left:,} bytes more than the model lists, "
            "so it is damaged or belongs to another model"
        )


class _Shards:
    """The files of one group, read from the start."""

    def __init__(self, files: list[Path]) -> None:
        self.label = f"the data in {', '.join(repr(file.name) for file in files) or 'no file'}"
        sizes = [file.stat().st_size for file in files]
        self.data, self.offset = np.empty(sum(sizes), np.uint8), 0
        for file, size in zip(files, sizes, strict=True):
            with file.open("rb") as stream:
                if stream.readinto(self.take(size).data) != size:
                    raise GraphFerryError(f"{file.name} changed while it was being read; try again")
        self.offset = 0

    def take(self, count: int) -> Array:
        if (end := self.offset + count) > len(self.data):
            raise GraphFerryError(f"{self.label} ends early, so a file is truncated")
        data, self.offset = self.data[self.offset : end], end
        return data


def _weight(spec: dict[str, Any], shards: _Shards) -> Array:
    shape, name = field(spec, "shape", list), field(spec, "dtype", str)
    if not all(type(size) is int and size >= 0 for size in shape):
        raise GraphFerryError(f"its shape {shape} is invalid")
    size = math.prod(shape)
    if name == "string":
        lengths = (int.from_bytes(shards.take(_LENGTH_BYTES), "little") for _ in range(size))
        return np.array([shards.take(n).tobytes() for n in lengths], STRING).reshape(shape)
    stored = dtype = choice(name, _DTYPES, "dtype")
    if quantization := field(spec, "quantization", dict, {}):
        stored = choice(field(quantization, "dtype", str), _QUANTIZED, "quantization")
    data = shards.take(size * stored.itemsize)
    values = data != 0 if stored == np.bool_ else np.require(data.view(stored), requirements="A")
    if quantization and stored.kind == "u":
        # In float64, and with halves rounded up, as in JavaScript.
        scale, low = (float(field(quantization, key, float)) for key in ("scale", "min"))
        values = values * scale + low
        values = np.floor(values + 0.5) if dtype.kind == "i" else values
    return values.astype(dtype, copy=False).reshape(shape)
