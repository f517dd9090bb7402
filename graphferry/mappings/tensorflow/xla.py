"""XLA's own ops, as `jit_compile`, jax2tf and TensorFlow's quantiser write them into a graph.

Those that take a function to combine or compare elements are in `xla_reductions.py`.
"""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import Function
from graphferry.graph import Value
from graphferry.graph.dtypes import INT32, INT64, DType
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.control_flow import if_else, while_loop
from graphferry.mappings.tensorflow.state import Site

Ints = Sequence[int]


def dimension_numbers_of(kind: str, attribute: str) -> Any:
    """The message that an attribute holds, such as ConvolutionDimensionNumbers for "Convolution"."""
    try:
        encoded = attribute.encode(errors="surrogateescape")
        return message(f"{kind}DimensionNumbers", package="xla").FromString(encoded)
    except DecodeError:
        raise GraphFerryError("the attribute dimension_numbers is damaged") from None


def other_axes(rank: int, *taken: Ints) -> list[int]:
    """The axes that are in none of `taken`, in order."""
    named = [axis for axes in taken for axis in axes]
    if len(set(named)) != len(named) or not all(0 <= axis < rank for axis in named):
        raise GraphFerryError(f"{named} are not distinct axes of a tensor of rank {rank}")
    return [axis for axis in range(rank) if axis not in named]


def spread(x: Value, gaps: Ints, fill: Any) -> Value:
    """`x` with, on each axis, that many of `fill` between each element and the next."""
    for axis, gap in enumerate(gaps):
        if gap < 0:
            raise GraphFerryError(f"the interior padding {list(gaps)} is negative")
        if gap:
            sizes = [*ops.shape_of(x)]
            widths = [[0, gap * (other == axis + 1)] for other in range(x.ndim + 1)]
            sizes[axis] *= gap + 1
            x = ops.reshape(ops.pad(ops.expand_dims(x, axis + 1), widths, fill), sizes)
            x = x[(*[slice(None)] * axis, slice(None, -gap))]
    return x


@tensorflow_op("XlaSharding", ignores=["sharding", "unspecified_dims"])
@tensorflow_op("XlaOptimizationBarrier")
def unchanged(x: Any) -> Any:
    return x


@tensorflow_op("XlaIf")
def xla_if(
    condition: Value, args: list[Any], *, then_branch: Function, else_branch: Function, site: Site
) -> list[Any]:
    return if_else(condition, args, then_branch=then_branch, else_branch=else_branch, site=site)


tensorflow_op("XlaWhile")(while_loop)


@tensorflow_op("XlaEinsum")
def einsum(a: Value, b: Value, *, equation: str) -> Value:
    return ops.einsum(a, b, equation=equation)


def _are_bytes(a: Value, b: Value, result: DType) -> bool:
    return result == INT32 and a.dtype.itemsize == b.dtype.itemsize == 1


def _widest(a: Value, b: Value, result: DType) -> list[Value]:
    dtype = max((result, a.dtype, b.dtype), key=lambda dtype: dtype.itemsize)
    return [ops.cast(x, dtype) for x in (a, b)]


@tensorflow_op("XlaDot", "XlaDotV2", ignores=["precision_config"])
def dot(
    a: Value, b: Value, *, dimension_numbers: str, preferred_element_type: DType | None = None
) -> Value:
    numbers = dimension_numbers_of("Dot", dimension_numbers)
    batch, result = numbers.lhs_batch_dimensions, preferred_element_type or a.dtype
    a_paired = [*batch, *numbers.lhs_contracting_dimensions]
    b_paired = [*numbers.rhs_batch_dimensions, *numbers.rhs_contracting_dimensions]
    a_free, b_free = other_axes(a.ndim, a_paired), other_axes(b.ndim, b_paired)
    if len(a_paired) != len(b_paired):
        raise GraphFerryError(f"the axes {a_paired} and {b_paired} do not pair up")
    if (a_paired, b_paired, b_free) == ([a.ndim - 1], [0], [1]) and a_free and not batch:
        if _are_bytes(a, b, result):
            return ops.integer_matmul(a, b, ops.zero(a.dtype), ops.zero(b.dtype))
        return ops.cast(ops.matmul(*_widest(a, b, result)), result)
    partners = dict(zip(b_paired, a_paired, strict=True))
    b_labels = [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [*batch, *a_free, *(b_labels[axis] for axis in b_free)]
    terms = ("".join(string.ascii_letters[n] for n in t) for t in (range(a.ndim), b_labels, kept))
    return ops.cast(ops.einsum(*_widest(a, b, result), equation="{},{}->{}".format(*terms)), result)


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
    n = dimension_numbers_of("Convolution", dimension_numbers)
    x_order = [n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension]
    w_features = n.kernel_input_feature_dimension, n.kernel_output_feature_dimension
    y_order = [n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension]
    if other_axes(len(x_order), y_order):
        raise GraphFerryError("the input and the output must have the same number of axes")
    x, w = ops.transpose(x, x_order), ops.transpose(w, [*n.kernel_spatial_dimensions, *w_features])
    result, groups = preferred_element_type or x.dtype, feature_groups.static("the groups")
    if batch_group_count != 1:
        # Each part of the batch becomes a group of channels.
        batch, *sizes, channels = ops.shape_of(x)
        batch, groups = batch // batch_group_count, groups * batch_group_count
        x = ops.move_axis(ops.reshape(x, [batch_group_count, batch, *sizes, channels]), 0, -2)
        x = ops.reshape(x, [batch, *sizes, batch_group_count * channels])
    gaps = [step - 1 for step in input_dilations.static("the dilations")]
    x = spread(x, [0, *gaps], ops.zero(x.dtype))
    widths: Any = "valid"
    if padding.known is not None and (padding.known >= 0).all():
        widths = padding.known.tolist()
    else:
        x = ops.pad(x, ops.pad(padding, [[1, 1], [0, 0]], 0), ops.zero(x.dtype))
    geometry = strides.static("the strides"), filter_dilations.static("the dilations"), widths
    if _are_bytes(x, w, result):
        y = ops.integer_conv(x, w, ops.zero(x.dtype), ops.zero(w.dtype), *geometry, groups)
    else:
        y = ops.cast(ops.conv(*_widest(x, w, result), *geometry, groups), result)
    return ops.transpose(y, [y_order.index(axis) for axis in range(len(y_order))])


@tensorflow_op("XlaPad", limits="The interior padding must be constant.")
def pad(x: Value, fill: Value, before: Value, after: Value, interior: Value) -> Value:
    gaps = interior.static("the interior padding")
    x = spread(ops.ensure_rank(x, len(gaps)), gaps, fill)
    return ops.pad(x, ops.stack([before, after], 1), fill)


def _clamped_starts(x: Value, starts: Value, sizes: Value) -> Value:
    """XLA moves a slice that would reach outside `x` back in."""
    room = ops.shape_of(x) - sizes
    fits = (room >= 0) & (sizes >= 0)
    ops.check(fits, sizes, message="the tensor cannot hold a slice of shape")
    return ops.clip(ops.cast(starts, INT64), 0, room)


@tensorflow_op("XlaDynamicSlice")
def dynamic_slice(x: Value, starts: Value, sizes: Value) -> Value:
    sizes = ops.cast(sizes, INT64)
    starts, lengths = _clamped_starts(x, starts, sizes), sizes.entries()
    axes = range(x.ndim if lengths is None else len(lengths))
    y = x[tuple(slice(starts[axis], starts[axis] + sizes[axis]) for axis in axes)]
    return ops.ensure_shape(y, lengths)


@tensorflow_op("XlaDynamicUpdateSlice")
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    sizes = ops.shape_of(update)
    starts = _clamped_starts(x, starts, sizes)
    widths = ops.stack([starts, ops.shape_of(x) - sizes - starts], 1)
    is_new = ops.pad(ops.full_like(update, True, bool), widths, False)
    y = ops.select(is_new, ops.pad(update, widths, ops.zero(x.dtype)), x)
    return ops.ensure_shape(y, x.shape)


def start_vectors(indices: Value, vector_axis: int, batching_axes: Ints) -> Value:
    """The int64 starts of a gather or scatter, as [*batch, coordinates].

    Each of `batching_axes` adds a coordinate: the start's own position on that axis.
    """
    indices = ops.cast(indices, INT64)
    if vector_axis == indices.ndim:
        indices = indices[..., None]
    starts = ops.move_axis(indices, vector_axis, -1)
    column = [*ops.shape_of(starts)[:-1], 1]
    own = [_positions(column, axis - (axis > vector_axis)) for axis in batching_axes]
    return ops.concat(starts, *own, axis=-1)


def _positions(shape: Sequence[Any], axis: int) -> Value:
    """A tensor of `shape`, in which each element is its own position on `axis`."""
    line = ops.expand_dims(ops.arange(0, shape[axis], 1), range(1, len(shape) - axis))
    return ops.broadcast_to(line, [*shape])


def window_places(starts: Value, window: Sequence[Any]) -> Value:
    """The coordinates of each element of each window, as [*batch, *window, coordinates]."""
    if not window:
        raise GraphFerryError("index vectors of no elements are not supported")
    offsets = ops.stack([_positions(window, axis) for axis in range(len(window))], -1)
    return starts[(..., *[None] * len(window), slice(None))] + offsets


@tensorflow_op("XlaGather", ignores=["indices_are_sorted"])
def gather(x: Value, indices: Value, sizes: Value, *, dimension_numbers: str) -> Value:
    n = dimension_numbers_of("Gather", dimension_numbers)
    indexed = [*n.start_index_map, *n.operand_batching_dims]
    order = [*indexed, *other_axes(x.ndim, indexed)]
    sizes = ops.ensure_shape(ops.cast(sizes, INT64), (x.ndim,))
    room = ops.shape_of(x) - sizes
    ops.check(room >= 0, sizes, message="the tensor cannot hold a slice of shape")
    starts = start_vectors(indices, n.index_vector_dim, n.start_indices_batching_dims)
    starts = ops.clip(starts, 0, ops.gather(room, ops.constant(indexed, INT64)))
    x = x[tuple(slice(None if axis in indexed else sizes[axis]) for axis in range(x.ndim))]
    places = window_places(starts, [sizes[axis] for axis in indexed])
    y, batch_rank = ops.gather_nd(ops.transpose(x, order), places), starts.ndim - 1
    # Its axes are those of the batch and then, in `order`, those of the window.
    dropped = [*n.collapsed_slice_dims, *n.operand_batching_dims]
    kept = [axis for axis in order if axis not in dropped]
    y = ops.squeeze(y, [batch_rank + order.index(axis) for axis in dropped])
    if len(n.offset_dims) != len(kept):
        raise GraphFerryError(f"offset_dims must place {len(kept)} axes")
    placed = dict(zip(sorted(kept), n.offset_dims, strict=True))
    targets = [*other_axes(y.ndim, n.offset_dims), *(placed[axis] for axis in kept)]
    return ops.transpose(y, [targets.index(axis) for axis in range(y.ndim)])


@tensorflow_op("XlaBroadcastHelper", limits="The broadcast dimensions must be constant.")
def align_ranks(a: Value, b: Value, axes: Value) -> list[Value]:
    """The operand of lower rank gets further axes of size 1, so that its own lie at `axes`."""
    rank, places = max(a.ndim, b.ndim), axes.static("broadcast_dims")
    return [x if x.ndim == rank else ops.expand_dims(x, other_axes(rank, places)) for x in (a, b)]
