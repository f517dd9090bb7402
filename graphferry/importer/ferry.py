"""Opening a `.ferry` file, whole or in part."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from graphferry.errors import GraphFerryError
from graphferry.formats.ferry.reading import FerryFile
from graphferry.graph import Builder, Graph, Node, Program, Type, Value, constant
from graphferry.graph.feeds import conform, spelling
from graphferry.graph.rewrite import replay
from graphferry.importer.driver import Ends, SourceGraph
from graphferry.importer.listing import Listing
from graphferry.importer.request import Request, refined
from graphferry.importer.source import Survey
from graphferry.mappings.table import Overrides


class FerrySource(SourceGraph[Value, Node]):
    """Its nodes are graphferry's own, so that translating them is building them again."""

    framework = "graphferry"
    description = "graphferry model"

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self._file = FerryFile(self.path)

    @cached_property
    def _program(self) -> Program:
        return self._file.program()

    def survey(self, request: Request) -> Survey:
        file = self._file
        inputs = self.translate(request).input_values if request.inputs or request.fixed else None
        return Survey(
            self.description,
            file.inputs if inputs is None else {name: x.type for name, x in inputs.items()},
            request.outputs or file.outputs,
            file.op_counts,
            file.parameter_bytes,
        )

    def translate(self, request: Request, listing: Listing | None = None) -> Program:
        for option in ("overrides", "signature", "tags"):
            if getattr(request, option):
                raise GraphFerryError(
                    f"{option} cannot be chosen for a .ferry file; "
                    "give that when converting the original model"
                )
        if not (request.outputs or request.inputs or request.fixed):
            return self._program
        # The inputs that were unused when the file was written are in no graph.
        unused = dict(self._program.unused_inputs)
        seen: dict[Value, str] = {}
        for name in dict.fromkeys((*request.inputs, *request.fixed)):
            if ours := spelling(name, unused):
                if old := unused[ours]:
                    type = refined(name, old.type, request.inputs.get(name))
                    unused[ours] = None if name in request.fixed else old._replace(type=type)
            elif (first := seen.setdefault(self._program.variable(name), name)) != name:
                raise GraphFerryError(f"{first!r} and {name!r} name the same tensor")
        inputs, fixed = (
            {name: x for name, x in given.items() if name in seen.values()}
            for given in (request.inputs, request.fixed)
        )
        part = super().translate(replace(request, inputs=inputs, fixed=fixed))
        return replace(part, unused_inputs={**unused, **part.unused_inputs})

    def nodes(self) -> Sequence[Node]:
        return self._program.graph.nodes

    def inputs(self) -> dict[str, Value]:
        return self._program.input_values

    def outputs(self) -> dict[str, Value]:
        return self._program.output_values

    def tensor(self, name: str, *, is_output: bool) -> Value:
        program = self._program
        if is_output:
            return program.result(name)
        if (value := program.variable(name)) in program.graph.inputs[len(program.inputs) :]:
            raise GraphFerryError(f"{name!r} is a variable that each run updates; it cannot be fed")
        return value

    def input_name(self, name: str, tensor: Value, ends: Ends[Value]) -> str:
        return self._program.spelled(name)

    def declared_type(self, tensor: Value) -> Type:
        return tensor.type

    def needs_inference(self, tensor: Value, is_plain_cut: bool) -> bool:
        return False

    def is_required(self, tensor: Value, ends: Ends[Value]) -> bool:
        return ends.declared[tensor] not in self._program.defaults

    def reads(self, node: Node) -> Sequence[Value]:
        return node.inputs

    def producer(self, tensor: Value) -> Node | None:
        return tensor.node

    def needed(self, outputs: Iterable[Value], given: Collection[Value]) -> list[Node]:
        graph = self._program.graph
        return _needed(graph, [*outputs, *graph.outputs[len(self._program.outputs) :]], given)

    def unmapped(self, nodes: Sequence[Node], overrides: Overrides) -> list[Node]:
        return []

    def build(
        self, ends: Ends[Value], nodes: list[Node], overrides: Overrides, listing: Listing | None
    ) -> Program:
        program, graph = self._program, self._program.graph
        state = graph.inputs[len(program.inputs) :]
        results = (*ends.outputs.values(), *graph.outputs[len(program.outputs) :])
        needed = {*results, *ends.given, *(x for n in nodes for x in (*n.inputs, *n.outputs))}
        others = {x: n for x, n in ends.declared.items() if x in needed and x not in ends.given}
        with Builder() as builder:
            swap = {x: builder.input(ends.given.get(x, x.type)) for x in (*ends.inputs, *others)}
            fed = {name: swap[x] for x, name in (ends.inputs | others).items()}
            swap |= {x: constant(new.known.copy(), name=x.name) for x, new in ends.fixed.items()}
            kept = [builder.input(value.type) for value in state]
            names = {name: value for name, value in graph.names.items() if value in needed}
            old = Graph(state, tuple(nodes), results, names, graph.fixed_weights)
            new = replay(old, kept, swap=swap)
            part = builder.finish([new[y] for y in results], {n: new[x] for n, x in names.items()})
        return replace(
            program,
            graph=part,
            inputs=tuple(fed),
            outputs=tuple(ends.outputs),
            defaults={
                n: conform(n, x, fed[n].type) for n, x in program.defaults.items() if n in fed
            },
            unused_inputs=self.unused_inputs(ends, nodes, fed),
        )


def _needed(graph: Graph, ends: Sequence[Value], replaced: Collection[Value]) -> list[Node]:
    """The nodes that `ends` need, with the checks that ask for no further input."""

    def upstream(checks: Collection[Node]) -> tuple[list[Node], set[Value]]:
        values, nodes = {*ends, *replaced}, []
        for node in reversed(graph.nodes):
            if node in checks or any(y in values and y not in replaced for y in node.outputs):
                nodes.append(node)
                values.update(node.inputs, node.outputs)
        return nodes[::-1], values

    absent = set(graph.inputs) - upstream(())[1]
    for node in graph.nodes:
        if not absent.isdisjoint(node.inputs):
            absent.update(y for y in node.outputs if y not in replaced)
    return upstream({n for n in graph.nodes if n.has_effect and absent.isdisjoint(n.inputs)})[0]
