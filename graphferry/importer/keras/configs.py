"""Turning the JSON that describes a Keras model into a tree of layers. Nothing in it is run."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph.dtypes import as_array, as_dtype
from graphferry.graph.signatures import described
from graphferry.limits import check_limit
from graphferry.mappings import keras_table
from graphferry.mappings.keras.site import MODELS, Layer, leaves

T = TypeVar("T")

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
"""The members of a `.keras` file."""

_CHILDREN = ("layers", "layer", "backward_layer", "cell", "cells")
_OBEYS_TRAINING = (3, 16)
"""Before this version, Keras 3's `predict` overrides the `training` that a layer is called with."""
_OWN_MODULE = re.compile(r"(tensorflow\.(python\.)?|tf_)?keras(\.|$)")


def expect(item: Any, kind: type[T], what: str) -> T:
    if not isinstance(item, kind):
        raise GraphFerryError(f"the model's config is damaged: {what} is {described(item)}")
    return item


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        return expect(json.loads(text), dict, what)
    except ValueError as error:
        raise GraphFerryError(f"{what} is not valid JSON: {error}") from None


def parse_version(text: Any) -> tuple[int, ...]:
    if not (found := re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", str(text))):
        raise GraphFerryError("the file does not say which version of Keras saved it")
    version = tuple(int(part or 0) for part in found.groups())
    if version < (2,):
        raise GraphFerryError(
            f"this file is from Keras 1 ({found[0]}), whose layers are not supported. "
            "Load it in Keras 2.2 and save it again"
        )
    return version


def decoded(item: Any, tensor: Callable[[Any], Any] | None = None) -> Any:
    """`item` with the tuples, slices and arrays that its JSON stands for.

    `tensor` takes the history of each symbolic tensor.
    """
    if isinstance(item, list):
        return [decoded(part, tensor) for part in item]
    if not isinstance(item, dict):
        return item
    match item:
        case {"class_name": "__tuple__" | "TensorShape", "items": list(parts)} | {
            "class_name": "__tuple__",
            "config": {"value": list(parts)} | list(parts),
        }:
            return tuple(decoded(parts, tensor))
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__", "config": dict(bounds)}:
            return slice(*(decoded(bounds.get(key), tensor) for key in ("start", "stop", "step")))
        case {"class_name": "__bytes__", "config": {"value": str(text)}}:
            return text.encode()
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": x, "dtype": dtype}}:
            return _array(decoded(x), str(dtype))
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}} if tensor:
            return tensor(decoded(history))
    return {key: decoded(part, tensor) for key, part in item.items()}


def _array(data: Any, dtype: str) -> Any:
    is_text = dtype.startswith(("str", "bytes", "object"))
    if not all(isinstance(x, str | bytes if is_text else int | float) for x in leaves(data)):
        raise GraphFerryError(f"the model's config is damaged: an array holds {described(data)}")
    return as_array(np.array(data, object)) if is_text else np.array(data, as_dtype(dtype))


def read_model(record: Any, version: tuple[int, ...]) -> Layer:
    """The model that `record` describes, as yet without weights."""
    return _layer(record, version, None, 0)


def _layer(record: Any, version: tuple[int, ...], prefix: str | None, depth: int) -> Layer:
    check_limit("call_depth", depth, "the nesting of layers")
    config: Any = expect(record, dict, "a layer").get("config")
    if isinstance(config, list):  # A Sequential, before Keras 2.2.3.
        config = {"name": "sequential", "layers": config}
    config = expect(config, dict, "a layer's config")
    op = _op(record, config, version)
    if (3,) <= version < _OBEYS_TRAINING:
        _drop_training(record)
    name = expect(record.get("name") or config.get("name") or op, str, "a layer's name")
    is_known = op in MODELS or keras_table().find(op)
    held = {key: config[key] for key in _CHILDREN if is_known and config.get(key) is not None}
    if op == "Bidirectional":
        forward = held.pop("layer", None)
        held = {"forward_layer": forward, "backward_layer": held.get("backward_layer", forward)}
    settings = {key: x for key, x in config.items() if not (is_known and key in _CHILDREN)}
    layer = Layer((prefix or "") + name, op, decoded(settings), version, record)
    inside = "" if prefix is None else f"{layer.name}/"
    for key, records in held.items():
        # The two directions of a Bidirectional may have one config, and so one name.
        within = inside + (key.replace("layer", "") if op == "Bidirectional" else "")
        records = records if isinstance(records, list) else [records]
        layer.children[key] = [_layer(inner, version, within, depth + 1) for inner in records]
    if op == "Bidirectional" and config.get("backward_layer") is None:
        for backward in layer.children["backward_layer"]:
            backward.config["go_backwards"] = not backward.config.get("go_backwards")
    return layer


def _drop_training(record: dict[str, Any]) -> None:
    """These versions even write a call's default, which for an augmentation is `training=True`."""
    for node in expect(record.get("inbound_nodes", []), list, "a layer's list of calls"):
        match node:
            case {"kwargs": dict(keywords)}:
                keywords.pop("training", None)


def _op(record: dict[str, Any], config: dict[str, Any], version: tuple[int, ...]) -> str:
    """A custom class never gets the key of the built-in class whose name it has."""
    name = expect(record.get("class_name"), str, "a layer's class")
    module = str(record.get("module") or "")
    if "module" in record and not _OWN_MODULE.match(module):
        name = str(record.get("registered_name") or name)
        return f"Custom>{name}" if name in MODELS or keras_table().find(name) else name
    if module:
        is_function = ".ops" in module or module.startswith("keras.src.activations")
        return f"ops.{name}" if is_function else name
    # An HDF5 file names no modules, but an operation is never trainable.
    is_operation = (
        version >= (3,) and "trainable" not in config and keras_table().find(f"ops.{name}")
    )
    return f"ops.{name}" if is_operation else name
