"""Lists of tensors. A place that has not been written reads as zeros."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, SequenceType, Shape, TensorType, Value, primitive
from graphferry.graph.dtypes import INT64, Array, DType, Integers, zeros
from graphferry.graph.op import as_value
from graphferry.graph.traits import EXACT, Within
from graphferry.graph.types import compatible, format_shape, join_types, merge_shapes
from graphferry.ops import sequence_gradients as gradients
from graphferry.ops.rules import DISCRETE, floats, normalize_axis, sample

Items = list[Any]


def element_type(items: Value) -> TensorType:
    if not isinstance(items.type, SequenceType) or not isinstance(items.type.element, TensorType):
        raise GraphFerryError(f"expected a sequence of tensors, got {items.type}")
    return items.type.element


def _unchanged_type(items: Value, *others: Value) -> Any:
    element_type(items)
    return items.type


def _written_type(items: Value, index: Value, x: Value, **attrs: Any) -> Any:
    declared = element_type(items)
    if isinstance(items.type, SequenceType) and items.type.blank and declared.dtype == x.dtype:
        return SequenceType(x.type)
    return join_types(items.type, SequenceType(x.type))


def _position(index: Array, count: int) -> int:
    if not 0 <= (position := int(index.item())) < count:
        raise GraphFerryError(f"index {position} is out of range for a sequence of {count}")
    return position


def _pair() -> Items:
    return [floats(2, 3), floats(2, 3, seed=1)]


@primitive(
    "sequence_empty",
    types=lambda dtype, shape: SequenceType(TensorType(dtype, shape), blank=True),
    grad=NoGradient("it has no inputs"),
    samples=lambda: [sample(dtype="float32", shape=(None, 2))],
)
def sequence_empty(*, dtype: DType, shape: Shape = None) -> Items:
    """A sequence of length 0, meant for tensors of `shape`."""
    return []


@primitive(
    "sequence_length",
    types=lambda items: TensorType(INT64, ()),
    grad=DISCRETE,
    samples=lambda: [sample(_pair())],
)
def sequence_length(items: Items, /) -> Array:
    return np.array(len(items), INT64)


@primitive(
    "sequence_resize",
    types=_unchanged_type,
    grad=gradients.resize_grad,
    samples=lambda: [sample(_pair(), 1), sample(_pair(), 3)],
)
def sequence_resize(items: Items, length: Integers, /) -> Items:
    """Cut short, or extended by places that are not yet written."""
    if (count := int(length.item())) < 0:
        raise GraphFerryError(f"a sequence cannot have length {count}")
    return items[:count] + [None] * (count - len(items))


@primitive(
    "sequence_set",
    types=_written_type,
    grad=gradients.set_grad,
    samples=lambda: [sample(_pair(), 1, floats(2, 3, seed=2))],
    domain={1: Within(0, 1, ["whole"])},
)
def sequence_set(items: Items, index: Integers, x: Array, /) -> Items:
    written = items.copy()
    written[_position(index, len(items))] = x
    return written


@primitive(
    "sequence_insert",
    types=_written_type,
    grad=gradients.insert_grad,
    samples=lambda: [sample(_pair(), 2, floats(2, 3, seed=2))],
)
def sequence_insert(items: Items, index: Integers, x: Array, /) -> Items:
    position = _position(index, len(items) + 1)
    return [*items[:position], x, *items[position:]]


@primitive(
    "sequence_erase",
    types=_unchanged_type,
    grad=gradients.erase_grad,
    samples=lambda: [sample(_pair(), 0)],
)
def sequence_erase(items: Items, index: Integers, /) -> Items:
    position = _position(index, len(items))
    return items[:position] + items[position + 1 :]


@primitive(
    "sequence_unstack",
    types=lambda x: SequenceType(TensorType(x.dtype, x.shape and x.shape[1:])),
    grad=gradients.unstack_grad,
    samples=lambda: [sample(floats(2, 3)), sample(floats(2))],
)
def sequence_unstack(x: Array, /) -> Items:
    """The slices of `x` along its first axis."""
    if not x.ndim:
        raise GraphFerryError("a scalar has no slices")
    return [x[position, ...] for position in range(len(x))]


def _filler(items: Items, fallback: Array, dtype: DType, shape: Shape) -> Array:
    """Zeros like the other elements or, if there are none, of the shape that can be pieced together."""
    if (other := next((item for item in items if item is not None), None)) is not None:
        return zeros(other.shape, dtype)
    sizes = (
        [None if size < 0 else size for size in fallback.ravel().tolist()]
        if fallback.ndim
        else None
    )
    if shape is not None:
        spare = sizes if sizes is not None and len(sizes) == len(shape) else shape
        sizes = [other if size is None else size for size, other in zip(shape, spare, strict=True)]
    if sizes is None or None in sizes:
        raise GraphFerryError(f"nothing was written to a sequence of shape {format_shape(sizes)}")
    return zeros(sizes, dtype)


def _filled(items: Items, *how: Any) -> Items:
    if all(item is not None for item in items):
        return items
    filler = _filler(items, *how)
    return [filler if item is None else item for item in items]


def _informed(name: str) -> Callable[..., Value | None]:
    """Put what the sequence's type says into the attributes, where the kernel can see it."""

    def simplify(
        items: Value, *others: Value, dtype: DType | None, shape: Shape, **attrs: Any
    ) -> Any:
        element = element_type(items)
        best = (
            merge_shapes(element.shape, shape)
            if compatible(element.shape, shape)
            else element.shape
        )
        if isinstance(dtype, np.dtype) and dtype == element.dtype and best == shape:
            return None
        return getattr(ops, name)(items, *others, dtype=element.dtype, shape=best, **attrs)

    return simplify


@primitive(
    "sequence_get",
    types=lambda items, index, fallback, dtype, shape: TensorType(dtype, shape),
    grad=gradients.get_grad,
    simplify=_informed("sequence_get"),
    samples=lambda: [sample(_pair(), 1, -1), sample([floats(2), None], 1, -1)],
    accuracy=EXACT,
    domain={1: Within(0, 1, ["whole"])},
)
def sequence_get(
    items: Items, index: Integers, fallback: Integers, /, dtype: Any = None, shape: Shape = None
) -> Array:
    """`fallback` is the shape of an element if none was written, with -1 for what is not known."""
    item = items[_position(index, len(items))]
    return _filler(items, fallback, dtype, shape) if item is None else item


@primitive(
    "sequence_stack",
    types=lambda items, fallback, dtype, shape: TensorType(
        dtype, None if shape is None else (None, *shape)
    ),
    grad=gradients.stack_grad,
    simplify=_informed("sequence_stack"),
    samples=lambda: [sample(_pair(), -1), sample([floats(2), None], [2])],
    accuracy=EXACT,
)
def sequence_stack(
    items: Items, fallback: Integers, /, dtype: Any = None, shape: Shape = None
) -> Array:
    """The elements along a new first axis. `fallback` is as for `sequence_get`."""
    if not items:
        return _filler(items, fallback, dtype, shape)[None][:0]
    return np.stack(_filled(items, fallback, dtype, shape))


def _concat_types(
    items: Value, fallback: Value, axis: int, dtype: DType, shape: Shape
) -> TensorType:
    if shape is None:
        return TensorType(dtype)
    axis = normalize_axis(axis, len(shape))
    return TensorType(dtype, (*shape[:axis], None, *shape[axis + 1 :]))


@primitive(
    "sequence_concat",
    types=_concat_types,
    grad=gradients.concat_grad,
    simplify=_informed("sequence_concat"),
    samples=lambda: [sample([floats(2, 1), floats(2, 3)], -1, axis=-1)],
    accuracy=EXACT,
)
def sequence_concat(
    items: Items, fallback: Integers, /, axis: int = 0, dtype: Any = None, shape: Shape = None
) -> Array:
    """The elements joined along `axis`. `fallback` is as for `sequence_get`."""
    if not items:
        sizes = None if shape is None else list(shape)
        if sizes:
            sizes[axis] = 0
        return _filler(items, fallback, dtype, sizes and tuple(sizes)).take([], axis)  # type: ignore[arg-type]
    return np.concatenate(_filled(items, fallback, dtype, shape), axis)


def sequence_append(items: Value, x: Value) -> Value:
    return sequence_insert(items, sequence_length(items), x)


def repeat(
    count: Value, body: Callable[..., Sequence[Any]], initial: Sequence[Any]
) -> tuple[Value, ...]:
    """Replace `state` by `body(i, *state)` for each int64 `i` below `count`."""
    count = ops.cast(as_value(count), INT64)
    return ops.while_loop(
        lambda i, *state: i < count, lambda i, *state: [i + 1, *body(i, *state)], [0, *initial]
    )[1:]


def tabulate(count: Value, element: Callable[[Value], Value], dtype: DType) -> Value:
    """The sequence of `element(i)` for each `i` below `count`."""
    blank = sequence_resize(sequence_empty(dtype=dtype), count)
    return repeat(count, lambda i, items: [sequence_set(items, i, element(i))], [blank])[0]


def collect(count: Value, element: Callable[[Value], Value], dtype: DType) -> Value:
    """Like `tabulate`, by appending: a sequence with no unwritten places is simpler to export."""
    empty = sequence_empty(dtype=dtype)
    return repeat(count, lambda i, items: [sequence_append(items, element(i))], [empty])[0]


def map_tensors(function: Callable[..., Value], *values: Value) -> Value:
    """`function` of tensors, or of the elements of sequences of one length. It keeps the dtype."""
    if isinstance(values[0].type, TensorType):
        return function(*values)
    return collect(
        sequence_length(values[0]),
        lambda i: function(*(sequence_get(items, i, -1) for items in values)),
        element_type(values[0]).dtype,
    )


def sequence_split(x: Value, lengths: Value, axis: int = 0) -> Value:
    """Consecutive pieces of `x`, of `lengths` along `axis`."""
    lengths = ops.cast(lengths, INT64)
    fits = ops.equal(ops.reduce_sum(lengths), ops.size_of(x, axis)) & ops.reduce_all(lengths >= 0)
    ops.check(fits, message="the lengths must add up to the length of the axis")
    stops = ops.cumsum(lengths)
    return tabulate(
        ops.size_of(lengths),
        lambda i: ops.slice_axis(x, axis, stops[i] - lengths[i], stops[i]),
        x.dtype,
    )
