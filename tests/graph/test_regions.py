"""What an op declares about its subgraphs, and the interpreter's hook, which follows them."""

from collections import Counter

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS
from graphferry.graph.interpreter import Runner, run_node

SCALAR = gf.TensorType("float32", ())


def nested(x, limit, factor):
    def step(y):
        return ops.cond(y < 4, lambda: [y * factor], lambda: [y + x])

    return ops.while_loop(lambda y: y < limit, step, [x])[0]


@pytest.fixture
def graph():
    return gf.trace(nested, x=SCALAR, limit=SCALAR, factor=SCALAR).program.graph


def test_regions_tell_state_from_captures(graph):
    (loop,), (x, limit, factor) = graph.nodes, graph.inputs
    condition, body = loop.regions
    assert (condition.is_condition, body.is_condition) == (True, False)
    assert condition.initial(loop.inputs) == body.initial(loop.inputs) == [x]
    assert condition.captures(loop.inputs) == [limit]
    assert set(body.captures(loop.inputs)) == {x, factor}
    assert (*body.state, *body.captured) == body.graph.inputs


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.regions and op.samples])
def test_regions_cover_every_subgraph_and_its_inputs(name):
    for inputs, attrs in OPS[name].samples():
        regions = OPS[name].regions(**attrs)
        assert [r.graph for r in regions] == [a for a in attrs.values() if hasattr(a, "nodes")]
        for region in regions:
            assert [x.dtype for x in region.graph.inputs] == [
                np.asarray(x).dtype for x in region.arguments(inputs)
            ]


def test_a_hook_sees_and_changes_the_nodes_of_subgraphs(graph):
    seen = Counter()

    def hook(node, inputs):
        seen[node.op.name] += 1
        results = run_node(node, inputs, hook)
        return [results[0] + np.float32(1)] if node.op is ops.multiply else results

    # 1 -> 3 -> 7 -> 8, where the graph alone would go 1 -> 2 -> 4 -> 5 -> ...
    assert Runner(graph, hook)(*(np.array(n, np.float32) for n in (1, 8, 2))) == [8]
    assert (seen["while"], seen["if"], seen["multiply"], seen["add"]) == (1, 3, 2, 1)
