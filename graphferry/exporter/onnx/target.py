"""What rules for ONNX are written with: their table, the opset, and nodes that are known to load."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from importlib import resources
from typing import Any

import onnx

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.exporter.targets import MissingKernel, RuleTable, Translation, native
from graphferry.formats.onnx.tensors import encode_dtype
from graphferry.graph import (
    Graph,
    Node,
    Program,
    SequenceType,
    Source,
    TensorType,
    Type,
    Value,
    current_builder,
)
from graphferry.graph.dtypes import FLOAT16, FLOAT32, DType, as_dtype, is_float
from graphferry.graph.op import as_value
from graphferry.graph.types import tensor_type
from graphferry.passes.rounding import Rounding

to_onnx = RuleTable("ONNX", "graphferry.exporter.onnx.rules")

_KERNELS = json.loads(resources.files(__package__).joinpath("kernels.json").read_text())
OPSETS = range(11, min(_KERNELS["highest_opset"], onnx.defs.onnx_opset_version()) + 1)
"""Those that can be written, all of which onnxruntime loads."""
DEFAULT_OPSET = 18
"""Rules spell their nodes for this one, and no lower one is written unless it is asked for."""
OPTIONAL_OPSET = 15


class OpsetTooOld(Exception):
    """A refusal that a later opset, `wanted`, may lift."""

    def __init__(self, refusal: GraphFerryError, wanted: int) -> None:
        self.refusal, self.wanted = refusal, wanted


def node(op_type: str, /, *inputs: Any, result: Any = None, **attrs: Any) -> Any:
    """Add a standard operator. An attribute may be a dtype, an array or a graph; `None` omits it.

    `result` is as for `native`. Without it, the output is one tensor of the dtype that the schema
    implies and of unknown shape, which is enough for a rule's last node.
    """
    values = [None if x is None else as_value(x) for x in inputs]
    given = {name: attr for name, attr in attrs.items() if attr is not None}
    return native(
        op_type, values, given, _implied_dtype(op_type, values) if result is None else result
    )


def _implied_dtype(op_type: str, inputs: Sequence[Value | None]) -> DType:
    schema: Any = onnx.defs.get_schema(op_type)
    output = schema.outputs[0]
    for formal, x in zip(schema.inputs, inputs, strict=False):
        if x is not None and formal.type_str == output.type_str:
            return x.dtype
    if len(output.types) > 1:
        raise TypeError(f"the inputs of {op_type} do not imply its type, so it needs `result`")
    return as_dtype(min(output.types).removeprefix("tensor(").removesuffix(")"))


class OnnxTranslation(Translation):
    """An attempt at one opset, in the nodes that both its schemas and onnxruntime take."""

    def __init__(self, program: Program, opset: int, rounded: Collection[Source]) -> None:
        super().__init__(to_onnx, program, opset)
        self.rounded = rounded
        """The source nodes that must round to float16, as `strictly_rounded` finds them."""
        self.wanted_opsets: set[int] = set()
        """Later opsets, each of which has a node that this one lacks."""

    def require_kernel(self, node: Node) -> None:
        op_type, given = node.attrs["spec"].op_type, iter(node.inputs)
        inputs = [next(given) if is_given else None for is_given in node.attrs["spec"].layout]
        # Where onnxruntime lacks a kernel for float16, it casts around that for float32.
        widens = current_builder().source not in self.rounded and any(map(_is_half, node.inputs))
        first = first_opset(
            op_type, inputs, node.outputs, self.opset, widens, node.attrs["spec"].attrs
        )
        if first == self.opset:
            return
        dtypes = dict.fromkeys(_spelled(x.type) for x in (*node.inputs, *node.outputs))
        form = f"{op_type} on {' and '.join(dtypes)}"
        if first is None:
            raise MissingKernel(f"ONNX or onnxruntime has no {form}")
        self.wanted_opsets.add(first)
        raise MissingKernel(f"{form} takes opset {first} or later")

    def check_opset(self, graph: Graph) -> None:
        """Like `check`, also for the ends of `graph`, but with `OpsetTooOld` if there is hope."""
        try:
            self.check()
        except GraphFerryError as refusal:
            if not self.wanted_opsets:
                raise
            raise OpsetTooOld(refusal, min(self.wanted_opsets)) from None
        least = max(map(lowest_opset_for, (*graph.inputs, *graph.outputs)), default=0)
        if least > self.opset:
            message = f"the model's dtypes take opset {least} or later, not {self.opset}"
            raise OpsetTooOld(GraphFerryError(message), least)


def strictly_rounded(graph: Graph) -> set[Source]:
    """The source nodes whose float16 arithmetic is to be written in float32, between casts.

    onnxruntime's own casts skip the rounding between operators, and are unreliable in subgraphs.
    """
    if not any(_is_half(y) for node in graph.walk() for y in (*node.inputs, *node.outputs)):
        return set()
    rounding = Rounding(graph)
    inner = (each for node in graph.nodes for body in node.subgraphs for each in body.walk())
    tested = (node.inputs[0].node for node in graph.nodes if node.op in (ops.is_inf, ops.is_nan))
    exact = (node for node in graph.nodes if node.subgraphs or not rounding.may_change(node))
    return {node.source for node in (*inner, *tested, *exact) if node}


def _is_half(x: Value) -> bool:
    return isinstance(x.type, TensorType) and x.dtype == FLOAT16


def ir_version(version: int) -> int:
    """The lowest that has opset `version`."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])


def first_opset(
    op_type: str,
    inputs: Sequence[Value | None],
    outputs: Sequence[Value],
    lowest: int,
    widens: bool = False,
    attrs: Collection[str] = (),
) -> int | None:
    """The first from `lowest` on in which onnxruntime runs the node, if there is one."""
    opsets = range(lowest, OPSETS.stop)
    return next((n for n in opsets if _runs(op_type, n, inputs, outputs, widens, attrs)), None)


def lowest_opset_for(x: Value) -> int:
    """That at which onnxruntime can first take or give a value like `x`."""
    # A constant can only leave through Identity, which has fewer dtypes than Cast.
    carriers = ["Identity"] if x.is_constant else ["Identity", "Cast"]
    if isinstance(x.type, SequenceType):
        carriers.append("SequenceErase")
    for version in OPSETS:
        if any(_runs(op_type, version, [x], [x]) for op_type in carriers):
            return version
    raise GraphFerryError(
        f"onnxruntime cannot take or give {x.type}; a .ferry file can hold the model"
    )


def _spelled(type: Type) -> str:
    if isinstance(type, TensorType):
        return f"tensor({onnx.TensorProto.DataType.Name(encode_dtype(type.dtype)).lower()})"
    return f"{'seq' if isinstance(type, SequenceType) else 'optional'}({_spelled(type.element)})"


def _runs(
    op_type: str,
    version: int,
    inputs: Sequence[Value | None],
    outputs: Sequence[Value],
    widens: bool = False,
    attrs: Collection[str] = (),
) -> bool:
    if not onnx.defs.has(op_type, version):
        return False
    schema: Any = onnx.defs.get_schema(op_type, version)
    if len(inputs) > schema.max_input or (attrs and not schema.attributes.keys() >= {*attrs}):
        return False
    bound = [
        (formals[min(position, len(formals) - 1)], x.type)
        for formals, values in ((schema.inputs, inputs), (schema.outputs, outputs))
        for position, x in enumerate(values)
        if x is not None
    ]
    if schema.deprecated or any(_spelled(type) not in formal.types for formal, type in bound):
        return False
    forms = _KERNELS.get(f"{op_type}-{schema.since_version}")
    if forms is None:
        # onnxruntime inlines the operator's body, whose own operators all take float32.
        floats = {d for _, type in bound if is_float(d := tensor_type(type).dtype)}
        bodies = [
            *schema.function_opset_versions,
            *schema.context_dependent_function_opset_versions,
        ]
        return bool(bodies) and floats <= {FLOAT32}
    return any(
        all(
            _spelled(type).replace("tensor(float16)", half) in form[key].split()
            for formal, type in bound
            for key in form.keys() & {formal.type_str, formal.name}
        )
        for form in forms
        for half in ("tensor(float16)", "tensor(float)")[: 1 + widens]
    )
