import numpy as np
import pytest

import graphferry as gf
from tests.parity.models import floats, onnx_model

pytestmark = pytest.mark.usefixtures("in_process")

KERNEL, SCALE, SHIFT, DENSE = floats(4, 3, 3, 3), floats(4), floats(4, seed=1), floats(4, 5)
POOL = "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>"


def source(end="Softmax"):
    return onnx_model(
        f"""(float[n,8,8,3] image) => (out) {{
            first = Transpose<perm=[0,3,1,2]>(image)
            sine = Sin(first)
            conv = Conv(sine, kernel)
            last = Transpose<perm=[0,2,3,1]>(conv)
            scaled = Mul(last, scale)
            norm = Add(scaled, shift)
            relu = Relu(norm)
            again = Transpose<perm=[0,3,1,2]>(relu)
            pool = {POOL}(again)
            mean = ReduceMean<keepdims=0>(pool, axes)
            dense = MatMul(mean, w)
            skip = MatMul(mean, v)
            side = Tanh(skip)
            logits = Add(dense, side)
            out = {end}(logits)
        }}""",
        kernel=KERNEL, scale=SCALE, shift=SHIFT, w=DENSE, v=DENSE[::-1], axes=[2, 3],
    )  # fmt: skip


def conversion(*change, end="Softmax"):
    """With other names, channels first, and fused nodes."""
    text = f"""(float[n,3,8,8] input) => (t9) {{
        t0 = Sin(input) t1 = Conv(t0, k, b) t2 = Relu(t1) t3 = {POOL}(t2)
        t4 = GlobalAveragePool(t3) t5 = Flatten(t4) t6 = MatMul(t5, v) t7 = Tanh(t6)
        t8 = Gemm(t5, w, t7) t9 = {end}(t8)
    }}"""
    fused = KERNEL * SCALE[:, None, None, None]
    return onnx_model(
        text.replace(*change or ("", "")),
        k=fused,
        flipped=fused[:, ::-1],
        b=SHIFT,
        w=DENSE,
        v=DENSE[::-1],
    )


@pytest.mark.parametrize("end", ["Softmax", "ArgMax<axis=1>"])
def test_a_right_conversion_raises_no_alarm(end):
    report = gf.verify(source(end), against=conversion(end=end))
    assert report.ok, str(report)
    notes = {tensor.name: tensor.note for tensor in report.tensors}
    assert (notes["conv"], notes["norm"]) == ("no counterpart", "matches t1")


@pytest.mark.parametrize(
    ("change", "ours", "theirs"),
    [
        (("Sin", "Tanh"), "sine", "t0"),
        ((", b)", ")"), "norm", "t2"),
        (("k, b", "flipped, b"), "conv", "t1"),
        (("Relu", "LeakyRelu"), "relu", "t2"),
        (("pads", "count_include_pad=1, pads"), "pool", "t3"),
        (("GlobalAverage", "GlobalMax"), "mean", "t4"),
        (("Tanh", "Erf"), "side", "t7"),
        (("Gemm", "Gemm<alpha=1.01>"), "dense", "t8"),
        (("Softmax", "Softmax<axis=0>"), "out", "t9"),
    ],
)
def test_the_first_node_after_which_nothing_matches_is_named(change, ours, theirs):
    report = gf.verify(source(), against=conversion(*change))
    assert [tensor.node for tensor in report.tensors if not tensor.ok] == [ours]
    assert f"first differs at {theirs} " in report.first_divergence.problem


def test_equal_classes_do_not_vouch_for_the_logits():
    end = "ArgMax<axis=1>"
    report = gf.verify(
        source(end), against=conversion("Gemm", "Gemm<alpha=1.01, beta=1.01>", end=end)
    )
    assert report.outputs["out"].ok
    assert report.first_divergence.node == "dense"


def test_a_match_in_another_branch_or_of_a_shape_does_not_count():
    text = """(float[n,9] x) => (y) {
        a = Sin(x) b = Relu(a) top = ReduceMax(b) size = Shape(b) wide = Expand(top, size)
        y = Add(b, wide)
    }"""
    report = gf.verify(onnx_model(text), against=onnx_model(text.replace("Relu", "Elu")))
    assert report.first_divergence.node == "b"


@pytest.mark.parametrize(("rate", "found"), [(0.0, "y"), (0.5, None)])
def test_a_fault_behind_a_dropout_shows_when_it_is_off(rate, found):
    text = """(float[99] x, float rate) => (y) {
        draws = RandomUniformLike<seed=1.0>(x) keep = GreaterOrEqual(draws, rate)
        mask = Cast<to=1>(keep) a = Sin(x) kept = Mul(a, mask) y = Relu(kept)
    }"""
    feeds, other = {"x": floats(99), "rate": rate}, text.replace("1.0", "2.0")
    verdict = gf.verify(onnx_model(text), feeds, onnx_model(other)).verdict
    assert verdict == ("not verified" if rate else "verified")
    report = gf.verify(onnx_model(text), feeds, onnx_model(other.replace("Relu", "Elu")))
    assert (report.first_divergence and report.first_divergence.node) == found


def test_a_ferry_file_can_be_on_either_side(tmp_path):
    gf.load(source()).save(ferry := tmp_path / "m.ferry")
    wrong = conversion("Relu", "Elu")
    assert gf.verify(source(), against=ferry).ok
    assert gf.verify(ferry, against=conversion()).ok
    assert gf.verify(ferry, against=wrong).first_divergence.node == "relu"
    assert (
        gf.verify(wrong, {"input": np.sin(floats(2, 3, 8, 8))}, ferry).first_divergence.node == "t2"
    )
