"""Writing a program as an ONNX model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from onnx import helper

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.exporter.checks import dropped_check_notes, without_checks
from graphferry.exporter.complex_numbers import split_complex
from graphferry.exporter.onnx import fusion
from graphferry.exporter.onnx.interface import (
    check_ends,
    fill_model,
    is_passable,
    with_declarable_inputs,
)
from graphferry.exporter.onnx.lists import has_holes, simplify_lists
from graphferry.exporter.onnx.older_opsets import OlderTranslation
from graphferry.exporter.onnx.open_sizes import strided_spread, upsample, with_relative_sizes
from graphferry.exporter.onnx.optimiser import guard_against_optimiser
from graphferry.exporter.onnx.rules.quantization import INT4_OPSET, opset_for_quantization
from graphferry.exporter.onnx.rules.sequences import holes_as_zeros
from graphferry.exporter.onnx.target import (
    DEFAULT_OPSET,
    OPSETS,
    OPTIONAL_OPSET,
    OnnxTranslation,
    OpsetTooOld,
    ir_version,
    strictly_rounded,
    to_onnx,
)
from graphferry.exporter.options import Written
from graphferry.exporter.unused_inputs import (
    dropped_input_notes,
    with_optionals_for_defaults,
    with_unused_inputs,
)
from graphferry.formats.onnx.metadata import write_metadata
from graphferry.formats.onnx.writing import write_model
from graphferry.graph import (
    Builder,
    Graph,
    Node,
    OptionalType,
    Program,
    SequenceType,
    Type,
    inline,
    rewrite,
)
from graphferry.graph.dtypes import FLOAT64, Array
from graphferry.graph.types import static_size
from graphferry.passes.float16 import with_float16_weights
from graphferry.passes.levels import rearrange_levels
from graphferry.passes.lowering import fold_empty_results, simplify_for_export, tidy
from graphferry.passes.raising.packed_weights import with_int4_weights
from graphferry.runtime.precision import widen_float_chains

_FFT_DTYPE = FLOAT64
"""In float32, onnxruntime loses several digits unless the length is a power of two."""
_WITH_OWN_LAYOUT = (
    *(ops.conv, fusion.conv_with_bias, ops.conv_transpose, ops.max_pool, ops.avg_pool),
    *(ops.depth_to_space, ops.space_to_depth, ops.integer_conv, strided_spread),
    *(ops.resize, upsample, ops.lstm, ops.gru, ops.rnn),
)
"""They are exported first, so that the transposes and reshapes around them can cancel."""


def write_onnx(
    program: Program, path: Path, opset: int | None = None, float16: bool = False
) -> Written:
    """`opset` is by default the lowest from 18 that expresses the model."""
    if opset is not None and opset not in OPSETS:
        raise GraphFerryError(
            f"cannot write opset {opset}; choose from {OPSETS[0]} to {OPSETS[-1]}"
        )
    if "" in program.outputs:
        raise GraphFerryError("an output of an ONNX model needs a name; give it one with rename=")
    version = opset or max(DEFAULT_OPSET, opset_for_quantization(program.graph))
    refusals: list[GraphFerryError] = []
    while True:
        try:
            model, weights, written = _encoded(program, version, float16, checks_ends=opset is None)
            break
        except OpsetTooOld as error:
            refusals.append(error.refusal)
            version = error.wanted
    if opset and refusals:
        raise _naming_opset(refusals[0], version)
    write_model(model, path, weights)
    return written


def _naming_opset(refusal: GraphFerryError, version: int) -> GraphFerryError:
    refusal.args = (f"{refusal}\nThe lowest opset that expresses the model is {version}.",)
    refusal.working_opset = version
    return refusal


def _encoded(
    program: Program, opset: int, float16: bool, checks_ends: bool
) -> tuple[Any, dict[str, Array], Written]:
    """The model's message, the weights that are not in it, and what to tell the user."""
    program = with_unused_inputs(with_optionals_for_defaults(program), partial(_can_take, opset))
    ranked = with_declarable_inputs(program)
    graph = _translated(ranked, opset)
    if float16:
        graph = OnnxTranslation(program, opset, ()).apply(with_float16_weights(graph))
    if checks_ends:
        check_ends(program)
    model = helper.make_model(
        helper.make_graph([], "main", [], []),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=ir_version(opset),
        producer_name="graphferry",
        producer_version=metadata.version("graphferry"),
    )
    weights, written = fill_model(model, ranked, graph)
    write_metadata(model, program.metadata, written.renamed_outputs)
    notes = [*_notes(program), *dropped_input_notes(program), *written.notes]
    return model, weights, replace(written, notes=notes)


def _can_take(opset: int, type: Type) -> bool:
    return is_passable(type) and (opset >= OPTIONAL_OPSET or not isinstance(type, OptionalType))


def _translated(program: Program, version: int) -> Graph:
    """The graph in native nodes of that opset."""
    keep = {*to_onnx.load().rules, ops.reduce_mean} - fusion.expanded_at(version)
    graph = without_checks(program.graph)
    if any(node.op is ops.einsum and not _has_fixed_sizes(node) for node in graph.walk()):
        # Its rule would expand it, too late for the arithmetic on sizes to be folded.
        keep -= {ops.einsum}
    if version >= INT4_OPSET:
        graph = with_int4_weights(graph)
    graph = widen_float_chains(simplify_for_export(graph, keep), keeps_float16=True)
    graph = rearrange_levels(simplify_lists(fold_empty_results(graph)))
    graph = guard_against_optimiser(fusion.raise_to_operators(graph, version))
    graph = fusion.fuse_layers(with_relative_sizes(graph))
    translation = OlderTranslation(program, version, strictly_rounded(graph))
    laid_out = tidy(translation.apply(split_complex(graph, _FFT_DTYPE), only=_WITH_OWN_LAYOUT))
    laid_out = fusion.fuse_channels_first(rewrite(rearrange_levels(laid_out), folds_weights=True))
    native = translation.apply(_with_whole_sequences(fusion.fuse_splits(laid_out)))
    translation.check_opset(native)
    return native


def _has_fixed_sizes(node: Node) -> bool:
    return all(static_size(x.shape) for x in node.inputs)


def _with_whole_sequences(graph: Graph) -> Graph:
    if not (any(isinstance(y.type, SequenceType) for y in graph.outputs) and has_holes(graph)):
        return graph
    with Builder() as builder:
        outputs = inline(graph, [builder.input(x.type) for x in graph.inputs])
        return builder.finish(
            [holes_as_zeros(y) if isinstance(y.type, SequenceType) else y for y in outputs]
        )


def _notes(program: Program) -> list[str]:
    notes = dropped_check_notes(program, "ONNX")
    if program.state:
        notes.append(
            "each variable that the model updates is an optional input, with an output that ends "
            "in _next: feed that back to carry it to the next run"
        )
    return notes
