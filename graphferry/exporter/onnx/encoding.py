"""A graph of native nodes as ONNX's messages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphferry import ops
from graphferry.exporter.onnx.loops import LOOP
from graphferry.formats.onnx.tensors import encode_dtype, encode_type
from graphferry.formats.onnx.writing import is_bulky
from graphferry.graph import Graph, Node, OptionalType, SequenceType, TensorType, Type, Value
from graphferry.graph.dtypes import STRING, Array, zeros
from graphferry.graph.types import tensor_type, unlabelled

_MOST_SHARED_BYTES = 256
_LEAST_EXPANDED_SIZE = 256
_SEQUENCE_IDENTITY_OPSET = 14


def encode_tensor(array: Array, name: str = "") -> Any:
    if array.dtype == STRING:
        kind = onnx.TensorProto.STRING
        return onnx.TensorProto(name=name, data_type=kind, dims=array.shape, string_data=array.flat)
    return numpy_helper.from_array(array, name)


def declare(name: str, type: Type) -> Any:
    return helper.make_value_info(name, encode_type(type))


class Encoder:
    """Fills `main` with nodes, and with the constants of its subgraphs too."""

    def __init__(self, main: Any, reserved: Iterable[str], opset: int) -> None:
        self.main, self.opset = main, opset
        self.weights: dict[str, Array] = {}
        """The initialisers that are too bulky to be copied into `main`."""
        self._taken = dict.fromkeys(reserved, 0)
        self._node_names: dict[str, int] = {}
        self._constants: dict[Any, str] = {}

    def fresh(self, wish: str) -> str:
        return _unique(wish, self._taken)

    def store(self, name: str, array: Array) -> None:
        if is_bulky(array):
            self.weights[name] = array
        else:
            self.main.initializer.append(encode_tensor(array, name))

    def link(self, op_type: str, source: str, name: str) -> None:
        """Add to `main` a node with one input and one output."""
        self._add(self.main, op_type, [source], [name], {}, op_type)

    def fill(self, proto: Any, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Add the nodes that compute the names `outputs` from the names `inputs`."""
        names = dict(zip(graph.inputs, inputs, strict=True))
        for value, name in zip(graph.outputs, outputs, strict=True):
            if not value.is_constant:
                names.setdefault(value, name)
        wishes = {value: name for name, value in reversed(list(graph.names.items()))}

        def read(value: Value) -> str:
            return self._constant(value) if value.is_constant else names[value]

        for node in graph.nodes:
            op_type = _op_type(node)
            title = f"{node.source.name}/{op_type}" if node.source.name else op_type
            for value in node.outputs:
                if value not in names:
                    names[value] = self.fresh(wishes.get(value, title))
            args, attrs = self._arguments(proto, node, [read(x) for x in node.inputs])
            title = node.source.name if op_type == node.source.op_type else title
            self._add(proto, op_type, args, [names[y] for y in node.outputs], attrs, title)
        for value, name in zip(graph.outputs, outputs, strict=True):
            if read(value) != name:
                self._copy(proto, value, read(value), name)

    def _copy(self, proto: Any, value: Value, source: str, name: str) -> None:
        if self.opset >= _SEQUENCE_IDENTITY_OPSET or not isinstance(value.type, SequenceType):
            self._add(proto, "Identity", [source], [name], {}, name)
            return
        item = self._constant(ops.constant(zeros((0,), tensor_type(value.type).dtype)))
        self._add(proto, "SequenceInsert", [source, item], [longer := self.fresh(name)], {}, name)
        self._add(proto, "SequenceErase", [longer], [name], {}, name)

    def _arguments(
        self, proto: Any, node: Node, args: list[str]
    ) -> tuple[list[str], Mapping[str, Any]]:
        results = [y.type for y in node.outputs]
        if node.op is ops.if_op:
            branches = [self._subgraph(b.graph, b.captures(args), results) for b in node.regions]
            return args[:1], dict(zip(("then_branch", "else_branch"), branches, strict=True))
        if node.op is LOOP:
            body, count = node.attrs["body"], node.attrs["carried"] + 2
            types = [x.type for x in body.inputs[:count]]
            given = [
                self._fitted(proto, *each) for each in zip(args, node.inputs, types, strict=False)
            ]
            results = [*types[1:], *(y.type for y in body.outputs[count - 1 :])]
            return given, {"body": self._subgraph(body, args[count:], results)}
        spec, rest = node.attrs["spec"], iter(args)
        args = [next(rest) if is_given else "" for is_given in spec.layout]
        while args and not args[-1]:
            args.pop()
        return args, spec.attrs

    def _fitted(self, proto: Any, name: str, value: Value, type: Type) -> str:
        """Where a value meets an optional one, it has to become optional too."""
        if not isinstance(type, OptionalType) or isinstance(value.type, OptionalType):
            return name
        self._add(proto, "Optional", [name], [wrapped := self.fresh(name)], {}, "Optional")
        return wrapped

    def _subgraph(self, graph: Graph, captured: Sequence[str], results: Sequence[Type]) -> Any:
        own = graph.inputs[: len(graph.inputs) - len(captured)]
        inputs = [self.fresh("carried") for _ in own]
        outputs = [self.fresh("result") for _ in graph.outputs]
        proto = onnx.GraphProto(name=self.fresh("subgraph"))
        self.fill(proto, graph, [*inputs, *captured], outputs)
        outputs = [
            self._fitted(proto, *each) for each in zip(outputs, graph.outputs, results, strict=True)
        ]
        proto.input.extend(map(declare, inputs, [_inner_type(x.type) for x in own]))
        proto.output.extend(map(declare, outputs, map(_inner_type, results)))
        return proto

    def _add(
        self,
        proto: Any,
        op_type: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attrs: Mapping[str, Any],
        title: str,
    ) -> None:
        name = _unique(title or op_type, self._node_names)
        made = proto.node.add(op_type=op_type, input=inputs, output=outputs, name=name)
        made.attribute.extend(_attribute(op_type, self.opset, *each) for each in attrs.items())

    def _constant(self, value: Value) -> str:
        array = value.known
        is_small = array.nbytes <= _MOST_SHARED_BYTES and array.dtype != STRING
        key = (array.dtype, array.shape, array.tobytes()) if is_small else value
        if key not in self._constants:
            name = self._constants[key] = self.fresh(value.name or "constant")
            core = array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]
            is_stretched = array.size >= max(_LEAST_EXPANDED_SIZE, 2 * core.size)
            if is_stretched and array.dtype.kind in "biuf" and array.dtype.isbuiltin != 2:
                parts = [self.fresh(f"{name}/{part}") for part in ("values", "shape")]
                self.store(parts[0], core)
                self.store(parts[1], np.array(array.shape, np.int64))
                self._add(self.main, "Expand", parts, [name], {}, name)
            else:
                self.store(name, array)
        return self._constants[key]


def _op_type(node: Node) -> str:
    return (
        "If" if node.op is ops.if_op else "Loop" if node.op is LOOP else node.attrs["spec"].op_type
    )


def _inner_type(type: Type) -> Type:
    """Without labels, and without the shape of a sequence's elements, which its holes lack."""
    if isinstance(type, TensorType):
        return unlabelled(type)
    if isinstance(type, OptionalType):
        return OptionalType(_inner_type(type.element))
    return SequenceType(TensorType(tensor_type(type).dtype))


def _unique(wish: str, taken: dict[str, int]) -> str:
    name = wish
    while name in taken:
        taken[wish] += 1
        name = f"{wish}_{taken[wish]}"
    taken[name] = 0
    return name


def _attribute(op_type: str, opset: int, name: str, attr: Any) -> Any:
    """Numbers take the kind that the schema declares, which an empty list could not tell."""
    kinds = onnx.AttributeProto
    kind = cast(Any, onnx.defs.get_schema(op_type, opset).attributes[name].type).value
    if isinstance(attr, np.dtype):
        attr = encode_dtype(attr)
    elif isinstance(attr, Type):
        attr = encode_type(attr)
    elif kind == kinds.TENSOR:
        attr = encode_tensor(np.asarray(attr))
    elif kind in (kinds.FLOAT, kinds.INT):
        attr = float(attr) if kind == kinds.FLOAT else int(attr)
    elif kind in (kinds.FLOATS, kinds.INTS):
        attr = [float(n) if kind == kinds.FLOATS else int(n) for n in attr]
    return helper.make_attribute(name, attr, attr_type=kind)
