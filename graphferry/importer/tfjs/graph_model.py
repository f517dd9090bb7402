"""A graph model: a frozen GraphDef as JSON, with a few ops and dtypes of TF.js's own."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from graphferry import ops
from graphferry.errors import GraphFerryError, at_node
from graphferry.formats.payloads import Payloads
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import (
    decode_dtype,
    decode_shape,
    encode_dtype,
    encode_tensor,
)
from graphferry.graph import Builder, Program, TensorType, Type, Value
from graphferry.graph.dtypes import INT32, INT64, STRING, Array
from graphferry.graph.rewrite import replay
from graphferry.graph.types import tensor_type
from graphferry.importer.driver import Ends
from graphferry.importer.listing import Listing
from graphferry.importer.tensorflow.graph_def import GraphDefSource
from graphferry.importer.tensorflow.nodes import CONTROL, Body, Edge, SourceNode
from graphferry.importer.tensorflow.setups import Setup, needed_steps, resources
from graphferry.importer.tfjs.weights import field
from graphferry.mappings.table import Overrides
from graphferry.mappings.tensorflow.fused import prelu

_RENAMED_OPS = {
    "DepthwiseConv2d": "DepthwiseConv2dNative",
    "FusedDepthwiseConv2dNative": "_FusedDepthwiseConv2dNative",
}
_OWN_OPS: Overrides = {
    "Prelu": prelu,
    # TF.js skips this op.
    "FakeQuantWithMinMaxVars": lambda x, low, high: x,
}
_COMPUTED_AS = {
    encode_dtype(declared): encode_dtype(computed)
    for declared, computed in [
        ("half", "float32"),
        ("float64", "float32"),
        ("int8", "int32"),
        ("uint8", "int32"),
        ("complex128", "complex64"),
    ]
}
"""TF.js has no int64 either. That stays inside the graph, since some ops give nothing else."""


class GraphModel(GraphDefSource):
    def __init__(
        self, path: Path, model: dict[str, Any], weights: Mapping[str, Array], shards: list[str]
    ) -> None:
        payloads, self._shards = Payloads(), shards
        graph, initializer = (
            _graph_def(field(model, key, dict, {}), weights, payloads)
            for key in ("modelTopology", "modelInitializer")
        )
        known = {function.signature.name for function in graph.library.function}
        functions = initializer.library.function
        graph.library.function.extend(f for f in functions if f.signature.name not in known)
        metadata = model.get("userDefinedMetadata")
        has_own = isinstance(metadata, dict) and metadata.get("signature")
        signature = field(metadata if has_own else model, "signature", dict, {})
        inputs, outputs = (field(signature, key, dict, {}) for key in ("inputs", "outputs"))
        _share_tables(graph, inputs, initializer, field(model, "initializerSignature", dict, {}))
        super().__init__(graph, payloads, path, "TF.js graph")
        self._initializer = Body(initializer.node, self.library)
        self._inputs, self._outputs = (
            {key: field(info, "name", str, key) for key, info in infos.items()}
            for infos in (inputs, outputs)
        )

    def companions(self) -> Iterator[str]:
        yield from self._shards

    def files(self) -> list[Path]:
        return [*super().files(), *super(GraphDefSource, self).files()[1:]]

    def case_name(self) -> str:
        return "model.json"

    def inputs(self) -> dict[str, Edge]:
        """The placeholders, with those of the signature first."""
        found = super().inputs()
        signed = (name if ":" in name else f"{name}:0" for name in self._inputs.values())
        return {name: found[name] for name in signed if name in found} | found

    def outputs(self) -> dict[str, Edge]:
        edges = map(self.body.tensor, self._outputs.values())
        return {str(edge): edge for edge in edges} or super().outputs()

    def tensor(self, name: str, *, is_output: bool) -> Edge:
        """A signature's key also names its tensor, unless a node has that name."""
        keys = self._outputs if is_output else self._inputs
        return self.body.tensor(name if name in self.body.nodes else keys.get(name, name))

    def unmapped(self, nodes: Sequence[SourceNode], overrides: Overrides) -> list[SourceNode]:
        return super().unmapped(nodes, {**_OWN_OPS, **overrides})

    def build(
        self,
        ends: Ends[Edge],
        nodes: list[SourceNode],
        overrides: Overrides,
        listing: Listing | None,
    ) -> Program:
        return _with_int32_ends(super().build(ends, nodes, {**_OWN_OPS, **overrides}, listing))

    def setups(self, needed: Sequence[SourceNode]) -> list[Setup]:
        everything = [Edge(node.name, CONTROL) for node in self._initializer]
        if not everything:
            return super().setups(needed)
        steps = needed_steps(self._initializer, everything, resources(self.body, needed))
        return [Setup(self._initializer, steps)] if steps else []


def _graph_def(topology: dict[str, Any], weights: Mapping[str, Array], payloads: Payloads) -> Any:
    """The GraphDef that computes what TF.js does, with its constants filled in."""
    try:
        graph = json_format.ParseDict(
            _with_base64(topology), message("GraphDef")(), ignore_unknown_fields=True
        )
    except (json_format.ParseError, TypeError) as error:
        raise GraphFerryError(f"its graph is damaged: {error}") from None
    nodes = [*graph.node]
    for function in graph.library.function:
        nodes += function.node_def
        for arg in (*function.signature.input_arg, *function.signature.output_arg):
            arg.type = _COMPUTED_AS.get(arg.type, arg.type)
    for node in nodes:
        node.op = _RENAMED_OPS.get(node.op, node.op)
        for attr in node.attr.values():
            if attr.type in _COMPUTED_AS:
                attr.type = _COMPUTED_AS[attr.type]
            elif attr.list.type:
                attr.list.type[:] = [_COMPUTED_AS.get(each, each) for each in attr.list.type]
        if node.op == "Const":
            _fill(node, weights, payloads)
        elif node.op == "_FusedConv2D":
            # Older files lack this, and the converter does not extend it when it fuses a Prelu.
            node.attr["TArgs"].list.type[:] = [node.attr["T"].type for _ in _data(node)[2:]]
    return graph


def _data(node: Any) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def _with_base64(item: Any, key: str = "") -> Any:
    """The first converters wrote an attribute's text as a list of bytes."""
    if isinstance(item, dict):
        return {name: _with_base64(member, name) for name, member in item.items()}
    if not isinstance(item, list):
        return item
    if key == "s" and item and all(type(byte) is int for byte in item):
        return base64.b64encode(bytes(item)).decode()
    return [_with_base64(member, key) for member in item]


def _fill(node: Any, weights: Mapping[str, Array], payloads: Payloads) -> None:
    """Give a Const its value. The manifest holds int64 as int32."""
    tensor = node.attr["value"].tensor
    if (array := weights.get(node.name)) is None:
        raise at_node(node.name, node.op, GraphFerryError("the weights manifest does not list it"))
    dtype = decode_dtype(node.attr["dtype"].type)
    shape = decode_shape(tensor.tensor_shape) if tensor.HasField("tensor_shape") else array.shape
    if (
        isinstance(dtype, str)
        or (dtype == STRING) != (array.dtype == STRING)
        or shape != array.shape
    ):
        problem = f"it does not fit its weight, which is {TensorType(array.dtype, array.shape)}"
        raise at_node(node.name, node.op, GraphFerryError(problem))
    fields = encode_tensor(array.astype(dtype, copy=False), payloads)
    tensor.CopyFrom(message("TensorProto")(**fields))


def _share_tables(graph: Any, inputs: dict[str, Any], initializer: Any, signature: Any) -> None:
    """Replace each placeholder that TF.js feeds from the initialiser by the table that it gets."""
    made = {node.name: node for node in initializer.node}
    nodes = {node.name: node for node in graph.node}
    sources = _resource_nodes(field(signature, "outputs", dict, {}))
    for number, name in _resource_nodes(inputs).items():
        if name not in nodes:
            continue
        table = made.get(sources.get(number, ""))
        for _ in made:
            if table is None or table.op != "Identity" or not table.input:
                break
            table = made.get(table.input[0].partition(":")[0])
        if table is None or _data(table):
            raise GraphFerryError(f"its initialiser makes no table for the input {name!r}")
        table.attr["shared_name"].s = table.attr["shared_name"].s or table.name.encode()
        nodes[name].CopyFrom(message("NodeDef")(name=name, op=table.op, attr=table.attr))


def _resource_nodes(infos: dict[str, Any]) -> dict[int, str]:
    """The nodes of a signature that stand for resources, by the numbers of those."""
    return {
        field(info, "resourceId", int): field(info, "name", str, key).partition(":")[0]
        for key, info in infos.items()
        if isinstance(info, dict) and "resourceId" in info
    }


def _with_int32_ends(program: Program) -> Program:
    """`program`, taking and giving int32 in place of int64, as TF.js does."""

    def is_wide(type: Type) -> bool:
        return isinstance(type, TensorType) and type.dtype == INT64

    def narrow(type: Type) -> Type:
        return TensorType(INT32, tensor_type(type).labelled_shape) if is_wide(type) else type

    def cast(x: Value, dtype: Any, like: Value) -> Value:
        return ops.cast(x, dtype) if is_wide(like.type) else x

    graph, inputs, outputs = program.graph, program.input_values, program.output_values
    if not any(is_wide(x.type) for x in (*inputs.values(), *outputs.values())):
        return program
    with Builder() as builder:
        fed = {name: builder.input(narrow(x.type)) for name, x in inputs.items()}
        state = [builder.input(x.type) for x in graph.inputs[len(fed) :]]
        new = replay(graph, [*(cast(fed[name], INT64, x) for name, x in inputs.items()), *state])
        results = {name: cast(new[y], INT32, y) for name, y in outputs.items()}
        names = {name: new[value] for name, value in graph.names.items()} | fed | results
        updates = [new[y] for y in graph.outputs[len(results) :]]
        graph = builder.finish([*results.values(), *updates], names)
    defaults = {name: x.astype(fed[name].dtype) for name, x in program.defaults.items()}
    return replace(program, graph=graph, defaults=defaults)
