"""A bug of ours is an InternalError wherever it strikes, and a user's bug is never one."""

import random
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry import ops
from graphferry.cli import main
from graphferry.errors import at_node
from graphferry.graph import Builder, Source, TensorType
from graphferry.graph.interpreter import Runner
from graphferry.ops.rules import like_input
from tests.robustness.models import X, onnx_model, onnx_network, tensorflow_network
from tests.robustness.mutation import damaged_message, is_refused

planted = pytest.mark.expects_internal_error


def typo(*args, **kwargs):
    return args.shpae


@planted
@pytest.mark.parametrize("kind", [AttributeError, TypeError, AssertionError, NameError, KeyError])
def test_the_node_is_named(kind):
    with (
        pytest.raises(
            gf.InternalError, match=rf"(?s)node 'n' \(Op\).*{kind.__name__}.*bug in graph"
        ),
        Builder() as builder,
        builder.at(Source("outer", "Loop")),
        builder.at(Source("n", "Op")),
    ):
        raise kind("oops")


def test_what_numpy_says_of_bad_shapes_is_a_refusal():
    assert type(at_node("n", "Op", ValueError("shapes differ"))) is gf.GraphFerryError


@planted
@pytest.mark.parametrize(
    ("network", "target"),
    [
        (onnx_network, "graphferry.mappings.onnx.convolution.window_geometry"),
        (onnx_network, "graphferry.importer.onnx.nodes.by_name"),
        (onnx_network, "graphferry.ops.convolution.plan_sweeps"),
        (tensorflow_network, "graphferry.importer.tensorflow.nodes.decode_attr"),
    ],
)
def test_mutation_tests_see_a_planted_typo(network, target, monkeypatch):
    monkeypatch.setattr(target, typo)
    rng = random.Random(0)
    with pytest.raises(gf.InternalError, match="shpae"):
        [is_refused(damaged_message(network(), rng), [X]) for _ in range(20)]


@planted
def test_folding_and_running_do_not_hide_a_bug(monkeypatch):
    monkeypatch.setattr(ops.argmax, "kernel", typo)
    text = "g (float[2] x) => (int64[1] y) <int64[2] c = {{1, 2}}> {{ y = ArgMax ({}) }}"
    with pytest.raises(gf.InternalError, match="node 'y'"):
        gf.load(onnx_model(text.format("c")))
    model = gf.load(onnx_model(text.format("x")))
    for run in (model, Runner(model.program.graph)):
        with pytest.raises(gf.InternalError, match="node 'y'"):
            run(np.ones(2, "float32"))


@planted
@pytest.mark.parametrize("command", ["inspect", "convert"])
@pytest.mark.parametrize("suffix", [".onnx", ".ferry"])
def test_exit_status(command, suffix, tmp_path, monkeypatch):
    gf.load(onnx_network()).save(path := tmp_path / f"m{suffix}")
    monkeypatch.setattr("graphferry.ops.convolution.plan_sweeps", typo)
    options = ["-o", str(tmp_path / "out.onnx")] if command == "convert" else []
    result = CliRunner().invoke(main, [command, str(path), *options])
    assert result.exit_code == 70
    assert "bug in graphferry" in result.output
    assert "damaged" not in result.output


def test_an_override_is_the_users():
    for override in (typo, lambda: None):
        with pytest.raises(gf.GraphFerryError, match=r"node 'u'.*your mapping of Softmax raised"):
            gf.load(onnx_network(), overrides={"Softmax": override})


def test_a_custom_op_is_the_users():
    @gf.primitive("faulty", types=like_input, is_registered=False)
    def faulty(x, /):
        return x.shpae

    model = gf.trace(lambda x: faulty(x), x=TensorType("float32", (2,)))
    with pytest.raises(gf.GraphFerryError, match="your op 'faulty' raised AttributeError"):
        model(np.ones(2, "float32"))


def test_no_test_passes_on_an_internal_error(pytester):
    pytester.makeconftest((Path(__file__).parents[1] / "conftest.py").read_text())
    pytester.makepyfile("""
        import contextlib, pytest, graphferry as gf

        def test_raises():
            with pytest.raises(gf.GraphFerryError):
                raise gf.InternalError("bug")

        def test_swallows():
            with contextlib.suppress(gf.GraphFerryError):
                raise gf.InternalError("bug")

        def test_skips():
            pytest.skip(str(gf.InternalError("bug")))

        @pytest.mark.xfail
        def test_is_known_to_fail():
            raise gf.InternalError("bug")

        def test_refuses():
            with pytest.raises(gf.GraphFerryError):
                raise gf.GraphFerryError("no")
    """)
    pytester.runpytest_inprocess().assert_outcomes(failed=4, passed=1)
