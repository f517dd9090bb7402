"""Record which dtypes and ranks LiteRT's kernels take: `python -m scripts.generate_litert_kernels`.

LiteRT publishes no such table, so each operator is run on each dtype, with and without XNNPACK.
It counts only if it gives NumPy's result on values from the whole range of the dtype. Narrow floats
are tried for casts alone: their other kernels are recent, and round at every step.
"""

from __future__ import annotations

import io
import json
import multiprocessing
import os
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from graphferry.exporter import tflite
from graphferry.exporter.tflite.container import write_model
from graphferry.exporter.tflite.subgraphs import Subgraph, Tables
from graphferry.graph import TensorType, Value, constant
from graphferry.graph.dtypes import STRING, Array, as_dtype

_DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float32",
    "float64",
    "complex64",
    "string",
]
_HIGHEST_RANK = 12
_RESOLVERS = (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
Call = tuple[Sequence[Any], dict[str, Any], Array]
"""Inputs, options and the right result. An input that is a list is an int32 constant."""


def _sample(dtype: str, rank: int) -> Array:
    shape, rng = (3,) + (2,) * (rank - 1), np.random.default_rng(0)
    if dtype == "string":
        return np.array([b"%d" % n for n in range(np.prod(shape))], STRING).reshape(shape)
    if as_dtype(dtype).kind not in "iu":
        x = rng.uniform(-4, 4, shape)
        return x > 0 if dtype == "bool" else x.astype(dtype)
    x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, np.dtype(dtype))
    x.flat[1::2] = rng.integers(1, 9, x.size // 2)
    return x


def _unary(function: Callable[..., Any]) -> Callable[[Array], Call]:
    return lambda x: ([x], {}, function(x))


def _binary(function: Callable[..., Any]) -> Callable[[Array], Call]:
    def call(x: Array) -> Call:
        other = np.flip(x)[(slice(None), *[slice(1), slice(None)] * x.ndim)[: x.ndim]]
        return [x, other], {}, function(x, other)

    return call


def _reduction(function: Callable[..., Any]) -> Callable[[Array], Call]:
    return lambda x: ([x, [0]], {}, function(x, 0).astype(x.dtype))


def _segments(function: np.ufunc) -> Callable[[Array], Call]:
    return lambda x: (
        [x, [0, 1, 0], [2]],
        {},
        np.stack([function(x[0], x[2]), x[1]]),
    )


def _widths(x: Array) -> list[list[int]]:
    return [[1, 0]] * x.ndim


def _sizes(x: Array, first: int) -> list[int]:
    return [first, *x.shape[1:]]


def _item(x: Array) -> Array:
    return x.ravel()[:1].reshape(())


def _on_image(call: Callable[[Array], Call]) -> Callable[[Array], Call]:
    return lambda x: call(np.resize(x, (1, 2, 2, 4)))


_CALLS: dict[str, Callable[[Array], Call]] = {
    "ABS": _unary(np.abs),
    "NEG": _unary(np.negative),
    "SIGN": _unary(np.sign),
    "LOGICAL_NOT": _unary(np.logical_not),
    "REAL": _unary(np.real),
    "IMAG": _unary(np.imag),
    "COMPLEX_ABS": _unary(np.abs),
    "ADD": _binary(np.add),
    "SUB": _binary(np.subtract),
    "MUL": _binary(np.multiply),
    "DIV": _binary(lambda a, b: (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b),
    "FLOOR_DIV": _binary(np.floor_divide),
    "FLOOR_MOD": _binary(np.mod),
    "MAXIMUM": _binary(np.maximum),
    "MINIMUM": _binary(np.minimum),
    "POW": lambda x: _binary(np.power)(np.abs(x).astype(x.dtype)),
    "SQUARED_DIFFERENCE": _binary(lambda a, b: np.square(a - b)),
    "ATAN2": lambda x: ([x, np.flip(x)], {}, np.arctan2(x, np.flip(x))),
    "EQUAL": _binary(np.equal),
    "NOT_EQUAL": _binary(np.not_equal),
    "LESS": _binary(np.less),
    "LESS_EQUAL": _binary(np.less_equal),
    "GREATER": _binary(np.greater),
    "GREATER_EQUAL": _binary(np.greater_equal),
    "LOGICAL_AND": _binary(np.logical_and),
    "LOGICAL_OR": _binary(np.logical_or),
    "BITWISE_XOR": _binary(np.bitwise_xor),
    "RIGHT_SHIFT": lambda x: _binary(np.right_shift)(x % 7),
    "SELECT_V2": lambda x: ([x > x[1], x, x[:1]], {}, np.where(x > x[1], x, x[:1])),
    "SUM": _reduction(np.sum),
    "MEAN": _reduction(np.mean),
    "REDUCE_PROD": _reduction(np.prod),
    "REDUCE_MAX": _reduction(np.max),
    "REDUCE_MIN": _reduction(np.min),
    "REDUCE_ANY": _reduction(np.any),
    "REDUCE_ALL": _reduction(np.all),
    "ARG_MAX": lambda x: ([x, [0]], {"output_type": "INT64"}, x.argmax(0)),
    "ARG_MIN": lambda x: ([x, [0]], {"output_type": "INT64"}, x.argmin(0)),
    "CUMSUM": lambda x: ([x, np.array(0, np.int32)], {}, x.cumsum(0, x.dtype)),
    "UNSORTED_SEGMENT_SUM": _segments(np.add),
    "UNSORTED_SEGMENT_PROD": _segments(np.multiply),
    "UNSORTED_SEGMENT_MAX": _segments(np.maximum),
    "UNSORTED_SEGMENT_MIN": _segments(np.minimum),
    "SHAPE": lambda x: ([x], {"out_type": "INT64"}, np.array(x.shape)),
    "RESHAPE": lambda x: ([x, [-1]], {}, x.ravel()),
    "EXPAND_DIMS": lambda x: ([x, [0]], {}, x[None]),
    "SQUEEZE": lambda x: ([x[:1]], {"squeeze_dims": [0]}, x[0, ...]),
    "TRANSPOSE": lambda x: ([x, list(range(x.ndim))[::-1]], {}, x.T),
    "BROADCAST_TO": lambda x: ([x[:1], _sizes(x, 2)], {}, x[[0, 0]]),
    "TILE": lambda x: ([x, [2] * x.ndim], {}, np.tile(x, [2] * x.ndim)),
    "CONCATENATION": lambda x: ([x, x], {"axis": 0}, np.concatenate([x, x])),
    "PACK": lambda x: ([x, x], {"values_count": 2}, np.stack([x, x])),
    "PAD": lambda x: ([x, _widths(x)], {}, np.pad(x, _widths(x))),
    "PADV2": lambda x: (
        [x, _widths(x), _item(x)],
        {},
        np.pad(x, _widths(x), constant_values=_item(x)),
    ),
    "MIRROR_PAD": lambda x: ([x, _widths(x)], {}, np.pad(x, _widths(x), "reflect")),
    "DEPTH_TO_SPACE": _on_image(
        lambda x: ([x], {"block_size": 2}, x.reshape(2, 2, 2, 2).swapaxes(1, 2).reshape(1, 4, 4, 1))
    ),
    "SPACE_TO_DEPTH": _on_image(lambda x: ([x], {"block_size": 2}, x.reshape(1, 1, 1, 16))),
    "RESIZE_NEAREST_NEIGHBOR": _on_image(lambda x: ([x, [4, 2]], {}, x.repeat(2, 1))),
    "RANGE": lambda x: (
        [np.array(n, x.dtype) for n in (1, 7, 2)],
        {},
        np.arange(1, 7, 2, x.dtype),
    ),
    "SLICE": lambda x: ([x, [0] * x.ndim, _sizes(x, 2)], {}, x[:2]),
    "STRIDED_SLICE": lambda x: ([x, [0] * x.ndim, list(x.shape), [2] * x.ndim], {}, _halved(x)),
    "REVERSE_V2": lambda x: ([x, [0]], {}, x[::-1]),
    "GATHER": lambda x: ([x, [2, 0]], {}, x[[2, 0]]),
    "GATHER_ND": lambda x: ([x, [[2], [0]]], {}, x[[2, 0]]),
    "DYNAMIC_UPDATE_SLICE": lambda x: ([x, x[2:], [0] * x.ndim], {}, x[[2, 1, 2]]),
    "SCATTER_ND": lambda x: ([[[2], [1], [0]], x, list(x.shape)], {}, x[::-1]),
    "WHERE": _unary(np.argwhere),
    "TOPK_V2": lambda x: ([x, np.array(1, np.int32)], {}, x.max(-1, keepdims=True)),
    "UNIQUE": lambda x: ([x.ravel()[[0, 1, 0]]], {"idx_out_type": "INT32"}, x.ravel()[:2]),
    "BITCAST": lambda x: ([x], {}, x.view(f"u{x.itemsize}")),
    "CAST": lambda x: ([x], {}, x.real.astype(np.int64)),
}
_WITH_POSITIONS = ("TOPK_V2", "UNIQUE")


def _halved(x: Array) -> Array:
    return x[(slice(None, None, 2),) * x.ndim]


def _check(op_type: str, x: Array) -> None:
    inputs, options, expected = _CALLS[op_type](x)
    main = Subgraph(tables := Tables(), "main")
    fed = [x for x in inputs if not isinstance(x, list)]
    values = {id(x): Value(TensorType(x.dtype, x.shape), scope=main) for x in fed}
    main.inputs = [main.define(value, "x") for value in values.values()]
    read = [
        main.tensor(constant(x, np.int32) if isinstance(x, list) else values[id(x)]) for x in inputs
    ]
    dtypes = [expected.dtype, *[np.dtype(np.int32)] * (op_type in _WITH_POSITIONS)]
    main.outputs = [main.define(Value(TensorType(d, expected.shape)), "y") for d in dtypes]
    main.add(op_type, read, main.outputs, options, 1 + (op_type == "BROADCAST_TO"))
    names = ["a", "b", "c"]
    write_model(tables, names[: len(main.inputs)], names[: len(dtypes)], file := io.BytesIO())
    for resolver in _RESOLVERS:
        model = Interpreter(model_content=file.getvalue(), experimental_op_resolver_type=resolver)
        model.allocate_tensors()
        for tensor, array in zip(main.inputs, {id(x): x for x in fed}.values(), strict=True):
            model.set_tensor(tensor, array.copy())
        model.invoke()
        got = model.get_tensor(main.outputs[0])
        assert got.shape == expected.shape
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(got, expected, 1e-12 if x.dtype == np.float64 else 1e-5)
        else:
            assert got.tolist() == expected.tolist()


def _check_silently(op_type: str, x: Array) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _check(op_type, x)


def _works(op_type: str, dtype: str, rank: int) -> bool:
    """In a process of its own, since a kernel may abort."""
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=_check_silently, args=(op_type, _sample(dtype, rank)))
    process.start()
    process.join()
    return process.exitcode == 0


def kernel_table() -> dict[str, Any]:
    dtypes, most_axes = {}, {}
    for op_type in sorted(_CALLS):
        tried = [*_DTYPES, *["float16", "bfloat16"] * (op_type in ("CAST", "BITCAST"))]
        found = [dtype for dtype in tried if _works(op_type, dtype, 1)]
        dtypes[op_type] = " ".join(found)
        usual = next((dtype for dtype in ("float32", "int32") if dtype in found), found[0])
        ranks = range(_HIGHEST_RANK, 0, -1)
        if (most := next(n for n in ranks if _works(op_type, usual, n))) < _HIGHEST_RANK:
            most_axes[op_type] = most
    version = metadata.version("ai-edge-litert")
    return {"ai-edge-litert": version, "dtypes": dtypes, "most_axes": most_axes}


if __name__ == "__main__":
    path = Path(tflite.__file__).with_name("kernels.json")
    path.write_text(json.dumps(kernel_table(), indent=1) + "\n")
