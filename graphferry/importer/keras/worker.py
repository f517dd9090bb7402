"""Running a model in Keras, layer by layer. Only a subprocess imports this."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphferry.errors import GraphFerryError
from graphferry.formats.registry import Run
from graphferry.importer.keras.networks import call_name, tensor_name

_APPLICATION_LAYERS = {
    "LayerScale": "convnext",
    "StochasticDepth": "convnext",
    "CustomScaleLayer": "inception_resnet_v2",
}


def start(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    if "withheld" in plan:
        raise GraphFerryError(f"loading it could run code from the file: {plan['withheld']}")
    keras = importlib.import_module(package := plan["package"])
    known = {
        name: getattr(importlib.import_module(f"{package}.src.applications.{module}"), name)
        for name, module in _APPLICATION_LAYERS.items()
    }
    path = str(folder / plan["file"])
    model = keras.models.load_model(path, known, compile=False, safe_mode=True)

    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        for layer in model._flatten_layers() if is_first else ():
            if getattr(layer, "stateful", False) and hasattr(layer, "cell"):
                layer.reset_states()
        walk = _Walk(keras, plan, {name: tf.constant(x) for name, x in feeds.items()})
        walk.through(model, "")
        # An output that repeats another has its position after its name.
        names = (x if x in walk.tensors else re.sub(r"#\d+$", "", x) for x in plan["outputs"])
        return [np.asarray(walk.tensors[name]) for name in names]

    return run, keras.__version__


class _Walk:
    """Calls the layers in Keras's own order, and keeps what they give under graphferry's names.

    A tensor that is fed stands in for the one of its name. A layer that lacks an input is skipped.
    """

    def __init__(self, keras: Any, plan: dict[str, Any], feeds: dict[str, Any]) -> None:
        self.keras, self.entries, self.tensors = keras, plan["entries"], feeds
        self.asked = [*feeds, *plan["outputs"]]

    def through(self, model: Any, prefix: str, inputs: Sequence[Any] = (), **kwargs: Any) -> Any:
        if isinstance(model, self.keras.Sequential):
            return self._chain(model, prefix, inputs, kwargs)
        values = {}
        for position, symbol in enumerate(model.inputs):
            if inputs and inputs[position] is not None:
                self.tensors.setdefault(prefix + symbol._keras_history[0].name, inputs[position])
            values[id(symbol)] = self.tensors.get(prefix + symbol._keras_history[0].name)
        by_depth = model._nodes_by_depth
        nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
        own = set(nodes)
        for node in (node for node in nodes if not node.is_input):
            if hasattr(node, "operation"):
                layer, arguments = node.operation, [node.arguments.args, node.arguments.kwargs]
            else:
                layer, arguments = node.layer, [node.call_args, node.call_kwargs]
            number = [other for other in layer._inbound_nodes if other in own].index(node)
            symbols = [x for x in tf.nest.flatten(arguments) if hasattr(x, "_keras_history")]
            is_ready = all(values.get(id(symbol)) is not None for symbol in symbols)
            args, given = tf.nest.map_structure(lambda x: values.get(id(x), x), arguments)
            name = call_name(prefix + layer.name, number)
            results = self._call(layer, name, args, self._passed(layer, given, kwargs), is_ready)
            for position, symbol in enumerate(tf.nest.flatten(node.outputs)):
                values[id(symbol)] = self._kept(name, results, position)
        return [values.get(id(symbol)) for symbol in model.outputs]

    def _chain(self, model: Any, prefix: str, inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        entry = min((x for x in self.entries if x.startswith(prefix)), key=lambda x: x.count("/"))
        results = [self.tensors.setdefault(entry, inputs[0] if inputs else None)]
        layers = [x for x in model.layers if not isinstance(x, self.keras.layers.InputLayer)]
        for position, layer in enumerate(layers):
            name = call_name(prefix + layer.name, layers[:position].count(layer))
            given, is_ready = self._passed(layer, {}, kwargs), results[0] is not None
            results = self._call(layer, name, results[:1], given, is_ready)
            results = [self._kept(name, results, n) for n in range(len(results) or 1)]
        return results

    def _passed(self, layer: Any, own: dict[str, Any], outer: dict[str, Any]) -> dict[str, Any]:
        """A call's keywords. An augmentation is random unless it is told `training=False`."""
        if not isinstance(layer, self.keras.layers.Layer):
            return own
        return own | {"training": bool(own.get("training") or outer.get("training"))}

    def _call(self, layer: Any, name: str, args: Any, kwargs: Any, is_ready: bool) -> list[Any]:
        if isinstance(layer, self.keras.Model) and any(
            x.startswith(f"{name}/") for x in self.asked
        ):
            # Keras casts what enters a model to the dtype that it declares.
            inputs = tf.nest.flatten(args)
            for position, symbol in enumerate(getattr(layer, "inputs", None) or ()):
                if (x := inputs[position]) is not None and x.dtype != symbol.dtype:
                    inputs[position] = tf.cast(x, symbol.dtype)
            return list(self.through(layer, f"{name}/", inputs, **kwargs))
        return list(tf.nest.flatten(layer(*args, **kwargs))) if is_ready else []

    def _kept(self, name: str, results: list[Any], position: int) -> Any:
        result = results[position] if position < len(results) else None
        return self.tensors.setdefault(tensor_name(name, position), result)
