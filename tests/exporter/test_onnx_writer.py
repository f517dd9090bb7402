"""The structure of written ONNX models, and their layers, loops and lists in onnxruntime."""

import dataclasses
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.api.model import Model
from graphferry.exporter.onnx.target import OPSETS
from graphferry.graph import Source, TensorType, current_builder
from tests.arrays import assert_close, awkward, floats, ints

onnxruntime.set_default_logger_severity(4)


def traced(function, feeds, dynamic=False):
    types = {
        n: TensorType(x.dtype, (None,) * x.ndim if dynamic else x.shape) for n, x in feeds.items()
    }

    def named(**inputs):
        result = function(*inputs.values())
        return (
            {f"y{i}": y for i, y in enumerate(result)}
            if isinstance(result, tuple | list)
            else result
        )

    return gf.trace(named, **types)


def operators(graph):
    counts = Counter(node.op_type for node in graph.node)
    for attr in (attr for node in graph.node for attr in node.attribute if attr.HasField("g")):
        counts += operators(attr.g)
    return counts


@pytest.fixture
def export(tmp_path):
    def export(model, **options):
        written = model.save(path := tmp_path / "model.onnx", **options)
        onnx.checker.check_model(path, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        return onnx.load(path), onnxruntime.InferenceSession(path, settings), written

    return export


@pytest.fixture
def check(export):
    """Compare with the core, with unknown sizes and then known ones; count the latter's operators."""

    def check(function, *arrays, opens=(True, False), **options):
        feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays)}
        for dynamic in opens:
            model = traced(function, feeds, dynamic)
            proto, session, _ = export(model, **options)
            for got, want in zip(session.run(None, feeds), model.run(feeds).values(), strict=True):
                for pair in (
                    zip(got, want, strict=True) if isinstance(want, list) else [(got, want)]
                ):
                    assert_close(*pair)
        return operators(proto.graph)

    return check


@pytest.mark.parametrize("opset", [None, *OPSETS])
def test_each_opset_is_written_as_asked_and_loads(export, opset):
    proto, session, _ = export(traced(ops.gelu, {"x": floats(3)}), opset=opset)
    assert [(o.domain, o.version) for o in proto.opset_import] == [("", opset or 18)]
    assert ("Gelu" in operators(proto.graph)) == ((opset or 18) >= 20)
    assert_close(session.run(None, {"x": floats(3)})[0], ops.gelu(floats(3)))


@pytest.mark.parametrize("opset", [0, 10, 99])
def test_other_opsets_are_refused(tmp_path, opset):
    with pytest.raises(gf.GraphFerryError, match=f"opset {opset}; choose from 11"):
        traced(ops.relu, {"x": floats(3)}).save(tmp_path / "m.onnx", opset=opset)
    assert not list(tmp_path.iterdir())


def test_the_opset_rises_only_if_none_was_asked_for(export):
    model = traced(lambda x: ops.cast(ops.cast(x, "float8_e4m3fn"), x.dtype), {"x": floats(3)})
    assert export(model)[0].opset_import[0].version == 19
    with pytest.raises(gf.GraphFerryError, match="opset 19"):
        export(model, opset=18)


def test_outputs_may_be_inputs_constants_and_each_other(export):
    def function(x, z):
        return {"x": x, "same": x, "one": ops.constant(1.0), "a": (y := x + z), "b": y, "z": -z}

    model = gf.trace(function, x=TensorType("float32", ["n", None]), z=TensorType("float32", [1]))
    proto, session, written = export(model)
    assert written.renamed_outputs == {"z": "z_output"}
    assert [y.name for y in proto.graph.output] == ["x", "same", "one", "a", "b", "z_output"]
    assert session.get_inputs()[0].shape == ["n", "x_dim1"]
    feeds = {"x": floats(2, 3), "z": floats(1)}
    for pair in zip(session.run(None, feeds), model.run(feeds).values(), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("shape", [(), (3,), (2, 0, 4)])
def test_an_open_rank_stays_open(export, shape):
    model = gf.trace(lambda x: {"x": x, "y": -x, "n": ops.shape_of(x)}, x=TensorType("float32"))
    _, session, written = export(model)
    kinds = [y.type for y in session.get_outputs()]
    assert kinds == [*["optional(tensor(float))"] * 2, "tensor(int64)"]
    assert "'x', 'y'" in written.notes[0] and "--shape" in written.notes[0]
    feeds = {"x": floats(*shape)}
    for pair in zip(session.run(None, feeds), model.run(feeds).values(), strict=True):
        assert_close(*pair)


def test_defaults_and_state_are_optional_inputs(export):
    scalars = dict.fromkeys(["x", "gain", "total"], floats())
    program = traced(lambda x, gain, total: [x * gain + total, total + x], scalars).program
    saved = {"defaults": {"gain": np.array(2, "f")}, "state": {"total": np.array(10, "f")}}
    program = dataclasses.replace(program, inputs=("x", "gain"), outputs=("y0",), **saved)
    _, session, _ = export(Model(program))
    x = np.array(3, "f")
    y, total = session.run(["y0", "total_next"], {"x": x})
    assert (y, total) == (16, 13)
    assert session.run(None, {"x": x, "gain": x, "total": total}) == [22, 16]


def test_only_the_users_own_checks_are_listed_as_dropped(export):
    def function(x):
        for source in (Source("positive", "Assert"), Source("pick", "GatherV2")):
            with current_builder().at(source):
                ops.check(x > 0)
        return -x

    proto, _, written = export(traced(function, {"x": floats(2)}))
    assert operators(proto.graph) == {"Neg": 1}
    assert len(written.notes) == 1 and "Assert 'positive'" in written.notes[0]


def test_broadcast_constants_stay_small(export):
    model = traced(lambda x: [x, ops.broadcast_to(np.arange(3.0), [9000, 3])], {"x": floats(1)})
    proto, session, _ = export(model)
    assert proto.ByteSize() < 1000
    assert_close(session.run(None, {"x": floats(1)})[1], np.tile(np.arange(3.0), (9000, 1)))


def test_a_network_comes_out_in_the_forms_that_runtimes_fuse(check):
    def normalised(x):
        return ops.batch_norm(x, floats(4), floats(4, low=1), floats(4, seed=1), floats(4, seed=2))

    def network(x):
        x = ops.pad(x, [[0, 0], [0, 1], [0, 1], [0, 0]], 0)
        x = ops.relu6(normalised(ops.conv(x, floats(3, 3, 3, 4), strides=2)))
        x = ops.relu(x + ops.conv(x, floats(3, 3, 1, 4), padding="same_upper", groups=None))
        x = ops.reduce_mean(normalised(ops.avg_pool(x, (2, 2))), (1, 2))
        return x @ floats(4, 2) + floats(2)

    once = "Transpose Clip Add Relu AveragePool BatchNormalization GlobalAveragePool Squeeze Gemm"
    assert check(network, floats(2, 8, 8, 3)) == {"Conv": 2, **dict.fromkeys(once.split(), 1)}


GEOMETRIES = [
    {},
    {"strides": (2, 3), "padding": "same_upper"},
    {"strides": 2, "padding": "same_lower"},
    {"dilations": (2, 1), "padding": "same_upper"},
    {"strides": (3, 1), "dilations": (1, 2), "padding": ((1, 2), (0, 1))},
    {"strides": 4, "padding": "same_upper"},
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("groups", [1, 2, None])
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_convolution_and_its_adjoints(check, geometry, groups, dtype):
    x, w = floats(2, 8, 7, 4, dtype=dtype), floats(3, 2, 4 // (groups or 4), 8, dtype=dtype)

    def function(x, y):
        attrs = {**geometry, "groups": groups}
        spread = ops.conv_transpose(y, w, ops.shape_of(x), **attrs)
        return ops.conv(x, w, **attrs), spread, ops.conv_filter_grad(x, y, w.shape, **attrs)

    counts = check(function, x, ops.conv(x, w, groups=groups, **geometry) / 16)
    assert counts["Conv"] == counts["ConvTranspose"] == (dtype is np.float32)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_pooling(check, geometry, ceil_mode):
    def function(x, odd, whole):
        attrs = {"window": (3, 2), "ceil_mode": ceil_mode, **geometry}
        means = [ops.avg_pool(x, count_include_pad=flag, **attrs) for flag in (False, True)]
        peaks = [ops.max_pool(odd, finite=flag, **attrs) for flag in (False, True)]
        return *means, *peaks, ops.max_pool(whole, **attrs)

    # A NaN, or a window of nothing but -inf, is left to the runtime.
    odd = floats(2, 8, 7, 2) * 1e30
    odd[0, 3, 3] = np.inf
    check(function, floats(2, 8, 7, 2), odd, ints(1, 8, 7, 1))


def test_zero_padding_before_max_pooling_counts(check):
    widths = [[0, 0], [1, 1], [1, 1], [0, 0]]

    def function(x):
        return ops.max_pool(ops.pad(ops.conv(x, floats(1, 1, 2, 3)), widths, 0), (3, 3), 2)

    check(function, floats(1, 4, 4, 2))


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("Relu", ops.relu),
        ("Clip", ops.relu6),
        ("LeakyRelu", lambda x: ops.leaky_relu(x, 1.5)),
        ("Elu", ops.elu),
        ("Selu", ops.selu),
    ],
)
def test_activations_keep_nan_and_infinity(check, operator, function):
    assert check(function, awkward(67)) == {operator: 1}


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("LayerNormalization", lambda x: ops.layer_norm(ops.rint(x * 4) + 4096, floats(8), 0.5)),
        ("Einsum", lambda x: ops.einsum(x, floats(8, 3), equation="abcd,de->aecb")),
        ("DepthToSpace", lambda x: ops.depth_to_space(x, 2)),
        ("DepthToSpace", lambda x: ops.depth_to_space(x, 2, True)),
        ("SpaceToDepth", lambda x: ops.space_to_depth(x, 2)),
        ("Resize", lambda x: ops.resize(x, [7, 1], (1, 2))),
        ("Resize", lambda x: ops.resize(x, [7, 6], (1, 2), "cubic")),
        ("Resize", lambda x: ops.resize(x, [8, 12], (1, 2), "cubic", "align_corners")),
        ("Resize", lambda x: ops.resize(x, [9, 11], (2, 3), "cubic", "asymmetric")),
        ("Resize", lambda x: ops.resize(x, [8, 12], (1, 2), coordinates="align_corners")),
        ("Resize", lambda x: ops.resize(x, [9, 5], (2, 3), coordinates="asymmetric")),
        ("Resize", lambda x: ops.resize(x, [8, 6], (1, 2), "nearest", "half_pixel_unshifted")),
    ],
)
def test_direct_forms(check, operator, function):
    assert check(function, floats(2, 4, 6, 8))[operator] == 1


def test_a_cubic_resize_shrinks_only_a_constant(check):
    def function(x, sizes):
        table = ops.resize(floats(1, 4, 6, 2), ops.ensure_shape(sizes, (2,)), (1, 2), "cubic")
        return table, ops.resize(x, [7, 2], (1, 2), "cubic")

    assert check(function, floats(2, 4, 6, 8), np.array([3, 9]))["Resize"] == 1


@pytest.mark.parametrize(
    ("a", "b"),
    [((3,), (3,)), ((0,), (2, 0, 3)), ((2, 0), (0, 3)), ((0, 2, 3), (3,)), ((1, 2, 3), (0, 3, 2))],
)
def test_products_of_vectors_and_of_nothing(check, a, b):
    check(ops.matmul, floats(*a), floats(*b))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch", [3, 0])
def test_recurrent_layers(check, reverse, batch):
    def function(x, h, lengths):
        def weights(gates, *bias):
            return floats(4, 2 * gates), floats(2, 2 * gates, seed=1), floats(*bias, 2 * gates)

        return (
            *ops.rnn(x, *weights(1), h, lengths, reverse),
            *ops.gru(x, *weights(3, 2), h, lengths, reverse, linear_before_reset=reverse),
            *ops.lstm(x, *weights(4), h, -h, floats(3, 2), lengths, reverse),
            *ops.lstm(x, *weights(4), h, -h, 0, ops.END, reverse, cell_clip=0.5),
        )

    arrays = floats(5, batch, 4), floats(batch, 2), np.array([9, 0, 2])[:batch]
    # onnxruntime's kernels crash on an empty batch, which they meet only if its size is open.
    counts = check(function, *arrays, opens=(True, False) if batch else (False,))
    assert counts["RNN"] == counts["GRU"] == counts["LSTM"] == bool(batch)


def reserved(count, shape=None):
    return ops.sequence_resize(ops.sequence_empty(dtype="float32", shape=shape), count)


@pytest.mark.parametrize("steps", [4, 2, 0, -1])
def test_a_counted_loop_over_lists_needs_no_sequences(check, steps):
    def function(x, steps):
        rows = ops.sequence_unstack(x)

        def step(i, total, totals):
            total = total + ops.sequence_get(rows, i, -1)
            return total, ops.sequence_set(totals, i, total)

        total, totals = ops.repeat(steps, step, [x[0], reserved(4)])
        return total, ops.sequence_stack(totals, [3])

    counts = check(function, floats(4, 3), steps)
    assert counts["Loop"] == 1
    assert not [name for name in counts if "Sequence" in name or name == "Less"]


@pytest.mark.parametrize("start", [1.0, 50.0])
def test_a_loop_that_its_data_ends(check, start):
    def function(x):
        def step(i, x, seen):
            (x,) = ops.cond(x > 4, lambda: [x * 2], lambda: [x + 1])
            return i + 1, x, ops.sequence_append(seen, x)

        empty = ops.sequence_empty(dtype="float32", shape=())
        count, x, seen = ops.while_loop(lambda i, x, _: x < 30, step, [0, x, empty])
        return count, x, ops.sequence_stack(seen, -1)

    assert "SequenceInsert" not in check(function, np.float32(start))


def test_loop_variables_may_change_shape(check):
    check(lambda x, n: ops.repeat(n, lambda i, y: [ops.concat(y, y)], [x]), floats(2, 1), 3)


@pytest.mark.parametrize("place", [0, 2])
def test_places_that_were_never_written_read_as_zeros(check, place):
    def function(x, place):
        items = ops.sequence_set(reserved(4), place, x)
        return (
            ops.sequence_get(items, 0, -1),
            ops.sequence_stack(ops.sequence_resize(items, 3), -1),
            ops.sequence_concat(ops.sequence_erase(items, 1), -1, axis=1),
            ops.sequence_stack(reserved(place, (None, 2)), [3, -1]),
            ops.sequence_get(ops.sequence_resize(ops.sequence_unstack(x), 3), place, -1),
            ops.sequence_split(x, ops.constant([1, 2]), 1),
        )

    check(function, floats(2, 3), place)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_branch_may_give_an_optional(check, is_given):
    def function(x, is_given):
        nothing = ops.optional_empty(dtype="float32", shape=(2,))
        (maybe,) = ops.cond(is_given, lambda: [x], lambda: [nothing])
        return ops.cond(
            ops.optional_has_value(maybe), lambda: [ops.optional_value(maybe)], lambda: [-x]
        )

    check(function, floats(2), is_given)


def _pushed(items, x):
    return ops.sequence_insert(items, ops.sequence_length(items), x)


def _even(i, x, tape):
    return [ops.tanh(x) + 1, _pushed(tape, x)]


def _growing(i, x, tape):
    return [ops.concat(x, x[:1] * 2), _pushed(tape, x)]


def _in_a_branch(i, x, tape):
    return ops.cond(i % 2 > 0, lambda: _growing(i, x, tape), lambda: [-x, tape])


def _nested(i, x, tape):
    return ops.repeat(i, _growing, [x, tape])


def _overwritten(i, x, tape):
    return [ops.concat(x, x), ops.sequence_set(_pushed(tape, x), i / 2, x[1:])]


@pytest.mark.parametrize("forward", [_even, _growing, _in_a_branch, _nested, _overwritten])
@pytest.mark.parametrize("steps", [0, 4])
def test_a_sequence_is_a_stack_that_a_second_loop_unwinds(check, forward, steps):
    def function(x, steps):
        y, tape = ops.repeat(steps, forward, [x, ops.sequence_empty(dtype=x.dtype)])
        count = ops.sequence_length(tape)

        def backward(i, total):
            return [total / 2 + ops.reduce_sum(ops.sequence_get(tape, count - 1 - i, -1))]

        return y, ops.repeat(count, backward, [ops.zero(x.dtype)])[0]

    counts = check(function, floats(3, 2), steps)
    assert ("SequenceInsert" in counts) == (forward is not _even)


def test_bulky_weights_are_written_in_row_major_order(export):
    weights = floats(40, 30)
    proto, _, _ = export(traced(lambda x: x @ weights.T, {"x": floats(1, 30)}))
    assert_close(onnx.numpy_helper.to_array(*proto.graph.initializer), weights.T)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_list_that_keeps_only_the_last_step_needs_no_sequence(check, steps):
    def function(x, steps):
        def step(i, y, last):
            return y * 2, ops.sequence_set(last, 0, ops.concat(y, y[:i]))

        return ops.sequence_stack(ops.repeat(steps, step, [x, reserved(1)])[1], [4, 3])

    assert not [name for name in check(function, floats(4, 3), steps) if "Sequence" in name]


@pytest.mark.parametrize(("start", "operator"), [(2, "Split"), (1, "Slice"), (3, "Slice")])
def test_slices_that_share_out_an_axis_are_one_split(check, start, operator):
    assert list(check(lambda x: (x[:, start:-1], x[:, :2], x[:, 5:]), floats(2, 6))) == [operator]
