"""Calling the mapping of a TensorFlow op from Python data, as `tf.raw_ops` does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.schema import signatures
from graphferry.formats.tensorflow.tensors import decode_attr, decode_dtype
from graphferry.graph import Value
from graphferry.graph.dtypes import as_dtype
from graphferry.mappings import tensorflow_table
from graphferry.mappings.keras.operations.operands import tensor


def apply_op(op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """A TensorFlow op, given one item for each input of its signature.

    As in TensorFlow, plain data takes the dtype of the tensors that must match it.
    """
    signature, mapping = signatures().get(op), tensorflow_table().find(op)
    if signature is None or mapping is None or signature.is_stateful or "site" in mapping.keywords:
        raise GraphFerryError(f"the TensorFlow op {op!r} is not supported in a Keras model")
    if len(inputs) != len(signature.input_arg):
        raise GraphFerryError(f"{op} takes {len(signature.input_arg)} inputs, not {len(inputs)}")
    known = {
        a.name: decode_attr(a.default_value) for a in signature.attr if a.HasField("default_value")
    }
    types = {a.name for a in signature.attr if a.type == "type"}
    known |= {name: as_dtype(x) if name in types else x for name, x in attrs.items()}
    pairs = [*zip(signature.input_arg, inputs, strict=True)]
    for arg, item in pairs:
        for x in item if isinstance(item, list | tuple) else [item]:
            if arg.type_attr and isinstance(x, Value):
                known[arg.type_attr] = x.dtype
    operands: list[Any] = []
    for arg, item in pairs:
        dtype = decode_dtype(arg.type) if arg.type else known.get(arg.type_attr)
        is_list = bool(arg.number_attr or arg.type_list_attr)
        if isinstance(dtype, str) or (is_list and not isinstance(item, list | tuple)):
            raise GraphFerryError(f"the input {arg.name!r} of {op} is not supported in this form")
        operands.append([tensor(x, dtype) for x in item] if is_list else tensor(item, dtype))
    args = (*signature.input_arg, *signature.output_arg)
    implied = {
        name for arg in args for name in (arg.type_attr, arg.number_attr, arg.type_list_attr)
    }
    return mapping.apply(operands, known, implied)
