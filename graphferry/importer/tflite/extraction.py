"""The part of a TFLite model that LiteRT is to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.formats.tflite.flatbuffer import encode
from graphferry.formats.tflite.schema import Record
from graphferry.importer.extraction import Extract, Part, Reproducer
from graphferry.importer.tflite.subgraphs import FLEX, Operator, Subgraph

_NAME = "model.tflite"
_SIGNATURE = "serving_default"
_ALIGNMENT = 16


def extract(part: Part) -> Extract:
    """The file itself if all of it is wanted, and otherwise a copy with other ends."""
    source, request = part.source.chosen(part.request)
    ends, body = source.resolve(request), source.body
    fixed = {name: value.known for name, value in ends.fixed.items()}
    if not part.tensors and ends.outputs == body.results and ends.given.keys() <= {*body.inputs}:
        indices = {name: body.indices[name] for name in (*body.inputs, *body.results.values())}
        plan = {"path": str(source.path.resolve()), "signature": source.signature}
        plan |= {"tensors": indices, "flex": _flex_ops(body, body.nodes)}
        return Extract(part.program.outputs, fixed, plan=plan)
    inputs = [*part.program.inputs, *fixed]
    outputs = {**{name: name for name in part.tensors}, **ends.outputs}
    nodes = body.needed(ends.outputs.values(), ends.given)
    return Extract(
        part.program.outputs,
        fixed,
        lambda folder: _write(folder / _NAME, body, nodes, inputs, outputs),
        plan={"path": _NAME, "signature": _SIGNATURE, "flex": _flex_ops(body, nodes)},
    )


def isolate(part: Part, name: str, known: Mapping[str, Any]) -> Reproducer:
    body = part.source.chosen(part.request)[0].body
    fed = {read: known[read] for read in part.tensors[name].reads if read in known}
    nodes = body.needed([name], fed)
    shapes = {read: np.shape(data) for read, data in fed.items()}
    return Reproducer(
        _NAME, lambda path: _write(path, body, nodes, list(fed), {name: name}, shapes), fed
    )


def _flex_ops(body: Subgraph, nodes: Sequence[Operator]) -> list[str]:
    return sorted({node.op for node in body.file.with_nested(nodes) if node.op.startswith(FLEX)})


def _write(
    path: Path,
    body: Subgraph,
    nodes: Sequence[Operator],
    inputs: Sequence[str],
    outputs: Mapping[str, str],
    shapes: Mapping[str, Sequence[int]] = {},
) -> None:
    """`shapes` replace those that the file declares for inputs, which may be stale."""
    file, indices = body.file, body.indices
    setups = [node for node in body.nodes if node.op == "CALL_ONCE" and node not in nodes]
    # A result of an operator that is cut has to go somewhere else, since the operator may run.
    tensors = [dict(tensor) for tensor in body.record["tensors"]]
    moved = {}
    for name in inputs:
        tensors[indices[name]] |= {"buffer": 0, "is_variable": False, "sparsity": None}
        if name in shapes:
            tensors[indices[name]] |= {"shape": shapes[name], "shape_signature": None}
        if name in body.producers:
            moved[indices[name]] = len(tensors)
            tensors.append(tensors[indices[name]])
    operators = [
        node.record
        | {"outputs": [moved.get(i, i) for i in (indices.get(y, -1) for y in node.outputs)]}
        for node in (*setups, *nodes)
    ]
    subgraphs = list(file.record["subgraphs"])
    subgraphs[body.index] = body.record | {
        "tensors": tensors,
        "operators": operators,
        "inputs": [indices[name] for name in inputs],
        "outputs": sorted({indices[name] for name in outputs.values()}),
    }
    signature = {
        "signature_key": _SIGNATURE,
        "subgraph_index": body.index,
        "inputs": [{"name": name, "tensor_index": indices[name]} for name in inputs],
        "outputs": [{"name": key, "tensor_index": indices[y]} for key, y in outputs.items()],
    }
    # Metadata can refer to operators by position. Operators that nothing uses may be unknown.
    model = file.record | {"subgraphs": subgraphs, "signature_defs": [signature], "metadata": None}
    _save(path, _without_unused_codes(model), file.data.data)


def _without_unused_codes(model: Record) -> Record:
    used = {op["opcode_index"] for graph in model["subgraphs"] for op in graph["operators"] or ()}
    codes = model["operator_codes"] or ()
    return model | {"operator_codes": [code if i in used else {} for i, code in enumerate(codes)]}


def _save(path: Path, model: Record, original: memoryview) -> None:
    """Weights that lie after the flatbuffer stay in the original, which follows the new one."""
    buffers = model["buffers"] = [dict(buffer) for buffer in model["buffers"] or ()]
    outside = [buffer for buffer in buffers if buffer["offset"] > 1]
    with path.open("wb") as file:
        if not outside:
            file.write(encode(model, len(original) + (1 << 16)))
            return
        start = -(-len(encode(model)) // _ALIGNMENT) * _ALIGNMENT
        for buffer in outside:
            buffer["offset"] += start
        file.write(encode(model))
        file.seek(start)
        file.write(original)
