"""Writing a program as a frozen GraphDef, and the steps that a SavedModel shares with that."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from graphferry import ops
from graphferry.errors import printable
from graphferry.exporter.options import Written
from graphferry.exporter.targets import Translation, end_refusal
from graphferry.exporter.tensorflow.grappler import guard_against_grappler
from graphferry.exporter.tensorflow.nodes import exports, is_supported
from graphferry.exporter.tensorflow.writer import Writer, check_size, write_message
from graphferry.exporter.unused_inputs import (
    dropped_input_notes,
    with_optional_as_tensors,
    with_unused_inputs,
)
from graphferry.formats.tensorflow.release import GRAPH_DEF_VERSION
from graphferry.formats.tensorflow.schema import message
from graphferry.graph import Graph, Op, Program, TensorType, Type, Value, constant
from graphferry.graph.dtypes import FLOAT32, Array
from graphferry.graph.feeds import spelling
from graphferry.passes.float16 import with_float16_weights
from graphferry.passes.lowering import fold_empty_results, simplify
from graphferry.passes.patterns import Match
from graphferry.passes.raising.arithmetic import arithmetic_rules
from graphferry.runtime.precision import widen_float_chains

_PORTED = re.compile(r"(.+):(0|[1-9][0-9]{0,2})")


class Exported(NamedTuple):
    """A program in TensorFlow's nodes. Its state has become inputs and outputs like the others."""

    graph: Graph
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    defaults: dict[str, Array]
    carried: dict[str, str]
    """For each output that holds new state, the input that takes it."""
    notes: list[str]


def write_graph_def(program: Program, path: Path, float16: bool = False) -> Written:
    check_size(program)
    exported = export_program(program, float16)
    graph_def = message("GraphDef")(versions={"producer": GRAPH_DEF_VERSION})
    writer = Writer(graph_def.node, graph_def.library)
    ends = write_ends(writer, exported, lambda: writer.write(exported.graph))
    write_message(graph_def, writer.payloads, path)
    inputs, outputs = map(_renamed, ends)
    notes = [
        f"the {role} {name!r} is named {tensor!r} in the file"
        for role, renamed in (("input", inputs), ("output", outputs))
        for name, tensor in renamed.items()
    ]
    carried = {outputs.get(y, y): inputs.get(x, x) for y, x in exported.carried.items()}
    return Written(inputs, outputs, carried=carried, notes=[*exported.notes, *notes])


def _renamed(ends: Mapping[str, str]) -> dict[str, str]:
    return {name: tensor for name, tensor in ends.items() if tensor not in (name, f"{name}:0")}


def export_program(program: Program, float16: bool) -> Exported:
    program = with_unused_inputs(with_optional_as_tensors(program), _is_passable)
    inputs, outputs = list(program.inputs), list(program.outputs)
    notes = dropped_input_notes(program)
    defaults, carried = dict(program.defaults), {}
    for name, start in program.state.items():
        # Inputs and outputs are both nodes, so a variable gives way to the names of either.
        inputs.append(before := _unused(name, [*inputs, *outputs]))
        outputs.append(after := _unused(f"{name.removesuffix(':0')}_next", [*inputs, *outputs]))
        defaults[before], carried[after] = start, before
        notes.append(
            f"the variable {printable(name)} became the optional input {printable(before)}; "
            f"feed it the output {printable(after)} to carry it into the next run"
        )
    _check_ends([*inputs, *outputs], program)
    graph = _translated(program, float16)
    return Exported(
        graph,
        dict(zip(inputs, graph.inputs, strict=True)),
        dict(zip(outputs, graph.outputs, strict=True)),
        defaults,
        carried,
        notes,
    )


def write_ends(
    writer: Writer, exported: Exported, compute: Callable[[], None]
) -> tuple[dict[str, str], dict[str, str]]:
    """Add the inputs and outputs around the nodes that `compute` adds, and give their tensors."""
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    # The ends choose their names before any other node does.
    placeholders = [writer.names.claim(name.removesuffix(":0")) for name in exported.inputs]
    groups = [(writer.names.claim(stem), ports) for stem, ports in _by_node([*exported.outputs])]
    for (name, value), node_name in zip(exported.inputs.items(), placeholders, strict=True):
        default = exported.defaults.get(name)
        given = [] if default is None else [writer.tensor(constant(default))]
        op_type = "PlaceholderWithDefault" if given else "Placeholder"
        writer.add(op_type, node_name, given, {"dtype": value.dtype, "shape": value.shape})
        writer.tensors[value], inputs[name] = node_name, f"{node_name}:0"
    compute()
    for node_name, ports in groups:
        # A port that is no output still has to hold something.
        spare = next(iter(ports.values()))
        values = [exported.outputs[ports.get(port, spare)] for port in range(max(ports) + 1)]
        edges = [*map(writer.tensor, values), *(f"^{effect}" for effect in writer.effects)]
        if len(values) == 1:
            writer.add("Identity", node_name, edges, {"T": values[0].dtype})
        else:
            writer.add("IdentityN", node_name, edges, {"T": [value.dtype for value in values]})
        outputs |= {name: f"{node_name}:{port}" for port, name in ports.items()}
    return inputs, outputs


def _unused(name: str, taken: Sequence[str]) -> str:
    return _unused(f"{name.removesuffix(':0')}_", taken) if spelling(name, taken) else name


def _by_node(names: Sequence[str]) -> list[tuple[str, dict[int, str]]]:
    """The nodes that would give tensors these names, each with the name for each of its ports."""
    nodes: dict[tuple[str, bool], dict[int, str]] = {}
    for name in names:
        match = _PORTED.fullmatch(name)
        stem, port = (match[1], int(match[2])) if match else (name, 0)
        nodes.setdefault((stem, bool(match)), {})[port] = name
    return [(stem, ports) for (stem, _), ports in nodes.items()]


def _is_passable(type: Type) -> bool:
    return isinstance(type, TensorType) and is_supported(type.dtype)


def _check_ends(names: Sequence[str], program: Program) -> None:
    for name, value in zip(names, (*program.graph.inputs, *program.graph.outputs), strict=True):
        if not _is_passable(value.type):
            raise end_refusal(
                f"{name!r} is {value.type}, which a TensorFlow model cannot take or give; "
                "choose other tensors with --output and --cut, or write .onnx or .ferry",
                program,
                _is_passable,
            )


def _is_exact_gelu(op: Op, found: Match) -> bool:
    """The TFLite converter has no Erf, and takes it only within its own spelling of GELU."""
    return op is ops.gelu and "cubic" not in found and found["root"].dtype == FLOAT32


def _translated(program: Program, float16: bool) -> Graph:
    translation = Translation(exports, program)
    graph = simplify(program.graph, keep=exports.load().rules, decompresses=False)
    graph = widen_float_chains(fold_empty_results(graph))
    graph = arithmetic_rules(graph, _is_exact_gelu).apply(graph, folds_weights=True)
    graph = translation.apply(guard_against_grappler(graph))
    translation.check()
    return translation.apply(with_float16_weights(graph)) if float16 else graph
