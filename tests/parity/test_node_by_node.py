import numpy as np
import pytest

import graphferry as gf
from graphferry import ops, testing
from tests.parity.models import floats, onnx_model

pytestmark = pytest.mark.usefixtures("in_process")

WEIGHTS = {"w": floats(6, 6), "k": floats(4, 4, 3), "b": floats(6), "g": floats(6, seed=1)}
WEIGHTS |= {"one": np.int64(1), "order": np.array([2, 0, 1]), "pads": np.array([0, 0, 1, 0, 0, 2])}


def channels_last(function):
    return lambda x, *rest: ops.transpose(function(ops.transpose(x, (0, 2, 1)), *rest), (0, 2, 1))


def conv(flip=1):
    return channels_last(lambda x, k: ops.conv(x, ops.transpose(k, (2, 1, 0))[::flip]))


def pool(op, **attrs):
    return channels_last(lambda x: op(x, (3,), padding=[(1, 1)], **attrs))


def pad(mode):
    return lambda x, _: ops.pad(x, np.array([[0, 0], [0, 0], [1, 2]]), np.float32(0), mode)


# A node, a right mapping for it, and a likely wrong one.
FAULTS = [
    ("Add(a, b)", ops.add, lambda a, b: a + b[::-1]),
    ("Sub(a, b)", ops.subtract, lambda a, b: b - a),
    ("Mul(a, b)", ops.multiply, lambda a, b: a * abs(b)),
    ("Div(a, b)", ops.divide, lambda a, b: ops.floor(a / b)),
    ("Max(a, b)", ops.maximum, ops.minimum),
    ("MatMul(a, w)", lambda a, w: a @ w, lambda a, w: a @ ops.transpose(w, (1, 0))),
    ("Conv(a, k)", conv(), conv(flip=-1)),
    ("MaxPool<kernel_shape=[3], pads=[1,1]>(a)", pool(ops.max_pool), pool(ops.avg_pool)),
    (
        "AveragePool<kernel_shape=[3], pads=[1,1]>(a)",
        pool(ops.avg_pool),
        pool(ops.avg_pool, count_include_pad=True),
    ),
    ("Relu(a)", ops.relu, ops.leaky_relu),
    ("LeakyRelu<alpha=0.2>(a)", lambda a: ops.leaky_relu(a, 0.2), ops.leaky_relu),
    ("Elu(a)", ops.elu, ops.relu),
    ("Sigmoid(a)", ops.sigmoid, lambda a: ops.clip(a / 4 + 0.5, 0, 1)),
    ("Erf(a)", ops.erf, lambda a: ops.tanh(a * 1.2)),
    ("Softplus(a)", ops.softplus, ops.relu),
    ("Exp(a)", ops.exp, lambda a: 2**a),
    ("Floor(a)", ops.floor, lambda a: ops.cast(ops.cast(a, "int32"), "float32")),
    ("Softmax(a)", ops.softmax, lambda a: ops.softmax(a, 1)),
    ("LogSoftmax(a)", ops.log_softmax, lambda a: a),
    ("LayerNormalization(a, g, b)", ops.layer_norm, lambda *x: ops.layer_norm(*x, epsilon=0.01)),
    ("ReduceMean(a)", lambda a: ops.reduce_mean(a, None, True), ops.reduce_mean),
    ("ReduceMax(a)", lambda a: ops.reduce_max(a, None, True), lambda a: a[:1, :1, :1]),
    ("CumSum(a, one)", lambda a, _: ops.cumsum(a, 1), lambda a, _: ops.cumsum(a, 1, True)),
    ("Transpose(a)", lambda a: ops.transpose(a, (2, 1, 0)), lambda a: ops.reshape(a, (6, 4, -1))),
    ("Concat<axis=1>(a, x)", lambda *x: ops.concat(*x, axis=1), lambda *x: ops.concat(*x)),
    ("Gather<axis=1>(a, order)", lambda a, i: ops.gather(a, i, 1), lambda a, _: a[:, :3]),
    ('Pad<mode="reflect">(a, pads)', pad("reflect"), pad("symmetric")),
]


def around(node):
    text = f"(float[n,4,6] x) => (y) {{ a = Asinh(x) here = {node} c = Sin(here) y = Neg(c) }}"
    return onnx_model(text, **WEIGHTS)


@pytest.mark.parametrize(("node", "right", "wrong"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_planted_fault_is_located(node, right, wrong):
    model = around(node)
    report = gf.verify(model, overrides={"here": right})
    assert report.ok, str(report)
    for fault in (lambda *args: right(*args) * 1.001, lambda *args: wrong(*args)):
        report = gf.verify(model, overrides={"here": fault})
        assert [tensor.node for tensor in report.tensors if not tensor.ok] == ["here"]
        assert node.startswith(report.as_dict()["first_divergence"]["op_type"])


def test_a_fault_is_found_although_the_output_hides_it():
    model = onnx_model("(float[9,5] x) => (y) { a = Exp(x) y = ArgMax(a) }")
    overrides = {"a": lambda x: ops.exp(x) * 1.01}
    assert gf.verify(model, overrides=overrides, nodes=False).ok
    assert gf.verify(model, overrides=overrides).first_divergence.node == "a"


def test_small_errors_that_add_up_blame_no_node():
    steps = " ".join(f"x{n + 1} = Neg(x{n})" for n in range(10))
    model = onnx_model(f"(float[5] x0) => (x10) {{ {steps} }}")
    overrides = {"Neg": lambda x: x * -1.0002}
    report = gf.verify(model, overrides=overrides, tolerance=5e-4)
    assert not report.ok and all(tensor.ok for tensor in report.tensors)
    assert "errors add up, first at x3" in report.warnings[0]
    assert gf.verify(model, overrides=overrides, tolerance=3e-3).ok
    assert gf.verify(model, overrides=overrides).first_divergence.node == "x1"


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ("a = Abs(x) b = Neg(a) y = Relu(b)", "is flat"),
        ("m = ReduceMean(x) c = Sub(x, m) y = ReduceMean(c)", "rounding noise"),
    ],
)
def test_an_output_that_proves_nothing_is_flagged(nodes, why):
    report = gf.verify(onnx_model(f"(float[300,7] x) => (y) {{ {nodes} }}"), {"x": floats(300, 7)})
    assert report.ok and why in report.warnings[0]


def test_random_ops_take_the_values_of_the_reference():
    model = onnx_model("(float[50] x) => (y) { r = RandomNormalLike(x) a = Add(x, r) y = Sin(a) }")
    report = gf.verify(model)
    assert report.ok and [t.is_random for t in report.tensors] == [True, False, False]
    assert gf.verify(model, overrides={"y": ops.cos}).first_divergence.node == "y"


def test_a_loop_is_compared_at_its_boundary():
    model = onnx_model(
        """(float[5] x) => (y) {
            loop = Loop(count, "", x) <body = step (int64 i, bool go, float[5] v) => (on, next) {
                on = Identity(go) next = Sin(v)
            }>
            y = Neg(loop)
        }""",
        count=np.int64(3),
    )
    assert [t.name for t in gf.verify(model).tensors] == ["loop", "y"]
    assert gf.verify(model, overrides={"Sin": ops.cos}).first_divergence.node == "loop"


def test_rounding_in_a_sequence_is_allowed_for_in_what_is_read_from_it():
    text = """(float[40,200] x) => (y) {
        rows = SplitToSequence(x)
        sums = SequenceMap(rows) <body = total (float[1,200] v) => (s) {
            m = ReduceMean(v) c = Sub(v, m) s = ReduceSum(c)
        }>
        y = ConcatFromSequence<axis=0>(sums)
    }"""
    assert gf.verify(onnx_model(text), {"x": floats(40, 200)}).first_divergence is None


def test_the_reproducer_holds_one_node(tmp_path):
    gf.verify(around("Add(a, b)"), overrides={"Add": ops.subtract}, reproducer=tmp_path / "case")
    testing.check(tmp_path / "case")
    path = tmp_path / "case" / "model.onnx"
    assert len(gf.load(path).program.graph.nodes) == 1
    feeds = dict(np.load(tmp_path / "case" / "inputs.npz"))
    assert gf.verify(path, feeds, overrides={"Add": ops.subtract}).first_divergence.node == "here"


def test_a_model_that_onnxruntime_rejects_goes_to_the_other_evaluator():
    text = '(float[1,4,9] x) => (y) { y = Conv<auto_pad="SAME_UPPER", dilations=[2]>(x, k) }'
    report = gf.verify(onnx_model(text, k=WEIGHTS["k"]))
    assert report.ok and "onnx.reference" in report.reference and report.warnings
