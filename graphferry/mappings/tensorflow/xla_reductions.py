"""XLA's reductions, scatter and sorts, which take a function of scalars to combine or compare by."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.tensors import Function
from graphferry.graph import Op, TensorType, Value, inline, subgraph
from graphferry.graph.dtypes import INT64
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.state import Site
from graphferry.mappings.tensorflow.xla import (
    dimension_numbers_of,
    other_axes,
    spread,
    start_vectors,
    window_places,
)
from graphferry.ops.rules import normalize_axis
from graphferry.ops.windows import gather_windows

Ints = Sequence[int]
_REDUCTIONS: dict[Op | None, Op] = {
    ops.add: ops.reduce_sum,
    ops.multiply: ops.reduce_prod,
    ops.maximum: ops.reduce_max,
    ops.minimum: ops.reduce_min,
    ops.boolean_and: ops.reduce_all,
    ops.boolean_or: ops.reduce_any,
}
_SCATTERS: dict[Op | None, str] = {
    ops.add: "add",
    ops.multiply: "mul",
    ops.maximum: "max",
    ops.minimum: "min",
}
_ELEMENTWISE = "Its function may hold elementwise ops only."


class _ScalarFunction:
    """A function of the graph's library, traced on scalars of the dtypes of `operands`."""

    def __init__(self, site: Site, function: Function, operands: Sequence[Value]) -> None:
        types = [TensorType(x.dtype, ()) for x in operands]
        self.name = function.name
        self.graph, self._captures = subgraph(lambda *args: site.call(function, args), types)

    @property
    def binary_op(self) -> Op | None:
        """The op that it applies to its first two arguments, if it does nothing else."""
        result, *others = self.graph.outputs
        if others or result.node is None:
            return None
        first, second = self.graph.inputs[:2]
        orders = [[first, second], *[[second, first]] * result.node.op.commutative]
        return result.node.op if list(result.node.inputs) in orders else None

    def __call__(self, *args: Value) -> list[Value]:
        """Its results for each element of `args`, which broadcast."""
        for node in self.graph.nodes:
            if not node.op.elementwise:
                raise GraphFerryError(
                    f"{self.name!r} holds {node.op.name}, which is not elementwise"
                )
        return inline(self.graph, [*args, *self._captures])


def _reduced(
    xs: Sequence[Value], initial: Sequence[Value], axes: Ints, combine: _ScalarFunction
) -> list[Value]:
    if (op := combine.binary_op) in _REDUCTIONS:
        assert op is not None
        return [op(initial[0], _REDUCTIONS[op](xs[0], axes))]
    kept = other_axes(xs[0].ndim, axes)
    shape, count = [ops.size_of(xs[0], axis) for axis in kept], ops.constant(1, INT64)
    for axis in axes:
        count *= ops.size_of(xs[0], axis)
    widths = [[1, 0], *[[0, 0]] * len(kept)]
    columns = [
        ops.pad(
            ops.reshape(ops.transpose(x, [*sorted(axes), *kept]), [count, *shape]), widths, first
        )
        for x, first in zip(xs, initial, strict=True)
    ]

    def halve(*rows: Value) -> list[Value]:
        """Combine neighbours, which XLA allows since the function must be associative."""
        end = ops.size_of(rows[0], 0) // 2 * 2
        lefts, rights = [x[0:end:2] for x in rows], [x[1:end:2] for x in rows]
        pairs = [ops.broadcast_to(y, ops.shape_of(lefts[0])) for y in combine(*lefts, *rights)]
        return [ops.concat(y, x[end:]) for y, x in zip(pairs, rows, strict=True)]

    totals = ops.while_loop(lambda *rows: ops.size_of(rows[0], 0) > 1, halve, columns)
    return [ops.reshape(total, ops.shape_of(columns[0])[1:]) for total in totals]


@tensorflow_op("XlaVariadicReduce", "XlaVariadicReduceV2", limits=_ELEMENTWISE)
def variadic_reduce(
    xs: list[Value],
    initial: list[Value],
    *,
    dimensions_to_reduce: Ints,
    reducer: Function,
    site: Site,
) -> list[Value]:
    return _reduced(xs, initial, dimensions_to_reduce, _ScalarFunction(site, reducer, xs * 2))


@tensorflow_op("XlaReduce", limits=_ELEMENTWISE)
def reduce(
    x: Value, initial: Value, *, dimensions_to_reduce: Ints, reducer: Function, site: Site
) -> list[Value]:
    return _reduced([x], [initial], dimensions_to_reduce, _ScalarFunction(site, reducer, [x, x]))


@tensorflow_op("XlaReduceWindow", limits=f"{_ELEMENTWISE} The window must be constant.")
def reduce_window(
    x: Value, initial: Value, *geometry: Value, computation: Function, site: Site
) -> list[Value]:
    *settings, padding = geometry
    window, strides, input_dilations, dilations = (each.static("the window") for each in settings)
    rank = len(window)
    x = spread(ops.ensure_rank(x, rank), [step - 1 for step in input_dilations], initial)
    x = ops.pad(x, padding, initial)[None, ..., None]
    windows = gather_windows(x, window, initial, strides=strides, dilations=dilations)
    windows, axes = ops.squeeze(windows, (0, -1)), range(rank, 2 * rank)
    return _reduced([windows], [initial], axes, _ScalarFunction(site, computation, [x, x]))


@tensorflow_op(
    "XlaScatter",
    ignores=["indices_are_sorted"],
    limits="Its function must replace, add, multiply, or take the maximum or minimum.",
)
def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    update_computation: Function,
    dimension_numbers: str,
    site: Site,
) -> Value:
    combine = _ScalarFunction(site, update_computation, [x, x])
    replaces = combine.graph.outputs[0] is combine.graph.inputs[1]
    if not replaces and combine.binary_op not in _SCATTERS:
        raise GraphFerryError(
            f"{combine.name!r} is no replacement, sum, product, maximum or minimum"
        )
    n = dimension_numbers_of("Scatter", dimension_numbers)
    starts = start_vectors(indices, n.index_vector_dim, n.scatter_indices_batching_dims)
    batch_rank, indexed = starts.ndim - 1, [*n.scatter_dims_to_operand_dims, *n.input_batching_dims]
    # The updates become [*batch, *window], with an axis of the window for each axis of `x`.
    order = [*other_axes(updates.ndim, n.update_window_dims), *n.update_window_dims]
    inserted = [batch_rank + axis for axis in (*n.inserted_window_dims, *n.input_batching_dims)]
    updates = ops.expand_dims(ops.transpose(updates, order), inserted)
    window = ops.shape_of(updates)[batch_rank:]
    # An axis without an index starts at zero, which is the coordinate that is appended here.
    columns = [indexed.index(axis) if axis in indexed else len(indexed) for axis in range(x.ndim)]
    starts = ops.gather(ops.pad(starts, [*[[0, 0]] * batch_rank, [0, 1]], 0), columns, -1)[None]
    # A window that reaches outside `x` is skipped as a whole.
    inside = ops.nonzero(ops.reduce_all((starts >= 0) & (starts <= ops.shape_of(x) - window), -1))
    places = window_places(ops.gather_nd(starts, inside), [*window])
    reduction = "update" if replaces else _SCATTERS[combine.binary_op]
    return ops.scatter_nd(x, places, ops.gather_nd(updates[None], inside), reduction)


def _sorted_by(keys: Value, xs: Sequence[Value], axis: int, descending: bool) -> list[Value]:
    order = ops.top_k(keys, ops.size_of(keys, axis), axis, descending)[1]
    return [ops.gather_elements(x, order, axis) for x in xs]


@tensorflow_op("XlaSort", "XlaKeyValueSort", limits="NaN sorts last, whatever its sign.")
def sort(*xs: Value) -> list[Value]:
    return _sorted_by(xs[0], xs, -1, descending=False)


@tensorflow_op(
    "XlaVariadicSort",
    ignores=["is_stable"],
    limits=f"{_ELEMENTWISE} Unless it is one comparison, memory grows with the length squared.",
)
def variadic_sort(xs: list[Value], axis: Value, *, comparator: Function, site: Site) -> list[Value]:
    precedes = _ScalarFunction(site, comparator, [x for x in xs for _ in range(2)])
    along = normalize_axis(axis.static("the axis"), xs[0].ndim)
    if precedes.binary_op in (ops.less, ops.greater):
        return _sorted_by(xs[0], xs, along, descending=precedes.binary_op is ops.greater)
    # Sort by the number of elements that must come before each.
    pairs = [ops.expand_dims(x, along + side) for x in xs for side in (1, 0)]
    return _sorted_by(ops.count_nonzero(precedes(*pairs)[0], along), xs, along, descending=False)
