"""Ops on strings. Joining and comparing them are among the elementwise rules."""

from __future__ import annotations

from graphferry import ops
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.targets import Inexpressible
from graphferry.graph import Value
from graphferry.graph.dtypes import STRING, is_integer

to_onnx.rows(node, {ops.regex_full_match: "RegexFullMatch"})


@to_onnx(ops.as_string)
def as_string(x: Value, format: str) -> Value:
    if format != "%d" or not is_integer(x.dtype):
        raise Inexpressible("ONNX fixes the spelling of plain integers only")
    return node("Cast", x, to=STRING, result=STRING)
