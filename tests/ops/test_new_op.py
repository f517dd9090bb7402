"""An op with a decomposition, declared in this file alone, works everywhere."""

import numpy as np
import onnxruntime
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS
from tests.arrays import assert_close, floats
from tests.exporter.drivers import Trial

X = floats(6, 3)
KERNEL_CALLS = []


def with_ops(x, /, beta=1.0):
    return x * ops.tanh(ops.softplus(beta * x))


def with_numpy(x, /, beta=1.0):
    KERNEL_CALLS.append(x.shape)
    return x * np.tanh(np.logaddexp(beta * x, 0))


def given_its_decomposition_later():
    op = gf.primitive("acme_mish", types=lambda x, beta: x.type)(with_numpy)
    op.define_decomposition(with_ops)
    return op


DECLARATIONS = {
    "decomposition alone": lambda: gf.composite("acme_mish")(with_ops),
    "composite with a kernel": lambda: gf.composite("acme_mish", kernel=with_numpy)(with_ops),
    "primitive with a decomposition": lambda: gf.primitive("acme_mish", decomposition=with_ops)(
        with_numpy
    ),
    "decomposition added later": given_its_decomposition_later,
}
EXPECTED = with_numpy(X, beta=2.0)


@pytest.fixture(params=DECLARATIONS)
def mish(request):
    yield DECLARATIONS[request.param]()
    del OPS["acme_mish"]


@pytest.fixture
def model(mish):
    return gf.trace(lambda x: mish(x, beta=2.0), x=gf.TensorType("float32", (None, 3)))


def test_runs_by_its_kernel_if_it_has_one(mish, model):
    KERNEL_CALLS.clear()
    assert [node.op for node in model.program.graph.nodes] == [mish]
    assert_close(mish(X, beta=2.0), EXPECTED)
    assert_close(model(X), EXPECTED)
    assert_close(gf.Model(model.program, jit=True)(X), EXPECTED)
    assert len(KERNEL_CALLS) == (3 if mish.kernel else 0)


def test_differentiates(model):
    wide, step = X.astype(np.float64), 1e-6
    slopes = (with_numpy(wide + step, beta=2.0) - with_numpy(wide - step, beta=2.0)) / (2 * step)
    assert_close(gf.grad(model, wrt="x")(X), slopes.astype(np.float32))


def test_runs_in_batches(model, tmp_path):
    gf.run_batches(model, {"x": X}, tmp_path / "y.npz", batch_size=4)
    assert_close(np.load(tmp_path / "y.npz")["output"], EXPECTED)


def test_stays_one_node_in_a_ferry_file(mish, model, tmp_path):
    model.save(tmp_path / "m.ferry")
    loaded = gf.load(tmp_path / "m.ferry")
    assert [node.op for node in loaded.program.graph.nodes] == [mish]
    assert_close(loaded(X), EXPECTED)


def test_exports_to_onnx(model, tmp_path):
    model.save(tmp_path / "m.onnx")
    assert_close(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": X})[0], EXPECTED)


def test_exports_to_tensorflow(model, tmp_path):
    from tests.exporter.test_tensorflow_rules import run_in_tensorflow

    assert_close(run_in_tensorflow(Trial(model, {"x": X}), tmp_path)[0], EXPECTED)


def test_a_kernel_alone_needs_a_type_rule():
    with pytest.raises(gf.GraphFerryError, match="needs `types`"):
        gf.primitive("acme_mish")(with_numpy)
    assert "acme_mish" not in OPS
