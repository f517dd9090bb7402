"""Scheduling the ops that only rearrange a tensor, as views or as copies, and layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Node
from graphferry.ops.rules import listed
from graphferry.ops.windows import Sweep, plan_sweeps
from graphferry.runtime import fused
from graphferry.runtime.schedule.scheduler import Scheduler, schedules
from graphferry.runtime.schedule.sizes import Extent
from graphferry.runtime.schedule.steps import View, broadcast_shape, product

_MOST_COPIED_PARTS = 16
"""More parts than this are joined by one call of the kernel."""


def _entries(view: View) -> list[Any] | None:
    return None if view.known is None else view.known.ravel().tolist()


def _in_memory(x: View) -> View:
    """`x`, laid out so that other views of it can be made."""
    is_strided = x.known is not None and not x.known.flags.c_contiguous
    return View.of(np.ascontiguousarray(x.known)) if is_strided else x


def _axes(axes: Any, rank: int) -> list[int] | None:
    given = listed(axes)
    found = [axis % rank for axis in given if -rank <= axis < rank]
    return found if len(set(found)) == len(given) else None


@schedules(ops.stop_gradient)
def unchanged(scheduler: Scheduler, node: Node, x: View) -> View:
    return x


@schedules(ops.ensure_shape)
def checked(scheduler: Scheduler, node: Node, x: View) -> View | None:
    if (shape := node.attrs["shape"]) is None:
        return x
    pairs = zip(shape, x.shape, strict=False)
    return x if len(shape) == x.ndim and all(a is None or a == b for a, b in pairs) else None


@schedules(ops.transpose)
def transpose(scheduler: Scheduler, node: Node, x: View) -> View | None:
    axes = _axes(node.attrs["perm"], x.ndim)
    return None if axes is None or len(axes) != x.ndim else _in_memory(x).transposed(axes)


@schedules(ops.expand_dims)
def expand_dims(scheduler: Scheduler, node: Node, x: View) -> View | None:
    rank = x.ndim + np.size(node.attrs["axes"])
    if (axes := _axes(node.attrs["axes"], rank)) is None:
        return None
    sizes = iter(x.shape)
    return _in_memory(x).reshaped([1 if axis in axes else next(sizes) for axis in range(rank)])


@schedules(ops.squeeze)
def squeeze(scheduler: Scheduler, node: Node, x: View) -> View | None:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = ones if node.attrs["axes"] is None else _axes(node.attrs["axes"], x.ndim)
    if axes is None or not set(axes) <= set(ones):
        return None
    return _in_memory(x).transposed([axis for axis in range(x.ndim) if axis not in axes])


@schedules(ops.reshape)
def reshape(scheduler: Scheduler, node: Node, x: View, shape: View) -> View | None:
    if (sizes := _entries(shape)) is None or any(size != -1 and size < 1 for size in sizes):
        return None
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.size // -product(sizes)
    if -1 in sizes or product(sizes) != x.size:
        return None
    return (x := _in_memory(x)).reshaped(sizes) or scheduler.contiguous(x).reshaped(sizes)


@schedules(ops.broadcast_to)
def broadcast_to(scheduler: Scheduler, node: Node, x: View, shape: View) -> View | None:
    if (sizes := _entries(shape)) is None or any(size < 1 for size in sizes):
        return None
    result = broadcast_shape(x.shape, tuple(sizes))
    return None if result is None else _in_memory(x).broadcast(result)


@schedules(ops.strided_slice)
def strided_slice(scheduler: Scheduler, node: Node, x: View, *bounds: View) -> View | None:
    axes = _axes(node.attrs["axes"], x.ndim)
    vectors: list[Any] = [_entries(vector) for vector in bounds]
    if axes is None or any(vector is None or len(vector) != len(axes) for vector in vectors):
        return None
    x = _in_memory(x)
    for axis, start, stop, step in zip(axes, *vectors, strict=True):
        if step == 0:
            return None
        start, stop = (_clamped(end, x.shape[axis], step < 0) for end in (start, stop))
        if (count := -((start - stop) // step)) < 1:
            return None
        x = x.sliced(axis, start, count, 1 if count == 1 else step)
    return x


def _clamped(index: Extent, size: Extent, is_backwards: bool) -> Extent:
    """The end of a slice, as Python finds it."""
    return min(max(index + size if index < 0 else index, -is_backwards), size - is_backwards)


@schedules(ops.gather)
def gather_one(scheduler: Scheduler, node: Node, x: View, indices: View) -> View | None:
    axes = _axes(node.attrs["axis"], x.ndim)
    if indices.ndim or indices.known is None or node.attrs["batch_dims"] or axes is None:
        return None
    (axis,), index = axes, indices.known.item()
    index = index + x.shape[axis] if node.attrs["wrap"] and index < 0 else index
    if not 0 <= index < x.shape[axis]:
        return None
    others = [other for other in range(x.ndim) if other != axis]
    return _in_memory(x).sliced(axis, index, 1).transposed(others)


@schedules(ops.concat)
def concat(scheduler: Scheduler, node: Node, *parts: View) -> View | None:
    if len(parts) > _MOST_COPIED_PARTS or not (axes := _axes(node.attrs["axis"], parts[0].ndim)):
        return None
    (axis,), first = axes, parts[0].shape
    before, after = first[:axis], first[axis + 1 :]
    for x in parts:
        if x.ndim != len(first) or x.shape[:axis] != before or x.shape[axis + 1 :] != after:
            return None
    y = View.new(parts[0].dtype, (*before, sum(x.shape[axis] for x in parts), *after))
    start: Extent = 0
    for x in parts:
        scheduler.move(x, y.sliced(axis, start, x.shape[axis]))
        start += x.shape[axis]
    return y


def padding_of(x: View, widths: Sequence[Sequence[Extent]]) -> tuple[View, View, list[View]]:
    """A new, larger tensor; the part of it that is for `x`; and its borders."""
    sizes = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    inside = whole = View.new(x.dtype, sizes)
    borders = []
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        ends = ((0, before), (before + size, after))
        borders += [inside.sliced(axis, start, count) for start, count in ends if count]
        inside = inside.sliced(axis, before, size)
    return whole, inside, borders


@schedules(ops.pad)
def pad(scheduler: Scheduler, node: Node, x: View, widths: View, fill: View) -> View | None:
    flat = _entries(widths)
    if node.attrs["mode"] != "constant" or flat is None or len(flat) != 2 * x.ndim:
        return None
    if min(flat) < 0 or fill.size != 1:
        return None
    whole, inside, borders = padding_of(x, list(zip(flat[::2], flat[1::2], strict=True)))
    for border in borders:
        scheduler.add("copy", [_in_memory(fill).transposed([])], [border])
    scheduler.move(x, inside)
    return whole


def window_padding(sweeps: Sequence[Sweep]) -> list[tuple[Extent, Extent]]:
    return [(0, 0), *((sweep.before, sweep.overhang) for sweep in sweeps), (0, 0)]


def without_padding(sweeps: Sequence[Sweep]) -> tuple[Sweep, ...]:
    """The same windows, over a tensor that has been given their padding."""
    return tuple(s._replace(size=s.padded_size, before=0, after=0) for s in sweeps)


@schedules(fused.layer)
def layer(
    scheduler: Scheduler, node: Node, x: View, weights: View, bias: View, *residual: View
) -> View | None:
    sweeps: tuple[Sweep, ...] = ()
    if geometry := dict(node.attrs["geometry"] or ()):
        groups = geometry.pop("groups")
        if x.ndim != weights.ndim or x.shape[-1] != weights.shape[-2] * groups:
            return None
        sweeps = tuple(plan_sweeps(x.shape[1:-1], weights.shape[:-2], **geometry))
    elif x.shape[-1:] != weights.shape[:1]:
        return None
    rows = (x.shape[0], *(sweep.stops for sweep in sweeps)) if geometry else x.shape[:-1]
    y = View.new(bias.dtype, (*rows, weights.shape[-1]))
    if min(y.shape) < 1 or any(other.shape != y.shape for other in residual):
        return None
    if any(map(any, widths := window_padding(sweeps))) and _can_pad_in_place(scheduler, node, x):
        before = scheduler.steps[-1]
        x, inside, borders = padding_of(x, widths)
        before.writes, sweeps = (inside,), without_padding(sweeps)
        for border in borders:
            scheduler.add("copy", [View.of(np.zeros((), x.dtype))], [border])
    inputs = scheduler.contiguous(x), weights, bias, *map(scheduler.contiguous, residual)
    scale = np.array(node.attrs["scale"], y.dtype) if node.attrs["scale"] else None
    scheduler.add(node.op, inputs, [y], {**node.attrs, "sweeps": sweeps, "scale": scale})
    return y


def _can_pad_in_place(scheduler: Scheduler, node: Node, x: View) -> bool:
    """Whether the last step is a layer that computes `x` for this node alone, and bounds it.

    The pass that applies the bounds then also moves the result, so that padding costs no copy.
    """
    if not (scheduler.pads_in_place and scheduler.steps and scheduler.steps[-1].writes == (x,)):
        return False
    before, value = scheduler.steps[-1], node.inputs[0]
    is_sole = scheduler.is_last_reader(value) and node.inputs.count(value) == 1
    is_bounded = before.kernel is fused.layer and before.attrs["low"] > -np.inf
    return is_sole and is_bounded and bool(before.attrs["sweeps"])


@schedules(ops.layer_norm, ops.rms_norm)
def normalize(scheduler: Scheduler, node: Node, x: View, *weights: View) -> list[View] | None:
    if (results := scheduler.results(node, [x, *weights])) is not None:
        reads = scheduler.contiguous(x), *weights
        scheduler.add(node.op, reads, results, node.attrs, may_overwrite=True)
    return results
