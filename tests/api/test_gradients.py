import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphferry as gf
from graphferry import ops
from graphferry.graph import Builder, Program, Source

VECTOR = gf.TensorType("float64", (None,))
X = np.array([0.5, -1.5, 2.0])
W = np.array([1.0, 2.0, 3.0])


@pytest.fixture
def layered():
    """loss = sum(hidden ** 2), hidden = x * w, with the names that an importer gives."""
    with Builder() as builder:
        x, w = builder.input(VECTOR), ops.constant(W, name="w")
        with builder.at(Source("hidden", "Mul")):
            hidden = x * w
        loss = ops.reduce_sum(ops.square(hidden))
        names = {"x:0": x, "w:0": w, "hidden:0": hidden, "copy:0": hidden, "loss:0": loss}
        graph = builder.finish([loss, hidden], names)
    return gf.Model(Program(graph, ("x:0",), ("loss:0", "hidden:0")))


def test_inputs_weights_and_intermediates_come_in_the_order_asked(layered):
    results = gf.grad(layered, of="loss", wrt=["w:0", "hidden", "x:0"]).run({"x": X})
    assert list(results) == ["d_w:0", "d_hidden", "d_x:0"]
    assert_allclose(list(results.values()), [2 * W * X * X, 2 * X * W, 2 * W * W * X])


def test_a_gradient_is_differentiated_again_and_saved(layered, tmp_path):
    second = gf.grad(gf.grad(layered, "loss", "x"), wrt=["x", "w"])
    second.save(tmp_path / "second.ferry")
    for model in (second, gf.load(tmp_path / "second.ferry")):
        assert_allclose(model(X), [2 * W * W, 4 * W * X])


def test_a_tensor_downstream_of_the_target_has_zero_gradient(layered):
    assert gf.grad(layered, of="hidden", wrt="loss")(X) == 0
    assert_array_equal(gf.grad(layered, of="w", wrt="w")(X), [1, 1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"of": "los"}, "Did you mean 'loss:0'"),
        ({"of": "loss", "wrt": ["z"]}, "no tensor named 'z'"),
        ({"of": "loss", "wrt": []}, "one or more"),
        ({"of": "loss", "wrt": ["x", "x"]}, "each once"),
        ({"of": "loss", "wrt": ["copy"]}, "merged with the equal tensor 'hidden:0'"),
        ({}, "of= must name one of"),
    ],
)
def test_bad_names_are_refused(layered, arguments, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.grad(layered, **arguments)


def test_unknown_sizes_may_broadcast():
    model = gf.grad(gf.trace(lambda a, b: a * b, a=VECTOR, b=VECTOR))
    for_a, for_b = model([2.0], X)
    assert_allclose(for_a, [X.sum()])
    assert_allclose(for_b, [2, 2, 2])


def test_transposes_that_cancel_do_not_hide_the_tensor_between_them():
    def function(x):
        between = ops.transpose(x, (1, 0))
        return {"between": between, "y": 3 * ops.transpose(between, (1, 0))}

    model = gf.trace(function, x=gf.TensorType("float32", (1, 2)))
    assert_array_equal(gf.grad(model, "y", "between")([[1, 2]]), [[3], [3]])


def test_only_ops_on_the_path_matter():
    def function(x, other):
        residual, _ = ops.encode_threshold(other, 1.0)
        blocked = ops.stop_gradient(ops.encode_threshold(x, 1.0)[0])
        return x * residual + blocked

    model = gf.trace(function, x=VECTOR, other=VECTOR)
    assert_allclose(gf.grad(model, wrt="x")(X, W), W - 1)


def test_an_op_without_a_gradient_is_named_with_its_node():
    def function(x):
        with gf.graph.current_builder().at(Source("squeeze/it", "Encode")):
            return ops.encode_threshold(x)[0] * 2

    with pytest.raises(gf.GraphFerryError, match=r"'squeeze/it'.*encode_threshold has no.*quantis"):
        gf.grad(gf.trace(function, x=VECTOR))


def test_complex_values_are_refused():
    with pytest.raises(gf.GraphFerryError, match="complex values"):
        gf.grad(gf.trace(lambda x: abs(ops.cast(x, "complex128")), x=VECTOR))
    with pytest.raises(gf.GraphFerryError, match="only real tensors"):
        gf.grad(gf.trace(lambda x: abs(x), x=gf.TensorType("complex64", ())), wrt="x")


def test_a_composite_with_a_rule_is_not_expanded():
    # The maximum that defines relu would give the gradient at zero to x.
    assert_array_equal(gf.grad(gf.trace(lambda x: ops.relu(x), x=VECTOR))([-1, 0, 1]), [0, 0, 1])


def test_state_advances_as_in_the_model():
    with Builder() as builder:
        x, total = builder.input(VECTOR), builder.input(VECTOR)
        graph = builder.finish([x * total, total + x])
    model = gf.grad(gf.Model(Program(graph, ("x",), ("y",), state={"total": W})))
    assert_allclose([model(X), model(X)], [W, W + X])


def test_a_long_chain_needs_no_recursion():
    def function(x):
        for _ in range(1500):
            x = -x
        return x

    assert_array_equal(gf.grad(gf.trace(function, x=VECTOR))(X), [1, 1, 1])
