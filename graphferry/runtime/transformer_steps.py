"""Steps for layer and RMS normalisation, GELU and attention, in the forms that are raised."""

from __future__ import annotations

import math

import numpy as np

from graphferry import ops
from graphferry.graph import Node
from graphferry.graph.dtypes import Array
from graphferry.runtime.plan import Planner, emits
from graphferry.runtime.tensor_steps import matching_parts

GELU_SERIES = (
    0.797884941,
    0.0363330844,
    -3.25947444e-05,
    -5.53063168e-05,
    3.96477313e-06,
    -1.32266276e-07,
    1.75627732e-09,
)
"""A minimax fit: erf(x / sqrt(2)) is tanh(x * p(x * x)) to within 6e-8, a float32's own rounding."""
_TANH_SERIES = (math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715)
_CHUNK = 2**17
"""Elements that stay in the level 2 cache through a run of steps."""


@emits(ops.layer_norm, ops.rms_norm)
def normalize(planner: Planner, node: Node) -> None:
    whole = planner.contiguous(planner.array(node.inputs[0]))
    count = math.prod(whole.shape[node.attrs["axes"][0] :])
    result = planner.output(node, node.inputs).reshape(-1, count)
    weights = [planner.array(w).reshape(-1) for w in node.inputs[1:]]
    for x, out in matching_parts(planner, [whole.reshape(-1, count)], result, passes=4, whole=1):
        totals = planner.scratch([len(x)], x.dtype)
        if node.op is ops.layer_norm:
            planner.step(np.add.reduce, x, 1, None, totals)
            planner.ufunc(np.divide, totals, count, totals)
            planner.ufunc(np.subtract, x, totals[:, None], out)
        centred = out if node.op is ops.layer_norm else x
        planner.step(np.vecdot, centred, centred, totals)
        planner.ufunc(np.divide, totals, count, totals)
        planner.ufunc(np.add, totals, node.attrs["epsilon"], totals)
        planner.ufunc(np.sqrt, totals, totals)
        planner.ufunc(np.divide, centred, totals[:, None], out)
        for ufunc, weight in zip((np.multiply, np.add), weights, strict=False):
            if (weight != ufunc.identity).any():
                planner.ufunc(ufunc, out, weight, out)


@emits(ops.gelu)
def gelu(planner: Planner, node: Node) -> None:
    whole = planner.contiguous(planner.array(node.inputs[0])).reshape(-1)
    result = planner.output(node, node.inputs).reshape(-1)
    terms = _TANH_SERIES if node.attrs["approximate"] else GELU_SERIES
    for x, out in matching_parts(planner, [whole], result, passes=16):
        scratch = planner.scratch([2, min(x.size, _CHUNK)], x.dtype)
        for start in range(0, x.size, _CHUNK):
            part = x[start : start + _CHUNK]
            square, series = scratch[:, : part.size]
            _gelu_steps(planner, terms, part, square, series, out[start : start + _CHUNK])


def _gelu_steps(
    planner: Planner, terms: tuple[float, ...], x: Array, square: Array, series: Array, out: Array
) -> None:
    """As `x / (1 + exp(-2 * x * p(x * x)))`. SciPy's erf is twenty times slower."""
    coefficients = tuple(np.float32(-2 * c) for c in terms)
    if planner.jit:
        from graphferry.runtime.jit.loops import odd_series

        planner.step(odd_series, x, coefficients, series)
    else:
        planner.ufunc(np.square, x, square)
        planner.ufunc(np.multiply, square, coefficients[-1], series)
        for position in reversed(range(len(coefficients) - 1)):
            planner.ufunc(np.add, series, coefficients[position], series)
            planner.ufunc(np.multiply, series, square if position else x, series)
    planner.ufunc(np.exp, series, series)
    planner.ufunc(np.add, series, 1, series)
    planner.ufunc(np.divide, x, series, out)


@emits(ops.attention)
def attention(planner: Planner, node: Node) -> None:
    inputs, result = [planner.array(x) for x in node.inputs], planner.output(node)
    inputs[1] = inputs[1].swapaxes(-1, -2)
    passes = 8 * inputs[1].shape[-1] // result.shape[-1] + 1
    for q, k, v, *mask, out in matching_parts(planner, inputs, result, passes, whole=2):
        shape = (*out.shape[:-1], k.shape[-1])
        scaled, scores = planner.scratch(q.shape, q.dtype), planner.scratch(shape, q.dtype)
        totals, ones = planner.scratch((*shape[:-1], 1), q.dtype), np.ones((shape[-1], 1), q.dtype)
        planner.ufunc(np.multiply, q, node.attrs["scale"], scaled)
        planner.step(_attend, scaled, k, v, scores, ones, totals, out, *mask)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    scores: Array,
    ones: Array,
    totals: Array,
    out: Array,
    *mask: Array,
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
    out[...] = ops.softmax.function(q @ k + sum(mask)) @ v
