"""The builtins that are StableHLO's ops, or parts of one. They use the StableHLO mappings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.tflite.schema import OPTIONS
from graphferry.graph import TensorType, Value
from graphferry.graph.types import static_size
from graphferry.mappings import tflite_op
from graphferry.mappings.table import choice
from graphferry.mappings.tflite.site import Site

_PREFIX = "STABLEHLO_"
_NOT_PASSED_ON = ("CASE", "COMPOSITE", "CUSTOM_CALL", "RNG_BIT_GENERATOR", "WHILE")
_DIMENSION_NUMBERS = {
    "CONVOLUTION": (
        "dimension_numbers",
        "input_batch_dimension input_feature_dimension input_spatial_dimensions "
        "kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions "
        "output_batch_dimension output_feature_dimension output_spatial_dimensions",
    ),
    "DOT_GENERAL": (
        "dot_dimension_numbers",
        "lhs_batching_dimensions rhs_batching_dimensions "
        "lhs_contracting_dimensions rhs_contracting_dimensions",
    ),
    "GATHER": (
        "dimension_numbers",
        "offset_dims collapsed_slice_dims start_index_map index_vector_dim",
    ),
    "SCATTER": (
        "scatter_dimension_numbers",
        "update_window_dims inserted_window_dims scattered_dims_to_operand_dims index_vector_dim",
    ),
}
"""The options that MLIR keeps together in one attribute."""
_RENAMED = {"scatter_dims_to_operand_dims": "scattered_dims_to_operand_dims"}
_WINDOW_FUNCTIONS = {
    "ADD": ops.add,
    "MUL": ops.multiply,
    "MINIMUM": ops.minimum,
    "MAXIMUM": ops.maximum,
    "ALL": ops.boolean_and,
    "ANY": ops.boolean_or,
}


def _apply(name: str, *arguments: Any) -> list[Value]:
    # Few files have these operators, and their mappings take a while to import.
    from graphferry.mappings.stablehlo.translation import apply_op

    return apply_op(f"stablehlo.{name}", *arguments)


def _attributes(name: str, options: dict[str, Any]) -> dict[str, Any]:
    attrs = {_RENAMED.get(key, key): option for key, option in options.items()}
    if name in _DIMENSION_NUMBERS:
        group, keys = _DIMENSION_NUMBERS[name]
        attrs[group] = {key: attrs.pop(key) for key in keys.split()}
    if "padding" in attrs:
        attrs["padding"] = np.reshape(attrs["padding"], (-1, 2)) if attrs["padding"] else None
    if name == "COMPARE":
        attrs["comparison_direction"] = str(attrs["comparison_direction"]).rpartition("_")[2]
        attrs["compare_type"] = "TOTALORDER" if "TOTAL" in str(attrs["compare_type"]) else ""
    return attrs


def _builtin(name: str) -> Callable[..., list[Value]]:
    def mapping(*operands: Value, site: Site, **options: Any) -> list[Value]:
        def region(index: int, *args: Value) -> Sequence[Value]:
            return site.call(index, args)

        indices = [options.pop(key) for key in list(options) if key.endswith("subgraph_index")]
        regions = [partial(region, index) for index in indices]
        return _apply(name.lower(), operands, _attributes(name, options), site.types(), regions)

    return mapping


for _name in OPTIONS:
    if _name.startswith(_PREFIX) and _name.removeprefix(_PREFIX) not in _NOT_PASSED_ON:
        tflite_op(_name)(_builtin(_name.removeprefix(_PREFIX)))


@tflite_op("STABLEHLO_RNG_BIT_GENERATOR")
def rng_bit_generator(state: Value, *, algorithm: str, site: Site) -> list[Value]:
    """LiteRT fills the result in order, as XLA fills a vector."""
    names = {"DEFAULT": "PHILOX", "PHILOX": "PHILOX", "THREEFRY": "THREE_FRY"}
    attrs, dtype = {"rng_algorithm": choice(algorithm, names, "algorithm")}, site.dtype(1)
    shape = site.types()[-1].shape
    types = [state.type, TensorType(dtype, [static_size(shape)])]
    state, bits = _apply("rng_bit_generator", [state], attrs, types)
    return [state, ops.reshape(bits, list(shape or ()))]


@tflite_op("DILATE", limits="The dilations must be constant.")
def dilate(x: Value, dilations: Value, fill: Value) -> list[Value]:
    gaps = [step - 1 for step in dilations.static("the dilations")]
    if min(gaps, default=0) < 0:
        raise GraphFerryError("the dilations must be positive")
    none = [0] * len(gaps)
    attrs = {"edge_padding_low": none, "edge_padding_high": none, "interior_padding": gaps}
    return _apply("pad", [x, ops.scalar(fill)], attrs, [TensorType(x.dtype, None)])


@tflite_op("REDUCE_WINDOW", limits="The window, the strides and the dilations must be constant.")
def reduce_window(
    x: Value, initial: Value, window: Value, strides: Value, rates: Value, *, reduce_function: str
) -> list[Value]:
    combine = choice(reduce_function, _WINDOW_FUNCTIONS, "reduce_function")
    attrs = {
        "window_dimensions": window.static("the window"),
        "window_strides": strides.static("the strides"),
        "window_dilations": rates.static("the dilations"),
    }
    operands, result = [x, ops.scalar(initial)], TensorType(x.dtype, None)
    return _apply("reduce_window", operands, attrs, [result], [lambda a, b: [combine(a, b)]])
