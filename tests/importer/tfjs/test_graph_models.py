import base64
import json
import random

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict

import graphferry as gf
from tests.importer.tfjs.files import save
from tests.robustness.mutation import damage_json, damaged_bytes, is_refused

FLOAT, INT64, STRING = ({"type": f"DT_{name}"} for name in ("FLOAT", "INT64", "STRING"))
RNG = np.random.default_rng(0)
X = RNG.normal(size=(1, 4, 4, 2)).astype("float32")
WEIGHTS = {
    name: RNG.normal(size=shape).astype("float32")
    for name, shape in {"w": (1, 1, 2, 600), "b": 600, "alpha": 600, "d": (1, 1, 600, 1)}.items()
}


def text(value):
    return base64.b64encode(value.encode()).decode()


def node(name, op, *inputs, **attrs):
    return {"name": name, "op": op, "input": list(inputs), "attr": attrs}


def const(name, dtype=FLOAT):
    return node(name, "Const", dtype=dtype, value={"tensor": {"dtype": dtype["type"]}})


def fused(name, op, inputs, steps):
    return node(
        *(name, op, *inputs),
        T=FLOAT,
        num_args={"i": str(len(inputs) - 2)},
        fused_ops={"list": {"s": [text(step) for step in steps]}},
        strides={"list": {"i": ["1"] * 4}},
        padding={"s": list(b"SAME")},
        explicit_paddings={"list": {}},
    )


NETWORK = {
    "node": [
        node("x", "Placeholder", dtype=FLOAT),
        *map(const, WEIGHTS),
        fused("conv", "_FusedConv2D", ["x", "w", "b", "alpha"], ["BiasAdd", "Prelu"]),
        node("prelu", "Prelu", "conv", "alpha"),
        fused("y", "FusedDepthwiseConv2dNative", ["prelu", "d"], ["NoOp", "Relu6"]),
    ],
    "versions": {"producer": 440},
}


def network(x, w, b, alpha, d):
    y = x @ w[0, 0] + b
    for _ in range(2):
        y = np.where(y < 0, y * alpha, y)
    return np.clip(y * d.ravel(), 0, 6)


@pytest.mark.parametrize("shard_bytes", [1001, 2**22])
def test_own_ops_and_shards(tmp_path, shard_bytes):
    save(tmp_path, NETWORK, WEIGHTS, shard_bytes=shard_bytes)
    results = gf.load(tmp_path).run({"x": X})
    np.testing.assert_allclose(results["y:0"], network(X, **WEIGHTS), atol=1e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    path = save(tmp_path, NETWORK, WEIGHTS)
    expected = gf.load(path)(X)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    np.testing.assert_array_equal(gf.load(path)(X), expected)


def test_weights_of_each_kind(tmp_path):
    ramp = np.linspace(-1, 1, 256, dtype="float32")
    weights = {"flags": np.array([True, False, True]), "words": np.array([b"", b"\xff!"], object)}
    weights |= {"u8": ramp, "u16": ramp, "half": ramp, "ints": np.int32([-3, 0, 7])}
    weights |= {"pairs": np.complex64([1j]), "none": np.zeros((0, 2), "float32")}
    kinds = {"flags": "BOOL", "words": "STRING", "ints": "INT32", "pairs": "COMPLEX64"}
    nodes = [const(name, {"type": f"DT_{kinds.get(name, 'FLOAT')}"}) for name in weights]
    quantization = {"u8": "uint8", "u16": "uint16", "half": "float16", "ints": "uint8"}
    path = save(tmp_path, {"node": nodes}, weights, quantization, shard_bytes=7)
    results = gf.load(path, outputs=list(weights)).run({})
    for name in ("u8", "u16"):
        np.testing.assert_allclose(results.pop(name), ramp, atol=1e-7)
    for name, array in results.items():
        expected = np.float32(np.float16(ramp)) if name == "half" else weights[name]
        np.testing.assert_array_equal(array, expected, strict=True)


def test_signature_and_dtypes(tmp_path):
    nodes = [
        node("a", "Placeholder", dtype={"type": "DT_UINT8"}),
        node("b", "Placeholder", dtype=INT64),
        node("twice", "AddV2", "a", "a", T={"type": "DT_UINT8"}),
        const("one", INT64),
        node("next", "AddV2", "b", "one", T=INT64),
    ]
    signature = {
        "inputs": {"second": {"name": "b:0"}, "first": {"name": "a:0"}},
        "outputs": {"sum": {"name": "next:0"}, "twice": {"name": "twice"}},
    }
    path = save(tmp_path, {"node": nodes}, {"one": np.int64(1)}, signature=signature)
    model = gf.load(path)
    assert (list(model.inputs), list(model.outputs)) == (["b:0", "a:0"], ["next:0", "twice:0"])
    assert {type.dtype.name for type in model.inputs.values()} == {"int32"}
    np.testing.assert_array_equal(model(4, 200), np.int32([5, 400]), strict=True)
    assert gf.load(path, outputs=["sum"])(4) == 5


def test_functions(tmp_path):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")], autograph=False)
    def double_until_large(x):
        return tf.while_loop(lambda x: tf.reduce_sum(x) < 50, lambda x: [x * 2], [x])[0]

    graph, weights = double_until_large.get_concrete_function().graph.as_graph_def(), {}
    for each in (*graph.node, *(n for f in graph.library.function for n in f.node_def)):
        if each.op == "Const":
            weights[each.name] = tf.make_ndarray(tensor := each.attr["value"].tensor)
            for field in ("float_val", "int_val", "tensor_content"):
                tensor.ClearField(field)
    model = gf.load(save(tmp_path, MessageToDict(graph), weights), outputs=["Identity"])
    np.testing.assert_array_equal(model(np.float32([1, 2])), [32, 64])


@pytest.mark.parametrize("is_captured", [False, True])
def test_tables(tmp_path, is_captured):
    resource = {"type": "DT_RESOURCE"}
    table = node("table", "HashTableV2", key_dtype=STRING, value_dtype=INT64)
    nodes = [
        node("handle", "Placeholder", dtype=resource) if is_captured else table,
        node("x", "Placeholder", dtype=STRING),
        const("missing", INT64),
    ]
    nodes += [
        node("y", "LookupTableFindV2", nodes[0]["name"], "x", "missing", Tin=STRING, Tout=INT64)
    ]
    filling = [
        *(table, const("keys", STRING), const("values", INT64)),
        node("fill", "LookupTableImportV2", "table", "keys", "values", Tin=STRING, Tout=INT64),
    ]
    others = {"modelInitializer": {"node": filling}}
    if is_captured:
        filling += [
            node("done", "NoOp", "^fill"),
            node("out", "Identity", "table", "^done", T=resource),
        ]
        others["signature"] = {"inputs": {"handle:0": {"name": "handle:0", "resourceId": 7}}}
        others["initializerSignature"] = {"outputs": {"out:0": {"name": "out:0", "resourceId": 7}}}
    weights = {"missing": -1, "keys": np.array([b"a", b"b"], object), "values": [10, 20]}
    model = gf.load(save(tmp_path, {"node": nodes}, weights, **others))
    assert list(model.inputs) == ["x:0"]
    np.testing.assert_array_equal(model(["b", "c"]), np.int32([20, -1]), strict=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("group1-shard1.bin", "../outside.bin", "outside the model's folder"),
        ("group1-shard1.bin", "absent.bin", "'absent.bin' is missing"),
        ("600", "601", "truncated"),
        ("600", "599", "more than the model lists"),
        ('"float32"', '"float7"', "'w' cannot be read.*float7"),
        ("modelTopology", "other", "weights but no model"),
        ("}\n ]\n}", "", "truncated or damaged"),
    ],
)
def test_refusals(tmp_path, old, new, message):
    (tmp_path / "model").mkdir()
    path = save(tmp_path / "model", NETWORK, WEIGHTS)
    (tmp_path / "outside.bin").write_bytes(path.with_name("group1-shard1.bin").read_bytes())
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.load(path)


def test_there_is_no_reference(tmp_path):
    with pytest.raises(gf.GraphFerryError, match="no reference framework"):
        gf.verify(save(tmp_path, NETWORK, WEIGHTS), {"x": X})


def test_damage(tmp_path):
    path, rng, refusals = save(tmp_path, NETWORK, WEIGHTS), random.Random(0), []
    whole = path.read_bytes()
    for trial in range(150):
        damage_json(document := json.loads(whole), rng)
        path.write_bytes(json.dumps(document).encode() if trial % 5 else damaged_bytes(whole, rng))
        refusals.append(is_refused(path, [X]))
    assert len(refusals) / 2 < sum(refusals) < len(refusals)
