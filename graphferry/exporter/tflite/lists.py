"""TFLite has no lists or optional values, so each is carried as a few tensors.

Such a value is rebuilt as a `_JOINED` node of those tensors, which its readers look through. The
lists that a counted loop fills or reads are gone before this, since it has become a scan.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.exporter.shared_forms import blank_shape
from graphferry.graph import (
    Graph,
    Node,
    Op,
    OptionalType,
    SequenceType,
    Shape,
    TensorType,
    Type,
    Value,
    inline,
    rewrite,
    subgraph,
)
from graphferry.graph.dtypes import INT64, DType, zeros
from graphferry.passes.pruning import prune_control_flow

_MOST_AXES = 8


def _not_runnable(*parts: Any, type: Type) -> Any:
    raise GraphFerryError("a list's tensors are only joined while it is exported")


_JOINED: Op = Op(
    name="list", kernel=_not_runnable, types=lambda *parts, type: type, is_registered=False
)


class Items(NamedTuple):
    rows: Value
    """A row for each element: its values, and then zeros up to the size of the largest."""
    shapes: Value
    """A row for each element: its rank, its sizes and then ones. An unwritten one has rank -1."""


def lists_as_tensors(graph: Graph) -> Graph:
    if not any(map(_needs_lists, graph.walk())):
        return graph
    return prune_control_flow(rewrite(graph, _rule, folds_weights=True))


def _needs_lists(node: Node) -> bool:
    """A scan does if it stacks rows of unknown rank."""
    if not all(isinstance(y.type, TensorType) for y in node.outputs):
        return True
    return node.op is ops.scan_op and any(
        y.rank is None for y in node.outputs[node.attrs["carried"] :]
    )


def _rule(node: Node, inputs: list[Value]) -> Value | Sequence[Value] | None:
    types = [y.type for y in node.outputs]
    if node.op in _FORMS:
        args = [Items(*_parts([x])) if isinstance(x.type, SequenceType) else x for x in inputs]
        result = _FORMS[node.op](*args, **node.attrs)
        return _joined(types, [result] if isinstance(result, Value) else result)
    if not _needs_lists(node):
        return None
    if node.op is ops.if_op:
        branches = (
            partial(_run, each.graph, each.captures(inputs), types) for each in node.regions
        )
        return _joined(types, ops.cond(inputs[0], *branches))
    if node.op is ops.while_op:
        test, body = node.regions

        def holds(*state: Value) -> Value:
            return inline(test.graph, [*_joined(types, state), *test.captures(inputs)], _rule)[0]

        def step(*state: Value) -> list[Value]:
            return _run(body.graph, [*_joined(types, state), *body.captures(inputs)], types)

        return _joined(types, ops.while_loop(holds, step, _parts(body.initial(inputs), types)))
    if node.op is ops.scan_op:
        return inline(*subgraph(lambda: node.op.expand(inputs, node.attrs)), _rule)
    return None


def _run(graph: Graph, inputs: Sequence[Value], types: Sequence[Type]) -> list[Value]:
    return _parts(inline(graph, inputs, _rule), types)


def _parts(values: Sequence[Value], slots: Sequence[Type] = ()) -> list[Value]:
    """The tensors of `values`, each as a value of the type that `slots` has for it."""
    parts = []
    for x, slot in zip(values, slots or [x.type for x in values], strict=True):
        if isinstance(slot, OptionalType) and not isinstance(x.type, OptionalType):
            parts.append(ops.constant(True))
        parts += joined.inputs if (joined := x.made_by(_JOINED)) else [x]
    return parts


def _joined(types: Sequence[Type], parts: Sequence[Value]) -> list[Value]:
    def taken(type: Type, rest: Iterator[Value]) -> list[Value]:
        if isinstance(type, OptionalType):
            return [next(rest), *taken(type.element, rest)]
        return [
            next(rest) for _ in range(len(Items._fields) if isinstance(type, SequenceType) else 1)
        ]

    rest = iter(parts)
    return [
        next(rest) if isinstance(type, TensorType) else _JOINED(*taken(type, rest), type=type)
        for type in types
    ]


def _empty(dtype: DType, shape: Shape) -> Items:
    width = math.prod(size or 0 for size in shape) if shape is not None else 0
    return Items(*map(ops.constant, (zeros((0, width), dtype), zeros((0, 1 + _MOST_AXES), INT64))))


def _length(items: Items) -> Value:
    return ops.size_of(items.rows, 0)


def _resize(items: Items, length: Value) -> Items:
    widths = ops.integers([[0, ops.scalar(ops.cast(length, INT64)) - _length(items)], [0, 0]])
    return Items(
        ops.pad(items.rows, widths, ops.zero(items.rows.dtype)), ops.pad(items.shapes, widths, -1)
    )


def _described(x: Value, first_axis: int) -> Value:
    """The row of `shapes` for an element with the axes of `x` from `first_axis` on."""
    sizes = ops.shape_of(x)[first_axis:]
    row = ops.concat(ops.shape_of(sizes), sizes, ops.constant([1] * _MOST_AXES, INT64))
    return ops.ensure_shape(row[None, : 1 + _MOST_AXES], (1, 1 + _MOST_AXES))


def _beside(items: Items, x: Value) -> Iterator[tuple[Value, Value]]:
    """Each tensor of `items` and the row for `x` in it, at the same width."""
    width = ops.maximum(ops.size_of(items.rows, 1), ops.size_of(x))
    yield _with_width(items.rows, width), _with_width(ops.flatten(x)[None], width)
    yield items.shapes, _described(x, 0)


def _with_width(rows: Value, width: Value) -> Value:
    widths = ops.integers([[0, 0], [0, width - ops.size_of(rows, 1)]])
    return ops.pad(rows, widths, ops.zero(rows.dtype))


def _set(items: Items, index: Value, x: Value) -> Items:
    place = ops.reshape(index, [1, 1])
    return Items(*(ops.scatter_nd(old, place, row, wrap=False) for old, row in _beside(items, x)))


def _insert(items: Items, index: Value, x: Value) -> Items:
    at = ops.scalar(index)
    return Items(*(ops.concat(old[:at], row, old[at:]) for old, row in _beside(items, x)))


def _erase(items: Items, index: Value) -> Items:
    at = ops.scalar(index)
    return Items(*(ops.concat(old[:at], old[at + 1 :]) for old in items))


def _unstack(x: Value) -> Items:
    count = ops.size_of(x, 0)
    rows = ops.reshape(x, [count, ops.reduce_prod(ops.shape_of(x)[1:])])
    return Items(rows, ops.tile(_described(x, 1), [count, 1]))


def _element_shape(items: Items, index: Value | None, fallback: Value, shape: Shape) -> Value:
    """That of the element at `index` if it was written, and otherwise of the first that was."""
    if shape is not None and None not in shape:
        return ops.constant(shape, INT64)
    blank = blank_shape(fallback, shape)
    spare = ops.concat(ops.shape_of(blank), blank, ops.constant([1] * _MOST_AXES, INT64))
    shapes = ops.concat(items.shapes, spare[None, : 1 + _MOST_AXES])
    is_written = shapes[:, 0] >= 0
    place = ops.argmax(ops.cast(is_written, "int32"), 0)
    if index is not None:
        place = ops.select(ops.gather(is_written, index, wrap=False), ops.cast(index, INT64), place)
    row = ops.gather(shapes, place, wrap=False)
    return (
        row[1 : 1 + row[0]]
        if shape is None
        else ops.ensure_shape(row[1 : 1 + len(shape)], (len(shape),))
    )


def _get(items: Items, index: Value, fallback: Value, dtype: DType, shape: Shape) -> Value:
    index = ops.scalar(index)
    sizes = _element_shape(items, index, fallback, shape)
    row = _with_width(ops.gather(items.rows, index[None], wrap=False), ops.reduce_prod(sizes))
    return ops.ensure_shape(ops.reshape(row, sizes), shape)


def _stack(items: Items, fallback: Value, dtype: DType, shape: Shape) -> Value:
    sizes = _element_shape(items, None, fallback, shape)
    rows = _with_width(items.rows, ops.reduce_prod(sizes))
    stacked = ops.reshape(rows, ops.concat(_length(items)[None], sizes))
    return ops.ensure_shape(stacked, None if shape is None else (None, *shape))


def _concat(items: Items, fallback: Value, axis: int, dtype: DType, shape: Shape) -> Value:
    def step(index: Value, joined: Value) -> list[Value]:
        return [ops.concat(joined, _get(items, index, fallback, dtype, shape), axis=axis)]

    first = ops.broadcast_to(ops.zero(dtype), _element_shape(items, None, fallback, shape))
    nothing = ops.slice_axis(ops.ensure_shape(first, shape), axis, 0, 0)
    return ops.repeat(_length(items), step, [nothing])[0]


def _absent(dtype: DType, shape: Shape, sequence: bool) -> list[Value]:
    stand_in = ops.constant(zeros([size or 0 for size in shape or ()], dtype))
    return [ops.constant(False), *(_empty(dtype, shape) if sequence else [stand_in])]


_FORMS: dict[Op, Callable[..., Any]] = {
    ops.sequence_empty: _empty,
    ops.sequence_length: _length,
    ops.sequence_resize: _resize,
    ops.sequence_set: _set,
    ops.sequence_insert: _insert,
    ops.sequence_erase: _erase,
    ops.sequence_unstack: _unstack,
    ops.sequence_get: _get,
    ops.sequence_stack: _stack,
    ops.sequence_concat: _concat,
    ops.optional_empty: _absent,
    ops.optional_of: lambda x: [ops.constant(True), *(x if isinstance(x, Items) else [x])],
    ops.optional_has_value: lambda x: _parts([x])[0],
    ops.optional_value: lambda x: _parts([x])[1:],
}
