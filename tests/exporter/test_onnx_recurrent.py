"""Loops that are an LSTM or a GRU become that operator, and those that differ in any way do not."""

import keras
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from tests.arrays import floats
from tests.exporter.test_onnx_writer import operators, traced
from tests.mappings.tensorflow.harness import tf

layers = keras.layers
UNITS = 4


def exported(model, folder):
    """The numbers of LSTM, GRU and Loop nodes, and a function that runs the file."""
    model.save(path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    counts, session = operators(onnx.load(path).graph), onnxruntime.InferenceSession(path)

    def run(*arrays):
        return session.run(None, dict(zip(model.program.inputs, arrays, strict=True)))

    return (counts["LSTM"], counts["GRU"], counts["Loop"]), run


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, np.asarray(wanted), atol=1e-5, strict=True)


def stack(x):
    x = layers.Bidirectional(layers.GRU(UNITS, return_sequences=True))(x)
    return layers.LSTM(1, go_backwards=True, use_bias=False)(layers.Dense(5, "relu")(x))


def from_state(x):
    h = layers.Dense(UNITS)(x[:, 0])
    return layers.LSTM(UNITS, return_sequences=True, return_state=True)(x, initial_state=[h, -h])


def unusual(x):
    return [
        layers.LSTM(UNITS)(layers.Masking()(x)),
        layers.GRU(UNITS, reset_after=False)(x),
    ]


KERAS = {
    "last output": (lambda x: layers.GRU(UNITS, use_bias=False)(x), (None, 5, 3), (0, 1, 0)),
    "stack": (stack, (None, None, 3), (1, 2, 0)),
    "state": (from_state, (2, 5, 3), (1, 0, 0)),
    "unusual": (unusual, (2, 5, 3), (0, 1, 1)),
}


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("name", KERAS)
def test_keras_layers_saved_and_frozen(name, tmp_path):
    build, shape, expected_counts = KERAS[name]
    start = keras.Input(batch_shape=shape)
    model = keras.Model(start, build(start))
    model.set_weights([floats(*w.shape, seed=n) / 2 for n, w in enumerate(model.get_weights())])
    model.export(tmp_path / "saved", verbose=False)
    function = tf.function(model).get_concrete_function(tf.TensorSpec(shape))
    frozen = convert_variables_to_constants_v2(function)
    (tmp_path / "frozen.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    for file in ("saved", "frozen.pb"):
        counts, run = exported(gf.load(tmp_path / file), tmp_path)
        assert counts == expected_counts
        for sizes in ((2, 5, 3), (1, 1, 3)):
            x = floats(*(n or size for n, size in zip(shape, sizes, strict=True)))
            x = x.astype(np.float32)
            x[0, -1] = 0
            assert_same(run(x), tf.nest.flatten(function(x)))


def weight(*shape, seed=0):
    return ops.constant(floats(*shape, seed=seed).astype(np.float32))


def lstm(x, h, c, gate=ops.sigmoid, order=(0, 1, 2, 3), extra=None):
    z = h @ weight(UNITS, 16) + weight(16, seed=1) + x @ weight(3, 16, seed=2)
    gates = ops.split(z if extra is None else z + extra, [UNITS] * 4, 1)
    i, f, candidate, o = (gates[position] for position in order)
    c = ops.tanh(candidate) * gate(i) + c * gate(f)
    return [ops.tanh(c) * gate(o), c]


def gru(x, h, c, one=1.0, squash=ops.tanh, recalls=None):
    read = ops.split(x @ weight(3, 12) + weight(12, seed=1), [UNITS] * 3, 1)
    state = h if recalls is None else recalls
    recalled = ops.split(state @ weight(UNITS, 12, seed=2) + weight(12, seed=3), [UNITS] * 3, 1)
    update, reset = (ops.sigmoid(recalled[p] + read[p]) for p in (0, 1))
    return [(one - update) * squash(read[2] + reset * recalled[2]) + h * update, c]


def looped(cell, first=0, spare=0, row=lambda t: t, emits=lambda h, c: h):
    def function(xs, h, c):
        def step(t, ys, *state):
            state = cell(ops.gather(xs, row(t)), *state)
            return [t + 1, ops.sequence_insert(ys, ops.sequence_length(ys), emits(*state)), *state]

        count = ops.size_of(xs, 0) - spare if spare else ops.size_of(xs, 0)
        empty = ops.sequence_empty(dtype=h.dtype, shape=h.shape)
        start = [ops.constant(first, count.dtype), empty, h, c]
        _, ys, *state = ops.while_loop(lambda t, *_: t < count, step, start)
        return [ops.sequence_stack(ys, ops.shape_of(h)), *state]

    return function


def joined_lstm(x, h, c):
    """As TensorFlow 1 writes it: one product, another gate order, and a bias for forgetting."""
    z = ops.concat(x, h, axis=1) @ weight(3 + UNITS, 16) + weight(16, seed=1)
    i, candidate, f, o = ops.split(z, [UNITS] * 4, 1)
    c = c * ops.sigmoid(f + 1.0) + ops.sigmoid(i) * ops.tanh(candidate)
    return [ops.tanh(c) * ops.sigmoid(o), c]


def joined_gru(x, h, c, resets=None):
    """As TensorFlow 1 writes it: both gates at once, and the reset before the product."""
    gates = ops.sigmoid(ops.concat(x, h, axis=1) @ weight(3 + UNITS, 8) + weight(8, seed=1))
    reset, update = ops.split(gates, [UNITS] * 2, 1)
    joined = ops.concat(x, reset * (h if resets is None else resets), axis=1)
    return [update * h + (1 - update) * ops.tanh(joined @ weight(3 + UNITS, UNITS, seed=2)), c]


def scanned_backwards(xs, h, c):
    def step(state, rows):
        state = lstm(rows[0], *state)
        return state, state[:1]

    state, ys = ops.scan(step, [h, c], [xs], reverse=True)
    return [*ys, *state]


OTHER_SPELLINGS = {
    "other gate order": (looped(lambda *a: lstm(*a, order=(0, 2, 1, 3))), (1, 0, 0)),
    "gate used twice": (looped(lambda *a: lstm(*a, order=(0, 0, 2, 3))), (1, 0, 0)),
    "stops early": (looped(lstm, spare=1), (1, 0, 0)),
    "backwards": (scanned_backwards, (1, 0, 0)),
    "joined LSTM": (looped(joined_lstm), (1, 0, 0)),
    "joined GRU": (looped(joined_gru), (0, 1, 0)),
}
NEAR_MISSES = {
    "other gate activation": looped(lambda *a: lstm(*a, gate=ops.tanh)),
    "states change places": looped(lambda *a: lstm(*a)[::-1]),
    "cell is not kept": looped(lambda x, h, c: [lstm(x, h, c)[0], c]),
    "cell is scaled": looped(lambda x, h, c: [(new := lstm(x, h, c))[0], new[1] * 0.5]),
    "gates read the cell": looped(lambda x, h, c: lstm(x, c, c)),
    "third product": looped(lambda x, h, c: lstm(x, h, c, extra=c @ weight(UNITS, 16))),
    "bias for each sequence": looped(lambda *a: lstm(*a, extra=weight(2, 16))),
    "dropped inputs": looped(lambda x, h, c: lstm(x * weight(2, 3), h, c)),
    "dropped state": looped(lambda x, h, c: lstm(x, h * weight(2, UNITS), c)),
    "stacks the cell": looped(lstm, emits=lambda h, c: c),
    "starts late": looped(lstm, first=1),
    "other rows": looped(lstm, row=lambda t: t // 2),
    "infinite bias": looped(lambda *a: lstm(*a, extra=np.float32(np.inf))),
    "resets something else": looped(lambda x, h, c: joined_gru(x, h, c, resets=c)),
    "other candidate activation": looped(lambda *a: gru(*a, squash=ops.sigmoid)),
    "not one minus the gate": looped(lambda *a: gru(*a, one=0.9)),
    "recalls something else": looped(lambda x, h, c: gru(x, h, c, recalls=c)),
    "extra variable": looped(lambda x, h, c: [gru(x, h, c)[0], c + 1]),
    "keeps the earlier state": looped(lambda x, h, c: [gru(x, h, c)[0], h]),
}


def arrays(steps=5, batch=2, state_batch=2):
    shapes = (steps, batch, 3), (state_batch, UNITS), (state_batch, UNITS)
    return [floats(*shape, seed=n).astype(np.float32) for n, shape in enumerate(shapes)]


def with_open_sizes(function):
    def declared(xs, *state):
        state = (ops.ensure_shape(x, (None, UNITS)) for x in state)
        return function(ops.ensure_shape(xs, (None, None, 3)), *state)

    return traced(declared, dict(zip("xhc", arrays(), strict=True)), dynamic=True)


def with_fixed_sizes(function):
    return traced(function, dict(zip("xhc", arrays(), strict=True)))


@pytest.mark.parametrize(("cell", "expected_counts"), [(lstm, (1, 0, 0)), (gru, (0, 1, 0))])
@pytest.mark.parametrize("build", [with_open_sizes, with_fixed_sizes])
def test_cells_become_operators(cell, expected_counts, build, tmp_path):
    model = build(looped(cell))
    counts, run = exported(model, tmp_path)
    assert counts == expected_counts
    feeds = [arrays()]
    if build is with_open_sizes:
        feeds += [arrays(*sizes) for sizes in [(0, 2, 2), (0, 2, 1), (3, 1, 2), (3, 2, 1)]]
    for given in feeds:
        assert_same(run(*given), Runner(model.program.graph)(*given))
    # onnxruntime's kernels take no empty batch, and turn a NaN into a number.
    feeds += [spoiled := arrays(), spoiled_state := arrays()]
    spoiled[0][2, 1, 0] = spoiled_state[1][0, 1] = np.nan
    for given in [*feeds, arrays(3, 0, 0)] if build is with_open_sizes else feeds:
        assert_same(model(*given), Runner(model.program.graph)(*given))


@pytest.mark.parametrize("name", OTHER_SPELLINGS)
def test_other_spellings_become_operators(name, tmp_path):
    function, expected_counts = OTHER_SPELLINGS[name]
    model = with_open_sizes(function)
    counts, run = exported(model, tmp_path)
    assert counts == expected_counts
    spoiled = arrays()
    spoiled[0][2, 1, 0] = np.nan
    assert_same(model(*spoiled), Runner(model.program.graph)(*spoiled))
    for given in (arrays(), arrays(steps=1)):
        assert_same(run(*given), expected := Runner(model.program.graph)(*given))
        assert_same(model(*given), expected)


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.parametrize("build", [with_open_sizes, with_fixed_sizes])
def test_near_misses_stay_loops(name, build, tmp_path):
    model = build(NEAR_MISSES[name])
    counts, run = exported(model, tmp_path)
    assert counts == (0, 0, 1)
    assert_same(run(*arrays()), Runner(model.program.graph)(*arrays()))


ONNX_CELL = """
    a = MatMul (row, w)  b = MatMul (h, r)  z = Add (a, b)
    i, f, g, o = Split <axis = 1> (z)
    si = Sigmoid (i)  sf = Sigmoid (f)  tg = Tanh (g)  so = Sigmoid (o)
    kept = Mul (sf, c)  added = Mul (si, tg)  c2 = Add (kept, added)
    tc = Tanh (c2)  h2 = Mul (so, tc)  y = Identity (h2)"""
ONNX_LOOPS = {
    "Scan": f"""hn, cn, ys = Scan (h0, c0, x) <num_scan_inputs = 1,
        body = b (float[2, 4] h, float[2, 4] c, float[2, 3] row)
        => (float[2, 4] h2, float[2, 4] c2, float[2, 4] y) {{ {ONNX_CELL} }}>""",
    "Loop": f"""n = Shape <end = 1> (x)  hn, cn, ys = Loop (n, , h0, c0) <
        body = b (int64 t, bool go, float[2, 4] h, float[2, 4] c)
        => (bool on, float[2, 4] h2, float[2, 4] c2, float[2, 4] y)
        {{ on = Identity (go)  row = Gather (x, t)  {ONNX_CELL} }}>""",
}


@pytest.mark.parametrize("name", ONNX_LOOPS)
def test_onnx_loops_become_operators(name, tmp_path):
    source = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[T, 2, 3] x, float[2, 4] h0, float[2, 4] c0)
        => (float[T, 2, 4] ys, float[2, 4] hn, float[2, 4] cn) {{ {ONNX_LOOPS[name]} }}""")
    for title, rows in (("w", 3), ("r", UNITS)):
        source.graph.initializer.append(onnx.numpy_helper.from_array(weight(rows, 16).known, title))
    feeds = dict(zip(("x", "h0", "c0"), arrays(), strict=True))
    expected = onnxruntime.InferenceSession(source.SerializeToString()).run(None, feeds)
    counts, run = exported(model := gf.load(source), tmp_path)
    assert counts == (1, 0, 0)
    assert_same(run(*arrays()), expected)
    assert_same(model(*arrays()), expected)


def test_a_layer_keeps_within_its_lengths(tmp_path):
    def function(x, h, c):
        weights = weight(3, 16), weight(UNITS, 16), weight(16)
        return ops.lstm(x, *weights, h, c, ops.zero(x.dtype), np.array([4, 0]), reverse=True)

    model, given = with_fixed_sizes(function), arrays()
    given[0][2, 1, 0] = np.nan
    counts, run = exported(model, tmp_path)
    assert counts == (1, 0, 0)
    assert_same(run(*given), Runner(model.program.graph)(*given))
