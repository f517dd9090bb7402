import numpy as np
import pytest
from onnx.numpy_helper import from_array

import graphferry as gf
from graphferry.graph.dtypes import as_array
from tests.arrays import floats
from tests.mappings.onnx.harness import check

X = np.float32([[1, -2, 0], [0, 0, 0], [-3, -1, -2], [2, 1, 1]])
WORDS = as_array([["b", "é"], ["zz", ""]])
TESTS = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
ROWS = np.random.default_rng(0).choice(np.float32([-1, 0, 1, np.nan, np.inf]), (40, 3))


def check_ml(op_type, *inputs, version=3, **attrs):
    check(op_type, *inputs, opset=18, domain=("ai.onnx.ml", version), **attrs)


def forest(prefix, targets, low=-1.0):
    """Six trees with two branches and three leaves each; between them they use every test."""
    rng = np.random.default_rng(1)
    votes = [(tree, leaf, to) for tree in range(6) for leaf in (1, 3, 4) for to in range(targets)]
    return {
        "nodes_treeids": np.repeat(range(6), 5).tolist(),
        "nodes_nodeids": [0, 1, 2, 3, 4] * 6,
        "nodes_modes": [m for test in TESTS for m in (test, "LEAF", test, "LEAF", "LEAF")],
        "nodes_featureids": rng.integers(0, 3, 30).tolist(),
        "nodes_values": rng.choice([-1.0, 0.0, 1.0], 30).tolist(),
        "nodes_truenodeids": [1, 0, 3, 0, 0] * 6,
        "nodes_falsenodeids": [2, 0, 4, 0, 0] * 6,
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 30).tolist(),
        f"{prefix}_treeids": [vote[0] for vote in votes],
        f"{prefix}_nodeids": [vote[1] for vote in votes],
        f"{prefix}_ids": [vote[2] for vote in votes],
        f"{prefix}_weights": (rng.uniform(low, 1, len(votes)) / 6).tolist(),
    }


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("rows", [ROWS, ROWS.astype(np.float64)])
def test_tree_regressor(aggregate, rows):
    attrs = {"aggregate_function": aggregate, "base_values": [1.0, 2.0, 3.0], **forest("target", 3)}
    check_ml("TreeEnsembleRegressor", rows, n_targets=3, **attrs)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_tree_classifier(transform):
    attrs = {"classlabels_strings": ["a", "b", "c"], "post_transform": transform}
    check_ml("TreeEnsembleClassifier", ROWS, outputs=2, **attrs, **forest("class", 3))


@pytest.mark.parametrize("low", [0, -1])
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("base", [None, [0.05]])
def test_two_classes_with_one_score(low, transform, base):
    attrs = {"classlabels_int64s": [4, 7], "post_transform": transform, "base_values": base}
    check_ml("TreeEnsembleClassifier", ROWS, outputs=2, **attrs, **forest("class", 1, low))


@pytest.mark.parametrize("aggregate", range(4))
@pytest.mark.parametrize("missing", [0, 1])
def test_sets_missing_features_and_targets_without_votes(aggregate, missing):
    check_ml(
        "TreeEnsemble",
        ROWS,
        version=5,
        n_targets=2,
        aggregate_function=aggregate,
        tree_roots=[0, 1],
        nodes_modes=from_array(np.uint8([6, 6])),
        nodes_featureids=[0, 2],
        nodes_splits=from_array(np.float32([0, 0])),
        nodes_truenodeids=[0, 2],
        nodes_trueleafs=[1, 1],
        nodes_falsenodeids=[1, 3],
        nodes_falseleafs=[1, 1],
        nodes_missing_value_tracks_true=[missing, missing],
        membership_values=from_array(np.float32([-1, 1, np.nan, 0, np.nan])),
        leaf_targetids=[0, 1, 0, 1],
        leaf_weights=from_array(np.float32([1, -2, 4, -8])),
    )


def test_a_cyclic_tree_is_refused():
    attrs = forest("target", 1)
    attrs["nodes_truenodeids"] = [1, 0, 3, 4, 0] * 6
    attrs["nodes_modes"] = ["BRANCH_LT", "LEAF", "BRANCH_LT", "BRANCH_LT", "LEAF"] * 6
    attrs["nodes_falsenodeids"] = [2, 0, 3, 2, 0] * 6
    with pytest.raises(gf.GraphFerryError, match="cycle"):
        check_ml("TreeEnsembleRegressor", ROWS, n_targets=1, expected=[], **attrs)


LINEAR = {"coefficients": floats(6).tolist(), "intercepts": [0.5, -1.0]}
CATEGORIES = {"cats_strings": ["é", "b"], "cats_int64s": [5, 2]}
CASES = [
    ("Scaler", X, {"offset": [1.0, 2.0, 3.0], "scale": [2.0, 0.5, -1.0]}),
    ("Scaler", X.astype(np.int64), {"offset": [0.5], "scale": [2.0]}),
    *(("Normalizer", X, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Imputer", ROWS, {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
    ("Imputer", X.astype(np.int64), {"imputed_value_int64s": [7]}),
    ("OneHotEncoder", WORDS, {"cats_strings": ["é", "b"]}),
    ("OneHotEncoder", X, {"cats_int64s": [1, -2, 0]}),
    ("CategoryMapper", WORDS, CATEGORIES),
    ("CategoryMapper", X.astype(np.int64), CATEGORIES),
    ("LabelEncoder", WORDS, {"version": 1, "classes_strings": ["é", "b"]}),
    ("LabelEncoder", ROWS, {"version": 4, "keys_floats": [np.nan, 0.0], "values_int64s": [3, 4]}),
    ("LinearRegressor", X, {"targets": 2, **LINEAR}),
    ("LinearClassifier", X, {"outputs": 2, "classlabels_ints": [4, 7], **LINEAR}),
    (
        "LinearClassifier",
        X,
        {"outputs": 2, "classlabels_strings": ["n", "y"], "post_transform": "LOGISTIC", **LINEAR},
    ),
]


@pytest.mark.parametrize(("op_type", "x", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_agrees_with_onnxruntime(op_type, x, attrs):
    check_ml(op_type, x, **attrs)


def test_features_of_a_vector_come_as_a_row():
    check_ml("ArrayFeatureExtractor", X[0], np.array([[2], [0]]))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_n_grams_with_skips(mode):
    check(
        "TfIdfVectorizer",
        np.random.default_rng(0).choice(as_array(["a", "b", "c", "?"]), (3, 30)),
        opset=9,
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        pool_strings=list("ca" + "abbb" + "abccba"),
        ngram_counts=[0, 2, 6],
        ngram_indexes=[5, 0, 3, 1, 2, 4],
        weights=[0.5, 1.0, 2.0, 3.0, 4.0, 5.0],
    )


def test_features_are_cut_or_padded_to_their_widths():
    inputs = X, X + 1, floats(4, 2, 2)
    check_ml("FeatureVectorizer", *inputs, inputdimensions=[2, 5, 4], needs_rank=True)
    check_ml("FeatureVectorizer", np.array([1, 2]), inputdimensions=[3], needs_rank=True)
