"""Generated inputs reach what unit-scale noise does not."""

import numpy as np
import onnx
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.errors import InternalError
from graphferry.graph import NoGradient, primitive
from graphferry.limits import LimitExceeded
from graphferry.mappings.tensorflow.examples import parse_example
from graphferry.parity.inputs import generate_feed_sets, generate_feeds, generation
from tests.parity.models import floats, saved


def traced(function, **inputs):
    return gf.trace(function, **{name: gf.TensorType(*spec) for name, spec in inputs.items()})


def sets_of(model):
    found = list(generate_feed_sets(model.program, 0))
    assert found[0].name == "usual" and len(dict(found)) == len(found)
    return dict(found)


def output(model, feeds):
    return results(model, feeds)[0]


def results(model, feeds):
    return list(model.run(feeds).values())


@pytest.mark.parametrize(
    ("right", "wrong", "name"),
    [
        (
            lambda x: ops.relu6(x @ floats(8, 8) / 9),
            lambda x: ops.relu(x @ floats(8, 8) / 9),
            "large",
        ),
        (lambda x: ops.rsqrt(x * x + 1e-12) * x, lambda x: ops.rsqrt(x * x + 1e-8) * x, "tiny"),
        (lambda x: ops.minimum(x, 900.0) - x, lambda x: ops.minimum(x, 905.0) - x, "thresholds"),
        (lambda x: (x - 7) * 4 > 81.0, lambda x: (x - 7) * 4 >= 81.0, "at thresholds"),
        (lambda x: ops.log(x) > 11.0, lambda x: ops.log(x) > 11.1, "thresholds"),
    ],
)
def test_a_hidden_fault_shows(right, wrong, name):
    right, wrong = (traced(function, x=("float32", (None, 8))) for function in (right, wrong))
    sets = sets_of(right)

    def difference(feeds):
        return abs(output(right, feeds).astype(float) - output(wrong, feeds)).max()

    assert difference(sets["usual"]) < 1e-3
    assert difference(sets[name]) > 0.2


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 3, 64, 64), 1), ((1, 64, 64, 3), 3), ((3, 64, 64), 0)]
)
def test_channels_have_means_of_their_own(dtype, shape, axis):
    image = sets_of(traced(lambda x: x + x, x=(dtype, shape)))["0-255"]["x"]
    assert 0 <= image.min() < 30 and 225 < image.max() <= 255
    means = np.moveaxis(image, axis, 0).reshape(3, -1).mean(1)
    assert np.diff(np.sort(means)).min() > 20


def test_the_models_own_scaling_is_undone():
    mean, spread = np.float32([4000, 0.01]), np.float32([800, 0.001])
    model = traced(lambda x: (x - mean) / spread @ floats(2, 3), x=("float32", (None, 2)))
    scaled = (sets_of(model)["normalised"]["x"] - mean) / spread
    assert abs(scaled).max() < 6 and scaled.std(0).min() > 0.4


def test_sets_hold_nothing_that_runtimes_leave_undefined():
    sets = sets_of(traced(lambda x: ops.cast(x * 3, "int8"), x=("float32", (None, 8))))
    assert "large" in sets and all(abs(feeds["x"]).max() * 3 < 128 for feeds in sets.values())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "uint64"])
def test_both_sides_of_a_bound_are_met_in_any_dtype(dtype):
    sets = sets_of(traced(lambda x: x > 100, x=(dtype, (None, 4))))
    values = sets["at thresholds"]["x"].astype(float)
    assert set(np.sign(values[abs(values - 100) <= 1] - 100)) == {-1, 0, 1}


def test_every_bucket_and_boundary_is_met():
    boundaries = np.float32([-500, 0.001, 0.002, 18, 65, 1e6])
    model = traced(
        lambda x: ops.searchsorted(boundaries, x[:, 1], right=True), x=("float32", (None, 2))
    )
    sets = sets_of(model)
    assert set(output(model, sets["thresholds"])) == set(range(7))
    assert set(boundaries) <= set(sets["at thresholds"]["x"][:, 1])


def ml_model(tmp_path, nodes, inputs):
    made = [onnx.helper.make_node(op, i, o, domain="ai.onnx.ml", **a) for op, i, o, a in nodes]
    outputs = [onnx.helper.make_empty_tensor_value_info(node.output[0]) for node in made]
    given = [onnx.helper.make_tensor_value_info(name, *type) for name, type in inputs.items()]
    opsets = [onnx.helper.make_opsetid("", 19), onnx.helper.make_opsetid("ai.onnx.ml", 3)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(made, "g", given, outputs), opset_imports=opsets
    )
    return gf.load(saved(model, tmp_path / "model.onnx"))


def scaled_tree(tmp_path, batch, depth):
    """A full tree behind a scaler. Each leaf gives its own number, and has a narrow box."""
    branches, count = 2**depth - 1, 2 ** (depth + 1) - 1
    levels = [(node + 1).bit_length() - 1 for node in range(count)]
    # Level by level, the features take turns, and each halves what is left of [1000, 1064).
    thresholds = []
    for node, level in enumerate(levels):
        turns = bin(node + 1)[3:][level % 3 :: 3]
        thresholds.append(1000.0 + int(turns + "1", 2) * 32 / 2 ** len(turns))
    tree = {
        "n_targets": 1,
        "nodes_treeids": [0] * count,
        "nodes_nodeids": list(range(count)),
        "nodes_featureids": [level % 3 for level in levels],
        "nodes_values": thresholds,
        "nodes_modes": ["BRANCH_LEQ"] * branches + ["LEAF"] * (branches + 1),
        "nodes_truenodeids": [2 * n + 1 if n < branches else 0 for n in range(count)],
        "nodes_falsenodeids": [2 * n + 2 if n < branches else 0 for n in range(count)],
        "target_treeids": [0] * (branches + 1),
        "target_nodeids": list(range(branches, count)),
        "target_ids": [0] * (branches + 1),
        "target_weights": [float(leaf) for leaf in range(branches + 1)],
    }
    scaler = {"offset": [3.0, -40.0, 0.5], "scale": [0.25, -8.0, 2.0]}
    nodes = [("Scaler", ["x"], ["z"], scaler), ("TreeEnsembleRegressor", ["z"], ["y"], tree)]
    return ml_model(tmp_path, nodes, {"x": (onnx.TensorProto.FLOAT, [batch, 3])}), thresholds[
        :branches
    ]


def test_every_leaf_and_threshold_of_a_tree_is_reached_through_a_scaler(tmp_path):
    model, thresholds = scaled_tree(tmp_path, None, 8)
    sets = sets_of(model)
    near, at = (model.run(sets[name]) for name in ("thresholds", "at thresholds"))
    assert set(near["y"].ravel()) == set(range(256))
    assert set(thresholds) <= set(at["z"].ravel())


def test_nan_is_fed_only_to_what_has_a_rule_for_it(tmp_path):
    imputer = {"imputed_value_floats": [5.0], "replaced_value_float": np.nan}
    types = dict.fromkeys("xy", (onnx.TensorProto.FLOAT, [None, 2]))
    nodes = [("Imputer", ["x"], ["a"], imputer), ("Binarizer", ["y"], ["b"], {})]
    feeds = sets_of(ml_model(tmp_path, nodes, types))["missing"]
    assert np.isnan(feeds["x"]).any() and not np.isnan(feeds["y"]).any()


def test_a_tree_with_one_row_gets_several_sets(tmp_path):
    model, _ = scaled_tree(tmp_path, 1, 4)
    sets = [feeds for name, feeds in sets_of(model).items() if name.startswith("thresholds")]
    assert len({model.run(feeds)["y"].item() for feeds in sets}) > 4


def test_each_column_gets_its_own_keys_and_unknown_ones_only_if_allowed(tmp_path):
    nodes = [
        ("OneHotEncoder", ["port"], ["a"], {"cats_strings": ["C", "Q", "S"], "zeros": 0}),
        ("OneHotEncoder", ["code"], ["b"], {"cats_int64s": [2**60 + 1, 90210], "zeros": 0}),
    ]
    types = {"port": onnx.TensorProto.STRING, "code": onnx.TensorProto.INT64}
    strict = ml_model(tmp_path, nodes, {name: (type, [None, 1]) for name, type in types.items()})
    sets = sets_of(strict)
    assert {"edges", "thresholds"} <= set(sets)
    assert all(y.sum(-1).all() for feeds in sets.values() for y in results(strict, feeds))
    assert all(y.any(0).all() for y in results(strict, sets["thresholds"]))
    nodes[0][3]["zeros"] = 1
    lenient = ml_model(tmp_path, nodes[:1], {"port": (types["port"], [None, 1])})
    assert set(output(lenient, sets_of(lenient)["thresholds"]).sum(-1).ravel()) == {0, 1}


def pooled(x, times):
    for _ in range(times):
        x = ops.max_pool(x, (2, 2), 2)
    return x


def upsampled(x, times):
    return ops.resize(x, ops.shape_of(x)[1:3] * 2**times, axes=(1, 2))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: pooled(x, 4), (None, None, None, 3)),
        (lambda x: ops.conv(x, floats(14, 14, 3, 2), 14), (1, None, None, None)),
        (lambda x: ops.conv(x, floats(400, 1, 2), 160), (None, None, 1)),
        (lambda x: ops.conv(x[None], floats(5, 5, 3, 2), 3), (None, None, 3)),
        (lambda x: x + upsampled(pooled(x, 5), 5), (None, None, None, 1)),
        (lambda x: pooled(x[:, ::32], 2), (None, None, None, 1)),
        (lambda x: x[:, 20:], (None, None, 2)),
    ],
)
def test_no_output_is_empty_and_more_than_one_window_fits(function, shape):
    model = traced(function, x=("float32", shape))
    sets = sets_of(model)
    assert len(sets) >= 6 and len({feeds["x"].shape for feeds in sets.values()}) > 1
    assert all(output(model, feeds)[0, ..., 0].size > 1 for feeds in sets.values())


def test_a_mask_covers_the_cache_and_the_new_tokens():
    def step(ids, past, mask):
        keys = ops.concat(past, ops.gather(floats(50, 4), ids), axis=1)
        return keys * ops.cast(mask, "float32")[..., None]

    model = traced(
        step,
        ids=("int64", ("batch", "new")),
        past=("float32", ("batch", "past", 4)),
        mask=("int64", ("batch", "total")),
    )
    sets = sets_of(model)
    assert {"edges", "offsets", "large", "long"} <= set(sets)
    for feeds in sets.values():
        assert feeds["mask"].shape[1] == feeds["ids"].shape[1] + feeds["past"].shape[1]
    assert any(feeds["ids"].shape[1] != feeds["past"].shape[1] for feeds in sets.values())


def test_records_follow_the_parser_and_what_reads_each_feature():
    def serve(records):
        keys = [
            ops.constant(np.array(k, object))
            for k in ([b"tags"], [b"age", b"id", b"pairs"], [b"clicks"])
        ]
        defaults = [ops.constant(x) for x in (np.float32([]), np.int64([7, 7]), np.float32(0))]
        _, (tags,), _, (age, id, pairs), (clicks,), _ = parse_example(
            records,
            None,
            *keys,
            defaults,
            sparse_types=[np.dtype(object)],
            dense_shapes=[(), (2,), (None, 2)],
            ragged_value_types=[np.dtype("int64")],
            ragged_split_types=[np.dtype("int64")],
        )
        known = ops.constant(np.array([b"blue", b"red"], object))
        return {
            "tags": ops.gather(known, ops.searchsorted(known, tags) % 2),
            "bucket": ops.searchsorted(np.float32([18, 40, 65]), age),
            "id": ops.gather(np.arange(900), id),
            "pairs": pairs,
            "clicks": clicks,
        }

    model = traced(serve, records=("string", (None,)))
    runs = {name: model.run(feeds) for name, feeds in sets_of(model).items()}
    assert all(y.size for y in runs["usual"].values())
    assert [7, 7] in runs["edges"]["id"].tolist()
    assert runs["many rows"]["id"].max() > 800
    assert set(runs["thresholds"]["bucket"]) == {0, 1, 2, 3}
    assert set(runs["thresholds"]["tags"]) == {b"blue", b"red"}


def test_sets_that_tie_the_scores_of_detections_are_left_out():
    def detect(x):
        scores = ops.tanh(x @ floats(3, 6) / 4)[None, None]
        return ops.non_max_suppression(floats(1, 1, 6, 4), scores, 3, 0.5, -2.0, 0.0)[0]

    sets = sets_of(traced(detect, x=("float32", (3,))))
    assert "tiny" in sets and "0-255" not in sets


def test_a_costly_model_gets_few_sets_of_one_row(monkeypatch):
    monkeypatch.setattr(generation, "_COSTLY", 10)
    sets = sets_of(traced(lambda x: -x, x=("float32", (None, 8))))
    rows = {name: len(feeds["x"]) for name, feeds in sets.items()}
    assert rows == {"usual": 2, "offsets": 1, "0-255": 1, "tiny": 1}


def test_values_that_make_a_loop_endless_are_left_out(monkeypatch):
    monkeypatch.setattr("graphferry.parity.inputs.probing._MOST_STEPS", 200)
    model = traced(
        lambda x: ops.while_loop(lambda y: y < 9, lambda y: [y * 2], [x])[0], x=("float32", ())
    )
    assert all(feeds["x"] > 0 for feeds in sets_of(model).values())


@pytest.mark.expects_internal_error
@pytest.mark.parametrize("error", [InternalError, LimitExceeded])
def test_errors_that_no_input_avoids_are_raised(error):
    @primitive("failing", types=lambda x: x.type, grad=NoGradient("a test"), is_registered=False)
    def failing(x, /):
        raise error("no input helps")

    with pytest.raises(error, match="no input helps"):
        generate_feeds(traced(lambda x: failing(x), x=("float32", (None,))).program, 0)
