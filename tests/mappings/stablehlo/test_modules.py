"""XlaCallModule's calling convention, the ops that TensorFlow cannot check, and damaged modules."""

import random
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import jax2tf

import graphferry as gf
from graphferry.errors import suppress_refusal
from graphferry.formats.stablehlo import decoding
from graphferry.importer.detection import open_source
from graphferry.importer.extraction import Part
from graphferry.importer.request import Request
from graphferry.mappings import stablehlo_table
from graphferry.mappings.stablehlo.translation import apply_op
from tests.arrays import assert_close, awkward, floats, ints
from tests.mappings.stablehlo.harness import (
    Case,
    feeds_of,
    graph_def,
    load,
    run_in_tensorflow,
    serialized,
)
from tests.mappings.tensorflow.harness import tf
from tests.robustness.mutation import damaged_bytes

X = floats(4)
TOKEN = "!stablehlo.token"
NEGATE = Case("%0 = stablehlo.negate %x0 : [4xf32] return %0 : [4xf32]", (X,))


def run(graph, *inputs):
    return list(load(graph).run(feeds_of(inputs)).values())


def run_text(text, *inputs):
    return run(Case(text, inputs).graph, *inputs)


@pytest.mark.parametrize("version", range(4, 11))
def test_a_token_goes_in_and_out_in_every_version(version):
    module = serialized(
        f"func.func @main(%t: {TOKEN}, %x: tensor<4xf32>) -> ({TOKEN}, tensor<4xf32>) {{"
        f"%y = stablehlo.abs %x : tensor<4xf32> return %t, %y : {TOKEN}, tensor<4xf32> }}"
    )
    graph = graph_def(module, [X], version=version, has_token_input_output=version < 9)
    assert_close(run(graph, X)[0], abs(X))


@pytest.mark.parametrize("version", [3, 11])
def test_other_versions_are_refused(version):
    with pytest.raises(gf.GraphFerryError, match=f"version {version} is not supported"):
        load(graph_def(NEGATE.module, [X], version=version))


@pytest.mark.parametrize(("platforms", "taken"), [("tpu cpu", np.sin), ("cuda tpu", np.cos)])
def test_the_branch_for_the_cpu_is_taken_or_else_the_first(platforms, taken):
    def function(x):
        return jax.lax.platform_dependent(x, cpu=jax.lax.sin, cuda=jax.lax.cos, tpu=jax.lax.exp)

    module = jax.export.export(jax.jit(function), platforms=platforms.split())(
        X
    ).mlir_module_serialized
    assert_close(run(graph_def(module, [X], platforms=platforms.upper().split()), X)[0], taken(X))


def test_shape_assertions_hold_unless_disabled():
    odd, module = floats(3), Case(lambda x: x + 1, (X,), "2*b").module
    with pytest.raises(gf.GraphFerryError, match="Division had remainder 1"):
        load(graph_def(module, [odd]))
    with pytest.raises(gf.GraphFerryError, match="do not match the polymorphic shapes"):
        run(graph_def(module, [odd], is_open=True), odd)
    assert not any(
        node.op is gf.ops.check
        for node in load(
            graph_def(module, [X], True, disabled_checks=["shape_assertions"])
        ).program.graph.nodes
    )


def test_a_module_calls_back_into_tensorflow():
    def function(x):
        return jax2tf.call_tf(tf.math.softplus, call_tf_graph=True)(x * 2) + 1

    traced = tf.function(jax2tf.convert(function, with_gradient=False), autograph=False)
    model = gf.load(traced.get_concrete_function(tf.TensorSpec([4])).graph.as_graph_def())
    assert_close(model(X), np.logaddexp(X * 2, 0) + 1)


def test_constants_are_weights_and_gradients_pass_through():
    w = floats(4, 3)

    def function(x):
        return jax.nn.logsumexp(jax.nn.gelu(x @ w))

    model = load(Case(function, (X,)).graph)
    (weight,) = model.weights.values()
    assert_close(weight, w)
    assert_close(gf.grad(model)(X), np.asarray(jax.grad(function)(X)))


def test_a_constant_is_one_weight_however_often_its_function_is_called():
    module = serialized(
        """
        func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
            %0 = func.call @layer(%x) : (tensor<4xf32>) -> tensor<4xf32>
            %1 = func.call @layer(%0) : (tensor<4xf32>) -> tensor<4xf32>
            return %1 : tensor<4xf32> }
        func.func @layer(%x: tensor<4xf32>) -> tensor<4xf32> {
            %w = stablehlo.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
            %y = stablehlo.multiply %x, %w : tensor<4xf32>
            return %y : tensor<4xf32> }
        """
    )
    model = load(graph_def(module, [X]))
    assert len(model.weights) == 1
    assert_close(model(X), X * np.float32([1, 4, 9, 16]))


def test_a_tensor_that_many_ops_hold_is_decoded_once_and_counts_as_expanded(monkeypatch):
    held = f'stablehlo.constant dense<"0x{floats(1000).tobytes().hex()}"> : [1000xf32]'
    text = " ".join(f"%{at} = {held}" for at in range(30)) + " return %0 : [1000xf32]"
    case = Case(text, ())
    operations = decoding.decode_module(case.module).functions["main"].operations
    assert len({id(operation.attrs["value"]) for operation in operations}) == 1
    monkeypatch.setattr(gf.LIMITS, "constant_bytes", 100_000)
    with pytest.raises(gf.GraphFerryError, match="constant_bytes"):
        load(case.graph)


def test_a_function_that_writes_a_file_is_refused_and_kept_from_tensorflow(tmp_path):
    @tf.function(autograph=False)
    def write():
        tf.io.write_file(str(tmp_path / "written"), "text")

    function = write.get_concrete_function()
    graph = type(NEGATE.graph).FromString(NEGATE.graph.SerializeToString())
    graph.library.function.append(function.function_def)
    graph.node[1].attr["function_list"].list.func.add(name=function.function_def.signature.name)
    with pytest.raises(gf.GraphFerryError, match="touch"):
        load(graph)
    source, request = open_source(graph), Request(overrides={"WriteFile": lambda *_: None})
    part = Part(source, request, source.translate(request), {}, ())
    with pytest.raises(gf.GraphFerryError, match=r"WriteFile.*not given to TensorFlow"):
        source.format.extract(part)


def test_quantised_types_round_after_each_op():
    levels, coarse = (
        "!quant.uniform<i8:f32, 0.25:-3>",
        "!quant.uniform<i8<-2:5>:f32:0, {0.5, 1.0:1, 2.0, 0.5}>",
    )
    (y,) = run_text(
        f"""
        %0 = stablehlo.uniform_quantize %x0 : ([4xf32]) -> tensor<4x{levels}>
        %w = stablehlo.constant() {{value = dense<[1, 5, -7, 9]> : [4xi8]}} : () -> tensor<4x{levels}>
        %1 = stablehlo.multiply %0, %w : tensor<4x{levels}>
        %2 = stablehlo.uniform_quantize %1 : (tensor<4x{levels}>) -> tensor<4x{coarse}>
        %3 = stablehlo.uniform_dequantize %2 : (tensor<4x{coarse}>) -> [4xf32]
        return %3 : [4xf32]
        """,
        np.float32([0.6, 0.9, -2.9, -1.3]),
    )
    assert_close(y, np.float32([0.5, 2, 4, -1]))


def test_random_draws_lie_in_their_ranges():
    uniform, normal = run_text(
        """
        %s = stablehlo.constant dense<4000> : [1xi64]
        %0 = stablehlo.rng %x0, %x1, %s, distribution = UNIFORM : ([f32], [f32], [1xi64]) -> [4000xf32]
        %1 = stablehlo.rng %x0, %x1, %s, distribution = NORMAL : ([f32], [f32], [1xi64]) -> [4000xf32]
        return %0, %1 : [4000xf32], [4000xf32]
        """,
        np.array(2, "float32"),
        np.array(3, "float32"),
    )
    assert 2 <= uniform.min() < 2.1 < 2.9 < uniform.max() <= 3
    np.testing.assert_allclose([normal.mean(), normal.std()], [2, 3], atol=0.3)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "expected"),
    [
        (
            "chlo.broadcast_subtract",
            [floats(2, 3), floats(2)],
            {"broadcast_dimensions": [0]},
            floats(2, 3) - floats(2)[:, None],
        ),
        (
            "chlo.broadcast_compare",
            [ints(2, 1), ints(3)],
            {"comparison_direction": "LT"},
            ints(2, 1) < ints(3),
        ),
        ("chlo.is_pos_inf", [awkward(16)], {}, np.isposinf(awkward(16))),
        ("chlo.is_neg_inf", [awkward(16)], {}, np.isneginf(awkward(16))),
        ("chlo.constant_like", [X], {"value": 2.5}, np.full(4, 2.5, "float32")),
        (
            "chlo.next_after",
            [awkward(16), awkward(16, 1)],
            {},
            np.nextafter(awkward(16), awkward(16, 1)),
        ),
    ],
)
def test_chlo_ops_by_themselves(name, inputs, attrs, expected):
    def build(**xs):
        return apply_op(
            name, list(xs.values()), attrs, [gf.TensorType(expected.dtype, expected.shape)]
        )[0]

    model = gf.trace(
        build, **{f"x{i}": gf.TensorType(x.dtype, x.shape) for i, x in enumerate(inputs)}
    )
    np.testing.assert_array_equal(model(*inputs), expected, strict=True)


def test_a_composite_runs_its_decomposition():
    function = jax.lax.composite(lambda x, *, by: x * by, "acme.scale")
    case = Case(lambda x: function(x, by=3), (X,))
    assert_close(run(case.graph, X)[0], run_in_tensorflow(case.graph, [X])[0])


def test_every_op_without_a_mapping_is_named():
    text = """
        %0 = stablehlo.custom_call @acme_warp(%x0) : ([4xf32]) -> [4xf32]
        %1 = stablehlo.custom_call @acme_score(%0) : ([4xf32]) -> [4xf32]
        return %1 : [4xf32]
    """
    with pytest.raises(gf.NoOpNameFoundException) as refusal:
        run_text(text, X)
    assert refusal.value.counts == {"@acme_warp": 1, "@acme_score": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("%0 = func.call @main(%x0) : ([4xf32]) -> [4xf32] return %0 : [4xf32]", "call_depth"),
        (
            "%0 = stablehlo.constant dense<1.0> : [9999999999xf32] return %0 : [9999999999xf32]",
            "constant_bytes",
        ),
        (
            '%0 = stablehlo.custom_call @Sharding(%x0) {backend_config = "x"}'
            " : ([4xf32]) -> [4xf32] return %0 : [4xf32]",
            "backend_config='x'",
        ),
        (
            "%0 = stablehlo.custom_call @lapack_spotrf_ffi(%x0)"
            " : ([4xf32]) -> [4xf32] return %0 : [4xf32]",
            "uplo",
        ),
    ],
)
def test_refusals(text, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        run_text(text, X)


@pytest.mark.exhaustive
def test_a_misused_custom_call_is_refused():
    """MLIR checks nothing about a custom call, so any operands and attributes can reach one."""
    rng, refusals = random.Random(0), 0
    names = [name for name in stablehlo_table().mappings if name[0] == "@"]
    names += [
        name.replace("chlo.", "@mhlo.") for name in stablehlo_table().mappings if "chlo." in name
    ]
    inputs = (
        floats(3, 3),
        X,
        ints(2, low=1),
        np.array(2, "int32"),
        np.array(True),
        np.uint64([1, 2]),
    )
    types = ["[3x3xf32]", "[4xf32]", "[2xi32]", "[i32]", "[i1]", "[2xui64]", TOKEN]
    graph = Case("return %x1 : [4xf32]", inputs).graph
    for name in names * 6:
        operands = rng.choices(range(7), k=rng.choice([0, 1, 1, 2, 2, 3, 4, 7]))
        results = rng.choices([*types, "[?xf32]", "tuple<[f32]>"], k=rng.choice([1, 1, 2, 3, 5]))
        keywords = stablehlo_table().find(name.replace("@mhlo.", "chlo.")).keywords - {"site", "**"}
        choices = ["0", "1", "76", "65", "-3", '"PHILOX"', '"LT"', "[1]", "true"]
        attrs = [f"{key} = {rng.choice(choices)}" for key in sorted(keywords)]
        attrs += rng.choice(
            [[], [], ["called_computations = [@main]"], ["indices_of_shape_operands = 1"]]
        )
        text = f"""
            %x6 = stablehlo.create_token : {TOKEN}
            %0:{len(results)} = stablehlo.custom_call {name}({", ".join(f"%x{at}" for at in operands)})
                {{{", ".join(attrs)}}}
                : ({", ".join(types[at] for at in operands)}) -> ({", ".join(results)})
            return %x1 : [4xf32]
        """
        graph.node[len(inputs)].attr["module"].s = Case(text, inputs).module
        try:
            run(graph, *inputs)
        except gf.GraphFerryError:
            refusals += 1
    assert refusals > len(names) * 5


def test_the_refusal_names_the_extra_when_jaxlib_is_missing(monkeypatch):
    graph = NEGATE.graph
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    with pytest.raises(gf.GraphFerryError, match=r"graphferry\[stablehlo\]"):
        load(graph)


def test_a_module_is_read_without_jax_or_tensorflow(tmp_path):
    for name in ("jax", "tensorflow"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import graphferry
graphferry.load("fixtures/jax_cnn.pb")
assert "jaxlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True)


def test_a_decoder_that_has_ended_is_replaced():
    graph = NEGATE.graph
    for process in decoding._WORKERS.values():
        process.kill()
    assert_close(run(graph, X)[0], -X)


@pytest.mark.parametrize("trials", [25, pytest.param(300, marks=pytest.mark.exhaustive)])
def test_damage_gives_a_refusal_or_a_model(trials):
    x, rng, accepted = floats(2, 4), random.Random(trials), 0
    case = Case(
        lambda x: jax.nn.softmax(x.sort()[x.argmax(1)].cumsum(1) @ floats(4, 3)), (x,), "b,4"
    )
    for _ in range(trials):
        graph = type(case.graph).FromString(case.graph.SerializeToString())
        graph.node[1].attr["module"].s = damaged_bytes(case.module, rng)
        with suppress_refusal():
            run(graph, x)
            accepted += 1
    assert accepted < trials
