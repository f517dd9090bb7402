"""Loops, checks and optional values. A conditional needs no rule: it is written as If."""

from __future__ import annotations

from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.loops import as_loop, counted
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.targets import Inexpressible, Site
from graphferry.graph import Graph, Value, inline
from graphferry.graph.dtypes import INT64
from graphferry.graph.types import OptionalType
from graphferry.passes.raising.loops import as_scan, trip_count


@to_onnx(ops.while_op)
def while_loop(*inputs: Value, condition: Graph, body: Graph) -> list[Value]:
    """Other rules build loops too, long after the model's own were raised."""
    if (count := trip_count(inputs, condition, body)) is not None:
        return as_scan(count, inputs, condition, body, {})
    return as_loop(inputs, condition, body, {})


@to_onnx(ops.scan_op)
def scan(
    count: Value, *inputs: Value, body: Graph, carried: int, sliced: int, reverse: bool
) -> list[Value]:
    """As a Loop, since ONNX's Scan has neither a trip count nor a step number."""
    if any(y.rank is None for y in body.outputs[carried:]):
        raise Inexpressible("a Loop stacks only tensors of known rank")
    count = ops.cast(ops.scalar(count), INT64)
    step, last = ops.scan_step(inline, inputs, body, carried, sliced), count - 1
    types = [x.type for x in body.inputs[1 : 1 + carried]]
    results = counted(
        count, inputs[:carried], types, lambda n, *state: step(last - n if reverse else n, *state)
    )
    return [*results[:carried], *(y[::-1] if reverse else y for y in results[carried:])]


@to_onnx(ops.check)
def check(*inputs: Value, message: str) -> Value:
    """ONNX cannot stop a run on purpose."""
    return ops.constant(True)


@to_onnx(ops.optional_empty)
def optional_empty(*, site: Site, **attrs: Any) -> Value:
    assert isinstance(site.result, OptionalType)
    return node("Optional", type=site.result.element, result=site.result)


@to_onnx(ops.optional_of)
def optional_of(x: Value, *, site: Site) -> Value:
    return node("Optional", x, result=site.result)


to_onnx.rows(node, {ops.optional_has_value: "OptionalHasElement"})


@to_onnx(ops.optional_value)
def optional_value(x: Value, *, site: Site) -> Value:
    return node("OptionalGetElement", x, result=site.result)
