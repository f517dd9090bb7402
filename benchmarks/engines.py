"""The ways to run a model. Each imports its own library, and nothing else.

`python -m benchmarks.engines ENGINE MODEL IN.npz OUT.npy` saves the output. Then, for each number of
seconds on standard input, it runs the model for about that long, and prints the time of each run.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

Predict = Callable[..., np.ndarray]


def graphferry(path: Path, jit: bool = False, threads: int | None = None) -> Predict:
    import graphferry as gf

    return gf.load(path, jit=jit, threads=threads)


def tensorflow(path: Path, privately: bool = False) -> Predict:
    import tensorflow as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
    session = tf.compat.v1.Session(graph=graph)
    if not privately:
        return session.make_callable("Identity:0", ["images:0"])
    # Undocumented, and without the checks that the public calls make in Python.
    options = CallableOptions(feed=["images:0"], fetch=["Identity:0"])
    call = session._make_callable_from_options(options)
    return lambda x: call(x)[0]


def onnxruntime(path: Path) -> Predict:
    from onnxruntime import InferenceSession

    session = InferenceSession(path)
    names = [x.name for x in session.get_inputs()]
    return lambda *xs: session.run(None, dict(zip(names, xs, strict=True)))[0]


def openvino(path: Path) -> Predict:
    sys.modules["openvino_telemetry"] = None
    from openvino import Core

    # By default it computes in bfloat16 on a processor that has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda *xs: request.infer(list(xs), share_inputs=True)[0]


def onnx_reference(path: Path) -> Predict:
    from onnx.reference import ReferenceEvaluator

    session = ReferenceEvaluator(str(path))
    return lambda *xs: session.run(None, dict(zip(session.input_names, xs, strict=True)))[0]


ENGINES: dict[str, Callable[[Path], Predict]] = {
    "graphferry": graphferry,
    "jit": partial(graphferry, jit=True),
    "graphferry on one thread": partial(graphferry, threads=1),
    "jit on one thread": partial(graphferry, jit=True, threads=1),
    "TensorFlow": tensorflow,
    "TensorFlow's private call": partial(tensorflow, privately=True),
    "onnxruntime": onnxruntime,
    "OpenVINO": openvino,
    "onnx.reference": onnx_reference,
}


def main(engine: str, model: str, inputs: str, output: str) -> None:
    predict, xs = ENGINES[engine](Path(model)), list(np.load(inputs).values())
    np.save(output, predict(*xs))
    for seconds in sys.stdin:
        times, end = [], time.perf_counter() + float(seconds)
        while (start := time.perf_counter()) < end or len(times) < 2:
            y = predict(*xs)
            times.append(time.perf_counter() - start)
        np.save(output, y)
        print(*times[1:], flush=True)  # The first run finds the caches cold.


if __name__ == "__main__":
    main(*sys.argv[1:])
