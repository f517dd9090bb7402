"""Recovering the loops and conditionals that Enter, Switch and Merge nodes spell out.

Only edges are consulted, never names. A tensor's *guards* are the (predicate, branch) pairs that
must hold for it to be computed; they spread along data and control edges alike.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from graphferry.errors import GraphFerryError
from graphferry.importer.ordering import dependency_order
from graphferry.importer.tensorflow.nodes import CONTROL, Body, Edge, SourceNode

ENTERS = ("Enter", "RefEnter")
EXITS = ("Exit", "RefExit")
MERGES = ("Merge", "RefMerge")
SWITCHES = ("Switch", "RefSwitch", "_SwitchN")
NEXT_ITERATIONS = ("NextIteration", "RefNextIteration")
FRAME_OPS = frozenset((*ENTERS, *EXITS, *MERGES, *SWITCHES, *NEXT_ITERATIONS, "LoopCond"))

Guards = frozenset[tuple[Edge, int]]
_UNGUARDED: Guards = frozenset()


@dataclass(eq=False)
class Loop:
    outer: Loop | None
    enters: list[Edge] = field(default_factory=list)
    variables: dict[str, tuple[Edge, Edge]] = field(default_factory=dict)
    """For each Merge that holds a loop variable, its first value and its next one."""
    condition: Edge | None = None
    exits: list[SourceNode] = field(default_factory=list)


class Structure:
    """The control flow among some `nodes` of `body`, which hold all that they need but `given`."""

    def __init__(self, body: Body, nodes: list[SourceNode], given: Collection[Edge]) -> None:
        self.body = body
        self.given = given
        self.loop_of: dict[str, Loop | None] = {}
        """The innermost loop in which each node's outputs live."""
        self.exited: dict[str, Loop] = {}
        self.predicates: dict[str, Edge] = {}
        """The predicate of each Switch that belongs to a conditional."""
        self._guards: dict[str, Guards] = {}
        self._siblings: dict[str, list[SourceNode]] = {}
        self.nodes = nodes
        if any(node.op in FRAME_OPS for node in self.nodes):
            self._find_loops()
            self._find_guards()
            self._group_merges()

    def needs(self, node: SourceNode) -> list[Edge]:
        """What must come before `node`. A whole loop counts as one step, taken at an Exit."""
        if node.name in self.exited:
            return self.exited[node.name].enters
        return self._forward_edges(node)

    def guards(self, edge: Edge) -> Guards:
        if edge in self.given:
            return _UNGUARDED
        guards = self._guards.get(edge.node, _UNGUARDED)
        if edge.node in self.predicates and edge.port != CONTROL:
            return guards | {(self.predicates[edge.node], edge.port)}
        return guards

    def has_one_value(self, edge: Edge) -> bool:
        """Whether `edge` lies outside all loops and branches."""
        return not self.loop_of.get(edge.node) and not self.guards(edge)

    def live_inputs(self, merge: SourceNode, taken: Mapping[Edge, int]) -> list[Edge]:
        """The inputs of `merge` that can arrive when the predicates in `taken` go that way."""
        return [
            edge
            for edge in merge.inputs
            if all(taken.get(predicate, port) == port for predicate, port in self.guards(edge))
        ]

    def deciding_predicate(self, merge: SourceNode, taken: Mapping[Edge, int]) -> Edge:
        """An open predicate that tells the live inputs of `merge` apart, the outermost first."""
        guards = [self.guards(edge) for edge in self.live_inputs(merge, taken)]
        differing = frozenset.union(*guards) - frozenset.intersection(*guards)
        candidates = sorted({predicate for predicate, _ in differing if predicate not in taken})
        if not candidates:
            raise GraphFerryError("several inputs of this Merge can arrive, so its result is open")
        return min(candidates, key=lambda predicate: len(self.guards(predicate)))

    def branch_count(self, merges: Iterable[SourceNode], predicate: Edge) -> int:
        guards = [guard for merge in merges for edge in merge.inputs for guard in self.guards(edge)]
        return max(2, *(port + 1 for other, port in guards if other == predicate))

    def siblings(self, merge: SourceNode) -> list[SourceNode]:
        """The Merges that share work with `merge`, and so belong in one conditional."""
        return self._siblings.get(merge.name, [merge])

    def ungroup(self) -> bool:
        """Give each Merge a conditional of its own; return whether that changes anything."""
        grouped, self._siblings = bool(self._siblings), {}
        return grouped

    def boundary(self, edges: Iterable[Edge], taken: Mapping[Edge, int]) -> list[Edge]:
        """What `edges` need from outside the conditionals that are still open."""
        outside, seen, pending = [], set(), list(edges)
        while pending:
            edge = pending.pop()
            if all(predicate in taken for predicate, _ in self.guards(edge)):
                outside.append(edge)
            elif edge.node not in seen:
                seen.add(edge.node)
                pending += self.needs(self.body.nodes[edge.node])
        return outside

    def _forward_edges(self, node: SourceNode) -> list[Edge]:
        edges = self.body.needs(node, self.given)
        if node.op in MERGES:
            return [edge for edge in edges if self._op(edge) not in NEXT_ITERATIONS]
        return edges

    def _op(self, edge: Edge) -> str:
        return "" if edge in self.given else self.body.nodes[edge.node].op

    def _ordered(self) -> list[SourceNode]:
        nodes = self.body.nodes
        return dependency_order(self.nodes, lambda node: [nodes[e.node] for e in self.needs(node)])

    def _find_loops(self) -> None:
        loops: dict[tuple[Loop | None, str], Loop] = {}
        for node in self._ordered():
            around = (self.loop_of[edge.node] for edge in self._forward_edges(node))
            loop = next(filter(None, around), None)
            if node.op in ENTERS:
                loop = loops.setdefault((loop, node.attr("frame_name")), Loop(loop))
                loop.enters.append(Edge(node.name, 0))
            elif loop is None:
                if node.op in (*EXITS, *NEXT_ITERATIONS):
                    raise GraphFerryError(f"{node.op} node {node.name!r} is outside any loop")
            elif node.op in EXITS:
                loop.exits.append(node)
                loop = loop.outer
            elif node.op == "LoopCond":
                loop.condition = Edge(node.name, 0)
            elif node.op in MERGES and len(node.inputs) == 2:
                first, second = sorted(node.inputs, key=lambda e: self._op(e) in NEXT_ITERATIONS)
                if self._op(second) in NEXT_ITERATIONS:
                    loop.variables[node.name] = (first, second)
            self.loop_of[node.name] = loop
        self.exited = {node.name: loop for loop in loops.values() for node in loop.exits}

    def _find_guards(self) -> None:
        for node in self._ordered():
            if node.op in MERGES:
                if not node.inputs:
                    raise GraphFerryError(f"Merge node {node.name!r} has no inputs")
                arriving = [e for e in node.inputs if self._op(e) not in NEXT_ITERATIONS]
                guards = frozenset.intersection(*map(self.guards, arriving or node.edges))
            else:
                guards = _UNGUARDED
                for edge in self.needs(node):
                    if not (more := self.guards(edge)) <= guards:
                        guards = guards | more if guards else more
            self._guards[node.name] = guards
            if node.op in SWITCHES:
                if len(node.inputs) != 2:
                    raise GraphFerryError(f"Switch node {node.name!r} must have two inputs")
                if self._op(predicate := self._origin(node.inputs[1])) != "LoopCond":
                    self.predicates[node.name] = predicate

    def _origin(self, edge: Edge) -> Edge:
        while self._op(edge) == "Identity" and self.body.nodes[edge.node].inputs:
            edge = self.body.nodes[edge.node].inputs[0]
        return edge

    def _group_merges(self) -> None:
        first_user: dict[tuple[str, Edge], SourceNode] = {}
        for merge in (node for node in self.nodes if node.op in MERGES and len(node.inputs) > 1):
            guards = [self.guards(edge) for edge in merge.inputs]
            predicates = {predicate for predicate, _ in guards[0] - guards[1]}
            if len(predicates) != 1 or self._op(merge.inputs[0]) in NEXT_ITERATIONS:
                continue
            (predicate,), pending = predicates, merge.inputs
            while pending:
                edge = pending.pop()
                if self._is_shared_freely(edge) or all(
                    p != predicate for p, _ in self.guards(edge)
                ):
                    continue
                if (edge.node, predicate) in first_user:
                    self._join(merge, first_user[edge.node, predicate])
                else:
                    first_user[edge.node, predicate] = merge
                    pending += self.needs(self.body.nodes[edge.node])

    def _is_shared_freely(self, edge: Edge) -> bool:
        """Whether `edge` costs nothing to compute twice, so that sharing it ties no Merges."""
        return self._op(self._origin(edge)) in (*SWITCHES, "Const", "")

    def _join(self, a: SourceNode, b: SourceNode) -> None:
        if a not in self.siblings(b):
            joined = self.siblings(b) + self.siblings(a)
            self._siblings.update(dict.fromkeys((merge.name for merge in joined), joined))
