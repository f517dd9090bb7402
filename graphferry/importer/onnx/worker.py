"""Running an extracted model in onnxruntime or onnx.reference. Only a subprocess imports this."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from graphferry.formats.registry import Run
from graphferry.graph.dtypes import as_text


def start_runtime(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    if not plan["optimise"]:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    path = str(folder / "model.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return _runner(session, plan["outputs"], {}), onnxruntime.__version__


def start_evaluator(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    import onnx.reference

    session = onnx.reference.ReferenceEvaluator(onnx.load(folder / "model.onnx"))
    return _runner(session, plan["outputs"], dict.fromkeys(plan["absent"])), onnx.__version__


def _runner(session: Any, outputs: list[str], absent: dict[str, None]) -> Run:
    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        return list(session.run(outputs, absent | {name: as_text(x) for name, x in feeds.items()}))

    return run
