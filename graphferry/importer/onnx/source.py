"""An ONNX model as a source model."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from graphferry.errors import (
    GraphFerryError,
)
from graphferry.formats.onnx.metadata import read_metadata
from graphferry.formats.onnx.tensors import decode_dtype, decode_type
from graphferry.formats.onnx.writing import stored_tensors
from graphferry.formats.payloads import Payloads
from graphferry.formats.protobuf import read_message
from graphferry.graph import Program, TensorType, Type, Value
from graphferry.graph.dtypes import FLOAT32
from graphferry.graph.types import tensor_type
from graphferry.importer.dataflow import DataflowSource
from graphferry.importer.driver import Ends
from graphferry.importer.listing import Listing
from graphferry.importer.naming import by_name
from graphferry.importer.onnx.maps import class_labels, vectorized_types
from graphferry.importer.onnx.nodes import (
    Body,
    FunctionKey,
    SourceNode,
    domain_of,
    versions_of,
    walk,
)
from graphferry.importer.onnx.translation import Scope, Translator
from graphferry.importer.ordering import check_calls
from graphferry.importer.paths import inside_folder
from graphferry.mappings import onnx_op
from graphferry.mappings.table import Overrides

FIRST_IR_WITH_OPTIONAL_INPUTS = 4
"""Before it, every initialiser had to be listed among the inputs, and none could be fed."""
_PROCESSOR_LAYOUTS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


class OnnxSource(DataflowSource[SourceNode]):
    body: Body

    def __init__(self, source: Any) -> None:
        """`source` is a path or a ModelProto."""
        path = source if isinstance(source, Path) else None
        self.payloads = Payloads()
        self.model = model = read_message(path, onnx.ModelProto, self.payloads) if path else source
        if not model.graph.output:
            raise GraphFerryError(
                "it has no graph with outputs, so it is truncated, damaged or is not a model"
            )
        self.versions = versions_of(model)
        if not self.versions and model.ir_version in (1, 2):
            raise GraphFerryError(
                f"it has ONNX IR version {model.ir_version}, which predates opsets and is not "
                "supported; export it again"
            )
        if not self.versions:
            raise GraphFerryError("it names no opset, so it is truncated or damaged")
        for proto in (model, *model.functions):
            _refuse_future(versions_of(proto))
        if model.ir_version > onnx.IR_VERSION:
            raise GraphFerryError(
                f"it has ONNX IR version {model.ir_version}, but the newest that onnx "
                f"{onnx.__version__} defines is {onnx.IR_VERSION}. Upgrade onnx"
            )
        super().__init__(path, onnx_op, Body(model.graph), {})
        opsets = (f"{domain or 'opset'} {version}" for domain, version in self.versions.items())
        self.description = f"ONNX ({', '.join(opsets)})"
        keyed = ((FunctionKey(domain_of(f), f.name, f.overload), f) for f in model.functions)
        self.functions = {key: Body(f) for key, f in by_name(keyed, "function").items()}
        self.locate = partial(inside_folder, path, what="external data")
        graph = model.graph
        self._declared = {
            info.name: info.type for info in (*graph.value_info, *graph.output, *graph.input)
        }
        self._class_labels = class_labels(self.body)
        self._matrices = vectorized_types(self.body, self._declared) | {
            name: TensorType(FLOAT32, (None, len(labels)))
            for name, labels in self._class_labels.items()
        }

    def companions(self) -> set[str]:
        tensors = (t for g in (self.model.graph, *self.model.functions) for t in stored_tensors(g))
        return {e.value for t in tensors for e in t.external_data if e.key == "location"}

    def parameter_bytes(self) -> int:
        attrs = (a for node in self.with_nested(self.body.nodes) for a in node.proto.attribute)
        tensors = (*self.model.graph.initializer, *(a.t for a in attrs if a.HasField("t")))
        return sum(math.prod(t.dims) * decode_dtype(t.data_type).itemsize for t in tensors)

    def declared_type(self, tensor: str) -> Type | None:
        if tensor in self._matrices:
            return self._matrices[tensor]
        declared = decode_type(self._declared[tensor]) if tensor in self._declared else None
        if declared is None and isinstance(proto := self.body.stored.get(tensor), onnx.TensorProto):
            return TensorType(decode_dtype(proto.data_type), proto.dims)
        return declared

    def required_inputs(self) -> list[str]:
        """Without those that are maps, which cannot be fed."""
        names = super().required_inputs()
        return [name for name in names if not self._declared[name].HasField("map_type")]

    def stored(self, name: str) -> Value:
        return self._translator({}).initializer(self.body, name)

    def optional_inputs(self) -> list[str]:
        is_old = self.model.ir_version < FIRST_IR_WITH_OPTIONAL_INPUTS
        return [] if is_old else super().optional_inputs()

    def cut_away(self, ends: Ends[str], nodes: Sequence[SourceNode]) -> set[str]:
        return super().cut_away(ends, nodes) | (self.body.stored.keys() - self.optional_inputs())

    def with_nested(self, nodes: Sequence[SourceNode]) -> list[SourceNode]:
        return [node for node, _ in self._reachable(nodes)]

    def override_keys(self, nodes: Sequence[SourceNode], wanted: Collection[str]) -> set[str]:
        return super().override_keys(nodes, wanted) | {node.proto.op_type for node in nodes}

    def unmapped(self, nodes: Sequence[SourceNode], overrides: Overrides) -> list[SourceNode]:
        mapping = self._translator(overrides).mapping
        return [node for node, versions in self._reachable(nodes) if not mapping(node, versions)]

    def remarks(self, unmapped: Sequence[SourceNode]) -> list[str]:
        if not any(node.domain in _PROCESSOR_LAYOUTS for node in unmapped):
            return []
        return [
            "onnxruntime laid this file out for one kind of processor. Use the unoptimised model, "
            "or one optimised no further than ORT_ENABLE_EXTENDED."
        ]

    def scope(self, overrides: Overrides, values: dict[str, Value | None]) -> Scope:
        return Scope(self._translator(overrides), self.body, self.versions, values)

    def build(
        self,
        ends: Ends[str],
        nodes: list[SourceNode],
        overrides: Overrides,
        listing: Listing | None,
    ) -> Program:
        def calls(of: Sequence[SourceNode]) -> list[list[FunctionKey]]:
            return [[n.function_key] if n.function_key in self.functions else [] for n in walk(of)]

        if self.functions:
            check_calls(calls(nodes), lambda key: calls(self.functions[key].steps))
        program = super().build(ends, nodes, overrides, listing)
        for name, result in program.output_values.items():
            declared = self.declared_type(name) if name in self.body.outputs else None
            if declared and tensor_type(declared).dtype != tensor_type(result.type).dtype:
                raise GraphFerryError(
                    f"{name!r} is declared as {declared}, but comes out as {result.type}"
                )
        labels = {name: x for name, x in self._class_labels.items() if name in program.tensors}
        return replace(program, metadata=replace(read_metadata(self.model), class_labels=labels))

    def _translator(self, overrides: Overrides) -> Translator:
        return Translator(self.functions, self.locate, self.payloads, overrides)

    def _reachable(
        self, nodes: Sequence[SourceNode]
    ) -> Iterator[tuple[SourceNode, Mapping[str, int]]]:
        """With those of subgraphs and of the functions called, each beside its opset versions."""
        pending, seen = [(nodes, self.versions)], set()
        for steps, versions in pending:
            for node in walk(steps):
                yield node, versions
                if (key := node.function_key) in self.functions and key not in seen:
                    seen.add(key)
                    function = self.functions[key]
                    pending.append((function.steps, {**versions, **versions_of(function.proto)}))


def _refuse_future(versions: Mapping[str, int]) -> None:
    for domain, (_, newest) in onnx.defs.C.schema_version_map().items():
        if versions.get(domain, 0) > newest:
            raise GraphFerryError(
                f"it uses {domain or 'ONNX'} opset {versions[domain]}, but the newest that onnx "
                f"{onnx.__version__} defines is {newest}. Upgrade onnx, or export for an older opset"
            )
