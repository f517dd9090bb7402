"""The feature transforms and linear models of ai.onnx.ml."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT64, STRING, Array, is_float
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.lookup import given_list, positions, strings, translate
from graphferry.mappings.table import choice

Floats = Sequence[float]
Ints = Sequence[int]
Texts = Sequence[str]


def _softmax_of_nonzero(scores: Value) -> Value:
    is_zero = abs(scores) <= 1e-7
    return ops.softmax(ops.select(is_zero, -math.inf, scores))


def _probit(scores: Value) -> Value:
    """By Winitzki's approximation of erfinv, as in onnxruntime. It is good to about 0.2%."""
    x = 2 * scores - 1
    logarithm = ops.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    size = ops.sqrt(ops.sqrt(middle * middle - logarithm / 0.147) - middle)
    return math.sqrt(2) * ops.sign(x) * size


# In the order in which TreeEnsemble numbers them.
POST_TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": ops.softmax,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}
_NORMS: dict[str, Callable[[Value], Value]] = {
    "MAX": lambda x: ops.reduce_max(x, -1, keepdims=True),
    "L1": lambda x: ops.reduce_sum(abs(x), -1, keepdims=True),
    "L2": lambda x: ops.sqrt(ops.reduce_sum(x * x, -1, keepdims=True)),
}


def transformed(scores: Value, post_transform: str) -> Value:
    if post_transform.startswith("SOFTMAX") and scores.dims[-1] == 1:
        raise GraphFerryError(f"runtimes disagree on {post_transform} of a single score")
    return choice(post_transform, POST_TRANSFORMS, "post_transform")(scores)


def feature_rows(x: Value) -> Value:
    """A matrix with a row for each example; a vector is one example. Integers become floats."""
    return _floats(ops.ensure_rank(x[None] if x.rank == 1 else x, 2))


def _floats(x: Value) -> Value:
    return x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32)


@onnx_op("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(x: Value, indices: Value) -> Value:
    return ops.gather(x[None] if x.ndim == 1 else x, ops.flatten(indices), -1, wrap=False)


@onnx_op("ai.onnx.ml.FeatureVectorizer")
def join_features(*inputs: Value, inputdimensions: Ints) -> Value:
    """Each input is flattened to rows, which are cut or padded with zeros to their width."""
    if len(inputs) != len(inputdimensions) or min(inputdimensions) < 0:
        raise GraphFerryError(f"inputdimensions must hold a width for each of {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        x = ops.cast(x[None] if x.ndim == 1 else x, FLOAT32)
        rows = ops.reshape(x, [ops.size_of(x, 0), ops.reduce_prod(ops.shape_of(x)[1:])])[:, :width]
        rows = ops.pad(rows, ops.integers([[0, 0], [0, width - ops.size_of(rows, 1)]]), 0)
        parts.append(ops.ensure_shape(rows, (None, width)))
    return ops.concat(*parts, axis=1)


@onnx_op("ai.onnx.ml.ZipMap", limits="It gives a matrix, with a column for each class.")
def zip_map(x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Texts = ()) -> Value:
    labels = given_list("class labels", classlabels_int64s, classlabels_strings)
    if len(np.unique(labels)) < len(labels):
        raise GraphFerryError("its class labels must be distinct")
    return ops.ensure_shape(x[None] if x.rank == 1 else x, (None, len(labels)))


@onnx_op("ai.onnx.ml.Binarizer")
def binarize(x: Value, *, threshold: float) -> Value:
    return ops.cast(_floats(x) > threshold, x.dtype)


@onnx_op("ai.onnx.ml.Scaler")
def rescale(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    x = _floats(x)
    return ops.cast((x - constant(offset, x.dtype)) * constant(scale, x.dtype), FLOAT32)


@onnx_op("ai.onnx.ml.Normalizer")
def normalize(x: Value, *, norm: str) -> Value:
    x = _floats(x)
    size = choice(norm, _NORMS, "norm")(x)
    return ops.cast(x / ops.select(ops.equal(size, 0), 1, size), FLOAT32)


@onnx_op("ai.onnx.ml.Imputer")
def impute(
    x: Value,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
) -> Value:
    fill = given_list("imputed values", imputed_value_floats, imputed_value_int64s)
    replaced = replaced_value_float if is_float(fill.dtype) else replaced_value_int64
    missing = ops.is_nan(x) if math.isnan(replaced) else ops.equal(x, replaced)
    return ops.select(missing, constant(fill.astype(x.dtype)), x)


@onnx_op("ai.onnx.ml.OneHotEncoder")
def one_hot(x: Value, *, zeros: int, cats_int64s: Ints = (), cats_strings: Texts = ()) -> Value:
    categories = given_list("categories", cats_int64s, cats_strings)
    found = positions(x if x.dtype == STRING else ops.cast(x, INT64), categories)
    if not zeros:
        ops.check(found >= 0, message="the input has an unknown category")
    return ops.one_hot(found, len(categories), constant(1, FLOAT32), 0)


@onnx_op("ai.onnx.ml.CategoryMapper")
def map_categories(
    x: Value, *, cats_int64s: Ints, cats_strings: Texts, default_int64: int, default_string: str
) -> Value:
    numbers, names = np.array(cats_int64s, INT64), strings(cats_strings)
    if x.dtype == STRING:
        return translate(x, names, numbers, default_int64)
    return translate(x, numbers, names, strings(default_string))


@onnx_op("ai.onnx.ml.LabelEncoder")
def number_labels(x: Value, *, classes_strings: Texts, **defaults: Any) -> Value:
    numbers = range(len(classes_strings))
    return map_categories(x, cats_int64s=numbers, cats_strings=classes_strings, **defaults)


@onnx_op("ai.onnx.ml.LabelEncoder", since=2)
def encode_labels(
    x: Value,
    *,
    default_float: float,
    default_int64: int,
    default_string: str,
    default_tensor: Array | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Texts = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Texts = (),
    values_tensor: Array | None = None,
) -> Value:
    keys = given_list("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = given_list("values", values_floats, values_int64s, values_strings, values_tensor)
    number = default_float if is_float(values.dtype) else default_int64
    default = strings(default_string) if values.dtype == STRING else number
    return translate(x, keys, values, default if default_tensor is None else default_tensor)


def _linear(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    x = feature_rows(x)
    scores = x @ constant(np.reshape(coefficients, (count, -1)).T, x.dtype)
    return ops.cast(scores + constant(intercepts or 0.0, x.dtype), FLOAT32)


@onnx_op("ai.onnx.ml.LinearRegressor", limits="Softmax of a single target is refused.")
def linear_regressor(
    x: Value, *, coefficients: Floats, targets: int, post_transform: str, intercepts: Floats = ()
) -> Value:
    return transformed(_linear(x, coefficients, intercepts, targets), post_transform)


@onnx_op(
    "ai.onnx.ml.LinearClassifier",
    ignores=["multi_class"],
    limits="Each class must have its own row of coefficients.",
)
def linear_classifier(
    x: Value,
    *,
    coefficients: Floats,
    post_transform: str,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
) -> tuple[Value, Value]:
    labels = given_list("class labels", classlabels_ints, classlabels_strings)
    if len(labels) < 2 or len(intercepts) not in (0, len(labels)):
        raise GraphFerryError("each of two or more classes must have its own row of coefficients")
    scores = _linear(x, coefficients, intercepts, len(labels))
    return ops.gather(constant(labels), ops.argmax(scores, 1)), transformed(scores, post_transform)
