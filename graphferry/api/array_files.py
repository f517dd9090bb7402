"""Reading inputs from files, and writing results to them. Nothing here is ever pickled.

What an `.npy` member cannot hold goes in a companion member named `NAME#what`: see docs/cli.md.
"""

from __future__ import annotations

import json
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.errors import BAD_DATA, GraphFerryError, counted
from graphferry.files import staged
from graphferry.graph.dtypes import STRING, Array, as_dtype, is_float
from graphferry.graph.feeds import parse_float, spelling
from graphferry.graph.types import TensorType, Type
from graphferry.importer.paths import inside_folder

DAMAGE = (
    *BAD_DATA,
    TypeError,
    KeyError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)
"""What NumPy's and Python's own readers raise for a damaged file."""


def read_feeds(
    files: Iterable[tuple[str | None, Path]], inputs: Mapping[str, Type]
) -> dict[str, Any]:
    """Feeds for a model with `inputs`, from files that each come with an input's name or `None`."""
    feeds: dict[str, Any] = {}
    for name, path in files:
        with reading(path):
            found = _read_file(name, path, inputs)
        if twice := found.keys() & feeds.keys():
            raise GraphFerryError(f"input {min(twice)!r} is fed twice")
        feeds |= found
    return feeds


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a missing or damaged file raises in the block into a refusal."""
    try:
        yield
    except OSError as error:
        raise GraphFerryError(f"cannot read {path}: {error.strerror or error}") from error
    except DAMAGE as error:
        raise GraphFerryError(f"cannot read {path} as {path.suffix}: {error}") from error


def sole_input(inputs: Mapping[str, Type], source: object) -> str:
    """The input that `source` is for, when it comes without a name."""
    if len(inputs) != 1:
        raise GraphFerryError(
            f"the model has {counted(len(inputs), 'input')} {list(inputs)}; "
            f"say which one {source} is for, with --input NAME=FILE"
        )
    return next(iter(inputs))


def _read_file(name: str | None, path: Path, inputs: Mapping[str, Type]) -> dict[str, Any]:
    suffix = path.suffix.lower()
    data: Any
    if suffix == ".npz":
        data = read_npz(path)
    elif suffix == ".json":
        if not (content := path.read_bytes()).strip():
            raise ValueError("the file is empty")
        data = json.loads(content, object_pairs_hook=_distinct, parse_float=parse_float)
    elif suffix == ".npy":
        with path.open("rb") as file:
            data = np.lib.format.read_array(file, allow_pickle=False)
    elif suffix == ".pb":
        stored_name, data = _read_tensor_proto(path)
        name = name or (stored_name if stored_name in inputs else None)
    else:
        data = path.read_bytes()

    if isinstance(data, dict):
        if name is None:
            return data
        key = next(iter(data)) if len(data) == 1 else spelling(name, data)
        if key is None:
            raise GraphFerryError(f"{path} holds {list(data)}, and nothing named {name!r}")
        return {name: data[key]}
    if name is None:
        name = sole_input(inputs, path)
    if isinstance(data, bytes) and (known := spelling(name, inputs)):
        type = inputs[known]
        if not isinstance(type, TensorType) or type.dtype != STRING:
            raise GraphFerryError(
                f"input {name!r} is {type}, so {path} must be a .npy, .npz, .json or .pb file; "
                "other files are read as raw bytes, for string inputs only"
            )
        data = np.array([data], STRING).reshape((1,) * len(type.shape or ()))
    return {name: data}


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name!r} is given twice")
    return dict(pairs)


def _read_tensor_proto(path: Path) -> tuple[str, Array]:
    """The name and contents of an ONNX TensorProto, the form of ONNX's own test data."""
    import onnx
    from google.protobuf.message import DecodeError

    from graphferry.formats.onnx.tensors import decode_tensor

    try:
        proto = onnx.TensorProto.FromString(path.read_bytes())
        return proto.name, decode_tensor(proto, partial(inside_folder, path, what="external data"))
    except (DecodeError, GraphFerryError) as error:
        raise GraphFerryError(f"cannot read {path} as an ONNX TensorProto: {error}") from None


def read_npz(path: Path, kept: Callable[[Array], Array] = lambda array: array) -> dict[str, Any]:
    """The arrays in `path`, with whatever `write_npz` put in companion members restored.

    Each passes through `kept` before the next is read.
    """
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        members: dict[str, Any] = {name: kept(archive[name]) for name in archive}
    # Longest first, so that the items of a sequence are whole before they are gathered.
    for key in sorted(members, key=len, reverse=True):
        name, _, what = key.rpartition("#")
        if what == "dtype" and name in members:
            members[name] = members[name].astype(as_dtype(str(members.pop(key))))
        elif what == "lengths" and name in members:
            pairs = zip(members[name].flat, members.pop(key).flat, strict=True)
            strings = [bytes(string).ljust(length, b"\0") for string, length in pairs]
            members[name] = np.array(strings, STRING).reshape(members[name].shape)
        elif what == "count" and name:
            try:
                members[name] = [members.pop(f"{name}#{i}") for i in range(int(members.pop(key)))]
            except KeyError as error:
                raise GraphFerryError(f"{path} lacks the sequence item {error}") from None
    return members


def write_npz(path: Path, results: Mapping[str, Any]) -> None:
    with staged(path) as temporary:
        write_unstaged_npz(temporary, results)


def write_unstaged_npz(path: Path, results: Mapping[str, Any]) -> None:
    # Not `numpy.savez`, whose own keywords would clash with an output named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, result in results.items():
            for key, array in _members(name, result):
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _members(name: str, result: Any) -> Iterator[tuple[str, Array]]:
    if result is None:
        return
    if isinstance(result, list):
        yield f"{name}#count", np.array(len(result))
        for position, item in enumerate(result):
            yield from _members(f"{name}#{position}", item)
    elif result.dtype == STRING:
        yield name, result.astype(bytes)
        if any(string.endswith(b"\0") for string in result.flat):
            yield f"{name}#lengths", np.reshape([len(s) for s in result.flat], result.shape)
    elif result.dtype.type.__module__ == "ml_dtypes":
        yield name, result.astype(np.float32 if is_float(result.dtype) else np.int8)
        yield f"{name}#dtype", np.array(result.dtype.name)
    else:
        yield name, result
