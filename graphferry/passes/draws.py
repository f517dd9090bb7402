"""Finding the nodes that make a model's outputs random."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Graph, Node, Program, constant, rewrite
from graphferry.passes.pruning import prune_control_flow


def random_nodes(program: Program) -> list[Node]:
    """Those that draw new numbers in each run, with the optional inputs at their defaults.

    A stateless generator counts if its seed is state, which is how Keras 3 draws.
    """
    graph = program.graph
    if not any(node.is_random or node.op is ops.philox for node in graph.walk()):
        return []
    swap = {program.input_values[name]: constant(x) for name, x in program.defaults.items()}
    graph = Graph(graph.inputs, graph.nodes, graph.outputs[: len(program.outputs)])
    graph = prune_control_flow(rewrite(graph, swap=swap))
    stateful, found = set(graph.inputs[len(program.inputs) :]), []
    for node in graph.nodes:
        if reads_state := not stateful.isdisjoint(node.inputs):
            stateful.update(node.outputs)
        for inner in Graph((), (node,), ()).walk():
            if (inner.is_random and not inner.subgraphs) or (
                reads_state and inner.op is ops.philox
            ):
                found.append(inner)
    return found
