"""Run, convert and check TensorFlow, Keras, TFLite and ONNX models, without TensorFlow."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from graphferry.errors import GraphFerryError, InternalError, NoOpNameFoundException

if TYPE_CHECKING:
    from graphferry import mappings as mappings
    from graphferry import ops as ops
    from graphferry.api.gradients import grad as grad
    from graphferry.api.loading import load as load
    from graphferry.api.model import Model as Model
    from graphferry.api.tracing import trace as trace
    from graphferry.batches.job import run_batches as run_batches
    from graphferry.graph import NoGradient as NoGradient
    from graphferry.graph import OptionalType as OptionalType
    from graphferry.graph import SequenceType as SequenceType
    from graphferry.graph import TensorType as TensorType
    from graphferry.graph import Value as Value
    from graphferry.graph import composite as composite
    from graphferry.graph import primitive as primitive
    from graphferry.limits import LIMITS as LIMITS
    from graphferry.limits import Limits as Limits
    from graphferry.parity.reports.report import Report as Report
    from graphferry.parity.verification import verify as verify

# Loaded on first use, so that `graphferry --help` does not wait for NumPy.
_HOMES = {
    "api.gradients": ["grad"],
    "api.loading": ["load"],
    "api.model": ["Model"],
    "api.tracing": ["trace"],
    "batches.job": ["run_batches"],
    "graph": [
        "NoGradient",
        "OptionalType",
        "SequenceType",
        "TensorType",
        "Value",
        "composite",
        "primitive",
    ],
    "limits": ["LIMITS", "Limits"],
    "parity.reports.report": ["Report"],
    "parity.verification": ["verify"],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}

__all__ = [
    "GraphFerryError",
    "InternalError",
    "NoOpNameFoundException",
    "mappings",
    "ops",
    *_HOME_OF,
]


def __getattr__(name: str) -> Any:
    if name in ("mappings", "ops"):
        # The op modules refer to one another through this name while the package is still loading.
        module = f"graphferry.{name}"
        return sys.modules.get(module) or importlib.import_module(module)
    if name not in _HOME_OF:
        raise AttributeError(f"module 'graphferry' has no attribute {name!r}")
    importlib.import_module("graphferry.ops")
    return getattr(importlib.import_module(f"graphferry.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
