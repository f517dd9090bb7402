"""The import of a graph whose tensors have names, and whose nodes run one after another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic

from graphferry.errors import GraphFerryError, refusing_damage, suppress_refusal
from graphferry.formats.advice import reachable
from graphferry.graph import Builder, Program, Source, Type, Value, constant, current_builder
from graphferry.graph.feeds import conform
from graphferry.graph.op import as_value
from graphferry.graph.types import type_of
from graphferry.importer.driver import Ends, Node, SourceGraph
from graphferry.importer.listing import Listing
from graphferry.importer.ordering import dependency_order
from graphferry.importer.request import Request, refined, unknown_name
from graphferry.importer.source import Survey
from graphferry.limits import check_limit
from graphferry.mappings.table import MappingTable, OpMapping, Overrides, override


@dataclass(eq=False)
class DataflowNode:
    name: str
    op: str
    inputs: Sequence[str]
    """An empty name stands for an optional input or output that is left out."""
    outputs: Sequence[str]
    attrs: Mapping[str, Any]

    @property
    def reads(self) -> list[str]:
        return list(filter(None, self.inputs))


class Dataflow(Generic[Node]):
    """A graph, whose nodes may be listed in any order. An input with a stored value is optional."""

    def __init__(
        self, nodes: list[Node], inputs: list[str], outputs: list[str], stored: Mapping[str, Any]
    ) -> None:
        check_limit("nodes", len(nodes), "the number of nodes")
        self.nodes, self.inputs, self.outputs, self.stored = nodes, inputs, outputs, stored
        self.producers: dict[str, Node] = {}
        supplied = {*inputs, *stored}
        for node in nodes:
            for name in filter(None, node.outputs):
                if name in self.producers or name in supplied:
                    raise GraphFerryError(f"duplicate value name {name!r}: names must be unique")
                self.producers[name] = node
        self.defined = {*supplied, *self.producers}

    def needed(self, targets: Iterable[str], given: Collection[str] = ()) -> list[Node]:
        """The nodes that `targets` need, in an order in which they can run."""

        def makers(names: Iterable[str]) -> list[Node]:
            return [self.producers[n] for n in names if n in self.producers and n not in given]

        wanted = reachable(makers(targets), lambda node: makers(node.reads))
        # From the order of the file, which is the one that users know.
        return dependency_order(filter(wanted.__contains__, self.nodes), lambda n: makers(n.reads))


class Scope(ABC, Generic[Node]):
    """The values computed so far in a graph, a subgraph or a call."""

    values: dict[str, Value | None]
    prefix = ""
    """What comes before the names of its nodes in messages."""
    state: Mapping[str, Any] = MappingProxyType({})
    """The starting values of any variables. `run` then gives their new values after the outputs."""

    @abstractmethod
    def find(self, name: str) -> Value | None:
        """The value of a tensor that no node here computes."""

    @abstractmethod
    def translate(self, node: Node) -> Any:
        """The result or results of one node."""

    def read(self, name: str) -> Value | None:
        return self.values.get(name) if not name or name in self.values else self.find(name)

    def run(self, nodes: Sequence[Node], outputs: Sequence[str]) -> list[Value]:
        for node in nodes:
            with current_builder().at(Source(self.prefix + node.name, node.op)):
                result = self.translate(node)
                results = list(result) if isinstance(result, list | tuple) else [result]
                if any(node.outputs[len(results) :]):
                    raise GraphFerryError(f"its output {len(results)} is not supported")
                for name, item in zip(node.outputs, results, strict=False):
                    self.values.setdefault(name, None if item is None else as_value(item))
            self.values.pop("", None)
        values = [self.read(name) for name in outputs]
        if None in values:
            raise GraphFerryError(f"the output {outputs[values.index(None)]!r} has no value")
        return [value for value in values if value is not None]


@dataclass
class _FlatScope(Scope[Node]):
    """For a format with no subgraphs or functions."""

    source: DataflowSource[Node]
    overrides: Overrides
    values: dict[str, Value | None]
    constants: dict[str, Value] = field(default_factory=dict)

    def find(self, name: str) -> Value:
        if name not in self.source.body.stored:
            raise GraphFerryError(f"{name!r} is read, but nothing in the graph defines it")
        if name not in self.constants:
            self.constants[name] = self.source.stored(name)
        return self.constants[name]

    def translate(self, node: Node) -> Any:
        if (mapping := self.source.mapping(node, self.overrides)) is None:
            raise GraphFerryError("this op has no mapping")
        return mapping.apply([self.read(name) for name in node.inputs], node.attrs)


class DataflowSource(SourceGraph[str, Node]):
    """A whole source model, given a graph of `DataflowNode`s whose stored values are arrays."""

    def __init__(
        self,
        path: Path | None,
        table: MappingTable,
        body: Dataflow[Node],
        types: Mapping[str, Type],
    ) -> None:
        self.path, self.table, self.body, self.types = path, table, body, types
        self.framework = self.description = table.framework

    def nodes(self) -> Sequence[Node]:
        return self.body.nodes

    def inputs(self) -> dict[str, str]:
        """The required ones, and then the optional."""
        return {name: name for name in sorted(self.body.inputs, key=self.body.stored.__contains__)}

    def outputs(self) -> dict[str, str]:
        return {name: name for name in self.body.outputs}

    def tensor(self, name: str, *, is_output: bool) -> str:
        if name not in self.body.defined:
            raise unknown_name("value", name, self.body.defined)
        return name

    def declared_type(self, tensor: str) -> Type | None:
        stored = self.body.stored.get(tensor)
        return self.types.get(tensor, None if stored is None else type_of(stored))

    def reads(self, node: Node) -> Sequence[str]:
        return node.reads

    def producer(self, tensor: str) -> Node | None:
        return self.body.producers.get(tensor)

    def needed(self, outputs: Iterable[str], given: Collection[str]) -> list[Node]:
        return self.body.needed(outputs, given)

    def is_required(self, tensor: str, ends: Ends[str]) -> bool:
        return tensor not in self.body.stored

    def stored(self, name: str) -> Value:
        return constant(self.body.stored[name], name=name)

    def parameter_bytes(self) -> int:
        return sum(array.nbytes for array in self.body.stored.values())

    def mapping(self, node: Node, overrides: Overrides) -> OpMapping | None:
        own = override(overrides, (node.name, node.op), node.op, lambda: node.attrs)
        return own or self.table.find(node.op)

    def unmapped(self, nodes: Sequence[Node], overrides: Overrides) -> list[Node]:
        return [node for node in self.with_nested(nodes) if not self.mapping(node, overrides)]

    def scope(self, overrides: Overrides, values: dict[str, Value | None]) -> Scope[Node]:
        return _FlatScope(self, overrides, values)

    def required_inputs(self) -> list[str]:
        return [name for name in self.body.inputs if name not in self.body.stored]

    def optional_inputs(self) -> list[str]:
        return [name for name in self.body.inputs if name in self.body.stored]

    @refusing_damage()
    def survey(self, request: Request) -> Survey:
        required = self.required_inputs()
        types = {name: refined(name, self.declared_type(name), None) for name in required}
        return self.survey_of(types, self.parameter_bytes())

    def list_tensors(
        self,
        listing: Listing,
        ends: Ends[str],
        nodes: Sequence[Node],
        values: Mapping[str, Value],
        read: set[str],
    ) -> None:
        listing.used = read
        for node in nodes:
            for name in node.outputs:
                if name in values and name not in ends.given:
                    listing.add(name, node.name, node.op, node.reads, values[name])

    def build(
        self, ends: Ends[str], nodes: list[Node], overrides: Overrides, listing: Listing | None
    ) -> Program:
        if optional := self.optional_inputs():
            # Unless one of them is needed as a constant, such as for a kernel's size.
            with suppress_refusal():
                return self._build(ends, nodes, overrides, listing, set(optional))
        return self._build(ends, nodes, overrides, listing, ())

    def _build(
        self,
        ends: Ends[str],
        nodes: list[Node],
        overrides: Overrides,
        listing: Listing | None,
        optional: Collection[str],
    ) -> Program:
        outputs, stored = list(ends.outputs), self.body.stored
        read = {*outputs, *(name for node in nodes for name in node.reads)}
        types = {name: ends.given[name] for name in ends.inputs}
        for name in ends.declared:
            if name in read and name not in ends.given and (name in optional or name not in stored):
                types[name] = refined(name, self.declared_type(name), None)
        with Builder() as builder:
            inputs = {name: builder.input(type) for name, type in types.items()}
            scope = self.scope(overrides, {**inputs, **ends.fixed})
            results = scope.run(nodes, outputs)
            named = {name: value for name, value in scope.values.items() if value is not None}
            graph = builder.finish(results, named)
        if listing is not None:
            self.list_tensors(listing, ends, nodes, named, read)
        defaults = {}
        for name in filter(stored.__contains__, inputs):
            data = self.stored(name).known
            # An input that the user has given another shape or type may have outgrown its default.
            with suppress_refusal() if name in ends.inputs else nullcontext():
                defaults[name] = conform(name, data, types[name], "the default of")
        unused = self.unused_inputs(ends, nodes, inputs, read - inputs.keys())
        return Program(graph, tuple(inputs), tuple(outputs), defaults, dict(scope.state), unused)
