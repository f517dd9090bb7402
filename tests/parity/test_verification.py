import os
from pathlib import Path

import numpy as np
import pytest

import graphferry as gf
from graphferry.parity.references import processes

DIGITS = Path(__file__).parents[2] / "fixtures" / "digits.pb"


def echo(name, dtype):
    attr = f"value {{ type: {dtype} }} }}"
    return f"""
    node {{ name: "{name}" op: "Placeholder" attr {{ key: "dtype" {attr} }}
    node {{ name: "{name}_out" op: "Identity" input: "{name}" attr {{ key: "T" {attr} }}"""


def test_awkward_arrays_cross_to_tensorflow_and_back(tmp_path, in_process):
    dtypes = {"s": "DT_STRING", "one": "DT_STRING", "b": "DT_BFLOAT16", "d": "DT_DOUBLE"}
    (path := tmp_path / "m.pbtxt").write_text("".join(echo(*item) for item in dtypes.items()))
    feeds = {"s": [b"a\0", b"\xff", b""], "one": b"\0\0", "b": [1.5, 3e38]}
    report = gf.verify(path, feeds, fixed={"d": 0.1}, outputs=[f"{n}_out" for n in dtypes])
    assert report.ok, str(report)
    types = [output.type for output in report.outputs.values()]
    assert types == ["string[3]", "string[]", "bfloat16[2]", "float64[]"]


def test_a_wrong_mapping_is_caught_past_a_cut(in_process):
    report = gf.verify(
        DIGITS,
        inputs={"features": (None, 64)},
        outputs=["logits", "probabilities"],
        overrides={"Softmax": lambda x: gf.ops.softmax(x) * 1.01},
    )
    assert report.outputs["logits"].ok
    assert not report.ok
    assert report.first_divergence.node == "probabilities"
    assert report.first_divergence.error == pytest.approx(0.01, rel=0.05)


def test_against_another_file(tmp_path):
    a, b = tmp_path / "a.ferry", tmp_path / "b.ferry"
    gf.trace(lambda x: abs(x), x=gf.TensorType("float32", (2,))).save(a)
    gf.trace(lambda x: -x, x=gf.TensorType("float32", (2,))).save(b)
    assert gf.verify(a, {"x": -np.ones(2)}, against=b).ok
    assert not gf.verify(a, {"x": np.ones(2)}, against=b).ok
    with pytest.raises(gf.GraphFerryError, match="--against"):
        gf.verify(a)


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, r"crashed \(signal 9\)"),
        ("raise ValueError('no kernel')", 60, "could not run the model: .*no kernel"),
        ("import time; time.sleep(60)", 0.2, "no answer"),
    ],
)
def test_a_failing_framework_is_reported(tmp_path, monkeypatch, code, timeout, message):
    (tmp_path / "tensorflow.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(processes, "TIMEOUT_SECONDS", timeout)
    with pytest.raises(gf.GraphFerryError, match=message):
        gf.verify(DIGITS)
