import numpy as np

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from graphferry.passes.pruning import prune_control_flow


def test_only_what_the_result_or_a_check_needs_is_carried():
    def function(x, p):
        def step(i, total, factor, history, checked):
            doubled, _ = ops.cond(p, lambda: [factor * 2, ops.exp(x)], lambda: [factor, x])
            ops.check(checked < 100)
            return [i + 1, total + factor, doubled, ops.sin(history), checked + 1]

        return ops.while_loop(lambda i, *_: i < 3, step, [0, x, x, x, 0])[1]

    types = {"x": gf.TensorType("float32", ()), "p": gf.TensorType("bool", ())}
    graph = prune_control_flow(gf.trace(function, **types).program.graph)
    names = {node.op.name for node in graph.walk()}
    assert "assert" in names
    assert not names & {"sin", "exp"}
    assert Runner(graph)(np.array(1, np.float32), np.array(True)) == [8]
