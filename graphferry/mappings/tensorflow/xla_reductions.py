"""XLA's reductions, scatters and sorts, which take a function of scalars to combine or compare by."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry.formats.tensorflow.tensors import Function
from graphferry.graph import Value
from graphferry.mappings import tensorflow_op
from graphferry.mappings.stablehlo.axes import Ints, entries_of
from graphferry.mappings.stablehlo.functions import ELEMENTWISE_ONLY, ScalarFunction
from graphferry.mappings.stablehlo.indexing import ScatterAxes, general_scatter
from graphferry.mappings.stablehlo.reductions import general_reduce
from graphferry.mappings.stablehlo.sorting import SORT_LIMITS, general_sort, sorted_by
from graphferry.mappings.stablehlo.windows import (
    general_reduce_window,
    general_select_and_scatter,
    windows_of,
)
from graphferry.mappings.tensorflow.state import Site
from graphferry.mappings.tensorflow.xla import dimension_numbers_of, region


def _combiner(site: Site, function: Function, xs: Sequence[Value]) -> ScalarFunction:
    return ScalarFunction(region(site, function), [x.dtype for x in xs] * 2)


@tensorflow_op("XlaVariadicReduce", "XlaVariadicReduceV2", limits=ELEMENTWISE_ONLY)
def variadic_reduce(
    xs: list[Value],
    initial: list[Value],
    *,
    dimensions_to_reduce: Ints,
    reducer: Function,
    site: Site,
) -> list[Value]:
    return general_reduce(xs, initial, dimensions_to_reduce, _combiner(site, reducer, xs))


@tensorflow_op("XlaReduce", limits=ELEMENTWISE_ONLY)
def reduce(
    x: Value, initial: Value, *, dimensions_to_reduce: Ints, reducer: Function, site: Site
) -> list[Value]:
    return general_reduce([x], [initial], dimensions_to_reduce, _combiner(site, reducer, [x]))


@tensorflow_op("XlaReduceWindow", limits=ELEMENTWISE_ONLY)
def reduce_window(
    x: Value, initial: Value, *geometry: Value, computation: Function, site: Site
) -> list[Value]:
    lengths, strides, input_dilations, dilations = map(entries_of, geometry[:4])
    windows = windows_of(lengths, strides, input_dilations, dilations, geometry[4])
    return general_reduce_window([x], [initial], windows, _combiner(site, computation, [x]))


@tensorflow_op("XlaSelectAndScatter", limits=ELEMENTWISE_ONLY)
def select_and_scatter(
    x: Value,
    lengths: Value,
    strides: Value,
    padding: Value,
    source: Value,
    initial: Value,
    *,
    select: Function,
    scatter: Function,
    site: Site,
) -> Value:
    windows = windows_of(entries_of(lengths), entries_of(strides), (), (), padding)
    return general_select_and_scatter(
        x, source, initial, windows, region(site, select), region(site, scatter)
    )


@tensorflow_op("XlaScatter", ignores=["indices_are_sorted"], limits=ELEMENTWISE_ONLY)
def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    update_computation: Function,
    dimension_numbers: str,
    site: Site,
) -> list[Value]:
    axes = dimension_numbers_of("Scatter", dimension_numbers, ScatterAxes)
    return general_scatter([x], indices, [updates], axes, _combiner(site, update_computation, [x]))


@tensorflow_op("XlaSort", "XlaKeyValueSort", limits="NaN sorts last, whatever its sign.")
def sort(*xs: Value) -> list[Value]:
    return sorted_by(xs[0], xs, -1)


@tensorflow_op("XlaVariadicSort", ignores=["is_stable"], limits=SORT_LIMITS)
def variadic_sort(xs: list[Value], axis: Value, *, comparator: Function, site: Site) -> list[Value]:
    return general_sort(xs, axis.static("the axis"), region(site, comparator))
