"""Running references in this process: starting one of their own costs far more than small models."""

import contextlib
import pkgutil
from dataclasses import replace

from graphferry.formats.registry import FORMATS
from graphferry.parity.references import processes

_started = processes._started


@contextlib.contextmanager
def serve_here(reference, folder):
    local = replace(reference, start=pkgutil.resolve_name(reference.start))
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(folder):
            wait = stack.enter_context(_started(local, folder))
        yield wait


def run_in_this_process(monkeypatch):
    monkeypatch.setattr(processes, "_started", serve_here)


def require_extra(monkeypatch, format, extra):
    """Make the reference of `format` depend on the package `extra`."""
    reference = replace(FORMATS[format].references[0], extra=extra)
    monkeypatch.setitem(FORMATS, format, replace(FORMATS[format], references=[reference]))
