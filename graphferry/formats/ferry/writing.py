"""A program as the document of a `.ferry` file."""

from __future__ import annotations

import base64
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError, at_node
from graphferry.formats.ferry.container import write_archive
from graphferry.graph import Graph, Node, Program, SequenceType, TensorType, Type, Value
from graphferry.graph.dtypes import Array, as_array, dtype_name
from graphferry.graph.program import UnusedInput


def write_ferry(program: Program, path: Path) -> None:
    write_archive(path, *encode(program))


def encode(program: Program) -> tuple[dict[str, Any], list[Array]]:
    """The document, and the tensors that it refers to by position."""
    encoder = _Encoder()
    types = [_type(value.type) for value in program.graph.inputs]
    count = len(program.inputs)
    document = {
        "inputs": [{"name": n, "type": t} for n, t in zip(program.inputs, types, strict=False)],
        "outputs": program.outputs,
        "defaults": {name: encoder.data(data) for name, data in program.defaults.items()},
        "state": [
            {"name": name, "type": type, "data": encoder.data(data)}
            for (name, data), type in zip(program.state.items(), types[count:], strict=True)
        ],
        "unused_inputs": [_unused(name, x) for name, x in program.unused_inputs.items()],
        "fixed_weights": sorted(program.graph.fixed_weights),
        "metadata": {key: part for key, part in asdict(program.metadata).items() if part},
        "graph": encoder.graph(program.graph),
        "constants": encoder.constants,
    }
    return document, encoder.tensors


class _Encoder:
    """Gathers the constants and tensors that all the graphs of a program share."""

    def __init__(self) -> None:
        self.tensors: list[Array] = []
        self.constants: list[dict[str, Any]] = []
        self._constant_references: dict[Value, int] = {}

    def graph(self, graph: Graph) -> dict[str, Any]:
        made = [output for node in graph.nodes for output in node.outputs]
        numbers = {value: number for number, value in enumerate([*graph.inputs, *made])}

        def reference(value: Value) -> int:
            return self._constant(value) if value.is_constant else numbers[value]

        return {
            "inputs": len(graph.inputs),
            "nodes": [self._node(node, [*map(reference, node.inputs)]) for node in graph.nodes],
            "outputs": [reference(value) for value in graph.outputs],
            "names": {name: reference(value) for name, value in graph.names.items()},
        }

    def data(self, data: Any) -> Any:
        if data is None:
            return None
        if isinstance(data, list):
            return [self.data(item) for item in data]
        self.tensors.append(as_array(data))
        return len(self.tensors) - 1

    def _constant(self, value: Value) -> int:
        if value not in self._constant_references:
            record = {"data": self.data(value.known)}
            if value.name is not None:
                record["name"] = value.name
            if not isinstance(value.type, TensorType):
                record["type"] = _type(value.type)
            self.constants.append(record)
            self._constant_references[value] = -len(self.constants)
        return self._constant_references[value]

    def _node(self, node: Node, inputs: list[int]) -> dict[str, Any]:
        graphs = {name: attr for name, attr in node.attrs.items() if isinstance(attr, Graph)}
        try:
            attrs = {name: _attr(attr) for name, attr in node.attrs.items() if name not in graphs}
        except GraphFerryError as error:
            raise at_node(*node.origin, error) from error
        optional = {
            "attrs": attrs,
            "graphs": {name: self.graph(graph) for name, graph in graphs.items()},
            "source": node.source if any(node.source) else None,
        }
        record = {"op": node.op.name, "inputs": inputs, "outputs": len(node.outputs)}
        return record | {key: part for key, part in optional.items() if part}


def _unused(name: str, x: UnusedInput | None) -> dict[str, Any]:
    if x is None:
        return {"name": name}
    return {"name": name, "type": _type(x.type), "position": x.position, "required": x.is_required}


def _type(type: Type) -> dict[str, Any]:
    if isinstance(type, TensorType):
        return {"dtype": dtype_name(type.dtype), "shape": type.labelled_shape}
    return {"sequence" if isinstance(type, SequenceType) else "optional": _type(type.element)}


def _attr(attr: Any) -> Any:
    match attr:
        case float() if not math.isfinite(attr):
            return {"float": str(attr)}
        case None | bool() | int() | float() | str():
            return attr
        case tuple():
            return [_attr(item) for item in attr]
        case complex():
            return {"complex": _attr((attr.real, attr.imag))}
        case bytes():
            return {"bytes": base64.b64encode(attr).decode()}
        case np.dtype():
            return {"dtype": dtype_name(attr)}
    if isinstance(attr, Type):
        return {"type": _type(attr)}
    raise GraphFerryError(f"a .ferry file cannot hold an attribute of type {type(attr).__name__}")
