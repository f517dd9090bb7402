"""Running an extracted model in onnxruntime or onnx.reference. Only a subprocess imports this."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.formats.registry import Run
from graphferry.graph.dtypes import as_text


def start_runtime(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = plan.get("threads", 0)
    if not plan["optimise"]:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    path = str(folder / "model.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    run = _runner(session, plan["outputs"], {})
    return _with_maps_as_matrices(run, path, plan["outputs"]), onnxruntime.__version__


def start_evaluator(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    import onnx.reference

    session = onnx.reference.ReferenceEvaluator(onnx.load(folder / "model.onnx"))
    return _runner(session, plan["outputs"], dict.fromkeys(plan["absent"])), onnx.__version__


def _with_maps_as_matrices(run: Run, path: str, outputs: list[str]) -> Run:
    """onnxruntime sorts each map of a ZipMap by its keys, so the order is read from the model."""

    @cache
    def labels() -> dict[str, list[int | str]]:
        import onnx

        from graphferry.importer.onnx.maps import class_labels
        from graphferry.importer.onnx.nodes import Body

        return class_labels(Body(onnx.load(path, load_external_data=False).graph))

    def unzipped(name: str, result: Any) -> Any:
        if not isinstance(result, list) or not (keys := labels().get(name)):
            return result
        rows = [[scores[key] for key in keys] for scores in result]
        return np.array(rows, np.float32).reshape(-1, len(keys))

    return lambda feeds, is_first: list(map(unzipped, outputs, run(feeds, is_first)))


def _runner(session: Any, outputs: list[str], absent: dict[str, None]) -> Run:
    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        return list(session.run(outputs, absent | {name: as_text(x) for name, x in feeds.items()}))

    return run
