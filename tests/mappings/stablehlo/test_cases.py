"""Each program gives TensorFlow's results: on the core, and exported."""

import pytest

import graphferry as gf
from tests.mappings.stablehlo import jax_cases, text_cases  # noqa: F401  (they fill CASES)
from tests.mappings.stablehlo.harness import CASES, feeds_of, load

NOT_IN_ONNX = {"complex_numbers", "complex_lapack", "lapack"}
LEFT_TO_THE_RUNTIME = {"nan_in_a_pool"}
"""ONNX does not define what MaxPool makes of NaN."""
SLOW = {"lapack", "complex_lapack", "special_functions", "random_draws"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in SLOW)) for n in CASES]
)
def test_on_the_core(name, tmp_path):
    case = CASES[name]
    load(case.graph).save(tmp_path / "model.ferry")
    case.check(gf.load(tmp_path / "model.ferry").run(feeds_of(case.inputs)).values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in CASES if name not in LEFT_TO_THE_RUNTIME])
def test_as_onnx(name, tmp_path):
    import onnxruntime

    case, path = CASES[name], tmp_path / "model.onnx"
    if name in NOT_IN_ONNX:
        with pytest.raises(gf.GraphFerryError, match=r"complex|svd|eigh"):
            load(case.graph).save(path)
        return
    load(case.graph).save(path)
    session, feeds = onnxruntime.InferenceSession(path), feeds_of(case.inputs)
    case.check(session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()}))
