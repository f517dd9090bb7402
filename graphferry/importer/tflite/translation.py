"""Turning TFLite operators into graph ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError, counted
from graphferry.graph import TensorType, Value, constant
from graphferry.graph.dtypes import FLOAT32, DType, dtype_name, is_float, is_integer
from graphferry.graph.op import as_value
from graphferry.importer import dataflow
from graphferry.importer.tflite.flex import flex_mapping
from graphferry.importer.tflite.subgraphs import FLEX, Operator, Subgraph
from graphferry.importer.tflite.tensors import Tensor, numbers
from graphferry.mappings import tflite_table
from graphferry.mappings.table import OpMapping, Overrides, override
from graphferry.mappings.tensorflow.state import Slot, Store
from graphferry.mappings.tflite.quantization import ON_LEVELS, Quantization, real_inputs


def find_mapping(node: Operator, overrides: Overrides) -> OpMapping | None:
    own = override(overrides, (node.name, node.op), node.op, lambda: node.attrs)
    mapping = own or tflite_table().find(node.op)
    return mapping or (flex_mapping(node) if node.op.startswith(FLEX) else None)


@dataclass
class Translator:
    """What is common to all the subgraphs of a model."""

    overrides: Overrides
    store: Store = field(default_factory=Store)
    _constants: dict[Tensor, Value] = field(default_factory=dict)

    def constant(self, tensor: Tensor) -> Value:
        if tensor not in self._constants:
            self._constants[tensor] = constant(tensor.array, name=tensor.name)
        return self._constants[tensor]

    def slot(self, tensor: Tensor) -> Slot:
        return self.store.shared(
            tensor, lambda: self.store.slot(tensor.name, self.constant(tensor))
        )


@dataclass
class Scope(dataflow.Scope[Operator]):
    translator: Translator
    body: Subgraph
    values: dict[str, Any]
    """Resources among them."""
    prefix: str = ""

    def find(self, name: str) -> Value:
        if (tensor := self.body.stored.get(name)) is None:
            raise GraphFerryError(f"{name!r} is read, but nothing before it defines it")
        if tensor.record["is_variable"]:
            return self.translator.slot(tensor).read()
        return self.translator.constant(tensor)

    def translate(self, node: Operator) -> list[None]:
        """It keeps the results itself, since they may be resources."""
        if (mapping := find_mapping(node, self.translator.overrides)) is None:
            raise GraphFerryError("this operator has no mapping")
        site = NodeSite(self, node, self.prefix + node.name, self.translator.store)
        inputs = [self.read(name) for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = [self.body.tensors.get(name) for name in node.outputs]
        if not node.op.startswith(FLEX):
            declared = [site.quantization(position) for position in range(len(inputs))]
            inputs = real_inputs(node.op, inputs, declared, site.output_quantization())
        result = mapping.apply(inputs, node.attrs, site=site)
        results = list(result) if isinstance(result, list | tuple) else [result]
        for tensor, item in zip(outputs, results, strict=False):
            if tensor and item is not None:
                self.values.setdefault(tensor.name, _as_declared(node, tensor, item))
        return [None] * len(results)


def _as_declared(node: Operator, tensor: Tensor, result: Any) -> Any:
    if not tensor.is_data:
        return result
    y = as_value(result)
    if y.dtype == tensor.dtype:
        return y
    if is_float(y.dtype) and tensor.quantization and node.op not in ON_LEVELS:
        return tensor.quantization.levels(y)
    # Packed integers are widened as they are read, and reals may be given in half precision.
    is_unpacked = is_integer(y.dtype) and y.dtype.kind == "V" and is_integer(tensor.dtype)
    is_dequantized = is_float(tensor.dtype) and y.made_by(ops.dequantize)
    if is_unpacked or is_dequantized:
        return ops.cast(y, tensor.dtype)
    raise GraphFerryError(f"it should give {dtype_name(tensor.dtype)}, but gives {y.type}")


@dataclass
class NodeSite:
    """The `Site` that mappings see."""

    scope: Scope
    node: Operator
    name: str
    store: Store

    def _tensor(self, names: Sequence[str], position: int) -> Tensor | None:
        return self.scope.body.tensors.get(names[position]) if position < len(names) else None

    def dtype(self, output: int = 0) -> DType:
        if (tensor := self._tensor(self.node.outputs, output)) is None:
            raise GraphFerryError(f"it has no output {output}")
        return tensor.dtype

    def types(self) -> list[TensorType]:
        tensors = [self.scope.body.tensors[name] for name in self.node.outputs if name]
        return [TensorType(FLOAT32, y.type.shape) if y.quantization else y.type for y in tensors]

    def quantization(self, input: int) -> Quantization | None:
        tensor = self._tensor(self.node.inputs, input)
        return tensor.quantization if tensor else None

    def output_quantization(self) -> Quantization | None:
        tensor = self._tensor(self.node.outputs, 0)
        return tensor.quantization if tensor else None

    def intermediate(self, position: int) -> Quantization | None:
        indices = numbers(self.node.record["intermediates"])
        return self.scope.body.at(indices[position]).quantization if indices[position:] else None

    def update(self, input: int, value: Value) -> None:
        tensor = self._tensor(self.node.inputs, input)
        if tensor and tensor.record["is_variable"] and tensor.name not in self.scope.values:
            value = ops.reshape(value, tensor.shape)
            self.scope.translator.slot(tensor).write(_as_declared(self.node, tensor, value))

    def call(self, subgraph: int, args: Sequence[Any]) -> list[Any]:
        body = self.scope.body.file.subgraph(subgraph)
        if len(args) != len(body.inputs):
            takes = counted(len(body.inputs), "input")
            raise GraphFerryError(f"its subgraph takes {takes}, not {len(args)}")
        values = dict(zip(body.inputs, args, strict=True))
        scope = Scope(self.scope.translator, body, values, f"{self.name}/")
        return scope.run(body.with_effects(body.outputs), body.outputs)
