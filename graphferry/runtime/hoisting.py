"""Moving out of a loop the work that does not have to be done step by step."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Graph, Node, Value, current_builder, rewrite
from graphferry.graph.dtypes import is_float
from graphferry.graph.text import logged
from graphferry.runtime.schedule.steps import fits_buffer


@logged
def hoist(graph: Graph) -> Graph:
    loops = (node for node in graph.walk() if node.op in (ops.while_op, ops.scan_op))
    looped = {node for loop in loops for part in loop.subgraphs for node in part.nodes}
    if not looped:
        return graph

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        if node not in looped:
            return None
        builder = current_builder()
        if _cannot_fail(node, inputs) and not any(map(builder.holds, inputs)):
            with builder.outside():
                return node.op(*inputs, **node.attrs)
        if node.op is ops.matmul and (picked := inputs[0].made_by(ops.gather)):
            # One product for all the steps of a sequence, as in a recurrent layer.
            (rows, step), weights = picked.inputs, inputs[1]
            rows = next((outer for outer, inner in builder.captures.items() if inner is rows), rows)
            is_step = step.shape == () and step.node is None and picked.attrs["axis"] == 0
            is_outer = not (builder.holds(rows) or builder.holds(weights) or rows.is_constant)
            if is_step and is_outer and weights.rank == 2 and _cannot_fail(node, [rows, weights]):
                with builder.outside():
                    products = rows @ weights
                return ops.gather(products, step, **picked.attrs)
        return None

    return rewrite(graph, rule, folds_weights=True)


def _cannot_fail(node: Node, inputs: list[Value]) -> bool:
    """A loop may run no step at all, and must then raise no error."""
    if node.op is ops.matmul and inputs[1].rank == 2 and (inputs[0].rank or 0) > 1:
        return inputs[0].dims[-1] == inputs[1].dims[0] is not None
    if not all(fits_buffer(x.type) for x in inputs):
        return False
    return node.op.never_fails and (is_float(inputs[-1].dtype) or not node.op.elementwise)
