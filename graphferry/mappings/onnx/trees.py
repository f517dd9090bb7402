"""The tree ensembles of ai.onnx.ml. Every example descends every tree at once, level by level."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import FLOAT32, FLOAT64, INT64, Array
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.lookup import given_list
from graphferry.mappings.onnx.ml import POST_TRANSFORMS, Ints, Texts, feature_rows, transformed
from graphferry.mappings.table import choice

# Whether a test holds for a feature that is below the threshold, at it, above it, or NaN.
# This table and the next are in the order in which TreeEnsemble numbers them.
_TESTS = {
    "BRANCH_LEQ": (True, True, False, False),
    "BRANCH_LT": (True, False, False, False),
    "BRANCH_GTE": (False, True, True, False),
    "BRANCH_GT": (False, False, True, False),
    "BRANCH_EQ": (False, True, False, False),
    "BRANCH_NEQ": (True, False, True, True),
}
_AGGREGATES = {
    "AVERAGE": ("add", 0.0),
    "SUM": ("add", 0.0),
    "MIN": ("min", math.inf),
    "MAX": ("max", -math.inf),
}
_MEMBER = "BRANCH_MEMBER"
_HINTS = ["nodes_hitrates", "nodes_hitrates_as_tensor"]


class Branch(NamedTuple):
    """A test of one feature. Children are numbered with the branches first, then the leaves."""

    test: str
    feature: int
    threshold: float
    if_true: int
    if_false: int
    missing_is_true: int


@dataclass
class Forest:
    roots: Ints
    branches: Sequence[Branch]
    votes: Sequence[Sequence[tuple[int, float]]]
    """For each leaf, its targets and their weights."""
    has_doubles: bool

    def scores(self, x: Value, targets: int, aggregate: str) -> Value:
        """For each example and target, the aggregate of its votes, or zero if it has none."""
        x = ops.cast(feature_rows(x), FLOAT64) if self.has_doubles else feature_rows(x)
        width = max(map(len, self.votes))
        columns = np.full((len(self.votes), width), -1, INT64)
        weights = np.zeros(columns.shape, x.dtype)
        for leaf, votes in enumerate(self.votes):
            for slot, (target, weight) in enumerate(votes):
                if not 0 <= target < targets:
                    raise GraphFerryError(f"a leaf votes for target {target} of {targets}")
                columns[leaf, slot], weights[leaf, slot] = target, weight
        leaves, shape = self._descend(x), [ops.size_of(x, 0), len(self.roots) * width]
        chosen, amounts = (
            ops.reshape(ops.gather(constant(table), leaves), shape) for table in (columns, weights)
        )
        reduction, initial = choice(aggregate, _AGGREGATES, "aggregate_function")
        scores = ops.reduce_by_column(amounts, chosen, targets, initial, reduction)
        if reduction == "add":
            return scores / len(self.roots) if aggregate == "AVERAGE" else scores
        counts = ops.reduce_by_column(ops.full_like(chosen, 1), chosen, targets, 0)
        return ops.select(counts > 0, scores, 0)

    def _children(self) -> Array:
        """Where each node leads, for each outcome in `_TESTS`. A leaf leads to itself."""
        count = len(self.branches) + len(self.votes)
        children = np.arange(count, dtype=INT64)[:, None].repeat(4, 1)
        for node, branch in enumerate(self.branches):
            *ordered, missing = choice(branch.test, _TESTS, "nodes_modes")
            outcomes = (*ordered, missing or branch.missing_is_true)
            children[node] = [branch.if_true if holds else branch.if_false for holds in outcomes]
        level = np.array(self.roots, INT64)
        for _ in range(len(self.branches) + 1):
            if not (level := level[level < len(self.branches)]).size:
                return children
            level = np.unique(children[level])
        raise GraphFerryError("the nodes of a tree form a cycle")

    def _descend(self, x: Value) -> Value:
        """The leaf that each example reaches in each tree."""
        children, leaf_padding = constant(self._children().ravel()), [0] * len(self.votes)
        features = constant([b.feature for b in self.branches] + leaf_padding, INT64)
        thresholds = constant([b.threshold for b in self.branches] + leaf_padding, x.dtype)
        fits = (features >= 0) & (features < ops.size_of(x, 1))
        ops.check(fits, message="a tree tests a feature that the input lacks")

        def step(nodes: Value) -> list[Value]:
            value = ops.gather_elements(x, ops.gather(features, nodes), 1)
            threshold = ops.gather(thresholds, nodes)
            side = ops.cast(value >= threshold, INT64) + ops.cast(value > threshold, INT64)
            return [ops.gather(children, nodes * 4 + ops.select(ops.is_nan(value), 3, side))]

        start = ops.broadcast_to(constant(self.roots, INT64), [ops.size_of(x, 0), 1])
        first_leaf = len(self.branches)
        (ends,) = ops.while_loop(lambda nodes: ops.reduce_any(nodes < first_leaf), step, [start])
        return ends - first_leaf


@onnx_op("ai.onnx.ml.TreeEnsemble", ignores=_HINTS, limits="Softmax of a single target is refused.")
def ensemble(
    x: Value,
    *,
    aggregate_function: int,
    post_transform: int,
    n_targets: int,
    tree_roots: Ints,
    nodes_modes: Array,
    nodes_featureids: Ints,
    nodes_splits: Array,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: Array,
    nodes_missing_value_tracks_true: Ints = (),
    membership_values: Array | None = None,
) -> Value:
    tests = [_numbered(mode, [*_TESTS, _MEMBER], "nodes_modes") for mode in nodes_modes.tolist()]
    members = np.zeros(0) if membership_values is None else membership_values
    first_leaf = len(tests) + np.count_nonzero(~np.isnan(members))
    columns = (
        tests,
        nodes_featureids,
        nodes_splits.tolist(),
        np.add(nodes_truenodeids, np.multiply(nodes_trueleafs, first_leaf)).tolist(),
        np.add(nodes_falsenodeids, np.multiply(nodes_falseleafs, first_leaf)).tolist(),
        nodes_missing_value_tracks_true or [0] * len(tests),
    )
    branches = _without_sets([Branch(*row) for row in zip(*columns, strict=True)], members)
    votes = [[vote] for vote in zip(leaf_targetids, leaf_weights.tolist(), strict=True)]
    forest = Forest(tree_roots, branches, votes, nodes_splits.dtype == FLOAT64)
    aggregate = _numbered(aggregate_function, list(_AGGREGATES), "aggregate_function")
    transform = _numbered(post_transform, list(POST_TRANSFORMS), "post_transform")
    return ops.cast(transformed(forest.scores(x, n_targets, aggregate), transform), x.dtype)


def _numbered(number: int, names: Texts, attribute: str) -> str:
    return choice(number, dict(enumerate(names)), attribute)


def _without_sets(branches: list[Branch], members: Array) -> list[Branch]:
    """Turn each test of membership into a chain, with one more branch for each member."""
    tested = [node for node, branch in enumerate(branches) if branch.test == _MEMBER]
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    if not tested:
        sets = []
    elif not sets[-1].size:
        sets.pop()
    if len(sets) != len(tested) or (members.size and not tested):
        raise GraphFerryError(f"membership_values must hold {len(tested)} sets")
    for node, values in zip(tested, sets, strict=True):
        link = branches[node]._replace(test="BRANCH_EQ")
        following = link.if_false
        for value in values[~np.isnan(values)].tolist():
            branches.append(link._replace(threshold=value, if_false=following))
            following = len(branches) - 1
        # Nothing equals NaN, so the head of the chain only deals with a missing feature.
        branches[node] = link._replace(threshold=math.nan, if_false=following)
    return branches


def _floats(attrs: dict[str, Any], name: str) -> Array:
    """Take out a list that may also be given as a tensor."""
    listed = np.array(attrs.pop(name, ()), FLOAT32)
    return attrs.pop(f"{name}_as_tensor", listed).ravel()


def _listed_forest(attrs: Mapping[str, Any], prefix: str) -> tuple[Forest, Array]:
    """The forest and base values of the older operators, which name a node by tree and id."""
    left = dict(attrs)
    thresholds, weights = _floats(left, "nodes_values"), _floats(left, f"{prefix}_weights")
    base = _floats(left, "base_values")
    trees, ids, tests, features, if_true, if_false, missing = (
        left.pop(f"nodes_{name}", ())
        for name in (
            *("treeids", "nodeids", "modes", "featureids"),
            *("truenodeids", "falsenodeids", "missing_value_tracks_true"),
        )
    )
    voters = [left.pop(f"{prefix}_{name}", ()) for name in ("treeids", "nodeids", "ids")]
    if unread := sorted(set(left) - set(_HINTS)):
        raise GraphFerryError(f"the attribute {', '.join(unread)} is not supported")
    order = sorted(range(len(tests)), key=lambda row: tests[row] == "LEAF")
    numbers = {(trees[row], ids[row]): number for number, row in enumerate(order)}

    def number(tree: int, node: int) -> int:
        if (tree, node) not in numbers:
            raise GraphFerryError(f"tree {tree} has no node {node}")
        return numbers[tree, node]

    branches = [
        Branch(
            tests[row],
            features[row],
            thresholds[row],
            number(trees[row], if_true[row]),
            number(trees[row], if_false[row]),
            missing[row] if missing else 0,
        )
        for row in order[: len(tests) - tests.count("LEAF")]
    ]
    votes: list[list[tuple[int, float]]] = [[] for _ in order]
    for tree, node, target, weight in zip(*voters, weights.tolist(), strict=True):
        votes[number(tree, node)].append((target, weight))
    children = {child for branch in branches for child in (branch.if_true, branch.if_false)}
    roots = [numbers[key] for key in zip(trees, ids, strict=True) if numbers[key] not in children]
    if not roots or len(roots) != len(set(trees)):
        raise GraphFerryError("each tree must have exactly one root")
    return Forest(roots, branches, votes[len(branches) :], thresholds.dtype == FLOAT64), base


def _with_base(scores: Value, base: Array) -> Value:
    return scores + constant(base, scores.dtype) if base.size else scores


@onnx_op("ai.onnx.ml.TreeEnsembleRegressor", limits="Softmax of a single target is refused.")
def regressor(
    x: Value, *, n_targets: int, aggregate_function: str, post_transform: str, **attrs: Any
) -> Value:
    forest, base = _listed_forest(attrs, "target")
    scores = _with_base(forest.scores(x, n_targets, aggregate_function), base)
    return ops.cast(transformed(scores, post_transform), FLOAT32)


@onnx_op(
    "ai.onnx.ml.TreeEnsembleClassifier",
    limits="Two classes that share one score must keep it under class 0, with at most one base "
    "value, and no transform other than LOGISTIC.",
)
def classifier(
    x: Value,
    *,
    post_transform: str,
    classlabels_int64s: Ints = (),
    classlabels_strings: Texts = (),
    **attrs: Any,
) -> tuple[Value, Value]:
    labels = given_list("class labels", classlabels_int64s, classlabels_strings)
    forest, base = _listed_forest(attrs, "class")
    votes = [vote for leaf in forest.votes for vote in leaf]
    voted = {target for target, _ in votes}
    if len(labels) == 2 and len(voted) == 1:
        # The one score is that of the second class: a margin if signed, or else a probability.
        is_margin = any(weight < 0 for _, weight in votes)
        if voted != {0} or base.size > 1 or post_transform not in ("NONE", "LOGISTIC"):
            raise GraphFerryError("runtimes disagree on this form of one score for two classes")
        score = _with_base(forest.scores(x, 1, "SUM"), base)
        scores = ranked = ops.concat(-score if is_margin else 1 - score, score, axis=1)
        if post_transform == "LOGISTIC":
            # onnxruntime takes an unsigned score for a margin here, though not for the label.
            scores = ops.concat(-score, score, axis=1)
    else:
        scores = ranked = _with_base(forest.scores(x, len(labels), "SUM"), base)
    label = ops.gather(constant(labels), ops.argmax(ranked, 1))
    return label, ops.cast(transformed(scores, post_transform), FLOAT32)
