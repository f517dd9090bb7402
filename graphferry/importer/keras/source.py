"""A Keras model whose layers have their weights, as a source for the import driver."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from graphferry.errors import GraphFerryError, printable
from graphferry.graph import TensorType, Value
from graphferry.importer.dataflow import Dataflow, DataflowSource, Scope
from graphferry.importer.keras.networks import Call, Network
from graphferry.importer.keras.translation import KerasScope, find_mapping
from graphferry.mappings import keras_table
from graphferry.mappings.keras.site import MODELS, Layer
from graphferry.mappings.table import Overrides


def _with_open_batch(type: TensorType) -> TensorType:
    return TensorType(type.dtype, ("batch", *type.shape[1:])) if type.shape else type


class KerasSource(DataflowSource[Call]):
    def __init__(self, path: Path, model: Layer, description: str, stored_as: str) -> None:
        self.path, self.model = path, model
        self.stored_as = stored_as
        """The name of its file in a recorded case."""
        self.others: Sequence[str] = ()
        """The other files that it needs."""
        if model.op not in MODELS or "layers" not in model.children:
            raise GraphFerryError(
                f"the model is of the custom class {model.op!r}, whose code is not in the file. "
                + self._recipe()
            )
        network = Network(model)
        outputs = network.distinct_outputs()
        body = Dataflow(network.calls, list(network.inputs), outputs, {})
        types = network.inputs
        if not any(layer.config.get("stateful") for layer in model.walk()):
            # Keras takes a batch of any size, whatever the model declares.
            types = {name: _with_open_batch(type) for name, type in types.items()}
        super().__init__(path, keras_table(), body, types)
        self.description = description

    def companions(self) -> Iterable[str]:
        return self.others

    def case_name(self) -> str:
        return self.stored_as

    def parameter_bytes(self) -> int:
        arrays = {id(x): x for layer in self.model.walk() for x in layer.weights.values()}
        return sum(array.nbytes for array in arrays.values())

    def scope(self, overrides: Overrides, values: dict[str, Value | None]) -> Scope[Call]:
        return KerasScope(overrides, values)

    def with_nested(self, nodes: Sequence[Call]) -> Sequence[Call]:
        """The calls of layers, each followed by the layers that it wraps."""
        return [
            node
            if layer is node.layer
            else replace(node, name=layer.name, op=layer.op, layer=layer)
            for node in nodes
            if node.op not in MODELS
            for layer in node.layer.walk()
            if layer.op not in (*MODELS, "InputLayer")
        ]

    def override_keys(self, nodes: Sequence[Call], wanted: Collection[str]) -> set[str]:
        return {key for node in nodes for key in (node.name, node.layer.name, node.op)}

    def unmapped(self, nodes: Sequence[Call], overrides: Overrides) -> list[Call]:
        plain = [x for x in nodes if not overrides.keys() & {x.name, x.layer.name, x.op}]
        return [x for x in self.with_nested(plain) if not find_mapping(x.layer, overrides, x.name)]

    def remarks(self, unmapped: Sequence[Call]) -> list[str]:
        return [f"The code of a Lambda or a custom layer is never run. {self._recipe()}"]

    def _recipe(self) -> str:
        """How to get a SavedModel from the version of Keras that saved the file."""
        assert self.path is not None
        name = printable(str(self.path.parent if self.others else self.path))
        package = "keras" if self.model.version >= (3,) else "tf_keras"
        return (
            "If you trust the file, export it as a SavedModel in Python, and load that:\n"
            f"  import {package}\n"
            f"  model = {package}.models.load_model({name!r}, custom_objects={{}}, "
            "compile=False, safe_mode=False)  # your classes, by name\n"
            "  model.export('saved_model')"
        )
