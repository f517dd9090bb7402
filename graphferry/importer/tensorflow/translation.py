"""Turning source nodes into graph ops, on demand, so that a dead branch is never translated."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import Function, decode_dtype
from graphferry.graph import Source, Value, constant, current_builder
from graphferry.graph.dtypes import INT32, STRING, dtype_name
from graphferry.graph.op import as_value
from graphferry.importer.listing import Listing
from graphferry.importer.ordering import CycleError
from graphferry.importer.tensorflow.frames import MERGES, SWITCHES, Loop, Structure
from graphferry.importer.tensorflow.inlining import inlinable_body
from graphferry.importer.tensorflow.nodes import (
    CONTROL,
    PLACEHOLDERS,
    Body,
    Edge,
    Library,
    SourceNode,
)
from graphferry.mappings import tensorflow_table
from graphferry.mappings.table import OpMapping, Overrides, override
from graphferry.mappings.tensorflow.state import Store, dereferenced

Demands = Iterator[Edge]
"""Work in progress on one node: it yields each edge that must be computed before it can go on."""


@dataclass
class Translator:
    """What is common to the main graph and to every call of a function."""

    library: Library
    store: Store
    locate_asset: Callable[[str], Path]
    overrides: Overrides = field(default_factory=dict)
    _structures: dict[str, Structure] = field(default_factory=dict)

    def mapping(self, node: SourceNode, name: str) -> OpMapping | None:
        if own := override(self.overrides, (name, node.name, node.op), node.op, node.attrs):
            return own
        if node.op in self.library.definitions:
            return OpMapping(node.op, partial(_call_by_op_type, Function(node.op)))
        return tensorflow_table().find(node.op)

    def is_mapped(self, node: SourceNode) -> bool:
        by_full_name = any(key.endswith(f"/{node.name}") for key in self.overrides)
        return by_full_name or self.mapping(node, node.name) is not None

    def call(
        self,
        function: Function,
        args: Sequence[Any],
        caller: str,
        listing: Listing | None,
        names: dict[str, Value] | None,
    ) -> list[Any]:
        body = self.library.body(function.name)
        if len(args) != len(body.arguments):
            raise GraphFerryError(
                f"{function.name!r} takes {len(body.arguments)} arguments, got {len(args)}"
            )
        given = dict(zip(body.arguments, args, strict=True))
        if function.name not in self._structures:
            nodes = self.library.needed(function.name)
            self._structures[function.name] = Structure(body, nodes, set(given))
        structure = self._structures[function.name]
        scope = Scope(self, structure, given, prefix=f"{caller}/", listing=listing, names=names)
        return scope.evaluate(body.results)[: len(body.function.signature.output_arg)]


def _call_by_op_type(function: Function, *args: Any, site: NodeSite) -> list[Any]:
    return site.call(function, args)


@dataclass
class NodeSite:
    """The `Site` that mappings see."""

    name: str
    store: Store
    translator: Translator
    listing: Listing | None = None
    names: dict[str, Value] | None = None

    def call(self, function: Function, args: Sequence[Any]) -> list[Any]:
        return self.translator.call(function, args, self.name, self.listing, self.names)

    def asset(self, path: str) -> Path:
        return self.translator.locate_asset(path)


@dataclass
class Scope:
    """The outputs computed so far in the main graph, a call, a branch or a loop body."""

    translator: Translator
    structure: Structure
    given: Mapping[Edge, Any]
    prefix: str = ""
    placeholder: Callable[[SourceNode, Value | None], Value] | None = None
    """Makes the input of the model for a placeholder, given its default if it has one."""
    outputs: ChainMap[str, Sequence[Any]] = field(default_factory=ChainMap)
    taken: dict[Edge, int] = field(default_factory=dict)
    """The branch that each predicate is known to take here."""
    listing: Listing | None = None
    """Where to list the tensors computed here, if anywhere."""
    names: dict[str, Value] | None = None
    """Gathers the tensors that a request can name, in the order in which they are computed."""

    def evaluate(self, edges: Sequence[Edge]) -> list[Any]:
        """The values of `edges`; `None` for a control edge."""
        while True:
            try:
                self._drive(demand for edge in edges for demand in self._alive(edge))
                return [self._value(edge) for edge in edges]
            except CycleError:
                # Conditionals that an optimiser has tangled together still work one by one.
                if not self.structure.ungroup():
                    raise

    def _drive(self, demands: Demands) -> None:
        """Run `demands` and those that they give rise to, on a stack of our own."""
        stack: list[tuple[str, Demands]] = [("", demands)]
        open_nodes: set[str] = set()
        while stack:
            for edge in stack[-1][1]:
                if self._is_ready(edge):
                    continue
                if edge.node in open_nodes:
                    raise CycleError(edge.node)
                open_nodes.add(edge.node)
                stack.append((edge.node, self._compute(self.structure.body.nodes[edge.node])))
                break
            else:
                open_nodes.discard(done := stack.pop()[0])
                if done and self.names is not None:
                    for port, output in enumerate(self.outputs.get(done, ())):
                        if isinstance(output, Value):
                            self.names[f"{self.prefix}{done}:{port}"] = output
                if done and self.listing is not None:
                    self._list(self.structure.body.nodes[done], self.listing)

    def _list(self, node: SourceNode, listing: Listing) -> None:
        """List the outputs of `node`, and of the other nodes that were computed along with it."""
        structure = self.structure
        group = structure.siblings(node)
        if node.name in structure.exited:
            group = structure.exited[node.name].exits
        for member in group:
            name = self.prefix + member.name
            if structure.loop_of.get(member.name) or member.name not in self.outputs:
                continue
            reads = self._listed_sources(member.inputs, listing)
            outputs, dtypes = self.outputs[member.name], member.output_dtypes() or ()
            for port, (output, dtype) in enumerate(zip(outputs, dtypes, strict=False)):
                if name in listing.calls:
                    body = self.translator.library.body(member.callees()[0])
                    result = f"{name}/{body.results[port]}"
                    listing.used.add(result)
                    reads = list(listing.arguments.get(result, [result]))
                is_tensor = isinstance(output, Value) and not isinstance(dtype, str)
                if is_tensor and Edge(member.name, port) not in self.given:
                    listing.add(f"{name}:{port}", name, member.op, reads, output)
            listing.used.update(reads)

    def _listed_sources(self, edges: Sequence[Edge], listing: Listing) -> list[str]:
        """The nearest listed tensors and inputs behind `edges`, through loops and branches."""
        found: list[str] = []
        pending, seen = list(edges), set()
        for edge in pending:
            name = f"{self.prefix}{edge}"
            if edge in self.given or name in listing.tensors:
                found += listing.arguments.get(name, [name])
            elif edge.node not in seen:
                seen.add(edge.node)
                pending += self.structure.body.nodes[edge.node].inputs
        return found

    def _site(self, node: SourceNode) -> NodeSite:
        """The tensors of the function that `node` calls are named and listed if it is inlinable."""
        name, listing, overrides = self.prefix + node.name, self.listing, self.translator.overrides
        site = NodeSite(name, self.translator.store, self.translator)
        if (
            self.names is None
            or name in overrides
            or self.structure.guards(Edge(node.name, CONTROL))
        ):
            return site
        if (body := inlinable_body(node, self.structure.body, overrides)) is None:
            return site
        if listing is not None:
            listing.calls.append(name)
            for argument, edge in zip(body.arguments, node.inputs, strict=False):
                sources = self._listed_sources([edge], listing)
                listing.arguments[f"{name}/{argument}"] = tuple(sources)
        return replace(site, listing=listing, names=self.names)

    def _is_ready(self, edge: Edge) -> bool:
        return (
            edge in self.given
            or edge.node in self.outputs
            or (edge.port == CONTROL and Edge(edge.node, 0) in self.given)
        )

    def _value(self, edge: Edge) -> Any:
        if edge in self.given or edge.port == CONTROL:
            return self.given.get(edge)
        if edge.port >= len(self.outputs[edge.node]):
            raise GraphFerryError(f"{str(edge)!r} is read, but that node has no such output")
        return self.outputs[edge.node][edge.port]

    def _child(self, outputs: Mapping[str, Sequence[Any]], taken: Mapping[Edge, int]) -> Scope:
        return Scope(
            self.translator,
            self.structure,
            self.given,
            self.prefix,
            self.placeholder,
            self.outputs.new_child(dict(outputs)),
            {**self.taken, **taken},
        )

    def _at(self, node: SourceNode) -> Any:
        return current_builder().at(Source(self.prefix + node.name, node.op))

    def _alive(self, edge: Edge) -> Demands:
        """Demand `edge`. If it lies in a branch that is not known to be taken, check that it is."""
        for predicate, port in sorted(self.structure.guards(edge)):
            if self.taken.get(predicate) != port:
                yield predicate
                with self._at(self.structure.body.nodes[edge.node]):
                    branch = ops.cast(dereferenced(self._value(predicate)), INT32)
                    ops.check(
                        ops.equal(branch, port), message="it is in a branch that is not taken"
                    )
        yield edge

    def _compute(self, node: SourceNode) -> Demands:
        if node.op in MERGES:
            yield from self._merge(node)
            return
        needs = self.structure.needs(node)
        if node.op in SWITCHES and node.name not in self.structure.predicates:
            # In a loop, the condition is tested outside the body.
            needs = [edge for edge in needs if edge not in node.inputs[1:]]
        yield from needs
        with self._at(node):
            if node.name in self.structure.exited:
                self._loop(self.structure.exited[node.name])
            else:
                self.outputs[node.name] = self._translate(node)

    def _translate(self, node: SourceNode) -> Sequence[Any]:
        name = self.prefix + node.name
        if node.op in SWITCHES:
            data = self._value(node.inputs[0])
            return [data if node.op == "RefSwitch" else dereferenced(data)] * len(
                node.output_dtypes() or ()
            )
        inputs = [self._value(edge) for edge in node.inputs]
        overridden = name in self.translator.overrides
        if node.op in (*PLACEHOLDERS, "PlaceholderWithDefault") and not overridden:
            if self.placeholder is not None:
                return [self.placeholder(node, dereferenced(inputs[0]) if inputs else None)]
            if not inputs:
                raise GraphFerryError("a placeholder inside a function cannot be fed")
        return _applied(node, self.translator.mapping(node, name), inputs, self._site(node))

    def _merge(self, merge: SourceNode) -> Demands:
        structure = self.structure
        yield from (edge for edge in structure.needs(merge) if edge.port == CONTROL)
        while len(live := structure.live_inputs(merge, self.taken)) > 1:
            with self._at(merge):
                predicate = structure.deciding_predicate(merge, self.taken)
            yield from self._alive(predicate)
            index = dereferenced(self._value(predicate))
            if not index.is_constant:
                merges = [m for m in structure.siblings(merge) if m.name not in self.outputs]
                edges = [edge for m in merges for edge in structure.live_inputs(m, self.taken)]
                yield from structure.boundary(edges, self.taken)
                with self._at(merge):
                    self._conditional(merges, predicate, index)
                return
            count, port = structure.branch_count([merge], predicate), int(index.known.item())
            self.taken[predicate] = port if 0 <= port < count else count - 1
        if not live:
            with self._at(merge):
                raise GraphFerryError("none of its inputs arrives in this branch")
        yield from self._alive(live[0])
        data = self._value(live[0])
        data = data if merge.op == "RefMerge" else dereferenced(data)
        self.outputs[merge.name] = [data, constant(merge.inputs.index(live[0]), INT32)]

    def _conditional(self, merges: Sequence[SourceNode], predicate: Edge, index: Value) -> None:
        def branch(port: int) -> list[Any]:
            scope = self._child({}, {predicate: port})
            return scope.evaluate(
                [Edge(merge.name, output) for merge in merges for output in (0, 1)]
            )

        ports = range(self.structure.branch_count(merges, predicate))
        results = self.translator.store.switch(
            ops.reshape(index, []), [partial(branch, p) for p in ports]
        )
        for position, merge in enumerate(merges):
            self.outputs[merge.name] = results[2 * position : 2 * position + 2]

    def _loop(self, loop: Loop) -> None:
        condition = loop.condition
        if condition is None:
            raise GraphFerryError("its loop has no LoopCond")

        def evaluate(edges: Sequence[Edge], *state: Any) -> list[Any]:
            merged = {name: [item] for name, item in zip(loop.variables, state, strict=True)}
            return self._child(merged, {}).evaluate(edges)

        final = self.translator.store.while_loop(
            lambda *state: evaluate([condition], *state)[0],
            partial(evaluate, [following for _, following in loop.variables.values()]),
            [self._value(first) for first, _ in loop.variables.values()],
        )
        leaving = evaluate([node.inputs[0] for node in loop.exits], *final)
        for node, item in zip(loop.exits, leaving, strict=True):
            self.outputs[node.name] = [item]


def call_node(
    op: str, node_def: bytes, inputs: Sequence[Any], name: str, store: Store
) -> list[Any]:
    """Translate a serialised NodeDef that another format holds, apart from any graph."""
    try:
        proto = message("NodeDef").FromString(node_def)
    except DecodeError:
        raise GraphFerryError("its NodeDef is damaged") from None
    proto.op, proto.name = op, name
    library = Library(message("GraphDef")())
    body = Body([proto], library)

    def no_asset(path: str) -> Path:
        raise GraphFerryError("it reads a file, which is not supported here")

    node, translator = body.nodes[name], Translator(library, store, no_asset)
    return _applied(node, translator.mapping(node, name), inputs, NodeSite(name, store, translator))


def _applied(
    node: SourceNode, mapping: OpMapping | None, inputs: Sequence[Any], site: NodeSite
) -> list[Any]:
    if mapping is None:
        raise GraphFerryError("this op has no mapping")
    result = mapping.apply(_grouped(node, inputs), node.attrs(), _implied(node), site)
    return _checked(node, _flattened(result))


def _grouped(node: SourceNode, inputs: Sequence[Any]) -> list[Any]:
    """One item for each input of the signature: a list where that input is a list."""
    if node.signature is None:
        return [dereferenced(item) for item in inputs]
    lengths = [node.length(arg) for arg in node.signature.input_arg]
    if sum(lengths) != len(inputs):
        raise GraphFerryError(f"it needs {sum(lengths)} inputs, but has {len(inputs)}")
    remaining, groups = iter(inputs), []
    for arg, length in zip(node.signature.input_arg, lengths, strict=True):
        items = [next(remaining) for _ in range(length)]
        items = items if arg.is_ref else [dereferenced(item) for item in items]
        if arg.type and decode_dtype(arg.type) is STRING:
            for item in items:
                if isinstance(item, Value) and item.dtype != STRING:
                    raise GraphFerryError(
                        f"its input {arg.name!r} must be strings, not {item.type}"
                    )
        groups.append(items if arg.number_attr or arg.type_list_attr else items[0])
    return groups


def _implied(node: SourceNode) -> set[str]:
    """The attributes that only repeat the dtypes and counts of the inputs and outputs."""
    args = (*node.signature.input_arg, *node.signature.output_arg) if node.signature else ()
    return {name for arg in args for name in (arg.type_attr, arg.number_attr, arg.type_list_attr)}


def _flattened(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [item for part in result for item in _flattened(part)]
    return [] if result is None else [as_value(result) if hasattr(result, "__array__") else result]


def _checked(node: SourceNode, outputs: list[Any]) -> list[Any]:
    dtypes = node.output_dtypes()
    if dtypes is not None:
        if len(outputs) != len(dtypes):
            raise GraphFerryError(f"its mapping gave {len(outputs)} outputs, not {len(dtypes)}")
        for output, dtype in zip(outputs, dtypes, strict=True):
            if isinstance(output, Value) and not isinstance(dtype, str) and output.dtype != dtype:
                raise GraphFerryError(
                    f"it should give {dtype_name(dtype)}, but gives {output.type}"
                )
    return outputs
