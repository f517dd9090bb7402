"""Spelling calls out in a graph, so that the tensors inside them can be fed and fetched."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.formats.advice import reachable
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import decode_dtype
from graphferry.importer.tensorflow.frames import FRAME_OPS
from graphferry.importer.tensorflow.nodes import CONTROL, Body, Edge, Library, SourceNode
from graphferry.limits import check_limit

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_READS_ONLY = re.compile(r"ReadVariableOp|ResourceGather.*|VariableShape|LookupTable(Find|Size).*")


def plain_callee(node: SourceNode, library: Library) -> str | None:
    """The function that `node` calls exactly once, if it can be inlined."""
    if node.op not in _CALLS and node.op not in library.definitions:
        return None
    name = next(iter(node.callees()), None)
    # Two copies of a loop would share one frame.
    if name is None or any(inner.op in FRAME_OPS for inner in library.needed(name)):
        return None
    return name


def inlinable_body(node: SourceNode, around: Body, overridden: Collection[str]) -> Body | None:
    """The function that `node` calls, if its nodes can go by `caller/node` in the body `around`."""
    if node.name in overridden or node.op in overridden:
        return None
    if (callee := plain_callee(node, around.library)) is None:
        return None
    body = around.library.body(callee)
    return None if any(f"{node.name}/{inner}" in around.nodes for inner in body.nodes) else body


def inline_calls(graph: Any, callers: Sequence[str]) -> None:
    """Put each caller's function in `graph` as `caller/node`. The caller hands on its results."""
    library = Library(graph)
    nodes = {node.name: node for node in graph.node}
    for name in callers:
        relay, *inner = inlined(nodes[name], library)
        nodes[name].CopyFrom(relay)
        for node in inner:
            graph.node.append(node)
            nodes[node.name] = graph.node[-1]


def inlined(caller: Any, library: Library) -> list[Any]:
    """A node that hands on the results under the caller's name, and then the function's nodes."""
    function = caller.attr["f"].func.name if caller.op in _CALLS else caller.op
    body = library.body(function)
    waits = [text for text in caller.input if text.startswith("^")]
    given = [text for text in caller.input if not text.startswith("^")]
    if len(given) != len(body.arguments):
        raise GraphFerryError(
            f"{function!r} takes {len(body.arguments)} arguments, got {len(given)}"
        )
    arguments = {edge.node: text for edge, text in zip(body.arguments, given, strict=True)}

    def spelled(edge: Edge) -> str:
        text = arguments.get(edge.node, f"{caller.name}/{edge}")
        return f"^{text.partition(':')[0]}" if edge.port == CONTROL else text

    dtypes = [arg.type for arg in body.function.signature.output_arg]
    nodes = [_relay(caller.name, [*map(spelled, body.results), *waits], dtypes)]
    for inner in library.needed(function):
        node = message("NodeDef")(name=f"{caller.name}/{inner.name}", op=inner.op)
        node.input.extend([*map(spelled, inner.edges), *waits])
        for key, attr in inner.proto.attr.items():
            node.attr[key].CopyFrom(attr)
        nodes.append(node)
    return nodes


def _relay(name: str, inputs: Sequence[str], dtypes: Sequence[int]) -> Any:
    node = message("NodeDef")(name=name, op="IdentityN" if dtypes else "NoOp", input=inputs)
    if dtypes:
        node.attr["T"].list.type.extend(dtypes)
    return node


@dataclass
class Inlining:
    """A main graph with some of its calls spelled out. The file's own messages are not changed."""

    body: Body
    library: Library
    own_names: dict[str, str] = field(default_factory=dict)
    """What each node that came from a function is called there."""
    callers: set[str] = field(default_factory=set)
    results: dict[Edge, Edge] = field(default_factory=dict)
    """What stands for a result of a call that has several, without needing the others."""
    inner: set[str] = field(default_factory=set)
    """The nodes that inlining has made, once they have been released."""

    def reach(self, names: Iterable[str] | None, overridden: Collection[str]) -> None:
        """Inline the calls that lead to the tensors `names` or, with `None`, all that can be."""
        nodes = None if names is None else [re.sub(r":\d+$", "", name) for name in names]
        while True:
            body = self.body
            wanted: Collection[str] = body.nodes
            if nodes is not None:
                missing = (name for name in nodes if name not in body.nodes)
                wanted = {name[: m.start()] for name in missing for m in re.finditer("/", name)}
            callers = {
                node.name: function
                for node in body
                if node.name in wanted
                and self.own_names.get(node.name) not in overridden
                and (function := inlinable_body(node, body, overridden))
            }
            if not callers:
                return
            protos = []
            for node in body:
                if node.name in callers:
                    relay, *inner = inlined(node.proto, body.library)
                    self.own_names |= {n.name: n.name[len(node.name) + 1 :] for n in inner}
                    protos += [*inner, relay]
                    check_limit("nodes", len(protos), "the number of nodes")
                else:
                    protos.append(node.proto)
            self.callers.update(callers)
            self.body = Body(protos, self.library)

    def separate_results(self, given: Collection[Edge]) -> None:
        """Let each result of a call be computed without the others, but for those in `given`."""
        added = []
        for node in self.body:
            if node.name in self.callers and len(node.inputs) > 1:
                waits = [_spelled(edge) for edge in node.edges if edge.port == CONTROL]
                for port, dtype in enumerate(node.proto.attr["T"].list.type):
                    name = f"{node.name}/result_{port}"
                    if Edge(node.name, port) not in given and name not in self.body.nodes:
                        self.results[Edge(node.name, port)] = Edge(name, 0)
                        added.append(_relay(name, [str(node.inputs[port]), *waits], [dtype]))
        self.body = Body([*(node.proto for node in self.body), *added], self.library)
        self._rewire({node: [self.results.get(e, e) for e in node.edges] for node in self.body})

    def release(self, outputs: Iterable[Edge], given: Collection[Edge]) -> None:
        """Stop waiting for the nodes that `outputs` can do without, when `given` are supplied.

        A function's results wait for every lookup, read and assert in it, which would bring back
        all that comes before a cut. Writes are still waited for, and so are checks after the cut.
        """
        nodes = self.body.nodes

        def sources(name: str) -> list[str]:
            return [edge.node for edge in nodes[name].inputs if edge not in given]

        readers: dict[str, list[str]] = {name: [] for name in nodes}
        for name in nodes:
            for source in sources(name):
                readers[source].append(name)
        kept = reachable((edge.node for edge in outputs if edge not in given), sources)
        before = reachable((edge.node for edge in given), sources) - kept
        cut_away = reachable(before, readers.__getitem__)
        inner = self.inner = {
            *self.own_names,
            *self.callers,
            *(e.node for e in self.results.values()),
        }
        effects = {name for name in inner - cut_away if _has_effect(nodes[name])}
        effects |= {name for name in inner | before if self._writes(nodes[name])}
        spare = inner - kept - effects

        def waits(node: SourceNode) -> list[Edge]:
            """In place of a spare node, `node` waits for the effects that that one came after."""
            own = (edge for edge in node.edges if edge.port == CONTROL)
            edges = reachable(own, lambda e: nodes[e.node].edges if e.node in spare else ())
            names = {e.node for e in edges if e.port == CONTROL or e.node in effects}
            return [Edge(name, CONTROL) for name in sorted(names - spare)]

        self._rewire(
            {
                node: [*node.inputs, *waits(node)]
                for node in self.body
                if any(edge.port == CONTROL and edge.node in spare for edge in node.edges)
            }
        )

    def _writes(self, node: SourceNode) -> bool:
        """Whether `node`, or a function that it calls, may change a resource."""
        return any(
            arg.is_ref or (arg.type and str(decode_dtype(arg.type)) == "resource")
            for each in self.library.with_callees([node])
            if each.signature and not each.callees() and not _READS_ONLY.fullmatch(each.op)
            for arg in each.signature.input_arg
        )

    def _rewire(self, edges: Mapping[SourceNode, list[Edge]]) -> None:
        protos = []
        for node in self.body:
            proto = node.proto
            if edges.get(node, node.edges) != node.edges:
                proto = message("NodeDef")()
                proto.CopyFrom(node.proto)
                proto.input[:] = map(_spelled, edges[node])
            protos.append(proto)
        self.body = Body(protos, self.library)


def _has_effect(node: SourceNode) -> bool:
    is_stateful = node.signature is None or node.signature.is_stateful
    return is_stateful and not _READS_ONLY.fullmatch(node.op)


def _spelled(edge: Edge) -> str:
    return f"^{edge.node}" if edge.port == CONTROL else str(edge)
