"""A GraphDef as a source model. SavedModels and checkpoints add to this what they know."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from graphferry.errors import GraphFerryError, refusing_damage
from graphferry.formats.payloads import Payloads
from graphferry.formats.protobuf import is_text, read_head, read_message
from graphferry.formats.tensorflow.release import GRAPH_DEF_VERSION
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import decode_dtype, decode_shape, decode_tensor
from graphferry.graph import Builder, Program, Shape, TensorType, Value, constant
from graphferry.graph.feeds import conform
from graphferry.graph.types import static_size
from graphferry.importer.driver import Ends, SourceGraph
from graphferry.importer.listing import Listing
from graphferry.importer.ordering import check_calls
from graphferry.importer.paths import inside_folder
from graphferry.importer.request import Request, refined
from graphferry.importer.source import Survey
from graphferry.importer.tensorflow.frames import Structure
from graphferry.importer.tensorflow.inlining import Inlining
from graphferry.importer.tensorflow.nodes import (
    CONTROL,
    PLACEHOLDERS,
    Body,
    Edge,
    Library,
    SourceNode,
)
from graphferry.importer.tensorflow.outputs import likely_outputs, refuse_cut_short, without_savers
from graphferry.importer.tensorflow.setups import Setup
from graphferry.importer.tensorflow.translation import Scope, Translator
from graphferry.mappings.table import Overrides
from graphferry.mappings.tensorflow.state import State, Store, dereferenced

_FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS = 22
_TABLE_INITIALIZERS = ("InitializeTable", "LookupTableImport")


def open_graph_def(source: Any) -> GraphDefSource:
    """`source` is a path, or a GraphDef of TensorFlow's own class or of ours."""
    payloads = Payloads()
    if path := source if isinstance(source, Path) else None:
        graph_def = read_message(path, message("GraphDef"), payloads)
    else:
        graph_def = message("GraphDef").FromString(source.SerializeToString())
    if not graph_def.node or not all(node.name and node.op for node in graph_def.node):
        raise GraphFerryError("it has no nodes, so it is truncated, damaged or is not a model")
    kind = "GraphDef (text)" if path and is_text(read_head(path)) else "GraphDef"
    return GraphDefSource(graph_def, payloads, path, kind)


class GraphDefSource(SourceGraph[Edge, SourceNode]):
    framework = "TensorFlow"

    def __init__(
        self, graph_def: Any, payloads: Payloads, path: Path | None, description: str
    ) -> None:
        if graph_def.versions.min_consumer > GRAPH_DEF_VERSION:
            raise GraphFerryError(
                f"it needs a reader of GraphDef version {graph_def.versions.min_consumer}, "
                f"but this one knows version {GRAPH_DEF_VERSION}. Upgrade graphferry"
            )
        self.graph_def, self.payloads = graph_def, payloads
        self.path = path
        self.description = description
        self.library = Library(graph_def, payloads)
        self.body = Body(graph_def.node, self.library)
        self._files = [path] if path else []
        self._inlining = Inlining(self.body, self.library)

    def files(self) -> list[Path]:
        """The graph's own file, and the assets that importing it has read."""
        return list(self._files)

    def _asset(self, name: str) -> Path:
        self._files.append(inside_folder(self.path, name, "asset"))
        return self._files[-1]

    def companions(self) -> Iterator[str]:
        """The text files from which the graph fills its lookup tables."""
        for node in self.body:
            if node.op.startswith("InitializeTableFromTextFile"):
                for edge in node.inputs[1:2]:
                    if (file := self.body.nodes[edge.node]).op == "Const":
                        yield decode_tensor(file.proto.attr["value"].tensor).item().decode()

    def case_name(self) -> str:
        return "model.pbtxt" if "text" in self.description else "model.pb"

    def chosen(self, request: Request) -> tuple[GraphDefSource, Request]:
        """The graph that `request` is about, and the rest of the request."""
        return self, request

    @refusing_damage()
    def inlined(self, request: Request, *, wholly: bool = False) -> tuple[Self, Request]:
        if self._inlining.callers or not self.library.definitions:
            return self, request
        given = [*request.inputs, *request.fixed]
        inlining, overrides = Inlining(self.body, self.library), request.overrides
        if wholly:
            self._structure(
                self.body, self.nodes(), ()
            )  # Refuses recursion, which would never end.
        inlining.reach(None if wholly else [*given, *(request.outputs or ())], overrides)
        if not inlining.callers:
            return self, request
        names = request.outputs or list(self.outputs())
        source = copy.copy(self)
        source.body, source._inlining = inlining.body, inlining
        cuts = {source.tensor(name, is_output=False) for name in given}
        inlining.separate_results(cuts)
        source.body = inlining.body
        outputs = (source.tensor(name, is_output=True) for name in names)
        inlining.release([inlining.results.get(edge, edge) for edge in outputs], cuts)
        source.body = inlining.body
        inner = {
            full: overrides[own] for full, own in inlining.own_names.items() if own in overrides
        }
        return source, replace(request, outputs=names, overrides={**inner, **overrides})

    @refusing_damage()
    def survey(self, request: Request) -> Survey:
        unknown = TensorType(np.float32)
        types = {name: self.declared_type(edge) or unknown for name, edge in self.inputs().items()}
        return self.survey_of(types, sum(map(_parameter_bytes, self.with_nested(self.nodes()))))

    def model_nodes(self) -> list[SourceNode]:
        return without_savers(self.body)

    def nodes(self) -> list[SourceNode]:
        return list(self.body)

    def inputs(self) -> dict[str, Edge]:
        edges = [Edge(node.name, 0) for node in self.body if node.op.startswith("Placeholder")]
        return {str(edge): edge for edge in edges}

    def outputs(self) -> dict[str, Edge]:
        return {str(edge): edge for edge in likely_outputs(self.body)}

    def tensor(self, name: str, *, is_output: bool) -> Edge:
        return self.body.tensor(name)

    def reads(self, node: SourceNode) -> list[Edge]:
        """Less the inlined nodes that it only waits for, since a cut releases those."""
        return [e for e in node.edges if e.port != CONTROL or e.node not in self._inlining.inner]

    def producer(self, tensor: Edge) -> SourceNode | None:
        node = self.body.nodes[tensor.node]
        return None if node.op in PLACEHOLDERS else node

    def needed(self, outputs: Iterable[Edge], given: Collection[Edge]) -> list[SourceNode]:
        return self.body.prune(outputs, given)

    def with_nested(self, nodes: Sequence[SourceNode]) -> list[SourceNode]:
        return self.library.with_callees(nodes)

    def override_keys(self, nodes: Sequence[SourceNode], wanted: Collection[str]) -> set[str]:
        """A node in a function can also be named as `caller/node`."""
        known = super().override_keys(nodes, wanted) | {*self._inlining.own_names.values()}
        return known | {key for key in wanted if any(key.endswith(f"/{name}") for name in known)}

    def unmapped(self, nodes: Sequence[SourceNode], overrides: Overrides) -> list[SourceNode]:
        translator = Translator(self.library, Store(), self._asset, overrides)
        return [node for node in self.with_nested(nodes) if not translator.is_mapped(node)]

    def remarks(self, unmapped: Sequence[SourceNode]) -> list[str]:
        unsafe = ", ".join(sorted({node.op for node in unmapped if node.is_unsafe}))
        return [f"Ops that touch files or run Python are never run: {unsafe}."] if unsafe else []

    def namer(self, ends: Ends[Edge], nodes: list[SourceNode]) -> Callable[[Edge], str | None]:
        has_one_value = Structure(self.body, nodes, ends.given).has_one_value
        own = {stand_in: result for result, stand_in in self._inlining.results.items()}

        def name(edge: Edge) -> str | None:
            has_value = edge.port != CONTROL and has_one_value(edge)
            return str(own.get(edge, edge)) if has_value else None

        return name

    def needs_inference(self, tensor: Edge, is_plain_cut: bool) -> bool:
        """The shapes that a GraphDef records for computed tensors are only hints."""
        return is_plain_cut and not self.body.nodes[tensor.node].op.startswith("Placeholder")

    def is_required(self, tensor: Edge, ends: Ends[Edge]) -> bool:
        return False

    def cut_away(self, ends: Ends[Edge], nodes: Sequence[SourceNode]) -> set[Edge]:
        read = {edge.node for node in self.body for edge in node.inputs}
        read -= {node.name for node in nodes}
        return {edge for edge in ends.declared if edge.node in read}

    def resolve(self, request: Request) -> Ends[Edge]:
        ends = super().resolve(request)
        results = self._inlining.results
        ends.outputs = {name: results.get(edge, edge) for name, edge in ends.outputs.items()}
        is_complete = self.graph_def.HasField("versions") or self.library.definitions
        if request.outputs is None and self.path and not is_complete:
            refuse_cut_short(self.body)
        if not ends.outputs:
            problem = "the graph has no likely outputs; name them with --output"
            raise GraphFerryError(". ".join([problem, *self.remarks(self.nodes())]))
        return ends

    def build(
        self,
        ends: Ends[Edge],
        nodes: list[SourceNode],
        overrides: Overrides,
        listing: Listing | None,
    ) -> Program:
        structure = self._structure(self.body, nodes, ends.given)
        for name, edge in ends.outputs.items():
            if edge not in ends.given and structure.loop_of.get(edge.node):
                raise GraphFerryError(f"{name!r} is inside a loop, so it has no single value")
        translator = Translator(self.library, Store(), self._asset, overrides)
        for node in self.with_nested(nodes):
            # Even in a dead branch, which translating would pass over.
            if node.is_unsafe and node.op != "PrintV2" and not translator.is_mapped(node):
                raise GraphFerryError(f"node {node.name!r} touches files or runs Python")
        for setup in self.setups(nodes):
            self._set_up(setup, translator)
        return self._translate(ends, structure, translator, listing)

    def setups(self, needed: Sequence[SourceNode]) -> list[Setup]:
        """What gives the variables and tables of `needed` their starting values."""
        steps = self._initializers(needed)
        return [Setup(self.body, steps)] if steps else []

    def _initializers(self, needed: Sequence[SourceNode]) -> list[Edge]:
        """Freezing keeps the nodes that fill tables, but nothing refers to them any more."""
        names = {node.name for node in needed}
        return [
            Edge(node.name, CONTROL)
            for node in self.body
            if node.op.startswith(_TABLE_INITIALIZERS)
            and node.name not in names
            and any(edge.node in names for edge in node.inputs[:1])
        ]

    def _set_up(self, setup: Setup, translator: Translator) -> None:
        """Run `setup` now; what it writes becomes the starting value."""
        given = {edge: constant(path) for edge, path in setup.feeds.items()}
        structure, store = self._structure(setup.body, setup.nodes(), given), translator.store
        translator = replace(translator, overrides={**setup.mappings, **translator.overrides})
        with self.blaming_unmapped(structure.nodes, translator.overrides), store.setting_up():
            Scope(translator, structure, given).evaluate(setup.steps)

    def _structure(self, body: Body, nodes: list[SourceNode], given: Collection[Edge]) -> Structure:
        structure = Structure(body, nodes, given)
        if self.library.definitions:
            check_calls(
                [node.callees() for node in structure.nodes],
                lambda name: [node.callees() for node in self.library.needed(name)],
            )
        return structure

    def _translate(
        self,
        ends: Ends[Edge],
        structure: Structure,
        translator: Translator,
        listing: Listing | None,
    ) -> Program:
        """Variables start out as constants. Those found to be updated become state, on a new pass."""
        state = State(translator.store)
        while True:
            if listing is not None:
                listing.clear()
                listing.used.update(map(str, ends.outputs.values()))
            with Builder() as builder:
                inputs = _Inputs(self, builder, ends)
                carried = state.add_inputs(builder)
                scope = Scope(
                    translator,
                    structure,
                    inputs.given,
                    placeholder=inputs.placeholder,
                    listing=listing,
                    names={},
                )
                results = scope.evaluate(list(ends.outputs.values()))
                outputs = [_fetched(*pair) for pair in zip(ends.outputs, results, strict=True)]
                if not state.is_complete():
                    continue
                fed = inputs.in_order()
                builder.inputs = [*fed.values(), *carried]
                names = {
                    **(scope.names or {}),
                    **_named_values(scope),
                    **fed,
                    **dict(zip(ends.outputs, outputs, strict=True)),
                }
                for stand_in in self._inlining.results.values():
                    names.pop(str(stand_in), None)
                graph = builder.finish([*outputs, *state.results()], names)
            read = (edge for node in structure.nodes for edge in node.inputs)
            computed = inputs.computed and inputs.computed.intersection(read)
            return Program(
                graph,
                tuple(fed),
                tuple(ends.outputs),
                inputs.defaults,
                state.starts(),
                self.unused_inputs(ends, structure.nodes, fed, computed),
            )

    def declared_type(self, tensor: Edge) -> TensorType | None:
        node = self.body.nodes[tensor.node]
        dtypes = node.output_dtypes()
        if dtypes is None:
            # An op that TensorFlow does not define most likely follows the convention.
            dtypes = [node.attr(name) for name in ("T", "dtype") if name in node.proto.attr][:1]
            dtypes *= tensor.port + 1
        if not dtypes or isinstance(dtypes[tensor.port], str):
            return None
        return TensorType(dtypes[tensor.port], self._declared_shape(node, tensor.port))

    def _declared_shape(self, node: SourceNode, port: int) -> Shape:
        if node.op.startswith("Placeholder"):
            shape = node.attr("shape")
            is_old = self.graph_def.versions.producer < _FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS
            return None if shape == () and is_old and node.op == "Placeholder" else shape
        for name in ("output_shapes", "_output_shapes"):
            if name in node.proto.attr and port < len(shapes := node.attr(name)):
                return shapes[port]
        return None


class _Inputs:
    """The inputs of the model being built. A placeholder becomes one when it is first needed."""

    def __init__(self, source: GraphDefSource, builder: Builder, ends: Ends[Edge]) -> None:
        self._source, self._builder, self._ends = source, builder, ends
        self._values = {edge: builder.input(ends.given[edge]) for edge in ends.inputs}
        self.given = {**self._values, **ends.fixed}
        self.defaults: dict[str, Any] = {}
        self.computed: set[Edge] = set()
        """Placeholders that their computed defaults replace, so that they cannot be fed."""

    def placeholder(self, node: SourceNode, default: Value | None) -> Value:
        edge = Edge(node.name, 0)
        if default is not None and (default.known is None or edge not in self._ends.declared):
            self.computed.add(edge)
            return default
        if edge not in self._values:
            type = refined(str(edge), self._source.declared_type(edge), None)
            self._values[edge] = self._builder.input(type)
            if default is not None:
                name = self._name(edge)
                self.defaults[name] = conform(name, default.setting(), type, "the default of")
        return self._values[edge]

    def in_order(self) -> dict[str, Value]:
        """Those that the user named; then the required, and the optional, in the source's order."""
        order = {edge: position for position, edge in enumerate(self._ends.declared)}
        others = sorted(
            (edge for edge in self._values if edge not in self._ends.inputs),
            key=lambda edge: (self._name(edge) in self.defaults, order.get(edge, len(order))),
        )
        return {self._name(edge): self._values[edge] for edge in (*self._ends.inputs, *others)}

    def _name(self, edge: Edge) -> str:
        return self._ends.declared.get(edge, str(edge))


def _fetched(name: str, result: Any) -> Value:
    if not isinstance(result := dereferenced(result), Value):
        raise GraphFerryError(f"{name!r} is a handle to a resource, not a tensor")
    return result


def _named_values(scope: Scope) -> dict[str, Value]:
    return {
        f"{name}:{port}": output
        for name, outputs in scope.outputs.items()
        for port, output in enumerate(outputs)
        if isinstance(output, Value)
    }


def _parameter_bytes(node: SourceNode) -> int:
    if node.op == "Const" and "value" in node.proto.attr:
        tensor = node.proto.attr["value"].tensor
        dtype, shape = decode_dtype(tensor.dtype), decode_shape(tensor.tensor_shape)
    elif node.op in ("Variable", "VariableV2", "VarHandleOp"):
        dtype, shape = node.attr("dtype"), node.attr("shape")
    else:
        return 0
    return 0 if isinstance(dtype, str) else (static_size(shape) or 0) * dtype.itemsize
