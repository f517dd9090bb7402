"""An `InternalError` fails the test in which it is made, whatever catches it.

It is a `GraphFerryError`, so `pytest.raises` and harnesses that accept refusals would pass on it.
A test that plants a bug on purpose takes the marker `expects_internal_error`.
"""

import traceback

import pytest

from graphferry.errors import InternalError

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
