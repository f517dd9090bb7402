"""Look-ups between graphferry's op names and those of the source formats.

A look-up raises `NoOpNameFoundException` where there is no one-to-one name.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

import graphferry.ops  # noqa: F401  (fills OPS)
from graphferry.errors import NoOpNameFoundException, suggestions
from graphferry.graph import OPS, Op
from graphferry.mappings.table import MappingTable

tensorflow_op = MappingTable("TensorFlow")
onnx_op = MappingTable("ONNX")
stablehlo_op = MappingTable("StableHLO")
tflite_op = MappingTable("TFLite")
keras_layer = MappingTable("Keras")


def import_all(package_name: str) -> None:
    package = importlib.import_module(package_name)
    for module in pkgutil.walk_packages(package.__path__, f"{package_name}."):
        importlib.import_module(module.name)


@cache
def tensorflow_table() -> MappingTable:
    """`tensorflow_op`, with every built-in mapping registered."""
    import_all("graphferry.mappings.tensorflow")
    return tensorflow_op


@cache
def onnx_table() -> MappingTable:
    """`onnx_op`, with every built-in mapping registered."""
    import_all("graphferry.mappings.onnx")
    return onnx_op


@cache
def tflite_table() -> MappingTable:
    """`tflite_op`, with every built-in mapping registered."""
    import_all("graphferry.mappings.tflite")
    return tflite_op


@cache
def keras_table() -> MappingTable:
    """`keras_layer`, with every built-in mapping registered."""
    import_all("graphferry.mappings.keras")
    return keras_layer


@cache
def stablehlo_table() -> MappingTable:
    """`stablehlo_op`, with every built-in mapping registered."""
    import_all("graphferry.mappings.stablehlo")
    return stablehlo_op


def find_op(name: str) -> Op:
    if name not in OPS:
        raise NoOpNameFoundException(
            f"no op is named {name!r}.{suggestions(name, OPS)}", {name: []}
        )
    return OPS[name]


def from_tensorflow(name: str) -> Op:
    return tensorflow_table().op_for(name)


def from_onnx(name: str) -> Op:
    return onnx_table().op_for(name)


def tensorflow_name(op: Op | str) -> str:
    return _foreign_name(tensorflow_table(), op)


def onnx_name(op: Op | str) -> str:
    return _foreign_name(onnx_table(), op)


def _foreign_name(table: MappingTable, op: Op | str) -> str:
    op = find_op(op) if isinstance(op, str) else op
    if not (names := table.names_for(op)):
        message = f"no {table.framework} op name found for {op.name}"
        raise NoOpNameFoundException(message, {op.name: []})
    return names[0]
