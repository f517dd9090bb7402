"""Calls for copies, and for the ops that work element by element or along rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import OPS
from graphferry.graph.dtypes import FLOAT32, FLOAT64, Array
from graphferry.ops.rules import normalize_axes
from graphferry.runtime.memory import Place
from graphferry.runtime.numpy_backend.binder import Binder, emits
from graphferry.runtime.schedule.steps import Step

BLAS_FLOATS = (FLOAT32, FLOAT64)
_LEAST_SHARED_PASSES = 2**16
"""Over fewer elements, an elementwise call is done before another thread would have woken."""


def _are_plain(*arrays: Array) -> bool:
    """Whether NumPy computes in these dtypes just as the kernels do."""
    return all(x.dtype in BLAS_FLOATS or x.dtype.kind in "biu" for x in arrays)


def matching_parts(
    binder: Binder, inputs: Sequence[Array], out: Array, passes: int = 1, whole: int = 0
) -> Iterator[list[Array]]:
    """For each thread, its parts of `inputs`, which broadcast, and of `out`.

    The cut is along the first axis that is long enough, and not among the last `whole`.
    """
    axis = next((a - out.ndim for a in range(out.ndim - whole) if out.shape[a] > 1), None)
    if axis is None or binder.threads.workers == 1 or out.size * passes < _LEAST_SHARED_PASSES:
        yield [*inputs, out]
        return
    for share in binder.shares(out.shape[axis], out.size * passes):
        key: Any = (..., share, *[slice(None)] * (-1 - axis))
        yield [x[key] if x.ndim >= -axis and x.shape[axis] > 1 else x for x in (*inputs, out)]


@emits("copy")
def copy(binder: Binder, step: Step, source: Place, target: Place) -> None:
    for x, out in matching_parts(binder, [source.data], target.data):
        binder.call(out.__setitem__, ..., x)


@emits(ops.gather)
def gather(binder: Binder, step: Step, x: Array, indices: Array, out: Array) -> Any:
    if indices.ndim or step.attrs["batch_dims"]:
        return NotImplemented
    slices = np.moveaxis(x, step.attrs["axis"], 0)
    lowest = -len(slices) if step.attrs["wrap"] else 0

    def pick() -> None:
        if not lowest <= (index := indices.item()) < len(slices):
            raise IndexError(f"index {index} is out of range for size {len(slices)}")
        out[...] = slices[index]

    binder.call(pick)


@emits(*(op for op in OPS.values() if getattr(op, "ufunc", None)), ops.divide)
def elementwise(binder: Binder, step: Step, *arrays: Array) -> Any:
    op: Any = step.kernel
    if not _are_plain(*arrays) or (op.ufunc is None and arrays[0].dtype not in BLAS_FLOATS):
        return NotImplemented
    for parts in matching_parts(binder, arrays[:-1], arrays[-1]):
        binder.ufunc(op.ufunc or np.divide, *parts)


@emits(ops.cast)
def cast(binder: Binder, step: Step, whole: Array, result: Array) -> Any:
    if not _are_plain(whole, result):
        return NotImplemented
    for x, out in matching_parts(binder, [whole], result):
        if x.dtype in BLAS_FLOATS and out.dtype.kind in "iu" and out.itemsize < 4:
            # As in the kernel, so that values out of range wrap.
            binder.call(np.copyto, wide := binder.scratch(x.shape, np.dtype(np.int32)), x, "unsafe")
            x = wide
        binder.call(np.copyto, out, x, "unsafe")


@emits(ops.matmul)
def matmul(binder: Binder, step: Step, a: Array, b: Array, out: Array) -> Any:
    is_one_product = a.ndim > 2 and b.ndim == 2
    if a.dtype not in BLAS_FLOATS or is_one_product or min(a.ndim, b.ndim) < 2:
        return NotImplemented
    binder.call(np.matmul, a, b, out)


@emits(ops.sigmoid)
def sigmoid(binder: Binder, step: Step, whole: Array, result: Array) -> Any:
    if not _are_plain(whole):
        return NotImplemented
    for x, out in matching_parts(binder, [whole], result, passes=8):
        binder.ufunc(np.negative, x, out)
        binder.ufunc(np.exp, out, out)
        binder.ufunc(np.add, out, 1, out)
        binder.ufunc(np.reciprocal, out, out)


@emits(ops.softmax)
def softmax(binder: Binder, step: Step, x: Array, out: Array) -> Any:
    if not _are_plain(x):
        return NotImplemented
    axis = step.attrs["axis"] % x.ndim
    column = binder.scratch([1 if i == axis else n for i, n in enumerate(x.shape)], x.dtype)
    binder.call(np.maximum.reduce, x, axis, None, column, True)
    binder.ufunc(np.subtract, x, column, out)
    binder.ufunc(np.exp, out, out)
    binder.call(np.add.reduce, out, axis, None, column, True)
    binder.ufunc(np.divide, out, column, out)


_MOST_SUMMED_IN_BLAS = 4096
"""BLAS keeps only a few running totals, so that a longer sum would drift."""


@emits(ops.reduce_sum)
def reduce_sum(binder: Binder, step: Step, x: Array, out: Array) -> Any:
    """Over neighbouring axes, as a product with ones: NumPy's own sum is slow on short rows."""
    axes = normalize_axes(step.attrs["axes"], x.ndim)
    if x.dtype not in BLAS_FLOATS or not x.flags.c_contiguous or not axes:
        return NotImplemented
    before, after = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    count = x.size // before // after
    if axes[-1] - axes[0] >= len(axes) or count > _MOST_SUMMED_IN_BLAS:
        return NotImplemented
    ones = np.ones(count, x.dtype)
    if after == 1:
        binder.call(np.dot, x.reshape(before, count), ones, out.reshape(before))
    else:
        binder.call(np.matmul, ones, x.reshape(before, count, after), out.reshape(before, after))
