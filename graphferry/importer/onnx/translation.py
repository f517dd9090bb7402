"""Turning ONNX nodes into graph ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto

from graphferry.errors import GraphFerryError, counted, is_builtin
from graphferry.formats.onnx.tensors import (
    Locate,
    decode_sparse,
    decode_tensor,
    decode_type,
    encode_type,
)
from graphferry.formats.payloads import Payloads
from graphferry.graph import TensorType, Value, constant
from graphferry.graph.core import NEEDS_RANK
from graphferry.importer import dataflow
from graphferry.importer.onnx.nodes import Body, FunctionKey, SourceNode, versions_of
from graphferry.mappings import onnx_table
from graphferry.mappings.table import OpMapping, Overrides, override

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


@cache
def schema_of(op_type: str, version: int, domain: str) -> Any:
    """The operator's definition at an opset version, or `None`."""
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


@dataclass
class Translator:
    """What is common to all the graphs and functions of a model."""

    functions: Mapping[FunctionKey, Body]
    locate: Locate
    payloads: Payloads
    overrides: Overrides
    _constants: dict[tuple[Body, str], Value] = field(default_factory=dict)

    def mapping(self, node: SourceNode, versions: Mapping[str, int]) -> OpMapping | None:
        keys = (node.name, node.op, node.proto.op_type)
        if own := override(self.overrides, keys, node.op, lambda: _attributes(node, versions)):
            return own
        if node.function_key in self.functions:
            return OpMapping(node.op, _call_local_function)
        if node.domain not in versions:
            return None
        version = versions[node.domain]
        mapping = onnx_table().find(node.op, version)
        if (schema := schema_of(node.proto.op_type, version, node.domain)) is None:
            is_standard = node.domain in onnx.defs.C.schema_version_map()
            return mapping if mapping and (mapping.is_nonstandard or not is_standard) else None
        if mapping is None and (schema.has_function or schema.has_context_dependent_function):
            return OpMapping(node.op, _call_definition)
        return mapping

    def initializer(self, body: Body, name: str) -> Value:
        if (body, name) not in self._constants:
            proto = body.stored[name]
            decode = decode_sparse if isinstance(proto, onnx.SparseTensorProto) else decode_tensor
            array = decode(proto, self.locate, self.payloads)
            self._constants[body, name] = constant(array, name=name)
        return self._constants[body, name]


def _call_local_function(*inputs: Value | None, site: NodeSite, **attrs: Any) -> list[Value]:
    return site.call(site.scope.translator.functions[site.node.function_key], inputs)


def _call_definition(*inputs: Value | None, site: NodeSite, **attrs: Any) -> list[Value]:
    return site.by_definition(inputs)


def _attributes(node: SourceNode, versions: Mapping[str, int]) -> dict[str, Any]:
    """Its attributes, with the defaults of those that it leaves out."""
    schema = schema_of(node.proto.op_type, versions.get(node.domain, 0), node.domain)
    return {**_defaults(schema), **{proto.name: proto for proto in node.proto.attribute}}


@cache
def _defaults(schema: Any) -> dict[str, Any]:
    protos = {name: a.default_value for name, a in schema.attributes.items()} if schema else {}
    return {name: proto for name, proto in protos.items() if proto.type}


@dataclass
class Scope(dataflow.Scope[SourceNode]):
    """The values computed so far in the main graph, a subgraph or a call."""

    translator: Translator
    body: Body
    versions: Mapping[str, int]
    values: dict[str, Value | None]
    outer: Scope | None = None
    prefix: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Inside a function, the attributes of the call."""

    def find(self, name: str) -> Value | None:
        if name in self.body.stored:
            return self.translator.initializer(self.body, name)
        if self.outer is None:
            raise GraphFerryError(f"{name!r} is read, but nothing in the graph defines it")
        return self.outer.read(name)

    def attributes(self, node: SourceNode) -> dict[str, Any]:
        schema = schema_of(node.proto.op_type, self.versions.get(node.domain, 0), node.domain)
        attrs = {name: self.decode(proto, node) for name, proto in _defaults(schema).items()}
        for proto in node.proto.attribute:
            if not proto.ref_attr_name:
                attrs[proto.name] = self.decode(proto, node)
            elif proto.ref_attr_name in self.arguments:
                attrs[proto.name] = self.arguments[proto.ref_attr_name]
        return attrs

    def decode(self, proto: Any, node: SourceNode) -> Any:
        locate, payloads = self.translator.locate, self.translator.payloads
        decoders: dict[int, Callable[[Any], Any]] = {
            AttributeProto.FLOAT: float,
            AttributeProto.INT: int,
            AttributeProto.STRING: lambda text: text.decode(errors="surrogateescape"),
            AttributeProto.TENSOR: lambda tensor: decode_tensor(tensor, locate, payloads),
            AttributeProto.SPARSE_TENSOR: lambda tensor: decode_sparse(tensor, locate, payloads),
            AttributeProto.TYPE_PROTO: decode_type,
            AttributeProto.GRAPH: lambda g: InlinedGraph(
                self, node.bodies.get(proto.name) or Body(g)
            ),
        }
        value = onnx.helper.get_attribute_value(proto)
        if proto.type in decoders:
            return decoders[proto.type](value)
        if proto.type not in _ELEMENT_KINDS:
            raise GraphFerryError(f"the type of its attribute {proto.name!r} is not supported")
        return tuple(map(decoders[_ELEMENT_KINDS[proto.type]], value))

    def translate(self, node: SourceNode) -> Any:
        mapping = self.translator.mapping(node, self.versions)
        if mapping is None:
            raise GraphFerryError("this operator has no mapping")
        inputs = [self.read(name) for name in node.proto.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        _check_form(node, self.versions.get(node.domain, 0), len(inputs))
        attrs = self.attributes(node)
        if mapping.takes_any_attribute and is_builtin(mapping.function):
            _check_attribute_names(node, self.versions.get(node.domain, 0), attrs)
        site = NodeSite(self, node, attrs, self.versions.get(node.domain, 0), node.outputs)
        return mapping.apply(inputs, attrs, site=site)


def _check_form(node: SourceNode, version: int, count: int) -> None:
    """Hold a node to its schema: a mapping serves several versions, and trusts what it is given.

    `count` is the number of its inputs, up to the last one that is present.
    """
    proto = node.proto
    if (schema := schema_of(proto.op_type, version, node.domain)) is None:
        return
    is_bare = not count and schema.min_input and schema.inputs[0].option != _OPTIONAL
    if is_bare or len(proto.input) < schema.min_input or count > schema.max_input:
        least, most = schema.min_input, schema.max_input
        wanted = (
            least if least == most else f"at least {least}" if count < least else f"at most {most}"
        )
        raise GraphFerryError(f"it has {counted(count, 'input')}, but takes {wanted}")
    types = _attribute_types(schema)
    for attr in proto.attribute:
        if attr.type != types.get(attr.name, attr.type) and not attr.ref_attr_name:
            name = AttributeProto.AttributeType.Name(types[attr.name])
            raise GraphFerryError(f"its attribute {attr.name!r} must be of type {name}")


def _check_attribute_names(node: SourceNode, version: int, attrs: Mapping[str, Any]) -> None:
    """For a mapping whose own signature does not name its attributes."""
    if (schema := schema_of(node.proto.op_type, version, node.domain)) is None:
        return
    for name in sorted(attrs.keys() - _attribute_types(schema).keys()):
        raise GraphFerryError(f"the attribute {name}={attrs[name]!r:.60} is not supported")
    for name in sorted(_required_attributes(schema) - attrs.keys()):
        raise GraphFerryError(f"the attribute {name!r} is missing")


@cache
def _attribute_types(schema: Any) -> dict[str, Any]:
    """With those that the operator gained later, which some exporters write too early."""
    newest = onnx.defs.get_schema(schema.name, domain=schema.domain)
    attributes = {**newest.attributes, **schema.attributes}
    return {name: int(attr.type) for name, attr in attributes.items()}


@cache
def _required_attributes(schema: Any) -> frozenset[str]:
    return frozenset(name for name, attr in schema.attributes.items() if attr.required)


_ELEMENT_KINDS = {
    AttributeProto.FLOATS: AttributeProto.FLOAT,
    AttributeProto.INTS: AttributeProto.INT,
    AttributeProto.STRINGS: AttributeProto.STRING,
    AttributeProto.TENSORS: AttributeProto.TENSOR,
}


class InlinedGraph:
    """The `Subgraph` that mappings see."""

    def __init__(self, outer: Scope, body: Body) -> None:
        self._outer, self._body = outer, body
        # Old files list a subgraph's initialisers among its inputs.
        self._inputs = [name for name in body.inputs if name not in body.stored]
        self.input_count = len(self._inputs)
        declared = {info.name: info.type for info in body.proto.input}
        self.input_types = [decode_type(declared[name]) for name in self._inputs]
        self.output_types = [decode_type(info.type) for info in body.proto.output]

    def __call__(self, *args: Value) -> list[Value]:
        if len(args) != self.input_count:
            raise GraphFerryError(f"its subgraph takes {self.input_count} inputs, not {len(args)}")
        values: dict[str, Value | None] = dict(zip(self._inputs, args, strict=True))
        scope = replace(self._outer, body=self._body, values=values, outer=self._outer)
        return scope.run(self._body.steps, self._body.outputs)


@dataclass
class NodeSite:
    """The `Site` that mappings see."""

    scope: Scope
    node: SourceNode
    attrs: Mapping[str, Any]
    version: int
    outputs: Sequence[str]

    def call(self, function: Body, inputs: Sequence[Value | None]) -> list[Any]:
        scope, proto = self.scope, function.proto
        if len(inputs) > len(function.inputs):
            raise GraphFerryError(f"it takes {len(function.inputs)} inputs, not {len(inputs)}")
        values = {
            **dict.fromkeys(function.inputs),
            **dict(zip(function.inputs, inputs, strict=False)),
        }
        defaults = {a.name: scope.decode(a, self.node) for a in proto.attribute_proto}
        inner = Scope(
            scope.translator,
            function,
            {**scope.versions, **versions_of(proto)},
            values,
            prefix=f"{scope.prefix}{self.node.name}/",
            arguments={**defaults, **self.attrs},
        )
        wanted = [
            inside for inside, name in zip(function.outputs, self.outputs, strict=False) if name
        ]
        results = dict(zip(wanted, inner.run(function.needed(wanted), wanted), strict=True))
        return [results.get(name) for name in function.outputs]

    def by_definition(self, inputs: Sequence[Value | None]) -> list[Value]:
        schema = schema_of(self.node.proto.op_type, self.version, self.node.domain)
        if schema.has_context_dependent_function:
            version = self._newest(schema.context_dependent_function_opset_versions)
            types = [onnx.TypeProto() if x is None else encode_type(x.type) for x in inputs]
            try:
                content = schema.get_context_dependent_function_with_opset_version(
                    version,
                    self._resolved(inputs).SerializeToString(),
                    [t.SerializeToString() for t in types],
                )
            except (onnx.shape_inference.InferenceError, RuntimeError) as error:
                raise GraphFerryError(str(error)) from error
        else:
            content = schema.get_function_with_opset_version(
                self._newest(schema.function_opset_versions)
            )
        if not content:
            if any(
                x is not None and isinstance(x.type, TensorType) and x.shape is None for x in inputs
            ):
                raise GraphFerryError(NEEDS_RANK)
            raise GraphFerryError("ONNX defines no result for these inputs and attributes")
        return self.call(Body(onnx.FunctionProto.FromString(content)), inputs)

    def _newest(self, versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= self.version), default=min(versions))

    def _resolved(self, inputs: Sequence[Value | None]) -> Any:
        """The node, with the attributes and inputs that it takes from an enclosing call filled in."""
        proto = self.node.proto
        names = ["" if x is None else name for name, x in zip(proto.input, inputs, strict=False)]
        node = onnx.helper.make_node(proto.op_type, names, proto.output, domain=proto.domain)
        for attr in proto.attribute:
            if not attr.ref_attr_name:
                node.attribute.append(attr)
            elif attr.name in self.attrs:
                value = self.attrs[attr.name]
                node.attribute.append(
                    onnx.helper.make_attribute(attr.name, value, attr_type=attr.type)
                )
        return node
