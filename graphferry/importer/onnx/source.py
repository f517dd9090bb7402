"""An ONNX model as a source model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from graphferry.errors import (
    GraphFerryError,
    InternalError,
    NoOpNameFoundException,
    refusing_damage,
    suppress_refusal,
)
from graphferry.formats.onnx.metadata import read_metadata
from graphferry.formats.onnx.tensors import decode_dtype, decode_type, encode_type, external_bytes
from graphferry.formats.onnx.writing import stored_tensors
from graphferry.graph import Builder, Program, TensorType, Type, Value, constant
from graphferry.graph.feeds import conform
from graphferry.graph.program import UnusedInput
from graphferry.graph.types import tensor_type
from graphferry.importer.listing import Listing
from graphferry.importer.naming import by_name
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
from graphferry.importer.request import Request, Survey, refined, unknown_name
from graphferry.importer.unmapped import unmapped_error
from graphferry.ops.loop_limits import check_trip_counts

_FIRST_IR_WITH_OPTIONAL_INPUTS = 4
"""Before it, every initialiser had to be listed among the inputs, and none could be fed."""


class OnnxSource:
    framework = "onnx"

    def __init__(self, model: Any, path: Path | None) -> None:
        if not model.graph.output:
            raise GraphFerryError(
                "it has no graph with outputs, so it is truncated, damaged or is not a model"
            )
        self.model, self.path = model, path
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
        self.body = Body(model.graph)
        keyed = ((FunctionKey(domain_of(f), f.name, f.overload), f) for f in model.functions)
        self.functions = {key: Body(f) for key, f in by_name(keyed, "function").items()}
        self.locate = partial(inside_folder, path, what="external data")
        graph = model.graph
        self._declared = {
            info.name: info.type for info in (*graph.value_info, *graph.output, *graph.input)
        }

    def files(self) -> list[Path]:
        if self.path is None:
            return []
        tensors = [
            t for part in (self.model.graph, *self.model.functions) for t in stored_tensors(part)
        ]
        named = {e.value for t in tensors for e in t.external_data if e.key == "location"}
        folders = (self.path.parent, self.path.resolve().parent)
        return [self.path, *(folder / name for folder in folders for name in named)]

    @refusing_damage()
    def survey(self, request: Request) -> Survey:
        nodes = [node for node, _ in self._reachable(self.body.nodes)]
        tensors = [*self.model.graph.initializer]
        tensors += (a.t for node in nodes for a in node.proto.attribute if a.HasField("t"))
        opsets = ", ".join(
            f"{domain or 'opset'} {version}" for domain, version in self.versions.items()
        )
        required = [name for name in self.body.inputs if name not in self.body.initializers]
        return Survey(
            f"ONNX ({opsets})",
            {name: refined(name, self._declared_type(name), None) for name in required},
            self.body.outputs,
            dict(Counter(node.op for node in nodes).most_common()),
            sum(math.prod(t.dims) * decode_dtype(t.data_type).itemsize for t in tensors),
        )

    @refusing_damage()
    def translate(self, request: Request, listing: Listing | None = None) -> Program:
        if request.signature is not None or request.tags is not None:
            raise GraphFerryError("an ONNX model has no signatures or tags to choose from")
        outputs = list(dict.fromkeys(request.outputs or self.body.outputs))
        for name in (*(request.outputs or ()), *request.inputs, *request.fixed):
            if name not in self.body.defined:
                raise unknown_name("value", name, self.body.defined)
        nodes = self.body.needed(outputs, {*request.inputs, *request.fixed})
        self._check(request, nodes)
        translator = Translator(self.functions, self.locate, request.overrides)
        optional = [name for name in self.body.inputs if name in self.body.initializers]
        try:
            if optional and self.model.ir_version >= _FIRST_IR_WITH_OPTIONAL_INPUTS:
                # Unless one of them is needed as a constant, such as for a kernel's size.
                with suppress_refusal():
                    return self._translate(request, translator, nodes, outputs, optional, listing)
            return self._translate(request, translator, nodes, outputs, (), listing)
        except InternalError:
            raise
        except GraphFerryError as error:
            raise (self._blockers(translator, nodes, outputs) or error) from error.__cause__

    def extract(self, request: Request, program: Program) -> tuple[Any, dict[str, Any]]:
        """The part that became `program`, with its external data read in; and the fixed feeds."""
        nodes = self.body.needed(program.outputs, {*request.inputs, *request.fixed})
        read = {*program.outputs, *(name for node in nodes for name in node.reads)}
        types = {name: value.type for name, value in program.input_values.items()}
        types |= {name: self._input_type(name, request) for name in request.fixed}
        stored = [self.body.initializers[name] for name in self.body.initializers if name in read]
        graph = onnx.helper.make_graph(
            [node.proto for node in nodes],
            "extract",
            [onnx.helper.make_value_info(name, encode_type(type)) for name, type in types.items()],
            [onnx.ValueInfoProto(name=name) for name in program.outputs],
            [tensor for tensor in stored if isinstance(tensor, onnx.TensorProto)],
            sparse_initializer=[
                tensor for tensor in stored if isinstance(tensor, onnx.SparseTensorProto)
            ],
        )
        for node in graph.node:
            # The rest of a node that is cut may still be needed.
            node.output[:] = [f"{name}/cut" if name in types else name for name in node.output]
        model = onnx.ModelProto(
            ir_version=max(self.model.ir_version, _FIRST_IR_WITH_OPTIONAL_INPUTS),
            opset_import=self.model.opset_import,
            graph=graph,
            functions=self.model.functions,
        )
        for tensor in (t for part in (model.graph, *model.functions) for t in stored_tensors(part)):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = external_bytes(tensor, self.locate)
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
        return model, {
            name: conform(name, data, types[name]) for name, data in request.fixed.items()
        }

    def _translate(
        self,
        request: Request,
        translator: Translator,
        nodes: Sequence[SourceNode],
        outputs: Sequence[str],
        optional: Sequence[str],
        listing: Listing | None,
    ) -> Program:
        read = {*outputs, *(name for node in nodes for name in node.reads)}
        required = [name for name in self.body.inputs if name not in self.body.initializers]
        names = [*request.inputs, *(name for name in (*required, *optional) if name in read)]
        types = {name: self._input_type(name, request) for name in (*names, *request.fixed)}
        fixed = {
            name: constant(conform(name, x, types.pop(name))) for name, x in request.fixed.items()
        }
        with Builder() as builder:
            inputs = {name: builder.input(type) for name, type in types.items()}
            scope = Scope(translator, self.body, self.versions, {**inputs, **fixed})
            results = scope.run(nodes, outputs)
            for name, result in zip(outputs, results, strict=True):
                self._check_dtype(name, result)
            named = {name: value for name, value in scope.values.items() if value is not None}
            graph = builder.finish(results, named)
        check_trip_counts(graph)
        if listing is not None:
            listing.used = read
            for node in nodes:
                for name in node.outputs:
                    if name in named and name not in inputs and name not in fixed:
                        listing.add(name, node.name, node.op, node.reads, named[name])
        defaults = {}
        for name in filter(self.body.initializers.__contains__, inputs):
            stored = translator.initializer(self.body, name).known
            # An input that the user has given another shape or type may have outgrown its default.
            with suppress_refusal() if name in request.inputs else nullcontext():
                defaults[name] = conform(name, stored, types[name], "the default of")
        unused = self._unused_inputs(read | inputs.keys(), fixed)
        return Program(
            graph, tuple(inputs), tuple(outputs), defaults, {}, unused, read_metadata(self.model)
        )

    def _unused_inputs(
        self, used: Collection[str], fixed: Collection[str]
    ) -> dict[str, UnusedInput | None]:
        """Those that the whole model reads have been cut away. The others keep their declarations."""
        body = self.body
        unused: dict[str, UnusedInput | None] = {
            name: None for name in body.inputs if name not in used and name not in fixed
        }
        if not unused:
            return unused
        read = {*body.outputs, *(name for node in body.needed(body.outputs) for name in node.reads)}
        names = [n for n in body.inputs if n not in fixed and (n in used or n not in read)]
        if self.model.ir_version < _FIRST_IR_WITH_OPTIONAL_INPUTS:
            names = [name for name in names if name not in body.initializers]
        for position, name in enumerate(sorted(names, key=body.initializers.__contains__)):
            # A type that cannot be read is no reason to refuse a model that never uses it.
            with suppress_refusal():
                if name in unused and (type := self._declared_type(name)):
                    unused[name] = UnusedInput(type, position, name not in body.initializers)
        return unused

    def _declared_type(self, name: str) -> Type | None:
        declared = decode_type(self._declared[name]) if name in self._declared else None
        if declared is None and isinstance(
            tensor := self.body.initializers.get(name), onnx.TensorProto
        ):
            return TensorType(decode_dtype(tensor.data_type), tensor.dims)
        return declared

    def _input_type(self, name: str, request: Request) -> Type:
        declared = self._declared_type(name)
        if name in self.body.producers and (
            declared is None or tensor_type(declared).shape is None
        ):
            with suppress_refusal():
                uncut = replace(request, outputs=[name], inputs={}, fixed={})
                declared = self.translate(uncut).graph.outputs[0].type
        return refined(name, declared, request.inputs.get(name))

    def _check_dtype(self, name: str, result: Value) -> None:
        declared = self._declared_type(name) if name in self.body.outputs else None
        if declared is not None and tensor_type(declared).dtype != tensor_type(result.type).dtype:
            raise GraphFerryError(
                f"{name!r} is declared as {declared}, but comes out as {result.type}"
            )

    def _check(self, request: Request, nodes: Sequence[SourceNode]) -> None:
        def calls(of: Sequence[SourceNode]) -> list[list[FunctionKey]]:
            return [[n.function_key] if n.function_key in self.functions else [] for n in walk(of)]

        if self.functions:
            check_calls(calls(nodes), lambda key: calls(self.functions[key].steps))
        if request.overrides:
            every = [node for node, _ in self._reachable(self.body.nodes)]
            known = {name for node in every for name in (node.name, node.op, node.proto.op_type)}
            for key in request.overrides.keys() - known:
                raise unknown_name("node or op type", key, known)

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

    def _blockers(
        self, translator: Translator, nodes: Sequence[SourceNode], outputs: Sequence[str]
    ) -> NoOpNameFoundException | None:
        def unmapped(of: Sequence[SourceNode]) -> list[SourceNode]:
            return [n for n, versions in self._reachable(of) if not translator.mapping(n, versions)]

        if not (missing := unmapped(nodes)):
            return None
        blocked = [node for node in nodes if unmapped([node])]
        feeding = [name for node in blocked for name in node.reads]
        earlier = set(self.body.needed(feeding))
        tainted, fed = {n for node in blocked for n in node.outputs}, set(self.body.inputs)
        for node in nodes:
            for names in (tainted, fed):
                names.update(() if names.isdisjoint(node.reads) else node.outputs)
        before = [name for name in feeding if name in fed - tainted and name in self.body.producers]
        last = [
            name for node in blocked if node not in earlier for name in filter(None, node.outputs)
        ]
        after = last if set(last).isdisjoint(outputs) else []
        return unmapped_error("ONNX", [(node.op, node.name) for node in missing], before, after)


def _refuse_future(versions: Mapping[str, int]) -> None:
    for domain, (_, newest) in onnx.defs.C.schema_version_map().items():
        if versions.get(domain, 0) > newest:
            raise GraphFerryError(
                f"it uses {domain or 'ONNX'} opset {versions[domain]}, but the newest that onnx "
                f"{onnx.__version__} defines is {newest}. Upgrade onnx, or export for an older opset"
            )
