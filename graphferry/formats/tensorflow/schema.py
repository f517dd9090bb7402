"""Message classes and op signatures, from the generated files beside this one."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FOLDER = Path(__file__).parent


@cache
def _pool() -> Any:
    # A private pool, because TensorFlow registers the same names in the default one.
    pool = descriptor_pool.DescriptorPool()
    files = descriptor_pb2.FileDescriptorSet.FromString((_FOLDER / "messages.binpb").read_bytes())
    for file in files.file:
        pool.Add(file)
    return pool


def message(name: str, package: str = "tensorflow") -> Any:
    """The class of the message `<package>.<name>`, such as "GraphDef"."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"{package}.{name}"))


def data_types() -> Any:
    """The descriptor of the DataType enum."""
    return _pool().FindEnumTypeByName("tensorflow.DataType")


@cache
def signatures() -> dict[str, Any]:
    """The OpDef of each op type."""
    ops = message("OpList").FromString((_FOLDER / "ops.binpb").read_bytes())
    return {op.name: op for op in ops.op}


@cache
def cpu_kernels() -> dict[str, list[dict[str, Any]]]:
    """For each op type, its CPU kernels: the DataTypes that each allows, by attribute."""
    kernels: dict[str, list[dict[str, Any]]] = {}
    for kernel in message("KernelList").FromString((_FOLDER / "kernels.binpb").read_bytes()).kernel:
        allowed = {each.name: each.allowed_values.list.type for each in kernel.constraint}
        kernels.setdefault(kernel.op, []).append(allowed)
    return kernels


@cache
def unicode_scripts() -> list[list[int]]:
    """The code points at which the script changes, and ICU's number for each run around them."""
    table: list[list[int]] = json.loads((_FOLDER / "scripts.json").read_text())
    return table
