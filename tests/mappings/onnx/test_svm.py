import numpy as np
import pytest
from onnx.helper import make_attribute, make_node

import graphferry as gf
from tests.arrays import floats
from tests.mappings.onnx.harness import assert_same, check, make_model, run_onnxruntime

X = floats(12, 3)
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def numbers(count, seed):
    return np.random.default_rng(seed).normal(size=count).tolist()


def classify(x=X, **attrs):
    attrs = {"kernel_params": [0.4, 0.3, 3.0], **attrs}
    check("SVMClassifier", x, opset=18, domain=("ai.onnx.ml", 1), outputs=2, **attrs)


def regress(x=X, **attrs):
    attrs = {"kernel_params": [0.4, 0.3, 2.0], "rho": [0.2], **attrs}
    check("SVMRegressor", x, opset=18, domain=("ai.onnx.ml", 1), **attrs)


def machine(counts, calibrated=False):
    classes, total = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    calibration = {"prob_a": numbers(pairs, 4), "prob_b": numbers(pairs, 5)}
    return {
        "classlabels_ints": [7, 2, 9, 4][:classes],
        "vectors_per_class": counts,
        "support_vectors": numbers(3 * total, 1),
        "coefficients": numbers((classes - 1) * total, 2),
        "rho": numbers(pairs, 3),
        **(calibration if calibrated else {}),
    }


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels(kernel):
    classify(kernel_type=kernel, **machine([2, 1, 0, 3]))
    regress(
        kernel_type=kernel, n_supports=4, support_vectors=numbers(12, 1), coefficients=numbers(4, 2)
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("counts", [[2, 3], [1, 2, 2]])
def test_transforms(transform, counts):
    classify(kernel_type="RBF", post_transform=transform, **machine(counts))


@pytest.mark.parametrize(
    ("counts", "transform"), [([2, 3], "NONE"), ([1, 2, 2, 3], "NONE"), ([1, 2, 2], "PROBIT")]
)
def test_calibrated_probabilities(counts, transform):
    classify(kernel_type="POLY", post_transform=transform, **machine(counts, calibrated=True))


@pytest.mark.parametrize(
    "x", [X[:0], X.astype(np.float64), np.int64(3 * X), np.float32([[np.inf, 0, 1]])]
)
def test_forms_of_the_input(x):
    classify(x, kernel_type="RBF", **machine([2, 1, 2], calibrated=True))


def test_a_vector_is_one_example():
    node = make_node("SVMClassifier", ["x"], ["y", "z"], domain="ai.onnx.ml", **machine([2, 1]))
    node.attribute.append(make_attribute("kernel_params", [0.0] * 3))
    source = make_model([node], {"x": X[0]}, ["y", "z"], 18, domains={"ai.onnx.ml": 1})
    assert_same(list(gf.load(source)(X[0])), run_onnxruntime(source, {"x": X[0]}))


def test_close_points_far_from_the_origin():
    vectors = (np.array(numbers(12, 1)) + 1e4).tolist()
    attrs = {"n_supports": 4, "support_vectors": vectors, "coefficients": numbers(4, 2)}
    regress(X + np.float32(1e4), kernel_type="RBF", **attrs)


@pytest.mark.parametrize("labels", [["n", "y"], ["c", "a", "b"]])
@pytest.mark.parametrize("signs", [np.abs, np.array])
def test_classifier_without_support_vectors(labels, signs):
    coefficients = signs(numbers(3 * len(labels), 1)).tolist()
    classify(classlabels_strings=labels, coefficients=coefficients, rho=[-0.1], kernel_type="RBF")


@pytest.mark.parametrize("attrs", [{}, {"one_class": 1}, {"post_transform": "LOGISTIC"}])
def test_regressor_without_support_vectors(attrs):
    regress(coefficients=numbers(3, 1), **attrs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rho": [1.0]}, "rho must hold 3"),
        ({"vectors_per_class": [2, 3]}, "a count for each of 3"),
        ({"support_vectors": [1.0] * 7}, "do not make 5 rows"),
        ({"prob_a": [1.0] * 3}, "prob_b must hold 3"),
        ({"kernel_type": "CUBIC"}, "kernel_type"),
    ],
)
def test_inconsistent_attributes_are_refused(change, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        classify(expected=[], **machine([2, 1, 2]) | change)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pairwise_distances(metric, dtype):
    a, b = X.astype(dtype), floats(4, 3, seed=1).astype(dtype)
    check("CDist", a, b, opset=18, domain=("com.microsoft", 1), metric=metric)
