"""The passes that every graph goes through before it is run or exported."""

from __future__ import annotations

from collections.abc import Callable, Collection

from graphferry.graph import Graph, Node, Op, TensorType, Value, constant, rewrite
from graphferry.graph.dtypes import zeros
from graphferry.graph.text import logged
from graphferry.passes.affine import fold_affine
from graphferry.passes.common_subexpressions import eliminate_common_subexpressions
from graphferry.passes.identities import drop_identities
from graphferry.passes.pruning import prune_control_flow
from graphferry.passes.raising import raise_loops, raise_ops
from graphferry.passes.raising.layers import raise_layers
from graphferry.passes.shape_arithmetic import fold_shape_arithmetic
from graphferry.passes.transposes import sink_transposes
from graphferry.passes.unrolling import unroll_maps


@logged
def lower(
    graph: Graph, keep: Collection[Op] = (), *, has_kernels: bool = True, decompresses: bool = True
) -> Graph:
    """`graph` in the ops that a back end has, with its weights folded.

    The back end has those in `keep`, and, if it is the NumPy core, every op with a kernel. Any
    other op is replaced by its decomposition. One that has none stays. Unless it `decompresses`,
    quantised and float16 weights stay as they are stored.
    """
    return rewrite(
        graph,
        expands=lambda op: op not in keep,
        decomposes=lambda op: not has_kernels and op not in keep,
        folds_weights=True,
        decompresses=decompresses,
    )


def simplify(
    graph: Graph,
    keep: Collection[Op] = (),
    *,
    decompresses: bool = True,
    keeps_weights: Callable[[Node], bool] | None = None,
) -> Graph:
    """Lowered, with no dead or repeated work, few transposes, and batch norms folded."""
    graph = sink_transposes(raise_ops(prune_control_flow(graph), keep))
    graph = drop_identities(lower(graph, keep, decompresses=decompresses))
    return fold_affine(raise_loops(eliminate_common_subexpressions(graph), keep), keeps_weights)


def simplify_for_export(graph: Graph, keep: Collection[Op]) -> Graph:
    """Like `simplify`, for a file: its sizes stay open, and its weights as narrow as they are."""
    graph = unroll_maps(simplify(raise_layers(graph), keep, decompresses=False))
    # Each of these uncovers work for the other.
    graph = tidy(tidy(graph))
    return fold_affine(lower(graph, keep, decompresses=False))


def tidy(graph: Graph) -> Graph:
    """A lowered `graph`, with fewer transposes, less arithmetic on sizes, and nothing repeated."""
    graph = fold_shape_arithmetic(sink_transposes(prune_control_flow(graph)))
    return eliminate_common_subexpressions(graph)


def fold_empty_results(graph: Graph) -> Graph:
    """`graph` with constants for the nodes that are known to give no elements.

    Other runtimes fail on many ways to compute nothing, such as a remainder by a size of 0.
    """
    return rewrite(graph, _as_empty_constants, folds_weights=True)


def _as_empty_constants(node: Node, inputs: list[Value]) -> list[Value] | None:
    shapes = [y.shape if isinstance(y.type, TensorType) else None for y in node.outputs]
    if node.has_effect or not all(shape and 0 in shape and None not in shape for shape in shapes):
        return None
    return [constant(zeros(y.dims, y.dtype)) for y in node.outputs]
