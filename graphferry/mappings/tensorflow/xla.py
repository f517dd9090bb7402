"""XLA's own ops, as `jit_compile`, jax2tf and TensorFlow's quantiser write them into a graph.

They are StableHLO's ops under other names. Those that take a function to combine or compare elements
are in `xla_reductions.py`.
"""

from __future__ import annotations

from typing import Any

from google.protobuf.message import DecodeError

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import Function
from graphferry.graph import Value
from graphferry.graph.dtypes import DType
from graphferry.mappings import tensorflow_op
from graphferry.mappings.stablehlo.axes import entries_of, other_axes
from graphferry.mappings.stablehlo.bits import reduce_precision
from graphferry.mappings.stablehlo.indexing import GatherAxes, general_gather, slice_at, updated_at
from graphferry.mappings.stablehlo.products import (
    ConvolutionAxes,
    DotAxes,
    general_conv,
    general_dot,
)
from graphferry.mappings.stablehlo.shapes import dynamic_pad
from graphferry.mappings.stablehlo.site import Region
from graphferry.mappings.tensorflow.control_flow import if_else, while_loop
from graphferry.mappings.tensorflow.state import Site

_XLA_FIELDS = {
    "lhs_batching_dimensions": "lhs_batch_dimensions",
    "rhs_batching_dimensions": "rhs_batch_dimensions",
    "scattered_dims_to_operand_dims": "scatter_dims_to_operand_dims",
}
"""XLA's names for the fields that StableHLO calls otherwise."""


def dimension_numbers_of(kind: str, attribute: str, record: Any) -> Any:
    """The `record` that an attribute holds, as a message such as ConvolutionDimensionNumbers."""
    try:
        encoded = attribute.encode(errors="surrogateescape")
        numbers = message(f"{kind}DimensionNumbers", package="xla").FromString(encoded)
    except DecodeError:
        raise GraphFerryError("the attribute dimension_numbers is damaged") from None
    fields = (getattr(numbers, _XLA_FIELDS.get(name, name)) for name in record._fields)
    return record(*(field if isinstance(field, int) else list(field) for field in fields))


@tensorflow_op("XlaSharding", ignores=["sharding", "unspecified_dims"])
@tensorflow_op("XlaOptimizationBarrier")
def unchanged(x: Any) -> Any:
    return x


def region(site: Site, function: Function) -> Region:
    """A function of the graph's library, as StableHLO's mappings take it."""
    return lambda *args: site.call(function, args)


@tensorflow_op("XlaIf")
def xla_if(
    condition: Value, args: list[Any], *, then_branch: Function, else_branch: Function, site: Site
) -> list[Any]:
    return if_else(condition, args, then_branch=then_branch, else_branch=else_branch, site=site)


tensorflow_op("XlaWhile")(while_loop)


@tensorflow_op("XlaEinsum")
def einsum(a: Value, b: Value, *, equation: str) -> Value:
    return ops.einsum(a, b, equation=equation)


@tensorflow_op("XlaDot", "XlaDotV2", ignores=["precision_config"])
def dot(
    a: Value, b: Value, *, dimension_numbers: str, preferred_element_type: DType | None = None
) -> Value:
    axes = dimension_numbers_of("Dot", dimension_numbers, DotAxes)
    return general_dot(a, b, axes, preferred_element_type or a.dtype)


@tensorflow_op(
    "XlaConv",
    "XlaConvV2",
    ignores=["precision_config"],
    limits="The strides, dilations and number of groups must be constant.",
)
def conv(
    x: Value,
    w: Value,
    strides: Value,
    padding: Value,
    input_dilations: Value,
    filter_dilations: Value,
    feature_groups: Value,
    *,
    dimension_numbers: str,
    preferred_element_type: DType | None = None,
    batch_group_count: int = 1,
) -> Value:
    return general_conv(
        x,
        w,
        dimension_numbers_of("Convolution", dimension_numbers, ConvolutionAxes),
        preferred_element_type or x.dtype,
        strides=strides.static("the strides"),
        padding=padding,
        input_dilations=input_dilations.static("the dilations"),
        dilations=filter_dilations.static("the dilations"),
        groups=feature_groups.static("the groups"),
        batch_groups=batch_group_count,
    )


tensorflow_op("XlaPad")(dynamic_pad)
tensorflow_op("XlaReducePrecision")(reduce_precision)


@tensorflow_op("XlaDynamicSlice")
def dynamic_slice(x: Value, starts: Value, sizes: Value) -> Value:
    lengths = entries_of(sizes, x.rank)
    return slice_at(
        ops.ensure_rank(x, len(lengths)), [starts[at] for at in range(len(lengths))], lengths
    )


@tensorflow_op("XlaDynamicUpdateSlice")
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    return updated_at(x, update, list(ops.ensure_shape(starts, (x.ndim,))))


@tensorflow_op("XlaGather", ignores=["indices_are_sorted"])
def gather(x: Value, indices: Value, sizes: Value, *, dimension_numbers: str) -> Value:
    axes = dimension_numbers_of("Gather", dimension_numbers, GatherAxes)
    return general_gather(x, indices, entries_of(sizes, x.ndim), axes)


@tensorflow_op("XlaBroadcastHelper", limits="The broadcast dimensions must be constant.")
def align_ranks(a: Value, b: Value, axes: Value) -> list[Value]:
    """The operand of lower rank gets further axes of size 1, so that its own lie at `axes`."""
    rank, places = max(a.ndim, b.ndim), axes.static("broadcast_dims")
    return [x if x.ndim == rank else ops.expand_dims(x, other_axes(rank, places)) for x in (a, b)]
