"""The tensors that a refusal names must really lead round the blocked nodes."""

import pytest

import graphferry as gf
from graphferry.formats.advice import ways_round
from graphferry.formats.tensorflow.schema import message


def ways(text, blocked, unnamed=""):
    """`text` is such as "a:x y:ab". Each node is one letter, and so is the tensor that it gives."""
    reads = dict(node.split(":") for node in text.split())
    before, after, _ = ways_round(
        reads,
        lambda x: x if x in reads else None,
        set(blocked),
        {"x"},
        {"y": "y"},
        lambda x: None if x in unnamed else x,
    )
    return "".join(before), "".join(after)


@pytest.mark.parametrize(
    ("text", "blocked", "unnamed", "expected"),
    [
        ("a:x b:a y:b", "b", "", ("a", "b")),
        ("b:x y:b", "b", "", ("", "b")),
        ("a:x y:a", "y", "", ("a", "")),
        ("w: a:x b:aw y:b", "b", "", ("a", "b")),
        # A skip connection from between two blocked nodes has to be cut too.
        ("a:x m:a b:m y:bm", "ab", "", ("", "bm")),
        # A loop, which has a cycle, is left out up to its exit.
        ("a:x m:an b:m n:b e:m y:e", "b", "mbn", ("", "e")),
    ],
)
def test_ways_round(text, blocked, unnamed, expected):
    assert ways(text, blocked, unnamed) == expected


def test_an_export_can_follow_its_advice(tmp_path):
    graph = message("GraphDef")()
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = 7
    graph.node.add(name="a", op="StringStrip", input=["x"])
    graph.node.add(name="b", op="StringToHashBucketFast", input=["a"]).attr["num_buckets"].i = 9
    graph.node.add(name="y", op="Neg", input=["b"]).attr["T"].type = 9
    with pytest.raises(gf.NoOpNameFoundException, match="--cut b:0") as caught:
        gf.load(graph).save(tmp_path / "m.onnx")
    gf.load(graph, inputs=caught.value.start_after).save(tmp_path / "m.onnx")
    assert gf.load(tmp_path / "m.onnx")(3) == -3
