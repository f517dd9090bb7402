import pytest

from tests.parity.references import run_in_this_process


@pytest.fixture
def in_process(monkeypatch):
    run_in_this_process(monkeypatch)
