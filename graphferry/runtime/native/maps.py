"""Kernels that go over tensors element by element: fused arithmetic, copies and gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import OPS, Op
from graphferry.graph.dtypes import INT32, INT64
from graphferry.runtime import fused
from graphferry.runtime.fused import Expression, Operation
from graphferry.runtime.native.code import Number, Pointer, offsets
from graphferry.runtime.native.commands import Command, KernelCode, Lowering, lowers, padded_loops
from graphferry.runtime.native.scalar_forms import COSTLY, SCALAR_FORMS, has_scalar_form
from graphferry.runtime.schedule.sizes import sample_of
from graphferry.runtime.schedule.steps import Step, View, merged_axes, product

_COPY = Expression(())
_SHORT_ROW = 8


def map_kernel(
    code: KernelCode,
    operands: Sequence[Pointer],
    sizes: Sequence[Number],
    strides: Sequence[Sequence[Number]],
    row: tuple[Any, ...],
    *,
    expression: Expression,
    repeats: tuple[bool, ...] | None,
) -> None:
    """The last operand is the result. `row` may hold a counter, and how far it moves each operand.

    Along the last axis each operand either `repeats` or is dense. With None, strides may be any.
    """
    if row:
        operands = [x + row[0][0] * step for x, step in zip(operands, row[1:], strict=True)]
    *planes, height, width = sizes
    start, stop = code.share(product(sizes), 4 * code.lanes)
    at = code.variable(start)
    with code.repeat(lambda: at.get() < stop):
        line, column = at.get() // width, code.variable(at.get() % width)
        corners = offsets(line // height, planes, strides)
        down = code.variable(line % height)
        with code.repeat(lambda: (at.get() < stop) & (down.get() < height)):
            places = zip(operands, corners, strides, strict=True)
            rows = [x + (corner + down.get() * steps[-2]) for x, corner, steps in places]
            first = column.get()
            last = width.smaller(first + stop - at.get())
            if repeats is None:
                for i in code.range(first, last):
                    *xs, y = (x + i * steps[-1] for x, steps in zip(rows, strides, strict=True))
                    y.store(_evaluate(expression, [x.load() for x in xs]))
            else:
                _dense_row(code, expression, rows, repeats, first, last)
            at.set(at.get() + last - first)
            down.set(down.get() + 1)
            column.set(0)


def _dense_row(
    code: KernelCode,
    expression: Expression,
    rows: Sequence[Pointer],
    repeats: Sequence[bool],
    start: Any,
    stop: Any,
) -> None:
    *xs, y = rows
    same = {i: x.load().spread(code.lanes) for i, x in enumerate(xs) if repeats[i]}
    for at, mask in code.vectors(start, stop):
        inputs = [
            same[i] if i in same else (x + at).load(code.lanes, mask) for i, x in enumerate(xs)
        ]
        (y + at).store(_evaluate(expression, inputs), mask)


def _evaluate(expression: Expression, values: list[Number]) -> Number:
    for name, operands, attrs in expression.operations:
        form, _ = SCALAR_FORMS[OPS[name]]
        values.append(form(*(values[position] for position in operands), **dict(attrs)))
    return values[-1]


def _map(expression: Expression, views: Sequence[View], row: tuple[Any, ...] = ()) -> Command:
    shape = views[-1].shape
    loops = merged_axes(shape, [x.broadcast(shape).strides for x in views])
    if sample_of(loops[-1][0]) < _SHORT_ROW and any(step not in (0, 1) for step in loops[-1][1]):
        loops.sort(key=lambda loop: sample_of(loop[0]))
    steps = loops[-1][1]
    is_dense = steps[-1] == 1 and all(step in (0, 1) for step in steps)
    repeats = tuple(step == 0 for step in steps) if is_dense else None
    cost = len(views) + sum(8 if OPS[name] in COSTLY else 1 for name, _, _ in expression.operations)
    nanoseconds = views[-1].size * cost // (64 if is_dense else 8)
    args = tuple(views), *padded_loops(loops, 3), row
    return Command(map_kernel, args, nanoseconds, {"expression": expression, "repeats": repeats})


@lowers(fused.elementwise_map)
def fused_map(lowering: Lowering, step: Step, *views: View) -> Command:
    return _map(step.attrs["expression"], views)


@lowers(*SCALAR_FORMS)
def elementwise(lowering: Lowering, step: Step, *views: View) -> Command | None:
    op = step.kernel
    assert isinstance(op, Op)
    if not has_scalar_form(op, views[-2].dtype, views[-1].dtype):
        return None
    operation = Operation(op.name, tuple(range(len(views) - 1)), tuple(step.attrs.items()))
    return _map(Expression((operation,)), views)


def _as_integers(*views: View) -> list[View] | None:
    """For a copy, only the size of an element matters."""
    if (size := views[0].dtype.itemsize) > 8:
        return None
    return [View(x.buffer, np.dtype(f"i{size}"), *x.layout) for x in views]


@lowers("copy")
def copy(lowering: Lowering, step: Step, source: View, target: View) -> Command | None:
    return (views := _as_integers(source, target)) and _map(_COPY, views)  # type: ignore[return-value]


@lowers("take_row", "put_row")
def copy_row(lowering: Lowering, step: Step, source: View, counter: View, target: View) -> Any:
    """The scan has checked that its counter stays within the rows."""
    whole, row = (source, target) if step.kernel == "take_row" else (target, source)
    if not whole.ndim or whole.shape[1:] != row.shape:
        return None
    first = whole.transposed(range(1, whole.ndim))
    views, moves = [first, row], [whole.strides[0], 0]
    if step.kernel == "put_row":
        views, moves = views[::-1], moves[::-1]
    return (plain := _as_integers(*views)) and _map(_COPY, plain, (counter, *moves))


def gather_kernel(
    code: KernelCode,
    x: Pointer,
    y: Pointer,
    indices: Pointer,
    sizes: Sequence[Number],
    lengths: Sequence[Number],
    *,
    wrap: bool,
) -> None:
    """Each slice has one coordinate for each of `lengths`."""
    outer, count, inner = sizes
    for row in code.range(*code.share(outer * count)):
        position = row // count
        for axis, length in enumerate(lengths):
            index = indices[row % count * len(lengths) + axis].astype(np.int64)
            index = (index < 0).select(index + length, index) if wrap else index
            code.fail_if((index < 0) | (index >= length))
            position = position * length + index
        _dense_row(code, _COPY, [x + position * inner, y + row * inner], [False], 0, inner)


@lowers(ops.gather, ops.gather_nd)
def gather(lowering: Lowering, step: Step, x: View, indices: View, y: View) -> Command | None:
    # A table that is stored transposed would have to be copied whole.
    is_plain = x.is_contiguous and not step.attrs["batch_dims"]
    if not is_plain or indices.dtype not in (INT32, INT64) or not (views := _as_integers(x, y)):
        return None
    axis, depth = 0, indices.shape[-1] if step.kernel is ops.gather_nd else 1
    if step.kernel is ops.gather:
        axis = step.attrs["axis"] % x.ndim
    if not isinstance(depth, int) or depth > x.ndim:
        return None
    sizes = product(x.shape[:axis]), indices.size // depth, product(x.shape[axis + depth :])
    args = *views, lowering.contiguous(indices), sizes, x.shape[axis : axis + depth]
    return Command(gather_kernel, args, y.size // 8, {"wrap": step.attrs["wrap"]})


def range_kernel(code: KernelCode, start: Pointer, step: Pointer, y: Pointer, n: Number) -> None:
    for position in code.range(*code.share(n)):
        y[position] = start[0] + position.astype(y.dtype) * step[0]


@lowers(ops.arange)
def arange(lowering: Lowering, step: Step, start: View, stop: View, by: View, y: View) -> Any:
    is_whole = y.dtype in (INT32, INT64)
    return Command(range_kernel, (start, by, y, y.size), y.size) if is_whole else None
