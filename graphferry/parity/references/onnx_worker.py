"""The process in which onnxruntime, or onnx.reference, runs the model in the folder it is given."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from graphferry.graph.dtypes import as_text
from graphferry.parity.references.worker import Run, main


def start(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    path = str(folder / "model.onnx")
    absent: dict[str, Any] = {}
    if plan["engine"] == "onnxruntime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(4)
        options = onnxruntime.SessionOptions()
        if not plan["optimise"]:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        version = onnxruntime.__version__
    else:
        import onnx.reference

        session, version = onnx.reference.ReferenceEvaluator(onnx.load(path)), onnx.__version__
        absent = dict.fromkeys(plan["absent"])

    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        texts = {name: as_text(data) for name, data in feeds.items()}
        return list(session.run(plan["outputs"], absent | texts))

    return run, version


if __name__ == "__main__":
    main(start)
