"""Convolution in any number of dimensions, and its two adjoints: each has the others as gradients.

Data is [batch, *spatial, channels] and a filter is [*window, channels / groups, outputs].
`groups=None` stands for as many groups as the shapes imply.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from string import ascii_uppercase
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import OPS, Shape, TensorType, Value, constant, current_builder, primitive
from graphferry.graph.dtypes import Array, Integers, is_integer
from graphferry.graph.traits import IMAGE_AXES
from graphferry.graph.types import compatible, format_shape, merge_shapes
from graphferry.ops.products import exact_float_dtype
from graphferry.ops.rules import floats, ints, require, sample
from graphferry.ops.windows import (
    Padding,
    Steps,
    Sweep,
    data_region,
    padded_array,
    plan_sweeps,
    window_view,
)

_SCRATCH_ELEMENTS = 2**21
"""About how many elements of windows are copied out for one matrix product."""


def _shapes(x: Shape, w: Shape, y: Shape, groups: int | None, **geometry: Any) -> list[Shape]:
    """All that is known of the shapes of data, filter and result, which are checked to agree."""
    rank = next((len(shape) for shape in (x, w, y) if shape is not None), None)
    if rank is None:
        return [None, None, None]
    if rank < 3:
        raise GraphFerryError(f"a convolution needs tensors of rank 3 or more, got {rank}")
    x, w, y = (merge_shapes(shape, (None,) * rank) or () for shape in (x, w, y))
    *window, depth, outputs = w
    channels = x[-1]
    if groups is None and channels and depth:
        groups = channels // depth
    if groups is not None:
        needed = None if depth is None else depth * groups
        if groups < 1 or (outputs or 0) % groups or not compatible((channels,), (needed,)):
            raise GraphFerryError(
                f"filter {format_shape(w)} does not fit data {format_shape(x)} "
                f"with groups={max(groups, 0)}"
            )
        channels = channels if needed is None else needed
    sweeps = plan_sweeps(x[1:-1], window, **geometry)
    y = merge_shapes(y, (x[0], *(sweep and sweep.stops for sweep in sweeps), outputs)) or ()
    return [(y[0], *x[1:-1], channels), (*w[:-1], y[-1]), y]


def _planned(
    x: Sequence[int], w: Sequence[int], y: Shape, groups: int | None, **geometry: Any
) -> list[Sweep]:
    _shapes(tuple(x), tuple(w), y, groups, **geometry)
    return plan_sweeps(x[1:-1], w[:-2], **geometry)


def _bilinear(
    compute: Callable[[Array, Array], Array], a: Array, b: Array, shape: Sequence[int], terms: int
) -> Array:
    """`compute(a, b)`, of `shape`. Integers go through floats, and so BLAS, where that is exact."""
    if not (a.size and b.size):
        return np.zeros(shape, a.dtype)
    if is_integer(a.dtype) and (exact := exact_float_dtype(a, b, terms)):
        return compute(a.astype(exact), b.astype(exact)).astype(np.int64).astype(a.dtype)
    return compute(a, b)


def _by_group(x: Array, groups: int) -> Array:
    """[..., channels] as [groups, rows, channels / groups]."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _blocks(windows: Array) -> Iterator[tuple[slice, ...]]:
    """Indices of blocks that fit the scratch space: whole samples, or else rows of one."""
    if samples := _SCRATCH_ELEMENTS // windows[0].size:
        for start in range(0, len(windows), samples):
            yield (slice(start, start + samples),)
        return
    rows = max(_SCRATCH_ELEMENTS // windows[0, 0].size, 1)
    for at in range(len(windows)):
        for start in range(0, windows.shape[1], rows):
            yield slice(at, at + 1), slice(start, start + rows)


def _depthwise(x: Array, w: Array, sweeps: Sequence[Sweep]) -> Array:
    rank, outputs = len(sweeps), w.shape[-1]
    if outputs != x.shape[-1]:
        x = np.repeat(x, outputs // x.shape[-1], -1)
    windows = window_view(np.ascontiguousarray(padded_array(x, sweeps)), sweeps)
    shape, taps = (*windows.shape[: rank + 1], outputs), w[..., 0, :]
    if sweeps[-1].stride == 1:
        # The last spatial axis and the channels form one run, which makes the inner loop long.
        windows = np.moveaxis(windows, rank, -2)
        windows = windows.reshape(*windows.shape[:-2], -1)
        taps = np.tile(taps, sweeps[-1].stops)
    summed = ascii_uppercase[:rank]
    return np.einsum(f"...{summed}c,{summed}c->...c", windows, taps).reshape(shape)


def _correlate(x: Array, w: Array, sweeps: Sequence[Sweep]) -> Array:
    depth, outputs = w.shape[-2:]
    groups = x.shape[-1] // depth
    if depth == 1 and groups > 1:
        return _depthwise(x, w, sweeps)
    shape = (len(x), *(sweep.stops for sweep in sweeps), outputs)
    padded, matrices = padded_array(x, sweeps), _by_group(w, groups)
    terms = matrices.shape[1]
    if groups == 1 and all(sweep.window == sweep.stride == 1 for sweep in sweeps):
        return (padded.reshape(-1, depth) @ matrices[0]).reshape(shape)
    windows, y = window_view(padded, sweeps), np.empty(shape, x.dtype)
    for block in _blocks(windows):
        part = windows[block]
        part = np.moveaxis(part.reshape(*part.shape[:-1], groups, depth), -2, 0)
        rows = np.ascontiguousarray(part).reshape(groups, -1, terms)
        np.matmul(rows, matrices, out=_by_group(y[block], groups))
    return y


def _spread(y: Array, w: Array, shape: Sequence[int], sweeps: Sequence[Sweep]) -> Array:
    groups = shape[-1] // w.shape[-2]
    x = np.zeros((shape[0], *(sweep.padded_size for sweep in sweeps), shape[-1]), y.dtype)
    windows, rows = window_view(x, sweeps), _by_group(y, groups)
    for tap in np.ndindex(w.shape[:-2]):
        target = windows[(..., *tap, slice(None))]
        if groups == shape[-1] == w.shape[-1]:
            target += y * w[tap][0]
        else:
            parts = rows @ _by_group(w[tap], groups).swapaxes(1, 2)
            target += parts.swapaxes(0, 1).reshape(target.shape)
    return x[data_region(sweeps)]


def _fit_filter(x: Array, y: Array, shape: Sequence[int], sweeps: Sequence[Sweep]) -> Array:
    groups = x.shape[-1] // shape[-2]
    windows, rows = window_view(padded_array(x, sweeps), sweeps), _by_group(y, groups)
    w = np.empty(shape, x.dtype)
    for tap in np.ndindex(*shape[:-2]):
        seen = _by_group(windows[(..., *tap, slice(None))], groups)
        w[tap] = (seen.swapaxes(1, 2) @ rows).swapaxes(0, 1).reshape(shape[-2:])
    return w


def _calls() -> list[tuple[Array, Array, Array, dict[str, Any]]]:
    """Data, filter, a tensor shaped like their convolution, and attributes."""
    forms: list[tuple[Any, Any, dict[str, Any]]] = [
        (floats(2, 5, 4, 2), floats(3, 2, 2, 3), {"strides": (2, 1), "padding": "same_upper"}),
        (floats(1, 7, 4), floats(2, 2, 6), {"dilations": 2, "padding": ((1, 2),), "groups": 2}),
        (floats(1, 3, 4, 2), floats(2, 2, 1, 4), {"padding": "same_lower", "groups": None}),
        (floats(2, 6, 3), floats(3, 1, 3), {"strides": 2, "groups": 3}),
        (floats(1, 2, 3, 2, 2), floats(1, 1, 1, 2, 3), {}),
        (ints(1, 4, 2), ints(2, 2, 3), {}),
        (floats(0, 4, 2), floats(2, 2, 3), {}),
    ]
    return [(x, w, conv(x, w, **attrs), attrs) for x, w, attrs in forms]


def _types(position: int, like: Value, *shapes: Shape, **attrs: Any) -> TensorType:
    require(like, "ifc")
    x, w, y = shapes
    return TensorType(like.dtype, _shapes(x, w, y, **attrs)[position])


def _with_packed_filter(op: str, x: Value, w: Value, *shape: Value, **attrs: Any) -> Value | None:
    """A folded transpose is only a view, which each run would have to copy."""
    if not (current_builder().folds_weights and w.is_constant) or w.known.flags.c_contiguous:
        return None
    packed: Value = OPS[op](x, constant(np.ascontiguousarray(w.known)), *shape, **attrs)
    return packed


def _conv_grad(g: Value, y: Value, x: Value, w: Value, **attrs: Any) -> Any:
    x_grad = conv_transpose(g, w, ops.shape_of(x), **attrs)
    return x_grad, conv_filter_grad(x, g, ops.shape_of(w), **attrs)


def _transpose_grad(g: Value, x: Value, y: Value, w: Value, shape: Value, **attrs: Any) -> Any:
    return conv(g, w, **attrs), conv_filter_grad(g, y, ops.shape_of(w), **attrs), None


@primitive(
    "conv",
    types=lambda x, w, **attrs: _types(2, x, x.shape, w.shape, None, **attrs),
    grad=_conv_grad,
    simplify=lambda *inputs, **attrs: _with_packed_filter("conv", *inputs, **attrs),
    samples=lambda: [sample(x, w, **attrs) for x, w, _, attrs in _calls()],
    same="all",
    widens=True,
    along=IMAGE_AXES,
)
def conv(
    x: Array,
    w: Array,
    /,
    strides: Steps = 1,
    dilations: Steps = 1,
    padding: Padding = "valid",
    groups: int | None = 1,
) -> Array:
    """Slide the filter `w`, unflipped, over `x`. With a group for each channel, it is depthwise."""
    geometry = {"strides": strides, "dilations": dilations, "padding": padding}
    sweeps = _planned(x.shape, w.shape, None, groups, **geometry)
    shape = (len(x), *(sweep.stops for sweep in sweeps), w.shape[-1])
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    return _bilinear(lambda a, b: _correlate(a, b, sweeps), x, w, shape, math.prod(w.shape[:-1]))


@primitive(
    "conv_transpose",
    types=lambda y, w, shape, **attrs: _types(0, y, shape.entries(), w.shape, y.shape, **attrs),
    grad=_transpose_grad,
    simplify=lambda *inputs, **attrs: _with_packed_filter("conv_transpose", *inputs, **attrs),
    samples=lambda: [sample(y, w, np.array(x.shape), **attrs) for x, w, y, attrs in _calls()],
    same=(0, 1),
    widens=True,
)
def conv_transpose(
    y: Array,
    w: Array,
    shape: Integers,
    /,
    strides: Steps = 1,
    dilations: Steps = 1,
    padding: Padding = "valid",
    groups: int | None = 1,
) -> Array:
    """The gradient of `sum(conv(x, w) * y)` for an `x` of `shape`: a transposed convolution."""
    sizes, geometry = shape.ravel().tolist(), {"strides": strides, "dilations": dilations}
    sweeps = _planned(sizes, w.shape, y.shape, groups, padding=padding, **geometry)
    terms = math.prod(w.shape[:-2]) * w.shape[-1]
    return _bilinear(lambda a, b: _spread(a, b, sizes, sweeps), y, w, sizes, terms)


@primitive(
    "conv_filter_grad",
    types=lambda x, y, shape, **attrs: _types(1, x, x.shape, shape.entries(), y.shape, **attrs),
    grad=lambda g, w, x, y, shape, **attrs: (
        conv_transpose(y, g, ops.shape_of(x), **attrs),
        conv(x, g, **attrs),
        None,
    ),
    samples=lambda: [sample(x, y, np.array(w.shape), **attrs) for x, w, y, attrs in _calls()],
    same=(0, 1),
    widens=True,
)
def conv_filter_grad(
    x: Array,
    y: Array,
    shape: Integers,
    /,
    strides: Steps = 1,
    dilations: Steps = 1,
    padding: Padding = "valid",
    groups: int | None = 1,
) -> Array:
    """The gradient of `sum(conv(x, w) * y)` for a filter `w` of `shape`."""
    sizes, geometry = shape.ravel().tolist(), {"strides": strides, "dilations": dilations}
    sweeps = _planned(x.shape, sizes, y.shape, groups, padding=padding, **geometry)
    terms = math.prod(y.shape[:-1])
    return _bilinear(lambda a, b: _fit_filter(a, b, sizes, sweeps), x, y, sizes, terms)
