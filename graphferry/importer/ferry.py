"""Opening a `.ferry` file, whole or in part."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from graphferry.errors import GraphFerryError
from graphferry.formats.ferry.reading import FerryFile
from graphferry.graph import Builder, Graph, Node, Program, TensorType, Value, constant
from graphferry.graph.feeds import conform, spelling
from graphferry.graph.program import UnusedInput
from graphferry.graph.rewrite import replay
from graphferry.importer.request import Request, Survey, refined


class FerrySource:
    framework = "graphferry"

    def __init__(self, path: Path | str) -> None:
        self._file = FerryFile(Path(path))

    def files(self) -> list[Path]:
        return [self._file.path]

    def survey(self, request: Request) -> Survey:
        file = self._file
        inputs = self.translate(request).input_values if request.inputs or request.fixed else None
        return Survey(
            "graphferry model",
            file.inputs if inputs is None else {name: x.type for name, x in inputs.items()},
            request.outputs or file.outputs,
            file.op_counts,
            file.parameter_bytes,
        )

    def translate(self, request: Request) -> Program:
        for option in ("overrides", "signature", "tags"):
            if getattr(request, option):
                raise GraphFerryError(
                    f"{option} cannot be chosen for a .ferry file; "
                    "give that when converting the original model"
                )
        program = self._file.program()
        if request.outputs or request.inputs or request.fixed:
            return _part(program, request)
        return program


def _part(program: Program, request: Request) -> Program:
    """`program`, with the ends that `request` asks for."""
    graph = program.graph
    state = graph.inputs[len(program.inputs) :]
    outputs = {name: program.result(name) for name in request.outputs or program.outputs}
    ends = [*outputs.values(), *graph.outputs[len(program.outputs) :]]

    replaced: dict[Value, str] = {}
    for name in (*request.inputs, *request.fixed):
        if spelling(name, program.unused_inputs):
            continue
        if (value := program.variable(name)) in state:
            raise GraphFerryError(f"{name!r} is a variable that each run updates; it cannot be fed")
        if value in replaced:
            raise GraphFerryError(f"{replaced[value]!r} and {name!r} name the same tensor")
        replaced[value] = name
    nodes, needed = _needed(graph, ends, replaced)

    with Builder() as builder:
        fed: dict[str, Value] = {}
        swap: dict[Value, Value] = {}
        for value, name in replaced.items():
            if name in request.inputs:
                type = refined(name, value.type, request.inputs[name])
                swap[value] = fed[program.spelled(name)] = builder.input(type)
            elif isinstance(value.type, TensorType):
                data = conform(name, request.fixed[name], value.type)
                swap[value] = constant(data.copy(), name=value.name)
            else:
                raise GraphFerryError(f"{name!r} is {value.type}; only a tensor can be fixed")
        for name, value in program.input_values.items():
            if value in needed and value not in swap:
                swap[value] = fed[name] = builder.input(value.type)
        kept = [builder.input(value.type) for value in state]
        names = {name: value for name, value in graph.names.items() if value in needed}
        new = replay(Graph(state, nodes, tuple(ends), names, graph.fixed_weights), kept, swap=swap)
        part = builder.finish([new[end] for end in ends], {n: new[v] for n, v in names.items()})
    defaults = {
        n: conform(n, data, fed[n].type) for n, data in program.defaults.items() if n in fed
    }
    unused = _unused_inputs(program, request, {*fed, *map(program.spelled, replaced.values())})
    return Program(
        part, tuple(fed), tuple(outputs), defaults, program.state, unused, program.metadata
    )


def _unused_inputs(
    program: Program, request: Request, given: Collection[str]
) -> dict[str, UnusedInput | None]:
    """An input that only the rest of the graph reads has been cut away. The others stay declared."""
    unused, read = dict(program.unused_inputs), program.graph.reader_counts()
    for position, (name, x) in enumerate(program.input_values.items()):
        if name not in given:
            declared = UnusedInput(x.type, position, name not in program.defaults)
            unused[name] = None if x in read else declared
    for name in (*request.inputs, *request.fixed):
        if (ours := spelling(name, program.unused_inputs)) and (old := unused[ours]):
            type = refined(name, old.type, request.inputs.get(name))
            unused[ours] = None if name in request.fixed else old._replace(type=type)
    return unused


def _needed(
    graph: Graph, ends: Sequence[Value], replaced: Collection[Value]
) -> tuple[tuple[Node, ...], set[Value]]:
    """The nodes and values that `ends` need, with the checks that ask for no further input."""

    def upstream(checks: Collection[Node]) -> tuple[tuple[Node, ...], set[Value]]:
        values, nodes = {*ends, *replaced}, []
        for node in reversed(graph.nodes):
            if node in checks or any(y in values and y not in replaced for y in node.outputs):
                nodes.append(node)
                values.update(node.inputs, node.outputs)
        return tuple(reversed(nodes)), values

    absent = set(graph.inputs) - upstream(())[1]
    for node in graph.nodes:
        if not absent.isdisjoint(node.inputs):
            absent.update(y for y in node.outputs if y not in replaced)
    return upstream({n for n in graph.nodes if n.has_effect and absent.isdisjoint(n.inputs)})
