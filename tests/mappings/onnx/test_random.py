import numpy as np
import pytest
from onnx import TensorProto, helper

import graphferry as gf
from tests.arrays import floats
from tests.mappings.onnx.harness import check, make_model

COUNT = 20000


def draw(op, *inputs, outputs=("y",), **attrs):
    feeds = {f"in{position}": np.asarray(x) for position, x in enumerate(inputs)}
    node = helper.make_node(op, list(feeds), outputs, **attrs)
    model = gf.load(make_model([node], feeds, outputs, 22, "unknown sizes"))
    return list(model.run(feeds, seed=0).values())


@pytest.mark.parametrize(
    ("op", "attrs", "deviation"),
    [
        ("RandomNormal", {"mean": 3.0, "scale": 2.0}, 2),
        ("RandomUniform", {"low": 1.0, "high": 5.0}, 4 / 12**0.5),
    ],
)
def test_distributions(op, attrs, deviation):
    (plain,) = draw(op, shape=[COUNT], seed=1.0, **attrs)
    (like,) = draw(f"{op}Like", np.zeros(COUNT, np.int32), dtype=TensorProto.DOUBLE, **attrs)
    assert (plain.dtype, like.dtype) == (np.float32, np.float64)
    for y in (plain, like):
        assert y.shape == (COUNT,)
        assert (y.mean(), y.std()) == pytest.approx((3, deviation), abs=0.05)


def test_bernoulli():
    (y,) = draw("Bernoulli", np.tile(np.float32([0, 0.2, 1]), (COUNT, 1)), dtype=TensorProto.BOOL)
    assert y.dtype == bool
    assert y.mean(0).tolist() == [0, pytest.approx(0.2, abs=0.01), 1]


def test_multinomial():
    (y,) = draw("Multinomial", np.log(np.float32([[1, 3, 6]])), sample_size=COUNT)
    assert (y.dtype, y.shape) == (np.int32, (1, COUNT))
    assert np.bincount(y[0]) / COUNT == pytest.approx([0.1, 0.3, 0.6], abs=0.01)


def test_dropout_in_training():
    x = floats(COUNT)
    y, kept = draw("Dropout", x, np.float32(0.25), True, outputs=("y", "mask"))
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(y, x * kept / 0.75, 1e-6)


def test_dropout_in_inference():
    x = floats(2, 3)
    check("Dropout", x, np.float32(0.9), np.False_, opset=13, outputs=2)
    check("Dropout", x, opset=7, outputs=2, expected=[x, np.ones_like(x)])
