"""What rules for TFLite are written with: their table, and nodes that LiteRT has kernels for."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import Inexpressible, MissingKernel, RuleTable, native
from graphferry.graph import Node, TensorType, Value
from graphferry.graph.dtypes import INT32, Array, DType, dtype_name
from graphferry.graph.op import as_value
from graphferry.graph.types import broadcast_shapes

to_tflite = RuleTable("TFLite", "graphferry.exporter.tflite.rules")

_DATA_INPUT = {
    **dict.fromkeys(["SELECT_V2", "FILL", "SPLIT", "SCATTER_ND", "EMBEDDING_LOOKUP"], 1),
    **dict.fromkeys(["TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "ONE_HOT"], 2),
}
"""The input whose dtype chooses an operator's kernel, where that is not the first."""
_FIXED_DTYPES = ("BROADCAST_ARGS", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "HASHTABLE_FIND")
"""Their rules give these just one dtype, so the table of kernels leaves them out."""


@dataclass(frozen=True)
class Quantization:
    """A tensor's integers stand for `(level - zero_point) * scale`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int = 0
    """With several scales, the axis that has one position for each."""

    @classmethod
    def of(cls, scale: Array | float, zero_point: Array | int = 0, axis: int = 0) -> Quantization:
        scales, zeros = (x.ravel().tolist() for x in np.broadcast_arrays(scale, zero_point))
        return cls(tuple(map(float, scales)), tuple(map(int, zeros)), axis if scales[1:] else 0)


class Quantized(NamedTuple):
    """An input of `node` that the operator is to read with these parameters."""

    levels: Any
    quantization: Quantization


class Operator(NamedTuple):
    """What a native node holds beside its type, as its one attribute, `operator`."""

    options: Mapping[str, Any]
    reads: tuple[Quantization | None, ...]
    """For each input that is given."""
    writes: Quantization | None
    version: int


def node(
    op_type: str,
    /,
    *inputs: Any,
    result: Any = None,
    quantization: Quantization | None = None,
    version: int = 1,
    **options: Any,
) -> Any:
    """Add a builtin operator. `options` have the schema's names, and its enums' names as values.

    An input may be `Quantized`, or `None` to omit it; `quantization` is that of the output.
    `result` is as for `native`. Without it the output has the data's dtype and an unknown shape,
    which is enough for a rule's last node. `version` is for a need that versions.py cannot see.
    """
    pairs = [x if isinstance(x, Quantized) else (x, None) for x in inputs]
    values = [None if x is None else as_value(x) for x, _ in pairs]
    reads = tuple(read for x, read in pairs if x is not None)
    data = data_input(op_type, values)
    if (
        quantization is None
        and not any(reads)
        and op_type != "DEQUANTIZE"
        and op_type not in _FIXED_DTYPES
    ):
        require_kernel(op_type, data.dtype)
    if (most := most_axes(op_type)) and any(x and x > most for x in map(_rank, values)):
        raise Inexpressible(f"LiteRT's {op_type} takes at most {most} axes")
    operator = Operator(options, reads, quantization, version)
    return native(op_type, values, {"operator": operator}, data.dtype if result is None else result)


def operator_of(made: Node) -> Operator:
    """That of a native node."""
    operator: Operator = made.attrs["spec"].attrs["operator"]
    return operator


def _rank(x: Value | None) -> int | None:
    return None if x is None else x.rank


def data_input(op_type: str, inputs: Sequence[Any]) -> Any:
    return inputs[_DATA_INPUT.get(op_type, 0)]


@cache
def _kernels() -> dict[str, Any]:
    """Written by scripts/generate_litert_kernels.py."""
    return json.loads(resources.files(__package__).joinpath("kernels.json").read_text())


def has_kernel(op_type: str, dtype: DType) -> bool:
    """For tensors that are not quantised. An operator that the table leaves out takes float32."""
    return dtype_name(dtype) in _kernels()["dtypes"].get(op_type, "float32").split()


def require_kernel(op_type: str, dtype: DType) -> None:
    if not has_kernel(op_type, dtype):
        raise MissingKernel(f"LiteRT has no {op_type} for {dtype_name(dtype)}")


def most_axes(op_type: str) -> int | None:
    return _kernels()["most_axes"].get(op_type)


def elementwise(op_type: str, *inputs: Any, dtype: DType | None = None, **options: Any) -> Value:
    """`node` for an operator that broadcasts its inputs together, with its type worked out."""
    values = [as_value(x) for x in inputs]
    shape = broadcast_shapes(*(x.shape for x in values))
    result = TensorType(data_input(op_type, values).dtype if dtype is None else dtype, shape)
    if shape is None or len(shape) <= (most_axes(op_type) or len(shape)):
        return node(op_type, *values, result=result, **options)
    # There are too many axes for the kernel, so it is given vectors.
    sizes = ops.shape_of(values[0])
    for x in values[1:]:
        sizes = ops.shape_of(ops.broadcast_to(x, sizes))
    vectors = [ops.flatten(ops.broadcast_to(x, sizes)) for x in values]
    flat = node(op_type, *vectors, result=TensorType(result.dtype, vectors[0].shape), **options)
    return ops.ensure_shape(ops.reshape(flat, sizes), shape)


def int32(x: Any) -> Value:
    """Sizes, axes or positions, as most operators take them."""
    return ops.cast(x, INT32) if isinstance(x, Value) else ops.constant(x, INT32)


def int32_vector(x: Any) -> Value:
    return ops.flatten(int32(x))
