"""Rows of features that reach the leaves of a tree ensemble."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphferry import ops
from graphferry.graph import Node, Value
from graphferry.graph.dtypes import Array
from graphferry.parity.inputs.inversion import Target
from graphferry.parity.inputs.sampling import beside, margins


@dataclass(frozen=True)
class Forest:
    """The tables of the loop that `mappings/onnx/trees.py` builds. Each has a row for each node."""

    x: Value
    features: Array
    thresholds: Array
    children: Array
    """Where a feature leads that is below the threshold, at it, or above. A leaf leads to itself."""

    @classmethod
    def of(cls, node: Node) -> Forest | None:
        if node.op is not ops.while_op or len(node.inputs) != 2:
            return None
        body = node.attrs["body"]
        tables = [n.inputs[0].known for n in body.nodes if n.op is ops.gather]
        reads_features = any(n.op is ops.gather_elements for n in body.nodes)
        if not reads_features or len(tables) != 3 or any(table is None for table in tables):
            return None
        features, thresholds, children = tables
        if (features.shape, children.shape) != (thresholds.shape, (4 * features.size,)):
            return None
        if "TreeEnsemble" not in node.source.op_type:
            return None
        return cls(node.inputs[1], features, thresholds, children.reshape(-1, 4)[:, :3])

    @property
    def is_leaf(self) -> Array:
        return np.asarray(self.children[:, 0] == np.arange(len(self.children)))

    def target(self, x: Array, random: np.random.Generator, exactly: bool) -> Target:
        """Each row goes to a leaf of its own, and lies near an edge of that leaf's box.

        With `exactly` it lies on the edge: at a threshold, or at the first float beyond one.
        """
        leaves = np.resize(random.permutation(np.flatnonzero(self.is_leaf)), len(x))
        low, high = self._boxes(leaves, x, random)
        at_low = np.where(
            np.isfinite(low) & np.isfinite(high), random.random(x.shape) < 0.5, np.isfinite(low)
        )
        edges = np.where(at_low, low, high)
        is_bound = np.isfinite(edges)
        inward = 0.0 if exactly else np.minimum(margins(edges, x.dtype, random), (high - low) / 2)
        values = np.where(is_bound, edges + np.where(at_low, inward, -inward), x).astype(x.dtype)
        # The features that a row's own leaf leaves free lead it through the other trees.
        tested = ~self.is_leaf & np.isfinite(self.thresholds) & (self.features < x.shape[1])
        for feature in np.unique(self.features[tested]):
            free = ~is_bound[:, feature]
            chosen = random.choice(self.thresholds[tested & (self.features == feature)], free.sum())
            values[free, feature] = beside(chosen, random, exactly)
            is_bound[:, feature] = True
        return Target(values, is_bound)

    def _boxes(self, nodes: Array, x: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """For each of `nodes`, the least and greatest features that lead there from the root."""
        # A node that ends a test of membership has several parents, and any one of them will do.
        parents = np.full(len(self.children), -1)
        branches = random.permutation(np.flatnonzero(~self.is_leaf))
        branches = branches[np.argsort(~np.isnan(self.thresholds[branches]), kind="stable")]
        parents[self.children[branches]] = branches[:, None]
        low, high = np.full(x.shape, -np.inf), np.full(x.shape, np.inf)
        rows = np.arange(len(nodes))
        while (has_parent := parents[nodes] >= 0).any():
            rows, nodes = rows[has_parent], nodes[has_parent]
            parent = parents[nodes]
            below, at, above = (self.children[parent] == nodes[:, None]).T
            threshold = self.thresholds[parent]
            gap = np.where(at, 0, np.maximum(np.spacing(abs(threshold)), 1e-20))
            place = rows, np.minimum(self.features[parent], x.shape[1] - 1)
            low[place] = np.fmax(low[place], np.where(below, -np.inf, threshold + gap))
            high[place] = np.fmin(high[place], np.where(above, np.inf, threshold - gap))
            nodes = parent
        return low, high
