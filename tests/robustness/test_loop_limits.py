"""Loops that would pass the limit are refused early, and others are not refused at all.

Unless a test lowers the limit, running up to it would take minutes.
"""

import itertools
import operator

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import Builder, TensorType
from graphferry.graph.interpreter import Runner
from graphferry.limits import LimitExceeded
from graphferry.ops.loop_limits import fewest_iterations
from tests.robustness.models import onnx_model

ONE = np.float32(1)
MOST = 2**63 - 1
KEEP = "on = Identity (go)"


def loop(result, count, start, condition=KEEP, step="u = Sin (v)", suffix=""):
    i, go, v, on, u = (name + suffix for name in ("i", "go", "v", "on", "u"))
    return f"""{result} = Loop ({count}, , {start})
        <body = b (int64 {i}, bool {go}, float {v}) => (bool {on}, float {u})
            {{ {condition} {step} }}>"""


def nested(count):
    inner = loop("u", count, "v", "on2 = Identity (go2)", "u2 = Sin (v2)", "2")
    return loop("y", count, "x", step=inner)


def model_of(body, inputs="", n=0):
    constants = f"<int64 n = {{{n}}}, int64 most = {{{MOST}}}, float top = {{100}}>"
    return onnx_model(f"g (float x{inputs}) => (float y) {constants} {{ {body} }}")


@pytest.fixture(params=["plan", "interpreter"])
def run(request):
    if request.param == "plan":
        return lambda source, *args: gf.load(source)(*args)
    return lambda source, *args: Runner(gf.load(source).program.graph)(*map(np.asarray, args))[0]


@pytest.mark.parametrize(
    ("body", "n"),
    [
        (loop("y", "n", "x"), 10**12),
        (loop("z", "n", "top") + " y = Add (x, z)", 10**12),
        (loop("y", "most", "x", "on = Less (i, n)"), 10**12),
        (loop("y", '""', "x"), 0),
        (nested("n"), 10**6),
    ],
    ids=["counted", "constant", "condition in the body", "no end", "nested"],
)
def test_a_known_count_is_refused_at_import(body, n):
    with pytest.raises(LimitExceeded, match=r"node .* \(Loop\).*loop_iterations limit"):
        gf.load(model_of(body, n=n))


@pytest.mark.parametrize("version", [1, 2])
def test_tensorflow_loops(version):
    import tensorflow as tf

    def graph_def(count):
        def repeat(step, x):
            first = [tf.constant(count, tf.int64), x]
            return tf.while_loop(lambda i, x: i > 0, lambda i, x: [i - 2, step(x)], first)[1]

        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, [], "x")
            tf.identity(repeat(lambda x: repeat(lambda x: x + 1, x), x), "y")
        return graph.as_graph_def()

    if version == 1:
        tf.compat.v1.disable_control_flow_v2()
    try:
        short, long = graph_def(6), graph_def(10**6)
    finally:
        tf.compat.v1.enable_control_flow_v2()
    assert gf.load(short, outputs=["y"])(ONE) == 10
    with pytest.raises(LimitExceeded, match="250,000,500,000 is over the loop_iterations"):
        gf.load(long, outputs=["y"])


@pytest.mark.parametrize(("body", "count"), [(loop("y", "m", "x"), 10**12), (nested("m"), 10**6)])
def test_a_count_that_is_fed_is_refused_before_the_first_step(run, body, count):
    source = model_of(body, ", int64 m")
    assert run(source, ONE, np.int64(1)) == np.sin(ONE)
    with pytest.raises(LimitExceeded, match=r"1,000,00\d,000,000 is over"):
        run(source, ONE, np.int64(count))


def test_a_long_loop_in_a_branch_is_refused_only_if_taken(run):
    branches = f"""then_branch = t () => (float a) {{ {loop("a", "n", "x")} }},
        else_branch = e () => (float b) {{ b = Neg (x) }}"""
    source = model_of(f"y = If (p) <{branches}>", ", bool p", n=10**12)
    assert run(source, ONE, np.False_) == -1
    with pytest.raises(LimitExceeded):
        run(source, ONE, np.True_)


@pytest.mark.parametrize("count", ["most", '""'])
def test_a_real_exit_decides(run, count):
    source = model_of(loop("y", count, "x", "u = Add (v, v)", "on = Less (u, top)"))
    assert run(source, ONE) == 128
    for stuck in (0, -1):
        with pytest.raises(LimitExceeded, match="loop_iterations limit"):
            run(source, np.float32(stuck))


def test_a_slow_exit_is_no_cycle(run):
    step = "d = Constant <value_float = 0.03125> () u = Add (v, d)"
    assert run(model_of(loop("y", "most", "x", step, "on = Less (u, top)")), ONE) == 100


def test_a_random_exit_is_no_cycle():
    draw = "r = RandomUniformLike (v) p = Constant <value_float = 0.0005> () on = Greater (r, p)"
    model = gf.load(model_of(loop("y", "most", "x", draw, "u = Add (v, top)")))
    assert max(model.run({"x": ONE}, seed)["y"] for seed in range(4)) > 100 * 1100


def test_inner_iterations_add_up(run, monkeypatch):
    inner = loop("u", "most", "v", "u2 = Add (v2, x)", "on2 = Less (i2, k)", "2")
    source = model_of(loop("y", "n", "x", step=f"k = Add (i, i) {inner}"), n=10)
    monkeypatch.setattr(gf.LIMITS, "loop_iterations", 110)
    assert run(source, ONE) == run(source, ONE) == 101
    monkeypatch.setattr(gf.LIMITS, "loop_iterations", 109)
    with pytest.raises(LimitExceeded):
        run(source, ONE)


@pytest.mark.parametrize(
    ("op", "holds"),
    [
        (ops.less, operator.lt),
        (ops.less_equal, operator.le),
        (ops.greater, operator.gt),
        (ops.greater_equal, operator.ge),
        (ops.not_equal, operator.ne),
    ],
)
def test_counts_are_exact_up_to_overflow(op, holds):
    for order in (1, -1):
        with Builder() as builder:
            first, end, by = (builder.input(TensorType("int8", ())) for _ in range(3))
            node = ops.while_loop(
                lambda i, pair=(end, order): op(*(i, pair[0])[:: pair[1]]),
                lambda i, by=by: [i + by],
                [first],
            )[0].node
        for start, bound, stride in itertools.product((-7, 0, 6), (-128, 0, 6, 127), (-3, 1, 2)):
            steps, i = 0, start
            while -128 <= i <= 127 and holds(*(i, bound)[::order]):
                steps, i = steps + 1, i + stride
            inputs = [np.array(x, "int8") for x in (start, bound, stride)]
            assert fewest_iterations(inputs, node.regions) == steps
