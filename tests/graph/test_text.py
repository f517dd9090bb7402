import logging
from textwrap import dedent

import numpy as np

import graphferry as gf
from graphferry import ops
from graphferry.passes.lowering import simplify

X = gf.TensorType("float32", (4, 3))


def test_a_model_prints_as_its_graph():
    weights = ops.constant(np.ones((3, 5), "float32"), name="dense/kernel")
    model = gf.trace(lambda x: {"y": ops.softmax(x @ weights * 0.1, 0)}, x=X)
    assert str(model) == dedent("""\
        graph(%x: float32[4,3]):
          %0: float32[4,5] = matmul(%x, @dense/kernel)
          %1: float32[4,5] = multiply(%0, 0.1)
          %y: float32[4,5] = softmax(%1, axis=0)
          return %y""")


def test_subgraphs_are_indented_and_no_label_is_used_twice():
    def function(x):
        return {"0": ops.cond(ops.reduce_any(x > 0), lambda: [-x], lambda: [x])[0]}

    assert str(gf.trace(function, x=X)) == dedent("""\
        graph(%x: float32[4,3]):
          %1: bool[4,3] = greater(%x, 0.0)
          %2: bool[] = any(%1)
          %0: float32[4,3] = if(%2, %x, %x)
            then_branch(%3: float32[4,3]):
              %4: float32[4,3] = neg(%3)
              return %4
            else_branch(%5: float32[4,3]):
              return %5
          return %0""")


def test_names_stay_text():
    text = str(gf.trace(lambda x: {"a\x1b[2J\nb": -x}, x=gf.TensorType("float32", ["n\x1b"])))
    assert r"%'a\x1b[2J\nb'" in text and "\x1b" not in text and len(text.splitlines()) == 3


def test_only_the_passes_that_change_a_graph_are_logged(caplog):
    graph = gf.trace(lambda x: ops.exp(x) + ops.exp(x), x=X).program.graph
    with caplog.at_level(logging.DEBUG, "graphferry.passes"):
        simplify(graph)
    (message,) = caplog.messages
    assert message.startswith("after ") and message.count("exp(") == 1
