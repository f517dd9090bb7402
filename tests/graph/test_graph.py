"""The core: building, folding, subscripts, feeds, tracing and interpreting."""

import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS, Builder, Source, TensorType, subgraph
from graphferry.graph.feeds import conform, spelling
from graphferry.graph.interpreter import Runner
from graphferry.ops.rules import like_input
from graphferry.passes.lowering import lower

ROWS = TensorType("float32", (None, 3))


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def graph_of(function, type=ROWS):
    return gf.trace(lambda x: function(x), x=type).program.graph


def test_dead_nodes_are_dropped_but_checks_stay():
    def function(x):
        ops.sin(x)
        ops.check(x > 0, message="must be positive")
        return -x

    assert op_names(graph_of(function)) == ["greater", "assert", "neg"]


def test_a_subgraph_captures_only_what_it_uses():
    with Builder() as builder:
        used, unused = builder.input(ROWS), builder.input(ROWS)
        graph, captures = subgraph(lambda: [-unused, used + used][1:])
    assert captures == [used]
    assert len(graph.inputs) == 1 and op_names(graph) == ["add"]


def test_a_value_cannot_leave_its_graph():
    leaked = graph_of(lambda x: x).inputs[0]
    with pytest.raises(gf.GraphFerryError, match="another graph"):
        graph_of(lambda x: x + leaked)
    with pytest.raises(gf.GraphFerryError, match="inside the function"):
        ops.neg(leaked)


def test_errors_name_the_source_node():
    with Builder() as builder:
        x = builder.input(ROWS)
        with pytest.raises(gf.GraphFerryError, match=r"'sum' \(AddV2\).*do not broadcast"):  # noqa: SIM117
            with builder.at(Source("sum", "AddV2")):
                x + np.ones(2, np.float32)


@pytest.mark.parametrize("number", [0.5, [1, 0.5], 300, float("nan"), 1j])
def test_a_python_number_must_fit_the_dtype(number):
    with pytest.raises(gf.GraphFerryError, match="is not a value of int8"):
        graph_of(lambda x: x + number, TensorType("int8", (2,)))


def test_dtypes_are_never_promoted():
    assert graph_of(lambda x: x * 2.0, TensorType("int8")).outputs[0].dtype == np.int8
    with pytest.raises(gf.GraphFerryError, match="float32 and float64"):
        graph_of(lambda x: x + np.ones(3))


def test_constants_fold_and_weights_wait_for_lowering():
    ones = np.ones(3, np.float32)
    assert op_names(graph_of(lambda x: x + -ops.constant(ones))) == ["add"]
    graph = graph_of(lambda x: x + -ops.constant(ones, name="w"))
    assert op_names(graph) == ["neg", "add"]
    assert op_names(lower(graph)) == ["add"]


def test_transposes_cancel_when_lowering():
    graph = graph_of(lambda x: ops.transpose(ops.transpose(x, (1, 0)), (1, 0)))
    assert op_names(lower(graph)) == []


def test_known_sizes_pass_through_shape_arithmetic():
    graph = graph_of(lambda x: ops.reshape(x, [ops.size_of(x, 0), 1, ops.size_of(x, 1) * 2 // 2]))
    assert graph.outputs[0].shape == (None, 1, 3)
    assert graph_of(lambda x: ops.shape_of(x)[1] + 1).outputs[0].known == 4


def test_a_large_constant_is_not_folded_and_a_huge_one_is_refused():
    assert op_names(graph_of(lambda x: ops.arange(0, 2**26, 1))) == ["range"]
    with pytest.raises(gf.GraphFerryError, match="constant_bytes"):
        graph_of(lambda x: ops.arange(0, 2**40, 1))


def test_a_fold_that_fails_waits_for_the_run():
    model = gf.trace(lambda: ops.constant(1) // 0)
    with pytest.raises(gf.GraphFerryError, match="division by zero"):
        model()


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.data())
def test_subscripts_agree_with_numpy(data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for declared in (shape, [None] * len(shape), None):
        model = gf.trace(lambda x: x[key], x=TensorType(x.dtype, declared))
        assert_array_equal(model(x), x[key], strict=True)
        if declared is shape:
            assert model.outputs["output"].shape == x[key].shape


@pytest.mark.parametrize("step", [-2, -1, 1, 3])
def test_bounds_may_be_computed(step):
    scalar, x = TensorType("int64", ()), np.arange(7)
    model = gf.trace(
        lambda x, i, step: {"from": x[i::step], "to": x[:i:step], "at": x[i]},
        x=TensorType("int64", [None]),
        i=scalar,
        step=scalar,
    )
    for i in range(-7, 7):
        np.testing.assert_equal(model(x, i, step), (x[i::step], x[:i:step], x[i]))


@pytest.mark.parametrize("key", [(0, 0, 0), (..., ...), ([0], [0]), ([0], None), 0.5, True])
def test_unsupported_subscripts_are_refused(key):
    with pytest.raises(gf.GraphFerryError):
        graph_of(lambda x: x[key])


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        ([0.1], "float32", [np.float32(0.1)]),
        ([np.inf, np.nan], "float16", [np.inf, np.nan]),
        ([2.0], "int32", [2]),
        ([0, 1], "bool", [False, True]),
        (np.array([1], ">i4"), "int32", [1]),
        ([1 + 0j], "float64", [1]),
        ([], "string", []),
        (["é", b"a\0"], "string", ["é".encode(), b"a\0"]),
        (np.array(["ab"]), "string", [b"ab"]),
    ],
)
def test_feeds_are_converted(data, dtype, expected):
    type = TensorType(dtype, [None])
    assert_array_equal(conform("x", data, type), np.array(expected, type.dtype), strict=True)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([0.5], "int32"),
        ([-1], "uint64"),
        ([256], "uint8"),
        ([np.nan], "int64"),
        ([2], "bool"),
        ([1e40], "float32"),
        ([1j], "float32"),
        (["1"], "float32"),
        ([1], "string"),
        ([None], "float32"),
        ([[1], [1, 2]], "float32"),
        ([[1.0]], "float32"),
    ],
)
def test_feeds_that_would_lose_something_are_refused(data, dtype):
    with pytest.raises(gf.GraphFerryError, match="input 'x'"):
        conform("x", data, TensorType(dtype, [None]))


def test_a_bare_name_means_output_zero():
    known = ["a:0", "b", "c:1"]
    assert [spelling(name, known) for name in ("a", "b:0", "c")] == ["a:0", "b", None]


def test_trace_names_and_types_its_ends():
    model = gf.trace(lambda x: {"y": ops.amin(x, 1), "same": x}, x=ROWS)
    assert model.inputs == {"x": ROWS}
    assert model.outputs == {"y": TensorType("float32", [None]), "same": ROWS}
    x = np.float32([[3, -2, 4]])
    results = model.run({"x": x})
    assert results["y"] == 2 and not np.shares_memory(results["same"], x)


@pytest.mark.parametrize(
    ("function", "type", "message"),
    [
        (lambda x: x, "float32", "needs a TensorType"),
        (lambda x: (x, x), ROWS, "a dict of them"),
        (lambda x: x if x > 0 else -x, ROWS, "no truth value"),
        (lambda x: ops.amin(x, axis=0), ROWS, "has no attribute 'axis'"),
        (lambda x: ops.softmax(x, 2), ROWS, "axis 2 is out of range"),
    ],
)
def test_trace_explains_misuse(function, type, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.trace(function, x=type)


def test_intermediates_are_freed_after_their_last_use():
    made, alive = [], []

    @gf.primitive("watched", types=like_input)
    def watched(x, /):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := x + 1))
        return result

    del OPS["watched"]
    Runner(graph_of(lambda x: watched(watched(watched(watched(x))))))(np.ones((1, 3), np.float32))
    assert alive == [0, 1, 1, 1]
