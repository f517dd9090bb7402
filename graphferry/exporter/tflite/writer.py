"""Writing a program as a TFLite model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from graphferry.errors import GraphFerryError, printable
from graphferry.exporter.checks import dropped_check_notes, without_checks
from graphferry.exporter.complex_numbers import split_complex
from graphferry.exporter.options import Written
from graphferry.exporter.targets import Translation, end_refusal
from graphferry.exporter.tflite.container import write_model
from graphferry.exporter.tflite.float64 import NARROWING
from graphferry.exporter.tflite.fusion import fuse
from graphferry.exporter.tflite.int8 import (
    first_parameters,
    with_int8_operators,
)
from graphferry.exporter.tflite.lists import lists_as_tensors
from graphferry.exporter.tflite.open_sizes import starting_shapes, with_late_shapes
from graphferry.exporter.tflite.quantizers import with_layers_between_quantizers
from graphferry.exporter.tflite.rules.layers import LAYERS
from graphferry.exporter.tflite.subgraphs import Subgraph, Tables
from graphferry.exporter.tflite.target import to_tflite
from graphferry.exporter.tflite.variables import Variable
from graphferry.exporter.unused_inputs import dropped_input_notes, with_unused_inputs
from graphferry.graph import Builder, Graph, Program, TensorType, Type, constant
from graphferry.graph.dtypes import FLOAT32
from graphferry.graph.rewrite import replay
from graphferry.passes.float16 import with_float16_weights
from graphferry.passes.lowering import fold_empty_results, simplify_for_export
from graphferry.passes.ranks import with_inferred_ranks
from graphferry.runtime.precision import widen_float_chains


def write_tflite(program: Program, path: Path, float16: bool = False) -> Written:
    notes = dropped_check_notes(program, "TFLite")
    names = ", ".join(repr(printable(name)) for name in program.defaults)
    if program.defaults and program.defaults.keys() >= set(program.inputs):
        # With the defaults built in, the file would be a constant.
        notes.append(f"{names} must be fed, since TFLite has no optional inputs")
        program = replace(program, defaults={})
    elif program.defaults:
        notes.append(
            f"built in the defaults of {names}, since TFLite has no optional inputs. "
            "To feed one, name it with --cut"
        )
    program = _with_required_inputs(program)
    program = replace(program, graph=with_inferred_ranks(program.graph))
    _check_ends(program)
    tables = _tables(program, _translated(program, float16))
    with path.open("wb") as file:
        write_model(tables, program.inputs, program.outputs, file)
    return Written(notes=[*notes, *dropped_input_notes(program)])


def _translated(program: Program, float16: bool) -> Graph:
    """The graph in native nodes, `if` and `while`."""
    graph = NARROWING.apply(without_checks(program.graph))
    graph = simplify_for_export(graph, to_tflite.load().rules)
    graph = split_complex(fold_empty_results(lists_as_tensors(graph)), FLOAT32, takes_apart=True)
    graph = fuse(with_layers_between_quantizers(with_late_shapes(graph)))
    translation = Translation(to_tflite, program)
    graph = translation.apply(translation.apply(widen_float_chains(graph), only=LAYERS))
    translation.check()
    graph = with_int8_operators(graph)
    return translation.apply(with_float16_weights(graph)) if float16 else graph


def _with_required_inputs(program: Program) -> Program:
    """A signature must be fed all its inputs, so it has just those that the source demands."""
    required = {name: x for name, x in program.unused_inputs.items() if x and x.is_required}
    program = with_unused_inputs(replace(program, unused_inputs=required), _is_declarable)
    if not program.defaults:
        return program
    fixed = {program.input_values[n]: constant(x, name=n) for n, x in program.defaults.items()}
    with Builder() as builder:
        args = [fixed[x] if x in fixed else builder.input(x.type) for x in program.graph.inputs]
        new = replay(program.graph, args)
        named = {name: new[value] for name, value in program.graph.names.items()}
        graph = builder.finish([new[y] for y in program.graph.outputs], named)
    inputs = tuple(name for name in program.inputs if name not in program.defaults)
    return replace(program, graph=graph, inputs=inputs, defaults={})


def _is_passable(type: Type) -> bool:
    return isinstance(type, TensorType) and type.dtype.isbuiltin != 2


def _is_declarable(type: Type) -> bool:
    return isinstance(type, TensorType) and type.shape is not None and _is_passable(type)


def _check_ends(program: Program) -> None:
    if "" in program.outputs:
        raise GraphFerryError("an output of a signature needs a name; give it one with rename=")
    for name, x in (*program.input_values.items(), *program.output_values.items()):
        if not _is_passable(x.type):
            raise end_refusal(
                f"{name!r} is {x.type}, which LiteRT cannot pass as an array; "
                "choose other tensors with --output and --cut, or write .ferry",
                program,
                _is_passable,
            )
    if unranked := [repr(name) for name, x in program.input_values.items() if x.rank is None]:
        raise GraphFerryError(
            f"TFLite needs the rank of {', '.join(unranked)}, which the model leaves open; "
            "give the model's input shapes with --shape NAME=1,224,224,3"
        )


def _tables(program: Program, graph: Graph) -> Tables:
    main = Subgraph(tables := Tables(), "main")
    inputs, outputs = len(program.inputs), len(program.outputs)
    scales = (first_parameters(graph, x) for x in graph.inputs)
    main.inputs = list(map(main.define, graph.inputs, program.inputs, scales))
    for tensor, shape in zip(main.inputs, starting_shapes(program.graph), strict=False):
        main.tensors[tensor]["shape"] = shape
    state = zip(program.state.items(), graph.inputs[inputs:], strict=True)
    variables = [Variable(main, name, x, start) for (name, start), x in state]
    main.write(graph)
    for variable, y in zip(variables, graph.outputs[outputs:], strict=True):
        variable.assign(y)
    for name, y in zip(program.outputs, graph.outputs, strict=False):
        main.give(y, main.quantization(y))
        main.rename(main.outputs[-1], name)
    return tables
