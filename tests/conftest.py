"""Settings for the whole run.

An `InternalError` fails the test in which it is made, whatever catches it.

It is a `GraphFerryError`, so `pytest.raises` and harnesses that accept refusals would pass on it.
A test that plants a bug on purpose takes the marker `expects_internal_error`.
"""

import os
import traceback
from pathlib import Path

import pytest

from graphferry.errors import InternalError

os.environ["GRAPHFERRY_CACHE"] = str(Path(__file__).resolve().parents[1] / "build" / "cache")
_made = []


@pytest.fixture(scope="session", autouse=True)
def _record_internal_errors():
    def record(error, *args):
        Exception.__init__(error, *args)
        _made.append(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InternalError, "__init__", record)
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    """After pytest's own verdict, so that neither a skip nor an expected failure hides the error."""
    report = yield
    if _made and not item.get_closest_marker("expects_internal_error"):
        report.outcome, report.longrepr = "failed", "".join(traceback.format_exception(_made[0]))
        vars(report).pop("wasxfail", None)
    _made.clear()
    return report


def pytest_configure(config):
    """Turn oneDNN off for a run that includes the mapping tests, to which TensorFlow is the oracle.

    Its kernels lack some dtypes and mishandle empty inputs, and the setting holds for a whole
    process. Any other run, such as one of `tests/exporter`, has the machine's default.
    """
    parity = Path(__file__).resolve().parent / "mappings" / "tensorflow"
    paths = [(config.invocation_params.dir / arg.split("::")[0]).resolve() for arg in config.args]
    if any(parity.is_relative_to(path) or path.is_relative_to(parity) for path in paths):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
