"""The table of rules for TensorFlow, and the means by which they make its nodes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from graphferry.exporter.targets import Inexpressible, MissingKernel, RuleTable, native
from graphferry.formats.tensorflow.schema import cpu_kernels, signatures
from graphferry.formats.tensorflow.tensors import decode_dtype, encode_dtype
from graphferry.graph import Op, TensorType, Type, Value
from graphferry.graph.dtypes import DType, dtype_name, is_narrow_float
from graphferry.graph.op import as_value

exports = RuleTable("TensorFlow", "graphferry.exporter.tensorflow.rules")

# Their kernels for narrow floats round after every step, where ours round once.
_STEPWISE = {
    *("Sum", "Prod", "Mean", "Cumsum", "Cumprod", "CumulativeLogsumexp", "UnsortedSegmentProd"),
    *("Softmax", "Softplus", "Sigmoid", "Elu", "FloorDiv", "FloorMod", "Erfinv"),
    *("MatMul", "BatchMatMulV2", "Einsum", "AvgPool", "AvgPool3D", "DepthwiseConv2dNative"),
    *("Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2"),
    *("MatrixSolve", "MatrixTriangularSolve", "Qr", "Lu", "Cholesky"),
}
_STORAGE_ONLY = ("float8_e4m3fn", "float8_e5m2", "int4", "uint4")


def is_storage_only(dtype: DType) -> bool:
    """Whether all that TensorFlow can do with `dtype` is to hold it, and to cast it."""
    return dtype_name(dtype) in _STORAGE_ONLY


@cache
def is_supported(dtype: DType) -> bool:
    """TensorFlow can name some other dtypes, but cannot even cast them."""
    return dtype.isbuiltin != 2 or dtype_name(dtype) == "bfloat16" or is_storage_only(dtype)


def stored_as(type: Type) -> DType | str:
    """The dtype of the tensor that holds a value of `type`."""
    return type.dtype if isinstance(type, TensorType) else "variant"


def node(op_type: str, *inputs: Any, result: Any = None, **attrs: Any) -> Any:
    """Add a TensorFlow node, and give its output or, unless it has just one, a tuple of them.

    A list input is given as a list. Attributes that the inputs imply are filled in. `result` is
    as for `native`; without it the shapes are unknown, which is enough for a rule's last node.
    """
    signature = signatures()[op_type]
    flat: list[Value] = []
    for arg, given in zip(signature.input_arg, inputs, strict=True):
        is_list = arg.number_attr or arg.type_list_attr
        values = [as_value(x) for x in (given if is_list else [given])]
        dtypes = [stored_as(value.type) for value in values]
        if arg.number_attr:
            attrs[arg.number_attr] = len(values)
        if arg.type_list_attr:
            attrs[arg.type_list_attr] = dtypes
        elif arg.type_attr:
            attrs.setdefault(arg.type_attr, dtypes[0])
        flat += values
    for attr in signature.attr:
        if attr.type == "type" and attr.name not in attrs:
            attrs[attr.name] = decode_dtype(attr.default_value.type)
    _require_kernel(signature, attrs)
    if result is None:
        outputs = signature.output_arg
        result = [attrs[a.type_attr] if a.type_attr else decode_dtype(a.type) for a in outputs]
        result = result[0] if len(result) == 1 else result
    return native(op_type, flat, attrs, result, has_effect=not signature.output_arg)


def _require_kernel(signature: Any, attrs: Mapping[str, Any]) -> None:
    typed = [attr for attr in signature.attr if attr.type == "type"]
    dtypes = {a.name: attrs[a.name] for a in typed if not isinstance(attrs[a.name], str)}
    is_usable = signature.name == "Cast" or not any(map(is_storage_only, dtypes.values()))
    if is_usable and all(map(is_supported, dtypes.values())):
        numbers = {name: encode_dtype(dtype) for name, dtype in dtypes.items()}

        def fits(allowed: Mapping[str, Any]) -> bool:
            return all(not allowed.get(name) or n in allowed[name] for name, n in numbers.items())

        is_declared = fits({attr.name: attr.allowed_values.list.type for attr in typed})
        is_coarse = signature.name in _STEPWISE and is_narrow_float(dtypes["T"])
        if is_declared and not is_coarse and any(map(fits, cpu_kernels().get(signature.name, ()))):
            return
    names = " and ".join(dict.fromkeys(map(dtype_name, dtypes.values())))
    raise MissingKernel(f"TensorFlow has no CPU kernel of {signature.name} for {names}")


def limit_rank(rank: int | None, most: int) -> None:
    if (rank or 0) > most:
        raise Inexpressible(f"TensorFlow's kernel takes at most {most} axes")


def renames(table: Mapping[Op, str]) -> None:
    """Export each op as the TensorFlow op that does just the same, with the same attributes."""
    exports.rows(node, table)
