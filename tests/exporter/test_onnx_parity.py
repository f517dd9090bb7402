"""TensorFlow's parity cases, exported. `make test` runs every twelfth, and the known failures."""

import numpy as np
import pytest

from tests.exporter.drivers import parity_cases, parity_trials
from tests.exporter.test_onnx_rules import check_or_refuse

KNOWN_FAILURES = {"resampling-ResizeBilinear-4": "Resize lets a NaN through a weight of zero"}


def marked(position, name):
    if name in KNOWN_FAILURES:
        fails = pytest.mark.xfail(reason=KNOWN_FAILURES[name], raises=AssertionError, strict=True)
        return pytest.param(name, marks=fails)
    return pytest.param(name, marks=[pytest.mark.exhaustive] if position % 12 else [])


def in_utf8(feeds):
    """ONNX's strings are text, so bytes that are not become replacement characters."""
    mended = np.vectorize(lambda text: text.decode(errors="replace").encode(), [object])
    return {name: mended(x) if x.dtype == object else x for name, x in feeds.items()}


@pytest.mark.parametrize("name", [marked(*pair) for pair in enumerate(parity_cases())])
def test_parity_cases(name, tmp_path):
    case = parity_cases()[name]
    for trial in parity_trials(case):
        check_or_refuse(trial._replace(feeds=in_utf8(trial.feeds)), tmp_path, case.tolerance)


def test_known_failures_are_cases():
    assert KNOWN_FAILURES.keys() <= parity_cases().keys()
