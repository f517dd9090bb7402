"""Running references in this process: starting one of their own costs far more than small models."""

import contextlib
import importlib

from graphferry.parity.references import processes, worker


@contextlib.contextmanager
def serve_here(module, folder):
    cause = "gave no result"
    try:
        with contextlib.chdir(folder):
            worker.serve(importlib.import_module(module).start, folder)
    except SystemExit as stop:
        cause = f"could not run the model: {stop}"
    yield lambda: cause


def run_in_this_process(monkeypatch):
    monkeypatch.setattr(processes, "_started", serve_here)
