"""The nodes of a GraphDef or of one of its functions, with their edges and attributes decoded."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import proxy

from graphferry.errors import GraphFerryError, at_node
from graphferry.formats.advice import reachable
from graphferry.formats.payloads import Payloads
from graphferry.formats.tensorflow.schema import signatures
from graphferry.formats.tensorflow.tensors import decode_attr, decode_dtype, decode_text
from graphferry.importer.naming import by_name
from graphferry.importer.request import unknown_name
from graphferry.limits import check_limit

CONTROL = -1
PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_UNSAFE = re.compile(
    r".*PyFunc.*|(Read|Write)File|MatchingFiles|Save(V2|Slices)?|Restore(V2|Slice)?|PrintV2"
    r"|ImmutableConst|MergeV2Checkpoints|InitializeTableFromTextFile|Debug(Identity|N).*"
)
_ATTR_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


class Edge(NamedTuple):
    """An output of a node or, with the port `CONTROL`, the fact that it has run."""

    node: str
    port: int

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


class SourceNode:
    def __init__(self, proto: Any, body: Body) -> None:
        self.proto = proto
        self.name: str = proto.name
        self.op: str = proto.op
        self._body = body
        function = body.library.definitions.get(self.op)
        self.signature: Any = function.signature if function else signatures().get(self.op)
        """Its OpDef, or `None` for an op that TensorFlow does not define."""

    def __repr__(self) -> str:
        return repr(self.name)

    @cached_property
    def edges(self) -> list[Edge]:
        """Its data inputs in order, and then its control inputs."""
        edges = [self._body.edge(text, self.name) for text in self.proto.input]
        return sorted(edges, key=lambda edge: edge.port == CONTROL)

    @property
    def inputs(self) -> list[Edge]:
        return [edge for edge in self.edges if edge.port != CONTROL]

    @property
    def is_unsafe(self) -> bool:
        """Whether the op is known to touch files or to run Python."""
        return bool(_UNSAFE.fullmatch(self.op))

    def attr(self, name: str) -> Any:
        """One attribute, or its default if that was stripped from the file."""
        signature = self.signature
        declared = next((a for a in signature.attr if a.name == name), None) if signature else None
        if name in self.proto.attr:
            if declared and (expected := _misfit(self.proto.attr[name], declared)):
                problem = GraphFerryError(f"the attribute {name!r} must be {expected}")
                raise at_node(self.name, self.op, problem)
            return decode_attr(self.proto.attr[name], self._body.library.payloads)
        if declared and declared.HasField("default_value"):
            return decode_attr(declared.default_value)
        raise at_node(self.name, self.op, GraphFerryError(f"the attribute {name!r} is missing"))

    def attrs(self) -> dict[str, Any]:
        """Every attribute, less the annotations for TensorFlow's runtime, which begin with "_"."""
        names = [declared.name for declared in self.signature.attr] if self.signature else []
        names += sorted(name for name in self.proto.attr if name not in names and name[:1] != "_")
        return {name: self.attr(name) for name in names}

    def length(self, arg: Any) -> int:
        """How many tensors an argument of its signature stands for."""
        if arg.number_attr:
            count = self.attr(arg.number_attr)
            if not isinstance(count, int) or count < 0:
                raise GraphFerryError(f"{arg.number_attr} of node {self.name!r} is not a count")
            if count > len(self.proto.input):
                check_limit("node_outputs", count, f"{arg.number_attr} of node {self.name!r}")
            return count
        return len(self.attr(arg.type_list_attr)) if arg.type_list_attr else 1

    def output_dtypes(self) -> list[Any] | None:
        """`None` if the op is unknown."""
        if self.signature is None:
            return None
        dtypes: list[Any] = []
        for arg in self.signature.output_arg:
            if arg.type_list_attr:
                dtypes += self.attr(arg.type_list_attr)
            else:
                dtype = self.attr(arg.type_attr) if arg.type_attr else decode_dtype(arg.type)
                dtypes += [dtype] * self.length(arg)
        return dtypes

    def callees(self) -> list[str]:
        """The functions that it can call."""
        names = [self.op] if self.op in self._body.library.definitions else []
        for name, attr in self.proto.attr.items():
            if name[:1] != "_":
                names += (
                    [attr.func.name] if attr.HasField("func") else [f.name for f in attr.list.func]
                )
        return names


def _misfit(attr: Any, declared: Any) -> str | None:
    """What the OpDef's entry `declared` asks for, if the AttrValue `attr` is something else."""
    field = attr.WhichOneof("value")
    is_list = declared.type.startswith("list(")
    kind = declared.type.removeprefix("list(").removesuffix(")")
    wanted = _ATTR_FIELDS.get(kind, kind)
    if is_list:
        fits = field in (None, "list") and all(f.name == wanted for f, _ in attr.list.ListFields())
    else:
        fits = field == wanted
    if not fits and field != "placeholder":
        return f"of type {declared.type}"
    if field == "s" and (allowed := declared.allowed_values.list.s) and attr.s not in allowed:
        return f"one of {[*map(decode_text, allowed)]}, not {decode_text(attr.s)!r}"
    return None


class Body:
    """The nodes of the main graph or of a function. A function's arguments are edges too."""

    def __init__(self, protos: Sequence[Any], library: Library, function: Any = None) -> None:
        # Weak, here and to the nodes' body: a cycle would keep the parsed file in memory.
        self.library: Library = proxy(library)
        self.function = function
        self.arguments = (
            [Edge(arg.name, 0) for arg in function.signature.input_arg] if function else []
        )
        self._argument_names = {edge.node for edge in self.arguments}
        check_limit("nodes", len(protos), "the number of nodes")
        self.nodes: dict[str, SourceNode] = {}
        for proto in protos:
            if proto.name in self.nodes or proto.name in self._argument_names:
                raise GraphFerryError(f"duplicate node name {proto.name!r}: names must be unique")
            self.nodes[proto.name] = SourceNode(proto, proxy(self))

    def __iter__(self) -> Iterator[SourceNode]:
        return iter(self.nodes.values())

    def edge(self, text: str, reader: str) -> Edge:
        """The edge that node `reader` spells `^node`, `node:port` or, in a function, `node:arg:i`."""
        name, *rest = text.removeprefix("^").split(":")
        known = name in self.nodes or name in self._argument_names
        if not known or len(rest) > 2 or (rest and not rest[-1].isdecimal()):
            raise GraphFerryError(
                f"node {reader!r} reads {text!r}, which is not in the graph: "
                "the file is incomplete or damaged"
            )
        if text.startswith("^"):
            return Edge(name, CONTROL)
        port = int(rest[-1]) if rest else 0
        return Edge(name, port + self._offset(name, rest[0]) if len(rest) == 2 else port)

    def _offset(self, name: str, output: str) -> int:
        node, offset = self.nodes.get(name), 0
        if node is None or node.signature is None:
            return 0
        for arg in node.signature.output_arg:
            if arg.name == output:
                return offset
            offset += node.length(arg)
        raise GraphFerryError(f"node {name!r} has no output named {output!r}")

    def tensor(self, text: str) -> Edge:
        """The edge that a user names as `node:port`, or as `node` for port 0."""
        name, colon, port = text.rpartition(":")
        edge = Edge(name, int(port)) if colon and port.isdecimal() else Edge(text, 0)
        if edge.node not in self.nodes:
            raise unknown_name("tensor", text, (f"{name}:0" for name in self.nodes))
        node = self.nodes[edge.node]
        if (dtypes := node.output_dtypes()) is not None and edge.port >= len(dtypes):
            raise GraphFerryError(
                f"the model has no tensor named {text!r}: "
                f"that {node.op} node has {len(dtypes) or 'no'} output{'s' * (len(dtypes) != 1)}"
            )
        return edge

    @cached_property
    def results(self) -> list[Edge]:
        """A function's outputs, and then the nodes that must run for their effects."""
        function, name = self.function, self.function.signature.name
        returned = [function.ret.get(arg.name, "") for arg in function.signature.output_arg]
        effects = [f"^{node}" for _, node in sorted(function.control_ret.items())]
        return [self.edge(text, name) for text in (*returned, *effects)]

    def needs(self, node: SourceNode, given: Collection[Edge]) -> list[Edge]:
        """The edges of `node` that have to be computed when those in `given` are supplied."""
        return [edge for edge in node.edges if self._is_computed(edge, given)]

    def _is_computed(self, edge: Edge, given: Collection[Edge]) -> bool:
        if edge.port != CONTROL:
            return edge not in given
        return Edge(edge.node, 0) not in given and self.nodes[edge.node].op not in PLACEHOLDERS

    def prune(self, targets: Iterable[Edge], given: Collection[Edge]) -> list[SourceNode]:
        """The nodes that `targets` need, in the order of the file."""
        pending = [edge for edge in targets if self._is_computed(edge, given)]
        reached: set[str] = set()
        while pending:
            if (name := pending.pop().node) not in reached:
                if name not in self.nodes:
                    raise GraphFerryError(f"the function argument {name!r} is a single tensor")
                reached.add(name)
                pending += self.needs(self.nodes[name], given)
        return [node for node in self if node.name in reached]


class Library:
    """The functions of a GraphDef."""

    def __init__(self, graph_def: Any, payloads: Payloads | None = None) -> None:
        self.payloads = payloads
        functions = graph_def.library.function
        self.definitions = by_name(((f.signature.name, f) for f in functions), "function")
        for name in self.definitions:
            if signatures().get(name) is not None:
                raise GraphFerryError(f"the function {name!r} has the name of a TensorFlow op")
        self._bodies: dict[str, Body] = {}

    def body(self, name: str) -> Body:
        if name not in self.definitions:
            raise GraphFerryError(f"the function {name!r} is called, but is not in the file")
        if name not in self._bodies:
            function = self.definitions[name]
            self._bodies[name] = Body(function.node_def, self, function)
        return self._bodies[name]

    def needed(self, name: str) -> list[SourceNode]:
        body = self.body(name)
        return body.prune(body.results, set(body.arguments))

    def with_callees(self, nodes: Sequence[SourceNode]) -> list[SourceNode]:
        """`nodes`, and then those of the functions that they can reach, each function once."""
        found, seen = list(nodes), set()
        for node in found:
            for name in node.callees() if self.definitions else ():
                if name not in seen:
                    seen.add(name)
                    found += self.needed(name)
        return found


def downstream(nodes: Iterable[SourceNode], roots: set[str]) -> set[str]:
    """`roots`, and the names of all of `nodes` that their data flows into."""
    readers: dict[str, set[str]] = {}
    for node in nodes:
        for edge in node.inputs:
            readers.setdefault(edge.node, set()).add(node.name)
    return reachable(roots, lambda name: readers.get(name, ()))
