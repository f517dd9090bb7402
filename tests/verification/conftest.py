import contextlib
import importlib

import pytest

from graphferry.parity.references import runners, worker


def serve_here(framework, module, folder):
    try:
        with contextlib.chdir(folder):
            worker.serve(importlib.import_module(module).start, folder)
    except SystemExit as stop:
        raise runners.ReferenceFailed(f"{framework} could not run the model: {stop}") from None


@pytest.fixture
def in_process(monkeypatch):
    """Run references in this process: starting one of their own costs far more than these models."""
    monkeypatch.setattr(runners, "_run_worker", serve_here)
