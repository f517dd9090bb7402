"""A TFLite file as graphs of named tensors and operators."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from flatbuffers import flexbuffers

from graphferry.errors import GraphFerryError
from graphferry.formats.advice import reachable
from graphferry.formats.memory_maps import memory_map
from graphferry.formats.tflite.flatbuffer import MAX_SHARING, decode
from graphferry.formats.tflite.schema import OPTIONS, TABLES, Record, defaults, operator_name
from graphferry.graph.dtypes import Array
from graphferry.graph.feeds import UNNAMED
from graphferry.importer.dataflow import Dataflow, DataflowNode
from graphferry.importer.naming import by_name
from graphferry.importer.tflite.tensors import Tensor, numbers

T = TypeVar("T")

FLEX = "Flex"
"""What comes before the name of a TensorFlow op."""
_SCHEMA_VERSION = 3
_SMALLEST_MAPPED = 1 << 26
_READERS = ("VAR_HANDLE", "READ_VARIABLE", "HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE")
_CALLING_OPTIONS = ("subgraph", "subgraph_index", "subgraph_indices")


def _item(items: Sequence[T] | None, index: int, what: str) -> T:
    if not items or not 0 <= index < len(items):
        raise GraphFerryError(f"this TFLite file is damaged: it has no {what} {index}")
    return items[index]


@dataclass(eq=False)
class Operator(DataflowNode):
    """It is named after its first output."""

    record: Record
    custom_options: bytes
    has_resources: bool

    @property
    def callees(self) -> list[int]:
        options = self.attrs.items() if self.op in OPTIONS else ()
        named = (option for name, option in options if name.endswith(_CALLING_OPTIONS))
        return [index for each in named for index in (each if isinstance(each, tuple) else [each])]


class ModelFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            is_large = path.stat().st_size >= _SMALLEST_MAPPED
            self.data = memory_map(file) if is_large else np.frombuffer(file.read(), np.uint8)
        self.record = record = decode(self.data)
        if record["version"] != _SCHEMA_VERSION:
            raise GraphFerryError(
                f"it has TFLite schema version {record['version']}, and only 3 is supported"
            )
        signatures = record["signature_defs"] or []
        self.signatures = by_name(((s["signature_key"] or "", s) for s in signatures), "signature")
        tensors = (t for graph in record["subgraphs"] or [] for t in graph["tensors"] or [])
        self.marks_ranks = any(tensor["has_rank"] for tensor in tensors)
        self._subgraphs: dict[int, Subgraph] = {}
        operators = (o for graph in record["subgraphs"] or [] for o in graph["operators"] or [])
        if sum(o["large_custom_options_size"] for o in operators) > MAX_SHARING * len(self.data):
            raise GraphFerryError("this TFLite file is damaged: its options are larger than it is")

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            self._subgraphs[index] = Subgraph(self, index)
        return self._subgraphs[index]

    def payload(self, inline: Array | None, offset: int, size: int) -> Array:
        """Bytes that are either in the flatbuffer or, with an offset above 1, after it."""
        if offset <= 1:
            return self.data[:0] if inline is None else inline
        if offset + size > len(self.data):
            raise GraphFerryError("this TFLite file is truncated: its weights end beyond it")
        return self.data[offset : offset + size]

    def buffer(self, index: int) -> Array:
        if not index:
            return self.data[:0]
        record = _item(self.record["buffers"], index, "buffer")
        return self.payload(record["data"], record["offset"], record["size"])

    def with_nested(self, nodes: Sequence[Operator]) -> list[Operator]:
        def callees(of: Iterable[Operator]) -> list[int]:
            return [index for node in of for index in node.callees]

        called = reachable(callees(nodes), lambda index: callees(self.subgraph(index).nodes))
        return [*nodes, *(node for index in sorted(called) for node in self.subgraph(index).nodes)]


class Subgraph(Dataflow[Operator]):
    """Its tensors have unique names. The ends of a signature go by their keys."""

    def __init__(self, file: ModelFile, index: int, signature: Record | None = None) -> None:
        self.file, self.index = file, index
        self.record = record = _item(file.record["subgraphs"], index, "subgraph")
        entries = record["tensors"] or []
        keys = [
            by_name(
                ((e["name"] or "", e["tensor_index"]) for e in signature[side] or []), side[:-1]
            )
            for side in (("inputs", "outputs") if signature else ())
            if signature
        ]
        self._tensors = [
            Tensor(name, entry, file.buffer(entry["buffer"]), self.at, file.marks_ranks)
            for name, entry in zip(_unique_names(entries, keys), entries, strict=True)
        ]
        self.tensors = {tensor.name: tensor for tensor in self._tensors}
        self.indices = {tensor.name: position for position, tensor in enumerate(self._tensors)}
        self.aliases = {
            t.record["name"]: t.name for t in reversed(self._tensors) if t.record["name"]
        }
        inputs, outputs = self._names(record["inputs"]), self._names(record["outputs"])
        self.results = {name: name for name in outputs if name}
        """The tensor that each output stands for."""
        if keys:
            inputs = list(dict.fromkeys([*(self.at(i).name for i in keys[0].values()), *inputs]))
            self.results = {key: self.at(position).name for key, position in keys[1].items()}
        nodes = [self._operator(*pair) for pair in enumerate(record["operators"] or [])]
        computed = {*inputs, *(name for node in nodes for name in node.outputs)}
        stored = {
            name: tensor
            for name, tensor in self.tensors.items()
            if name not in computed and (tensor.is_stored or tensor.record["is_variable"])
        }
        super().__init__(nodes, inputs, outputs, stored)

    def at(self, index: int) -> Tensor:
        return _item(self._tensors, index, "tensor")

    def _names(self, indices: Array | None) -> list[str]:
        return ["" if index == -1 else self.at(index).name for index in numbers(indices)]

    def _operator(self, position: int, record: Record) -> Operator:
        code = _item(self.file.record["operator_codes"], record["opcode_index"], "operator code")
        op, inputs, outputs = (
            operator_name(code),
            *map(self._names, (record["inputs"], record["outputs"])),
        )
        where = record["large_custom_options_offset"], record["large_custom_options_size"]
        custom = (
            b"" if op in OPTIONS else self.file.payload(record["custom_options"], *where).tobytes()
        )
        attrs = _builtin_options(op, record) if op in OPTIONS else _custom_options(op, custom)
        types = (self.tensors[name].record["type"] for name in (*inputs, *outputs) if name)
        name = next(filter(None, outputs), f"{op}_{position}")
        return Operator(name, op, inputs, outputs, attrs, record, custom, "RESOURCE" in types)

    def needed(self, targets: Iterable[str], given: Collection[str] = ()) -> list[Operator]:
        """Whatever touches a resource also needs all the operators that may write one."""
        nodes = super().needed(targets := list(targets), given)
        if not any(node.has_resources for node in self.file.with_nested(nodes)):
            return nodes
        return self.with_effects(targets, given)

    def with_effects(self, targets: Iterable[str], given: Collection[str] = ()) -> list[Operator]:
        """In the order of the file, which is the only thing that orders reads and writes."""
        writers = [node for node in self.nodes if self._may_write(node)]
        reads = (name for node in writers for name in node.reads)
        wanted = {*writers, *super().needed([*targets, *reads], given)}
        return [node for node in self.nodes if node in wanted]

    def _may_write(self, node: Operator) -> bool:
        nested = self.file.with_nested([node])
        return any(each.has_resources and each.op not in _READERS for each in nested)


def _unique_names(tensors: Sequence[Record], keys: Sequence[dict[str, int]]) -> list[str]:
    names: dict[int, str] = {}
    taken = {""}
    for key, index in (pair for side in keys for pair in side.items()):
        if key not in taken:
            names.setdefault(index, key)
            taken.add(key)
    for index, tensor in enumerate(tensors):
        if index not in names:
            name = tensor["name"] or f"{UNNAMED}{index}"
            while name in taken:
                name = f"{name}_{index}"
            names[index] = name
            taken.add(name)
    return [names[index] for index in range(len(tensors))]


def _builtin_options(op: str, operator: Record) -> dict[str, Any]:
    if (table := OPTIONS[op]) is None:
        return {}
    unions = ("builtin_options", "builtin_options_2")
    given = next((operator[u] for u in unions if operator[f"{u}_type"] == table), None)
    options = dict(given or defaults(table))
    for name, field in TABLES[table].items():
        if field.vector:
            options[name] = tuple(options[name] or () if field.enum else numbers(options[name]))
        elif field.type == "string":
            options[name] = options[name] or ""
    return options


def _custom_options(op: str, data: bytes) -> dict[str, Any]:
    """The entries of a FlexBuffers map, less the converter's notes. Other options stay bytes."""

    budget = MAX_SHARING * len(data)

    def spent(item: T) -> T:
        """Entries can share their contents, so short options could decode to any size."""
        nonlocal budget
        budget -= 1 + (len(item) if isinstance(item, Sized) else 0)
        if budget < 0:
            raise ValueError
        return item

    def plain(item: Any, may_nest: bool = True) -> Any:
        if not (item.IsVector or item.IsTypedVector):
            return spent(item.Value)
        if item.IsMap or not may_nest:
            raise ValueError
        items = item.AsVector if item.IsVector else item.AsTypedVector
        return tuple(plain(x, False) for x in items)

    if not data or op.startswith(FLEX):
        return {}
    try:
        entries = flexbuffers.GetRoot(data).AsMap
        names = [spent(key.AsKey) for key in entries.Keys]
        return {name: plain(entries[name]) for name in names if name[:1] != "_"}
    except (struct.error, ValueError, TypeError, LookupError, OverflowError):
        return {"custom_options": data}
