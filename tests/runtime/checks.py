"""Both back ends against the plain interpreter, and the small networks that are run on them."""

import math

import numpy as np

import graphferry as gf
from graphferry import ops
from graphferry.graph.interpreter import Runner
from graphferry.graph.types import type_of
from graphferry.runtime.schedule.steps import walk
from tests.arrays import floats


def assert_same(ours, plain):
    if plain.dtype.kind != "f":
        np.testing.assert_array_equal(ours, plain, strict=True)
        return
    scale = np.abs(plain[np.isfinite(plain)]).max(initial=1)
    np.testing.assert_allclose(ours, plain, rtol=0, atol=1e-5 * scale, strict=True)


def traced(function, *types):
    named = {f"x{i}": type for i, type in enumerate(types)}
    return gf.trace(lambda **inputs: function(*inputs.values()), **named).program


def compiled(model, *arrays):
    return model.executor.compiled_for(arrays)[0]


def left_to_numpy(model, *arrays):
    steps = walk(compiled(model, *arrays).schedule.steps)
    return [step.name for step in steps if not step.command]


def check(function, *arrays):
    """Returns the names of the ops that the default schedule was made from."""
    program = traced(function, *map(type_of, arrays))
    (plain,) = Runner(program.graph)(*arrays)
    for jit in (True, False):
        model = gf.Model(program, jit)
        # Whatever a step fails to write is then NaN.
        model(*(np.full_like(x, np.nan) if x.dtype.kind == "f" else x for x in arrays))
        assert_same(model(*arrays), plain)
        fused = compiled(model, *arrays).graph
        assert_same(*Runner(fused)(*arrays), plain)
    return [node.op.name for node in fused.walk()]


def weights(*shape):
    return floats(*shape) / np.float32(math.sqrt(math.prod(shape[:-1])))


def inverted_residuals(x):
    for _ in range(3):
        y = ops.relu6(ops.conv(x, weights(1, 1, 16, 48)) + floats(48))
        y = ops.relu6(ops.conv(y, weights(3, 3, 1, 48), padding="same_upper", groups=48))
        x = x + ops.conv(y, weights(1, 1, 48, 16))
    return ops.relu(
        ops.conv(ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], 0), weights(3, 3, 16, 20))
    )


def encoder(x, mask):
    shape = ops.shape_of(x)

    def heads(y):
        return ops.transpose(ops.reshape(y, ops.concat(shape[:2], [4, 8], axis=0)), (0, 2, 1, 3))

    for _ in range(2):
        q, k, v = (heads(x @ (weights(32, 32) * i) + floats(32)) for i in (1, 2, -1))
        attended = ops.softmax(q @ ops.transpose(k, (0, 1, 3, 2)) * 0.35 + mask) @ v
        x = x + ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), shape) @ weights(32, 32)
        x = ops.layer_norm(x, floats(32), floats(32))
        x = x + ops.gelu(x @ weights(32, 48)) @ weights(48, 32)
    return x


def recurrent(x):
    zeros, w = np.zeros((2, 6), "float32"), (weights(4, 24), weights(6, 24), floats(24))
    return ops.lstm(x, *w, zeros, zeros, 0, ops.END)[0]
