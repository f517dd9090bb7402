"""Calls for layer and RMS normalisation, GELU and attention, in the forms that are raised."""

from __future__ import annotations

import math

import numpy as np

from graphferry import ops
from graphferry.graph.dtypes import Array
from graphferry.runtime import fused
from graphferry.runtime.numpy_backend.binder import Binder, emits
from graphferry.runtime.numpy_backend.tensors import matching_parts
from graphferry.runtime.schedule.steps import Step
from graphferry.runtime.series import gelu_series

_MOST_SCORES, _LEAST_QUERIES = 2**22, 128
_CHUNK = 2**17
"""Elements that stay in the level 2 cache through a run of calls."""


@emits(ops.layer_norm, ops.rms_norm)
def normalize(binder: Binder, step: Step, whole: Array, *others: Array) -> None:
    count = math.prod(whole.shape[step.attrs["axes"][0] :])
    result, weights = others[-1].reshape(-1, count), [w.reshape(-1) for w in others[:-1]]
    for x, out in matching_parts(binder, [whole.reshape(-1, count)], result, passes=4, whole=1):
        totals = binder.scratch([len(x)], x.dtype)
        if step.kernel is ops.layer_norm:
            binder.call(np.add.reduce, x, 1, None, totals)
            binder.ufunc(np.divide, totals, count, totals)
            binder.ufunc(np.subtract, x, totals[:, None], out)
        centred = out if step.kernel is ops.layer_norm else x
        binder.call(np.vecdot, centred, centred, totals)
        binder.ufunc(np.divide, totals, count, totals)
        binder.ufunc(np.add, totals, step.attrs["epsilon"], totals)
        binder.ufunc(np.sqrt, totals, totals)
        binder.ufunc(np.divide, centred, totals[:, None], out)
        for ufunc, weight in zip((np.multiply, np.add), weights, strict=False):
            if (weight != ufunc.identity).any():
                binder.ufunc(ufunc, out, weight, out)


@emits(ops.gelu)
def gelu(binder: Binder, step: Step, whole: Array, result: Array) -> None:
    whole, result = binder.contiguous(whole).reshape(-1), result.reshape(-1)
    terms = gelu_series(step.attrs["approximate"])
    for x, out in matching_parts(binder, [whole], result, passes=16):
        scratch = binder.scratch([2, min(x.size, _CHUNK)], x.dtype)
        for start in range(0, x.size, _CHUNK):
            part = x[start : start + _CHUNK]
            square, series = scratch[:, : part.size]
            _gelu_calls(binder, terms, part, square, series, out[start : start + _CHUNK])


def _gelu_calls(
    binder: Binder,
    coefficients: tuple[float, ...],
    x: Array,
    square: Array,
    series: Array,
    out: Array,
) -> None:
    """SciPy's erf is twenty times slower."""
    binder.ufunc(np.square, x, square)
    binder.ufunc(np.multiply, square, coefficients[-1], series)
    for position in reversed(range(len(coefficients) - 1)):
        binder.ufunc(np.add, series, coefficients[position], series)
        binder.ufunc(np.multiply, series, square if position else x, series)
    binder.ufunc(np.exp, series, series)
    binder.ufunc(np.add, series, 1, series)
    binder.ufunc(np.divide, x, series, out)


@emits(*fused.ATTENTIONS)
def attention(binder: Binder, step: Step, *arrays: Array) -> None:
    *inputs, result = arrays
    inputs[1] = inputs[1].swapaxes(-1, -2)
    passes = 8 * inputs[1].shape[-1] // result.shape[-1] + 1
    for q, k, v, *mask, out in matching_parts(binder, inputs, result, passes, whole=2):
        ones = np.ones((k.shape[-1], 1), q.dtype)
        # Some queries at a time, so that the scores take memory in proportion to the keys alone.
        count = max(_MOST_SCORES // (math.prod(out.shape[:-2]) * len(ones)), _LEAST_QUERIES)
        for start in range(0, out.shape[-2], count):
            rows = (..., slice(start, start + count), slice(None))
            masks = [m[rows] if m.ndim > 1 and m.shape[-2] > 1 else m for m in mask]
            with binder.scratch_scope():
                shapes = q[rows].shape, *((*out[rows].shape[:-1], n) for n in (len(ones), 1))
                scaled, scores, totals = (binder.scratch(shape, q.dtype) for shape in shapes)
                binder.ufunc(np.multiply, q[rows], step.attrs["scale"], scaled)
                args = scaled, k, v, scores, ones, totals, out[rows], *masks
                binder.call(_attend, *args, zeroes=step.kernel is fused.zeroing_attention)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    scores: Array,
    ones: Array,
    totals: Array,
    out: Array,
    *mask: Array,
    zeroes: bool,
) -> None:
    np.matmul(q, k, scores)
    for bias in filter(np.any, mask):
        np.add(scores, bias, scores)
    # Finding each row's maximum is the slowest part of a softmax, and is rarely needed.
    np.exp(scores, scores)
    np.matmul(scores.reshape(-1, len(ones)), ones, totals.reshape(-1, 1))
    if totals.min() > 2.0**-20 and totals.max() < 2.0**40:
        np.matmul(scores, v, out)
        np.divide(out, totals, out)
        if np.isfinite(out).all():
            return
    weights = ops.softmax.function(q @ k + sum(mask))
    out[...] = (np.nan_to_num(weights) if zeroes else weights) @ v
