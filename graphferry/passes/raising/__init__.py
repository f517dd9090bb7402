"""Raising: finding the ops that a source spells out, so that a back end can use its own.

The imported graph keeps the source's names and weights. It is raised only on its way to a back
end, and only to the ops that the back end has, since any other would be expanded again.

`raise_ops` comes before lowering. Arithmetic is easier to recognise after it, so a back end then
applies `arithmetic.arithmetic_rules`, for the forms that it has.
"""

from __future__ import annotations

from collections.abc import Collection

from graphferry import ops
from graphferry.graph import Graph, Op
from graphferry.graph.text import logged
from graphferry.passes.raising import batch_norms, exponentials, loops, quantization, recurrent


@logged
def raise_ops(graph: Graph, keep: Collection[Op]) -> Graph:
    """`graph`, with ops of `keep` for what lowering would hide. Its weights are not yet folded."""
    # Even a back end without `layer_norm` gains, since its decomposition has no transposes.
    graph = (batch_norms.RULES + exponentials.RULES).apply(graph)
    return quantization.RULES.apply(graph) if ops.dequantize in keep else graph


@logged
def raise_loops(graph: Graph, keep: Collection[Op]) -> Graph:
    """A lowered `graph`, with scans for its counted loops, and recurrent layers for those that fit.

    This comes after lowering, which leaves a cell in plain arithmetic on constant weights. A layer
    that is not in `keep` is expanded again, to a scan with one input product for all the steps.
    """
    if ops.scan_op not in keep:
        return graph
    graph = loops.raise_scans(graph)
    return recurrent.RULES.apply(graph, expands=lambda op: op not in keep, folds_weights=True)
