"""Making a model of part of an ONNX model, for a reference to run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import onnx

from graphferry.formats.onnx.tensors import encode_type, external_span
from graphferry.formats.onnx.writing import stored_tensors, write_model
from graphferry.graph.types import type_of
from graphferry.importer.extraction import Extract, Part, Reproducer
from graphferry.importer.onnx.source import FIRST_IR_WITH_OPTIONAL_INPUTS, OnnxSource
from graphferry.importer.request import Request


def extract(part: Part) -> Extract:
    model, fixed = _model(part)
    write = partial(write_model, model, payloads=part.source.payloads)
    # This operator gives each thread's share of the batch a scale of its own.
    is_serial = any(
        node.op == "com.microsoft.DynamicQuantizeLSTM"
        for node in part.source.with_nested(part.source.nodes())
    )
    return Extract(
        part.program.outputs,
        fixed,
        lambda home: write(home / "model.onnx"),
        plan={"threads": 1} if is_serial else {},
    )


def isolate(part: Part, name: str, known: Mapping[str, Any]) -> Reproducer:
    # Constants stay in the model, since many ops need theirs before the run.
    constants = {n for n, tensor in part.tensors.items() if tensor.op_type == "Constant"}
    fed = {n: known[n] for n in part.tensors[name].reads if n in known and n not in constants}
    types: dict[str, Any] = {read: type_of(data) for read, data in fed.items()}
    request = Request([name], types, overrides=part.request.overrides)
    model, _ = _model(Part(part.source, request, part.source.translate(request), {}, ()))
    return Reproducer("model.onnx", partial(write_model, model, payloads=part.source.payloads), fed)


def _model(part: Part) -> tuple[Any, dict[str, Any]]:
    """A model of `part`, with tokens for its external data; and the feeds for what is fixed."""
    source: OnnxSource = part.source
    ends, outputs = source.resolve(part.request), part.program.outputs
    nodes = source.needed(outputs, ends.given)
    read = {*outputs, *(name for node in nodes for name in node.reads)}
    types = {name: value.type for name, value in part.program.input_values.items()}
    types |= {name: ends.given[name] for name in ends.fixed}
    stored = [tensor for name, tensor in source.body.stored.items() if name in read]
    graph = onnx.helper.make_graph(
        [node.proto for node in nodes],
        "extract",
        [onnx.helper.make_value_info(name, encode_type(type)) for name, type in types.items()],
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys((*outputs, *part.tensors))],
        [tensor for tensor in stored if isinstance(tensor, onnx.TensorProto)],
        sparse_initializer=[t for t in stored if isinstance(t, onnx.SparseTensorProto)],
    )
    for node in graph.node:
        # The rest of a node that is cut may still be needed.
        node.output[:] = [f"{name}/cut" if name in types else name for name in node.output]
    model = onnx.ModelProto(
        ir_version=max(source.model.ir_version, FIRST_IR_WITH_OPTIONAL_INPUTS),
        opset_import=source.model.opset_import,
        graph=graph,
        functions=source.model.functions,
    )
    for tensor in (t for body in (model.graph, *model.functions) for t in stored_tensors(body)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = source.payloads.token(external_span(tensor, source.locate))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return model, {name: value.known for name, value in ends.fixed.items()}
