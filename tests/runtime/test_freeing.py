"""A dropped model frees its memory at once, with no help from the garbage collector."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import graphferry as gf
from graphferry import ops
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request

SIZE = 512
"""The weights, and each buffer, take a megabyte."""
X = np.ones((SIZE, SIZE), np.float32)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def traced():
    def network(x):
        w = ops.constant(np.eye(SIZE, dtype=np.float32), name="w")
        y = ops.relu(x @ w + 1)
        (y,) = ops.cond(x[0, 0] > 0, lambda: [ops.select(y > 0, y, y * w)], lambda: [y + w])
        return ops.while_loop(lambda i, y: i < 2, lambda i, y: [i + 1, y * w], [0, y])[1]

    return gf.trace(network, x=gf.TensorType("float32", (None, SIZE)))


def through(path):
    traced().save(path)
    return gf.load(path)


MAKERS = {
    "traced": lambda folder: traced(),
    "gradient": lambda folder: gf.grad(traced(), wrt="w"),
    "new weights": lambda folder: traced().with_weights({"w": X}),
    "ferry": lambda folder: through(folder / "m.ferry"),
    "onnx": lambda folder: through(folder / "m.onnx"),
    "tensorflow": lambda folder: through(folder / "m.pb"),
}


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_no_array_outlives_its_model(name, jit, tmp_path, no_collector):
    def array_bytes():
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return sum(t.size for t in tracemalloc.take_snapshot().filter_traces([arrays]).traces)

    def make():
        return gf.Model(MAKERS[name](tmp_path).program, jit)

    make()(X)  # Modules are imported now, which tracing would make slow.
    tracemalloc.start()
    try:
        model = make()
        model(X)
        nodes = [weakref.ref(node) for node in model.program.graph.walk()]
        assert array_bytes() > X.nbytes
        del model
        assert array_bytes() < X.nbytes / 10
        assert not any(node() for node in nodes)
    finally:
        tracemalloc.stop()


def test_a_model_does_not_keep_the_parsed_file(tmp_path, no_collector):
    traced().save(tmp_path / "m.pb")
    source = open_source(tmp_path / "m.pb")
    parts = [weakref.ref(part) for part in (source.library, source.body, *source.body)]
    model = gf.Model(source.translate(Request()))
    del source
    assert not any(part() for part in parts)
    assert model(X).shape == X.shape
