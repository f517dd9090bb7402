"""Fourier transforms."""

from __future__ import annotations

from graphferry.exporter.complex_numbers import dft
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.graph import Value


@to_onnx(dft)
def transform(rows: Value) -> Value:
    """With three axes, DFT's default axis is the same in every opset."""
    return node("DFT", rows, result=rows)
