"""The support vector machines of ai.onnx.ml, and the pairwise distances of nearest neighbours.

ONNX leaves most of their arithmetic open, so they follow onnxruntime.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT64, Array
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.lookup import given_list
from graphferry.mappings.onnx.ml import (
    POST_TRANSFORMS,
    Floats,
    Ints,
    Texts,
    feature_rows,
    transformed,
)
from graphferry.mappings.table import choice

_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100
_COUPLING_TOLERANCE = 0.005
"""These three are libsvm's. The tolerance is divided by the number of classes."""


def _squared_distances(a: Value, b: Value) -> Value:
    """From each row of `a` to each row of `b`, by a matrix product.

    Its terms nearly cancel for close rows, so they are centred and computed in float64.
    """
    dtype, largest = a.dtype, float(np.finfo(a.dtype).max)
    a, b = ops.cast(ops.clip(a, -largest, largest), FLOAT64), ops.cast(b, FLOAT64)
    centre = ops.reduce_mean(ops.select(ops.is_finite(b), b, 0), 0)
    a, b = a - centre, b - centre
    lengths = ops.reduce_sum(a * a, 1, keepdims=True) + ops.reduce_sum(b * b, 1)
    return ops.cast(abs(lengths - 2 * (a @ ops.transpose(b, (1, 0)))), dtype)


@onnx_op("com.microsoft.CDist")
def pairwise_distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    takes_root = choice(metric, {"sqeuclidean": False, "euclidean": True}, "metric")
    squares = _squared_distances(ops.ensure_rank(a, 2), ops.ensure_rank(b, 2))
    return ops.sqrt(squares) if takes_root else squares


def _rows(items: Floats, count: int, name: str) -> Array:
    if not items or count < 1 or len(items) % count:
        raise GraphFerryError(f"the {len(items)} {name} do not make {count} rows")
    return np.array(items, FLOAT32).reshape(count, -1)


def _vector(items: Floats, count: int, name: str) -> Array:
    if len(items) < count:
        raise GraphFerryError(f"{name} must hold {count} numbers, not {len(items)}")
    return np.array(items[:count], FLOAT32)


def _kernel(x: Value, vectors: Array, kernel_type: str = "LINEAR", params: Floats = ()) -> Value:
    """The kernel of each example with each row of `vectors`."""
    x = ops.ensure_shape(ops.cast(feature_rows(x), FLOAT32), (None, vectors.shape[1]))
    gamma, offset, degree = _vector(params or (0, 0, 0), 3, "kernel_params").tolist()
    kernels: dict[str, Callable[[], Value]] = {
        "LINEAR": lambda: x @ constant(vectors.T),
        "POLY": lambda: (gamma * (x @ constant(vectors.T)) + offset) ** degree,
        "RBF": lambda: ops.exp(-gamma * _squared_distances(x, constant(vectors))),
        "SIGMOID": lambda: ops.tanh(gamma * (x @ constant(vectors.T)) + offset),
    }
    return choice(kernel_type, kernels, "kernel_type")()


@onnx_op("ai.onnx.ml.SVMRegressor", limits="As in onnxruntime, post_transform has no effect.")
def regressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    kernel_params: Floats = (),
    support_vectors: Floats = (),
) -> Value:
    choice(post_transform, POST_TRANSFORMS, "post_transform")
    if n_supports > 0:
        vectors = _rows(support_vectors, n_supports, "support_vectors")
        weights = _vector(coefficients, n_supports, "coefficients")
        y = _kernel(x, vectors, kernel_type, kernel_params) @ constant(weights[:, None])
    else:
        y = _kernel(x, _rows(coefficients, 1, "coefficients"))
    y = y + constant(_vector(rho, 1, "rho"))
    return ops.select(y > 0, constant(1, FLOAT32), -1) if one_class else y


@onnx_op(
    "ai.onnx.ml.SVMClassifier",
    limits="It needs two classes or more. PROBIT of the one score of two classes is refused.",
)
def classifier(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_type: str,
    post_transform: str,
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Value, Value]:
    """One against one, or without support vectors a linear score for each class."""
    labels = given_list("class labels", classlabels_ints, classlabels_strings)
    classes, total = len(labels), sum(vectors_per_class)
    if classes < 2:
        raise GraphFerryError("it must have two classes or more")
    if not any(vectors_per_class):
        weights = _rows(coefficients, classes, "coefficients")
        scores = _kernel(x, weights) + constant(_vector(rho, 1, "rho"))
        winner = ops.argmax(scores, 1)
        if classes == 2 and not prob_a:
            # onnxruntime takes the best score, whichever it is, for that of the second class.
            best = ops.reduce_max(scores, 1)
            winner = ops.select(best >= 0.5 if (weights >= 0).all() else best > 0, 1, winner)
        return ops.gather(constant(labels), winner), transformed(scores, post_transform)

    if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise GraphFerryError(f"vectors_per_class must hold a count for each of {classes} classes")
    pairs = classes * (classes - 1) // 2
    kernels = _kernel(
        x, _rows(support_vectors, total, "support_vectors"), kernel_type, kernel_params
    )
    weights = _vector(coefficients, (classes - 1) * total, "coefficients").reshape(-1, total)
    scores = _pair_scores(kernels, weights, vectors_per_class)
    scores = scores + constant(_vector(rho, pairs, "rho"))
    votes = ops.reduce_sum(_by_opponent(ops.cast(scores > 0, INT64), classes), 2)
    label = ops.gather(constant(labels), ops.argmax(votes, 1))
    if prob_a or prob_b:
        slope, shift = _vector(prob_a, pairs, "prob_a"), _vector(prob_b, pairs, "prob_b")
        chances = ops.sigmoid(-(scores * constant(slope) + constant(shift)))
        chances = ops.clip(chances, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = _coupled(_by_opponent(chances, classes), classes)
    elif classes == 2:
        return label, _for_two_classes(scores, post_transform)
    return label, transformed(scores, post_transform)


def _pair_scores(kernels: Value, weights: Array, counts: Ints) -> Value:
    """For each pair of classes, the weighted sum of the kernels of both classes' vectors.

    A vector's column of `weights` has an entry for each class but its own.
    """
    spans = pairwise(np.cumsum([0, *counts]).tolist())
    sums = ops.concat(*(kernels[:, a:b] @ constant(weights[:, a:b].T) for a, b in spans), axis=1)
    first, second = np.triu_indices(len(counts), 1)
    of_first = ops.gather(sums, constant(first * len(weights) + second - 1, INT64), 1)
    return of_first + ops.gather(sums, constant(second * len(weights) + first, INT64), 1)


def _by_opponent(shares: Value, classes: int) -> Value:
    """Each class's share against each other class, from that of the first class of each pair."""
    first, second = np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * len(first), INT64)
    places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    table = ops.concat(shares, 1 - shares, ops.zeros_like(shares[:, :1]), axis=1)
    return ops.gather(table, constant(places), 1)


def _coupled(chances: Value, classes: int) -> Value:
    """The probabilities that best fit the pairwise `chances`: Wu, Lin and Weng's second method.

    It minimises `p Q p` one class at a time. libsvm stops well before that converges, so each
    example must stop after the same sweep as it does there.
    """
    identity = np.eye(classes, dtype=FLOAT32)
    diagonal = ops.reduce_sum(chances * chances, 1)
    q = diagonal[:, None] * constant(identity) - chances * ops.transpose(chances, (0, 2, 1))

    def residuals(p: Value) -> Value:
        product = ops.reduce_sum(q * p[:, None], 2)
        return ops.reduce_sum(p * product, 1, keepdims=True) - product

    def is_unsettled(p: Value) -> Value:
        return ops.reduce_any(abs(residuals(p)) >= _COUPLING_TOLERANCE / classes, 1, keepdims=True)

    def sweep(count: Value, before: Value, unsettled: Value) -> list[Value]:
        p = before
        for index in range(classes):
            step = (residuals(p) / diagonal)[:, index : index + 1]
            p = (p + step * constant(identity[index])) / (1 + step)
        p = ops.select(unsettled, p, before)
        return [count + 1, p, is_unsettled(p)]

    def goes_on(count: Value, p: Value, unsettled: Value) -> Value:
        return (count < _MOST_SWEEPS) & ops.reduce_any(unsettled)

    uniform = ops.full_like(diagonal, 1 / classes)
    return ops.while_loop(goes_on, sweep, [constant(0, INT64), uniform, is_unsettled(uniform)])[1]


def _for_two_classes(score: Value, post_transform: str) -> Value:
    """onnxruntime applies no softmax here, but takes one to mean that the score is a share."""
    if post_transform in ("SOFTMAX", "SOFTMAX_ZERO"):
        return ops.concat(1 - score, score, axis=1)
    if post_transform == "PROBIT":
        raise GraphFerryError("PROBIT of one score for two classes has no defined result")
    return transformed(ops.concat(-score, score, axis=1), post_transform)
