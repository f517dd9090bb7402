import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry.cli import main
from graphferry.limits import LimitExceeded, current_limits

COUNTING = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
    g (int64 n, float[N] x) => (float[N] y) {
        y = Loop (n, , x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] u) {
            d = Identity (c)
            u = Add (v, x)
        }>
    }""")
ONE = np.ones(1, np.float32)


def test_limits_hold_for_the_import_and_leave_the_defaults_alone():
    with pytest.raises(LimitExceeded, match="nesting_depth limit of 0"):
        gf.load(COUNTING, limits=gf.Limits(nesting_depth=0))
    assert current_limits() is gf.LIMITS
    assert gf.Limits() == gf.LIMITS
    with pytest.raises(gf.GraphFerryError, match="limits= takes"):
        gf.load(COUNTING, limits={"nodes": 5})


@pytest.mark.parametrize(
    "derive",
    [lambda m: m, gf.grad, lambda m: m.with_weights({}), lambda m: pickle.loads(pickle.dumps(m))],
)
def test_a_model_keeps_its_limits(derive):
    strict = derive(gf.load(COUNTING, limits=gf.Limits(loop_iterations=50)))
    plain = derive(gf.load(COUNTING))
    with ThreadPoolExecutor(2) as pool:
        refused, allowed = (pool.submit(model, 60, ONE) for model in (strict, plain))
    assert allowed.result() == [61]
    assert "loop_iterations limit of 50" in str(refused.exception())
    assert strict(10, ONE) == [11]


def test_only_a_model_without_limits_follows_the_defaults(monkeypatch):
    plain, own = gf.load(COUNTING), gf.load(COUNTING, limits=replace(gf.LIMITS))
    monkeypatch.setattr(gf.LIMITS, "loop_iterations", 5)
    assert own(6, ONE) == [7]
    with pytest.raises(LimitExceeded):
        plain(6, ONE)


@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_batches_run_under_the_limits_of_the_model(workers, tmp_path, monkeypatch):
    model = gf.load(COUNTING, limits=gf.Limits(loop_iterations=100))
    monkeypatch.setattr(gf.LIMITS, "loop_iterations", 5)
    inputs = {"n": np.array(20), "x": np.ones(8, np.float32)}
    gf.run_batches(model, inputs, tmp_path / "y.npz", 4, whole=["n"], workers=workers)
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [21] * 8


def test_the_command_line_assigns_to_no_default(tmp_path, monkeypatch):
    onnx.save(COUNTING, path := tmp_path / "m.onnx")
    assign = gf.Limits.__setattr__

    def guarded(limits, name, value):
        assert limits is not gf.LIMITS
        assign(limits, name, value)

    monkeypatch.setattr(gf.Limits, "__setattr__", guarded)
    words = ["convert", str(path), "-o", str(tmp_path / "m.ferry"), "--limit", "nesting_depth=0"]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 2
    assert "nesting_depth limit of 0" in result.output
    assert current_limits() is gf.LIMITS
