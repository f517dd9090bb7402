"""The process in which onnxruntime, or onnx.reference, runs the model in the folder it is given."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from graphferry.graph.dtypes import as_text
from graphferry.parity.references.worker import Run, serve


def start(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    path = str(folder / "model.onnx")
    absent: dict[str, Any] = {}
    if plan["engine"] == "onnxruntime":
        import onnxruntime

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

    def run(feeds: dict[str, Any]) -> list[Any]:
        texts = {name: as_text(data) for name, data in feeds.items()}
        return list(session.run(plan["outputs"], absent | texts))

    return run, version


if __name__ == "__main__":
    serve(start, Path(sys.argv[1]))
