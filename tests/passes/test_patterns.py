import numpy as np
import pytest

from graphferry import ops
from graphferry.graph import Builder, TensorType
from graphferry.passes.patterns import Call, Named, Rules, Scaled, Sole, constant

X = Named("x")


def graph_of(function, dtype="float32"):
    with Builder() as builder:
        result = function(*(builder.input(TensorType(np.dtype(dtype), (3,))) for _ in "ab"))
        return builder.finish(result if isinstance(result, tuple) else [result])


@pytest.mark.parametrize(
    ("pattern", "function", "fits"),
    [
        (X * Call(ops.exp, X), lambda a, b: ops.exp(a) * a, True),
        (X * Call(ops.exp, X), lambda a, b: ops.exp(a) * b, False),
        (X / Call(ops.exp, X), lambda a, b: ops.exp(a) / a, False),
        (X * (1 / 3), lambda a, b: a * 0.33333334, True),
        (X * (1 / 3), lambda a, b: a * 0.33333, False),
        (X * 1, lambda a, b: a * 1.0000001, False),
        (X * 2, lambda a, b: a * np.full((1, 1), 2, "float32"), False),
        (X + constant("c"), lambda a, b: a + b, False),
        (Call(ops.softmax, axis=0), lambda a, b: ops.softmax(a, 0), True),
        (Call(ops.softmax, axis=0), lambda a, b: ops.softmax(a, -1), False),
        (Sole(Call(ops.exp)) + X, lambda a, b: ops.exp(a) + b, True),
        (Sole(Call(ops.exp)) + X, lambda a, b: ((e := ops.exp(a)) + b, e), False),
    ],
)
def test_what_fits(pattern, function, fits):
    graph = graph_of(function)
    assert (pattern.first(graph.outputs[0], graph.reader_counts()) is not None) == fits


def test_factors_are_gathered_from_every_place():
    pattern = Scaled(Scaled(Call(ops.exp), "c") * Scaled(Call(ops.sin), "c"), "c")
    graph = graph_of(lambda a, b: -(3 * ops.exp(a)) * ops.sin(b) / 4)
    assert pattern.first(graph.outputs[0])["c"] == -0.75


def test_rules_are_tried_in_order_and_reach_into_branches():
    rules = Rules()
    rules.on(Call(ops.exp))(lambda found, rewriter: None)
    rules.on(Call(ops.exp, Call(ops.log, X)))(lambda found, rewriter: rewriter.new(found["x"]))
    graph = graph_of(lambda a, b: ops.cond(a[0] > 0, lambda: [ops.exp(ops.log(b))], lambda: [a])[0])
    assert not {ops.exp, ops.log} & {node.op for node in rules.apply(graph).walk()}
    untouched = graph_of(lambda a, b: a + b)
    assert rules.apply(untouched) is untouched
