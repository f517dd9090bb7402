"""A GraphDef as a source model. SavedModels and checkpoints add to this what they know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError, InternalError, refusing_damage, suppress_refusal
from graphferry.formats.tensorflow.release import GRAPH_DEF_VERSION
from graphferry.formats.tensorflow.tensors import decode_dtype, decode_shape
from graphferry.graph import Builder, Program, Shape, TensorType, Type, Value, constant
from graphferry.graph.dtypes import STRING
from graphferry.graph.feeds import conform
from graphferry.graph.interpreter import Runner
from graphferry.graph.program import UnusedInput
from graphferry.graph.types import join_types, static_size, tensor_type
from graphferry.importer.listing import Listing
from graphferry.importer.ordering import check_calls
from graphferry.importer.paths import inside_folder
from graphferry.importer.request import Request, Survey, refined, unknown_name
from graphferry.importer.tensorflow.blockers import blockers, is_unsafe, refuse_effects
from graphferry.importer.tensorflow.extraction import SessionJob, Setup, extract
from graphferry.importer.tensorflow.frames import Structure
from graphferry.importer.tensorflow.nodes import (
    CONTROL,
    Body,
    Edge,
    Library,
    SourceNode,
)
from graphferry.importer.tensorflow.outputs import likely_outputs, refuse_cut_short
from graphferry.importer.tensorflow.translation import Scope, Translator
from graphferry.mappings.tensorflow.state import Slot, Store, dereferenced
from graphferry.ops.loop_limits import check_trip_counts

_FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS = 22
_TABLE_INITIALIZERS = ("InitializeTable", "LookupTableImport")


@dataclass
class Ends:
    """A request's names, resolved to edges."""

    outputs: dict[str, Edge]
    inputs: dict[Edge, tuple[str, Type]]
    """The tensors that the user asked to feed, with the name and type of each."""
    fixed: dict[Edge, Value]
    names: dict[Edge, str] = field(default_factory=dict)
    """Names, other than `node:port`, for the placeholders that turn out to be needed."""
    is_whole_signature: bool = False
    """Whether they are those of a signature, which demands all of its inputs, used or not."""

    @property
    def given(self) -> set[Edge]:
        return {*self.inputs, *self.fixed}


class GraphDefSource:
    framework = "tensorflow"

    def __init__(self, graph_def: Any, path: Path | None, format: str) -> None:
        if graph_def.versions.min_consumer > GRAPH_DEF_VERSION:
            raise GraphFerryError(
                f"it needs a reader of GraphDef version {graph_def.versions.min_consumer}, "
                f"but this one knows version {GRAPH_DEF_VERSION}. Upgrade graphferry"
            )
        self.graph_def = graph_def
        self.path = path
        self.format = format
        self.library = Library(graph_def)
        self.body = Body(graph_def.node, self.library)
        self._files = [path] if path else []

    def files(self) -> list[Path]:
        """The graph's own file, and the assets that importing it has read."""
        return list(self._files)

    def _asset(self, name: str) -> Path:
        self._files.append(inside_folder(self.path, name, "asset"))
        return self._files[-1]

    @refusing_damage()
    def survey(self, request: Request) -> Survey:
        nodes = self.library.with_callees(list(self.body))
        return Survey(
            self.format,
            {
                name: self._declared_type(edge) or TensorType(np.float32)
                for name, edge in self.named_inputs(request).items()
            },
            list(self.named_outputs(request)),
            dict(Counter(node.op for node in nodes).most_common()),
            sum(map(_parameter_bytes, nodes)),
        )

    @refusing_damage()
    def translate(self, request: Request, listing: Listing | None = None) -> Program:
        ends = self.resolve(request)
        targets = list(ends.outputs.values())
        structure = self._structure(targets, ends.given)
        for name, edge in ends.outputs.items():
            if edge not in ends.given and structure.loop_of.get(edge.node):
                raise GraphFerryError(f"{name!r} is inside a loop, so it has no single value")
        translator = Translator(self.library, Store(), self._asset, request.overrides)
        self._check_overrides(request)
        try:
            for node in self.library.with_callees(structure.nodes):
                # Even in a dead branch, which translating would pass over.
                if is_unsafe(node) and node.op != "PrintV2" and not translator.is_mapped(node):
                    raise GraphFerryError(f"node {node.name!r} touches files or runs Python")
            for setup in self.setups(structure.nodes):
                self._set_up(setup, translator)
            return self._translate(ends, structure, translator, listing)
        except InternalError:
            raise
        except GraphFerryError as error:
            unmapped = blockers(structure, targets, translator.is_mapped)
            raise (unmapped or error) from error.__cause__

    def session_job(self, request: Request) -> SessionJob:
        """What TensorFlow needs to run the part of the graph that `translate` has accepted."""
        ends = self.resolve(request)
        needed = self.body.prune(ends.outputs.values(), ends.given)
        setups = self.setups(needed)
        names = {node.name for node in needed}
        refuse_effects(self.library.with_callees(needed), self.library.definitions)
        for setup in setups:
            steps = self.body.prune(setup.steps, setup.feeds)
            allowed = {*self.library.definitions, *setup.mappings}
            refuse_effects(self.library.with_callees(steps), allowed)
            names.update(node.name for node in steps)
        dtypes = {edge: tensor_type(type).dtype for edge, (_, type) in ends.inputs.items()}
        dtypes.update({edge: value.dtype for edge, value in ends.fixed.items()})
        dtypes.update({edge: STRING for setup in setups for edge in setup.feeds})
        nodes = [node for node in self.body if node.name in names]
        return SessionJob(
            extract(self.graph_def, nodes, self.library, dtypes),
            self.path and self.path.parent,
            setups,
            {name: str(edge) for edge, name in ends.names.items()},
            {str(edge): value.known for edge, value in ends.fixed.items()},
            [str(edge) for edge in ends.outputs.values()],
        )

    def named_inputs(self, request: Request) -> dict[str, Edge]:
        """The inputs that the source declares."""
        edges = [Edge(node.name, 0) for node in self.body if node.op.startswith("Placeholder")]
        return {str(edge): edge for edge in edges}

    def named_outputs(self, request: Request) -> dict[str, Edge]:
        """The outputs to use when the request names none."""
        return {str(edge): edge for edge in likely_outputs(self.body)}

    def check_choice(self, request: Request) -> None:
        if request.signature is not None or request.tags is not None:
            raise GraphFerryError(f"a {self.format} has no signatures or tags to choose from")

    def tensor(self, name: str, request: Request, *, is_output: bool) -> Edge:
        return self.body.tensor(name)

    def setups(self, needed: Sequence[SourceNode]) -> list[Setup]:
        """What gives variables and tables their starting values.

        Freezing keeps the nodes that fill tables, but nothing refers to them any more.
        """
        names = {node.name for node in needed}
        steps = [
            Edge(node.name, CONTROL)
            for node in self.body
            if node.op.startswith(_TABLE_INITIALIZERS)
            and node.name not in names
            and any(edge.node in names for edge in node.inputs[:1])
        ]
        return [Setup(steps)] if steps else []

    def _set_up(self, setup: Setup, translator: Translator) -> None:
        """Run `setup` now; what it writes becomes the starting value."""
        given = {edge: constant(path) for edge, path in setup.feeds.items()}
        structure, store = self._structure(setup.steps, set(given)), translator.store
        translator = replace(translator, overrides={**setup.mappings, **translator.overrides})
        try:
            with Builder(expands=lambda op: True) as builder:
                Scope(translator, structure, given).evaluate(setup.steps)
                written = store.lasting_writes()
                graph = builder.finish(list(written.values()))
        except InternalError:
            raise
        except GraphFerryError as error:
            unmapped = blockers(structure, setup.steps, translator.is_mapped)
            raise (unmapped or error) from error.__cause__
        for slot, array in zip(written, Runner(graph)(), strict=True):
            slot.initial = constant(array, name=slot.name)
        store.written.clear()

    def resolve(self, request: Request) -> Ends:
        self.check_choice(request)
        if request.outputs is None:
            outputs = self.named_outputs(request)
            if (
                self.path
                and not self.graph_def.HasField("versions")
                and not self.library.definitions
            ):
                refuse_cut_short(self.body)
        else:
            outputs = {name: self.tensor(name, request, is_output=True) for name in request.outputs}
        if not outputs:
            unsafe = ", ".join(sorted({node.op for node in self.body if is_unsafe(node)}))
            raise GraphFerryError(
                "the graph has no likely outputs; name them with --output"
                + (unsafe and f". Ops that touch files or run Python are never run: {unsafe}")
            )
        names = {edge: name for name, edge in self.named_inputs(request).items()}
        ends = Ends(outputs, {}, {}, names)
        specs = {
            self.tensor(n, request, is_output=False): spec for n, spec in request.inputs.items()
        }
        for name, data in request.fixed.items():
            edge = self.tensor(name, request, is_output=False)
            type = refined(name, self._declared_type(edge), specs.pop(edge, None))
            ends.fixed[edge] = constant(conform(name, data, type))
        for edge, spec in specs.items():
            name = names.get(edge, str(edge))
            declared: Type | None = self._declared_type(edge)
            if spec is None and not self.body.nodes[edge.node].op.startswith("Placeholder"):
                declared = self._inferred_type(edge, request) or declared
            ends.inputs[edge] = (name, refined(name, declared, spec))
        return ends

    def _structure(self, targets: Sequence[Edge], given: set[Edge]) -> Structure:
        structure = Structure(self.body, targets, given)
        if self.library.definitions:
            check_calls(
                [node.callees() for node in structure.nodes],
                lambda name: [node.callees() for node in self.library.needed(name)],
            )
        return structure

    def _check_overrides(self, request: Request) -> None:
        if request.overrides:
            nodes = self.library.with_callees(list(self.body))
            known = {name for node in nodes for name in (node.name, node.op)}
            for key in request.overrides:
                if key not in known and not any(key.endswith(f"/{name}") for name in known):
                    raise unknown_name("node or op type", key, known)

    def _translate(
        self, ends: Ends, structure: Structure, translator: Translator, listing: Listing | None
    ) -> Program:
        """Variables start out as constants. Those found to be updated become state, on a new pass."""
        store = translator.store
        starts: dict[Slot, Value] = {}
        state: dict[Slot, Type] = {}
        while True:
            store.written.clear()
            if listing is not None:
                listing.clear()
                listing.used.update(map(str, ends.outputs.values()))
            with Builder() as builder:
                inputs = _Inputs(self, builder, ends)
                carried = [builder.input(type) for type in state.values()]
                for slot, value in zip(state, carried, strict=True):
                    slot.initial = value
                scope = Scope(
                    translator,
                    structure,
                    inputs.given,
                    placeholder=inputs.placeholder,
                    listing=listing,
                )
                results = scope.evaluate(list(ends.outputs.values()))
                outputs = [_fetched(*pair) for pair in zip(ends.outputs, results, strict=True)]
                updated = dict(state)
                for slot, value in store.lasting_writes().items():
                    if slot.initial is not None:
                        starts.setdefault(slot, slot.initial)
                        updated[slot] = join_types(slot.initial.type, value.type)
                if updated != state:
                    state = updated
                    continue
                fed = inputs.in_order()
                builder.inputs = [*fed.values(), *carried]
                names = {
                    **_named_values(scope),
                    **fed,
                    **dict(zip(ends.outputs, outputs, strict=True)),
                }
                graph = builder.finish([*outputs, *(slot.read() for slot in state)], names)
                check_trip_counts(graph)
            return Program(
                graph,
                tuple(fed),
                tuple(ends.outputs),
                inputs.defaults,
                {slot.name: starts[slot].known for slot in state},
                self._unused_inputs(ends, structure, fed, inputs.computed),
            )

    def _unused_inputs(
        self, ends: Ends, structure: Structure, fed: Collection[str], computed: Collection[Edge]
    ) -> dict[str, UnusedInput | None]:
        """One that only the rest of the graph reads has been cut away. The others stay declared."""
        # A feed for one whose computed default is read must be refused, not ignored.
        read = (edge for node in structure.nodes for edge in node.inputs if edge in computed)
        closed = {*ends.fixed, *read}
        names = {edge: name for edge, name in ends.names.items() if edge not in closed}
        unused: dict[str, UnusedInput | None] = {n: None for n in names.values() if n not in fed}
        if not unused:
            return unused
        cut_away = {edge.node for node in self.body for edge in node.inputs}
        cut_away -= {node.name for node in structure.nodes}
        kept = [
            (edge, name)
            for edge, name in names.items()
            if name in fed or ends.is_whole_signature or edge.node not in cut_away
        ]
        for position, (edge, name) in enumerate(kept):
            # A type that cannot be read is no reason to refuse a model that never uses it.
            with suppress_refusal():
                if name in unused and (type := self._declared_type(edge)):
                    has_default = self.body.nodes[edge.node].op == "PlaceholderWithDefault"
                    is_required = ends.is_whole_signature and not has_default
                    unused[name] = UnusedInput(type, position, is_required)
        return unused

    def _declared_type(self, edge: Edge) -> TensorType | None:
        node = self.body.nodes[edge.node]
        dtypes = node.output_dtypes()
        if dtypes is None:
            # An op that TensorFlow does not define most likely follows the convention.
            dtypes = [node.attr(name) for name in ("T", "dtype") if name in node.proto.attr][:1]
            dtypes *= edge.port + 1
        if not dtypes or isinstance(dtypes[edge.port], str):
            return None
        return TensorType(dtypes[edge.port], self._declared_shape(node, edge.port))

    def _declared_shape(self, node: SourceNode, port: int) -> Shape:
        if node.op.startswith("Placeholder"):
            shape = node.attr("shape")
            is_old = self.graph_def.versions.producer < _FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS
            return None if shape == () and is_old and node.op == "Placeholder" else shape
        for name in ("output_shapes", "_output_shapes"):
            if name in node.proto.attr and port < len(shapes := node.attr(name)):
                return shapes[port]
        return None

    def _inferred_type(self, edge: Edge, request: Request) -> Type | None:
        """The type of a tensor that is cut, if what computes it can be imported."""
        try:
            uncut = replace(request, outputs=[str(edge)], inputs={}, fixed={})
            return self.translate(uncut).graph.outputs[0].type
        except InternalError:
            raise
        except GraphFerryError:
            return None


class _Inputs:
    """The inputs of the model being built. A placeholder becomes one when it is first needed."""

    def __init__(self, source: GraphDefSource, builder: Builder, ends: Ends) -> None:
        self._source, self._builder, self._ends = source, builder, ends
        self._values = {edge: builder.input(type) for edge, (_, type) in ends.inputs.items()}
        self.given = {**self._values, **ends.fixed}
        self.defaults: dict[str, Any] = {}
        self.computed: set[Edge] = set()
        """Placeholders that their computed defaults replace, so that they cannot be fed."""

    def placeholder(self, node: SourceNode, default: Value | None) -> Value:
        edge = Edge(node.name, 0)
        if default is not None and (default.known is None or edge not in self._ends.names):
            self.computed.add(edge)
            return default
        if edge not in self._values:
            type = refined(str(edge), self._source._declared_type(edge), None)
            self._values[edge] = self._builder.input(type)
            if default is not None:
                name = self._name(edge)
                self.defaults[name] = conform(name, default.setting(), type, "the default of")
        return self._values[edge]

    def in_order(self) -> dict[str, Value]:
        """Those that the user named; then the required, and the optional, in the source's order."""
        order = {edge: position for position, edge in enumerate(self._ends.names)}
        others = sorted(
            (edge for edge in self._values if edge not in self._ends.inputs),
            key=lambda edge: (self._name(edge) in self.defaults, order.get(edge, len(order))),
        )
        return {self._name(edge): self._values[edge] for edge in (*self._ends.inputs, *others)}

    def _name(self, edge: Edge) -> str:
        return self._ends.names.get(edge, str(edge))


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
