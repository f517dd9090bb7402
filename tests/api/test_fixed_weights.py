"""A constant that was built into the graph as a setting can no longer be replaced."""

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import graphferry as gf
from graphferry import ops

X = np.float32([[1, -2], [3, 4]])
TYPE = gf.TensorType("float32", (2, 2))


def counted(count):
    return ops.cast(ops.size_of(count), "float32")


USES = {
    "attribute": lambda x, w: ops.reduce_sum(x, axes=ops.cast(w - 1, "int64")),
    "float attribute": lambda x, w: ops.leaky_relu(x, w * 0.1),
    "size": lambda x, w: counted(ops.tile(x, [1, ops.cast(w, "int64")])),
    "range": lambda x, w: counted(ops.arange(0.0, w, 1.0)),
    "in a branch": lambda x, w: (
        lambda slope: ops.cond(x[0, 0] > 0, lambda: [ops.leaky_relu(x, slope)], lambda: [x])[0]
    )(w * 0.1),
}


def traced(use):
    w, bias = ops.constant(2.0, name="w"), ops.constant(1.0, name="bias")
    return gf.trace(lambda x: use(x, w) * w + bias + x, x=TYPE)


@pytest.mark.parametrize("name", USES)
def test_a_weight_that_is_also_a_setting_is_refused(name, tmp_path):
    model = traced(USES[name])
    model.save(tmp_path / "m.ferry")
    part = gf.load(tmp_path / "m.ferry", outputs=["output"])
    embedded = gf.trace(lambda x: model(x), x=TYPE)
    for copy in (model, part, embedded, model.with_weights({"bias": 1})):
        assert list(copy.weights) == ["bias"]
        assert_array_equal(copy.with_weights({"bias": 2})(X), model(X) + 1)
        with pytest.raises(gf.GraphFerryError, match="'w' decides a shape or a setting"):
            copy.with_weights({"w": 1})
    with pytest.raises(gf.GraphFerryError, match="decides a shape or a setting"):
        gf.grad(model, wrt="w")
    with pytest.raises(gf.GraphFerryError, match="decides a shape or a setting"):
        gf.load(tmp_path / "m.ferry", fixed={"w": 1})


def test_arithmetic_and_comparisons_leave_a_weight_free():
    model = traced(lambda x, w: ops.select(w > 1, x * ops.sqrt(w * w), -x))
    model(X)
    assert_array_equal(model.with_weights({"w": 1})(X), np.ones((2, 2)))


def test_the_scales_of_a_resize_can_be_changed_at_import():
    source = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    g (float[2,2] x) => (float[A,B] y, float[2,2] z) <float[2] s = {1, 2}> {
      y = Resize(x, , s) z = Mul(x, s)
    }""")
    with pytest.raises(gf.GraphFerryError, match="another value with fixed="):
        gf.load(source).with_weights({"s": [1, 3]})
    scales = np.float32([1, 3])
    model = gf.load(source, fixed={"s": scales})
    scales[:] = 0
    np.testing.assert_equal(model(X), (X.repeat(3, 1), X * [1, 3]))
