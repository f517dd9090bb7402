"""Every way to run a model, each in its default settings, against the plain interpreter."""

import os

import numpy as np
import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import onnxruntime
import tensorflow.compat.v1 as tf

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from graphferry.passes.lowering import lower
from tests.exporter import litert


def in_plan(model, feeds, folder):
    return [list(model.run(feed).values()) for feed in feeds]


def in_jit(model, feeds, folder):
    return in_plan(gf.Model(model.program, jit=True), feeds, folder)


def in_ferry(model, feeds, folder):
    model.save(folder / "model.ferry")
    return in_plan(gf.load(folder / "model.ferry"), feeds, folder)


def in_onnxruntime(model, feeds, folder):
    model.save(path := str(folder / "model.onnx"))
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return [session.run(list(model.outputs), feed) for feed in feeds]


def in_tensorflow(model, feeds, folder):
    model.save(path := folder / "model.pb")
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        fetches = [f"{name}:0" for name in model.outputs]
        return [session.run(fetches, {f"{k}:0": x for k, x in feed.items()}) for feed in feeds]


def in_litert(model, feeds, folder):
    model.save(path := folder / "model.tflite")
    run = litert.runner(path)
    return [[results[name] for name in model.outputs] for results in map(run, feeds)]


RUNNERS = {
    "plan": in_plan,
    "jit": in_jit,
    "ferry": in_ferry,
    "onnx": in_onnxruntime,
    "tensorflow": in_tensorflow,
    "tflite": in_litert,
}
NEED_ELEMENTS = (ops.conv, ops.max_pool, ops.avg_pool, ops.matmul)
"""XNNPACK fails on an empty batch in these."""


def assert_agrees(runner, model, feeds, folder):
    """Floats may differ by the noise of a reordered sum, and nothing else may differ at all."""
    if runner == "tflite":
        if next(iter(model.inputs.values())).dtype == "float64":
            return  # test_tflite_rules.py has the little that LiteRT can do with it.
        if any(node.op in NEED_ELEMENTS for node in lower(model.program.graph).walk()):
            feeds = [feed for feed in feeds if all(x.size for x in feed.values())]
    interpreter = Runner(model.program.graph)
    for feed, results in zip(feeds, RUNNERS[runner](model, feeds, folder), strict=True):
        for got, want in zip(results, interpreter(*feed.values()), strict=True):
            noise = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-10}.get(want.dtype.name, 0)
            scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1)
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(got.astype(float), want.astype(float), 0, noise * scale)
