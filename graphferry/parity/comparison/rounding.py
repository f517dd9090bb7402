"""Measuring how much of a result rounding alone can account for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import Graph, Value
from graphferry.graph.dtypes import Array, DType, is_complex, is_float, real_dtype
from graphferry.graph.interpreter import last_uses, run_node

_DRAWS = 4
_ROUNDING = {"float64": 32 * 2.0**-52, "float32": 32 * 2.0**-23, "float16": 2.0**-9}
"""What one op may be off by, relatively. Narrow floats are summed in float32 and rounded once."""
_COARSEST_ROUNDING = 2.0**-6
_GAIN = {"float64": 1e5, "float32": 100.0}
_NARROW_GAIN = 10.0


def rounding_noise(graph: Graph, args: Sequence[Any]) -> list[Array | None]:
    """For each output, how far each element moves when every float before it is rounded anew.

    The floats are shaken far harder than rounding would, and the movement is scaled back. That
    measures cancellation faithfully, and keeps a jump, such as `floor` makes, from counting in full.
    """
    dtypes = {v.type.dtype for v in graph.reader_counts() if hasattr(v.type, "dtype")}
    names = [real_dtype(dtype).name for dtype in dtypes if is_inexact(dtype)]
    gain = min((_GAIN.get(name, _NARROW_GAIN) for name in names), default=1.0)
    try:
        still, *shaken = (_run(graph, args, gain * bool(n), n) for n in range(_DRAWS + 1))
    except GraphFerryError:
        return [None] * len(graph.outputs)
    noises: list[Array | None] = []
    for result, *others in zip(still, *shaken, strict=True):
        alike = [y for y in others if isinstance(y, np.ndarray) and y.shape == result.shape]
        if not alike or not is_inexact(result.dtype):
            noises.append(None)
            continue
        with np.errstate(all="ignore"):
            moves = np.array([np.abs(widened(y) - widened(result)) for y in alike])
        noises.append(np.where(np.isfinite(moves), moves, 0).max(axis=0) / gain)
    return noises


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or is_complex(dtype)


def widened(x: Array) -> Array:
    return x.astype(np.complex128 if is_complex(x.dtype) else np.float64)


def _run(graph: Graph, args: Sequence[Any], gain: float, seed: int) -> list[Any]:
    random = np.random.default_rng(seed)

    def shaken(x: Any) -> Any:
        if not gain or not isinstance(x, np.ndarray) or not is_inexact(x.dtype):
            return x
        size = gain * _ROUNDING.get(real_dtype(x.dtype).name, _COARSEST_ROUNDING)
        return np.asarray(widened(x) * random.uniform(1 - size, 1 + size, x.shape)).astype(x.dtype)

    def read(values: Mapping[Value, Any], value: Value) -> Any:
        return value.known if value.is_constant else values[value]

    with np.errstate(all="ignore"):
        values = dict(zip(graph.inputs, map(shaken, args), strict=True))
        for node, finished in zip(graph.nodes, last_uses(graph), strict=True):
            inputs = [
                shaken(v.known) if v.is_constant and v.is_weight else read(values, v)
                for v in node.inputs
            ]
            values.update(zip(node.outputs, map(shaken, run_node(node, inputs)), strict=True))
            for value in finished:
                del values[value]
    return [read(values, output) for output in graph.outputs]
