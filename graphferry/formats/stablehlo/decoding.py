"""Reading a serialised StableHLO module into records, through the subprocess in `worker.py`."""

from __future__ import annotations

import atexit
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError, printable
from graphferry.formats.stablehlo import worker
from graphferry.formats.stablehlo.records import Block, Module, Operation, Quantized, ValueType
from graphferry.graph import TensorType
from graphferry.graph.dtypes import BOOL, Array, DType, as_dtype, is_complex, is_float, real_dtype

_NAMED = {"i1": "bool", "index": "int64", "bf16": "bfloat16"}
_NAMED |= {"complex<f32>": "complex64", "complex<f64>": "complex128"}
_KINDS = {"i": "int", "si": "int", "u": "uint", "ui": "uint", "f": "float"}
_QUANTIZED = re.compile(
    r"!quant\.uniform<(?P<storage>\w+)(<(?P<low>-?\d+):(?P<high>-?\d+)>)?"
    r":(?P<expressed>\w+)(:(?P<axis>\d+))?, \{?(?P<levels>[^{}]+)\}?>"
)
_LOCK = threading.Lock()
_WORKERS: dict[int, subprocess.Popen[bytes]] = {}
"""The worker of each process, by its id: a forked one must not share its parent's."""


def decode_module(serialized: bytes) -> Module:
    if importlib.util.find_spec("jaxlib") is None:
        raise GraphFerryError(
            "it holds StableHLO, which takes jaxlib to decode: pip install 'graphferry[stablehlo]'"
        )
    with _LOCK:
        # A worker that was already there may have ended for being idle.
        reply = _ask(serialized) if os.getpid() in _WORKERS else None
        answer, buffers = (
            reply
            or _ask(serialized)
            or ({"error": "jaxlib crashed on it, or ran out of memory or time"}, [])
        )
    if "error" in answer:
        raise GraphFerryError(
            "its StableHLO module is damaged, or newer than the installed jaxlib: "
            + printable(answer["error"][:300])
        )
    pairs = zip(answer["tensors"], buffers, strict=True)
    tensors = [_tensor(type, content, is_text=is_text) for (type, is_text), content in pairs]
    return Module(
        {name: _block(block, tensors) for name, block in answer["functions"].items()},
        [type and _type(*type) for type in answer["types"]],
        answer["attrs"],
    )


def _ask(serialized: bytes) -> tuple[Any, list[bytes]] | None:
    """The worker's answer, or None if it ended without one."""
    if os.getpid() not in _WORKERS:
        _WORKERS[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
    process, reply = _WORKERS[os.getpid()], None
    assert process.stdin and process.stdout
    try:
        with suppress(EOFError, OSError):
            worker.send(process.stdin, serialized)
            answer = json.loads(worker.receive(process.stdout))
            buffers = [worker.receive(process.stdout) for _ in answer.get("tensors", ())]
            reply = answer, buffers
    finally:
        if reply is None:
            _stop_worker()
    return reply


@atexit.register
def _stop_worker() -> None:
    if process := _WORKERS.pop(os.getpid(), None):
        with suppress(OSError), process:
            process.kill()


def _block(block: Sequence[Any], tensors: Sequence[Array]) -> Block:
    arguments, rows, returned = block
    operations = [
        Operation(
            name,
            operands,
            results,
            {key: _attr(attr, tensors) for key, attr in attrs.items()},
            [_block(region, tensors) for region in regions],
        )
        for name, operands, results, attrs, regions in rows
    ]
    return Block(arguments, operations, returned)


def element_dtype(element: str) -> DType:
    """The dtype for MLIR's name of an element type."""
    parts = re.fullmatch(r"([su]?i|u|f)(\d+)(E\w+)?", element)
    if element not in _NAMED and not parts:
        raise GraphFerryError(f"the element type {element[:80]!r} is not supported")
    if element in _NAMED or not parts:
        return as_dtype(_NAMED[element])
    return as_dtype(_KINDS[parts[1]] + parts[2] + (f"_{parts[3].lower()}" if parts[3] else ""))


def _type(element: str, shape: Sequence[int | None] | None) -> ValueType:
    if not (found := _QUANTIZED.fullmatch(element)):
        return TensorType(element_dtype(element), shape)
    storage = TensorType(element_dtype(found["storage"]), shape)
    pairs = [level.partition(":") for level in found["levels"].split(",")]
    sizes = [-1, *[1] * (len(shape or ()) - int(found["axis"]) - 1)] if found["axis"] else []
    scale = np.array([float(pair[0]) for pair in pairs], element_dtype(found["expressed"]))
    zero = np.array([int(pair[2] or 0) for pair in pairs], storage.dtype)
    bounds = (int(found["low"]), int(found["high"])) if found["low"] else None
    return Quantized(storage, scale.reshape(sizes), zero.reshape(sizes), bounds)


def _attr(attr: Any, tensors: Sequence[Array]) -> Any:
    if isinstance(attr, list):
        return [_attr(item, tensors) for item in attr]
    if not isinstance(attr, dict):
        return attr
    if isinstance(attr.get("#tensor"), int):
        return tensors[attr["#tensor"]]
    return {name: _attr(item, tensors) for name, item in attr.items()}


def _tensor(type: Sequence[Any], content: bytes, *, is_text: bool) -> Array:
    dtype, shape = element_dtype(type[0]), type[1]
    if is_text:
        flat = _parsed(content.decode(), dtype, math.prod(shape))
    else:
        flat = np.frombuffer(content, dtype)
    return np.broadcast_to(flat[0], shape) if flat.size == 1 else flat.reshape(shape)


def _parsed(text: str, dtype: DType, count: int) -> Array:
    """The elements that MLIR prints: a string of hexadecimal bytes, or nested lists of numbers."""
    if text.startswith('"'):
        raw = np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
        if dtype == BOOL and raw.size < count:
            return np.unpackbits(raw, count=count, bitorder="little").astype(BOOL)
        return raw != 0 if dtype == BOOL else raw.view(dtype)
    words = re.findall(r"[^][(), ]+", text)
    if dtype == BOOL:
        return np.array([word == "true" for word in words], BOOL)
    if not is_float(dtype) and not is_complex(dtype):
        return np.array([int(word) for word in words], dtype)
    real = real_dtype(dtype)
    numbers = np.array([0 if "x" in word else float(word) for word in words], real)
    for position, word in enumerate(words):
        if "x" in word:  # the bits of an infinity, a NaN or a number with no short spelling
            numbers.view(f"u{real.itemsize}")[position] = int(word, 16)
    return numbers.view(dtype)
