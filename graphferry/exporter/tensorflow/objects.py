"""The objects that `tf.saved_model.load` rebuilds, and the Python signatures of their functions."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphferry.exporter.tensorflow.variables import Variable
from graphferry.formats.payloads import Payloads, array_chunks
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import encode_dtype, encode_shape, encode_tensor
from graphferry.graph import TensorType
from graphferry.graph.dtypes import STRING, Array, as_array

_SAVED_OBJECTS = "_CHECKPOINTABLE_OBJECT_GRAPH"


class Spec(NamedTuple):
    """A `tf.TensorSpec`."""

    type: TensorType
    name: str = ""


class Argument(NamedTuple):
    keyword: str
    spec: Any
    """A `Spec`, or a dictionary of them."""
    default: Array | None = None


def as_keyword(name: str) -> str:
    """The parameter that TensorFlow looks for when a function is called with the keyword `name`."""
    swapped = "".join(c if c.isalnum() else "_" for c in name)
    return swapped if swapped[:1].isalpha() else f"arg_{swapped}"


def choose_keywords(names: Iterable[str]) -> dict[str, str]:
    """A distinct parameter for each input. Those whose names are parameters already choose first."""
    chosen: dict[str, str] = {}
    for name in sorted(names, key=lambda name: as_keyword(name) != name):
        word = as_keyword(name)
        word = word if word.isidentifier() else as_keyword(re.sub(r"\W", "_", name, flags=re.A))
        while word in chosen.values() or keyword.iskeyword(word) or word == "self":
            word += "_"
        chosen[name] = word
    return chosen


class ObjectGraph:
    """Fills a SavedObjectGraph. Each method that adds an object gives its number."""

    def __init__(self, proto: Any, payloads: Payloads) -> None:
        self._proto, self._payloads = proto, payloads
        self._root = proto.nodes.add(user_object=_user_object("_generic_user_object"))
        self._numbers: dict[Variable, int] = {}
        self._lists: list[dict[str, Any]] = []
        """Each function holds the lists of variables too, so that it can outlive the model."""
        self.keys: dict[Variable, str] = {}
        """The name of each variable in the checkpoint."""

    def _add(self, **fields: Any) -> int:
        self._proto.nodes.add(**fields)
        return len(self._proto.nodes) - 1

    def attach(self, name: str, number: int) -> None:
        """Make an object an attribute of the model."""
        self._root.children.add(local_name=name, node_id=number)

    def container(self, identifier: str, children: Mapping[str, int]) -> int:
        edges = [{"local_name": name, "node_id": number} for name, number in children.items()]
        return self._add(user_object=_user_object(identifier), children=edges)

    def attach_variables(self, name: str, variables: Sequence[Variable]) -> None:
        for position, variable in enumerate(variables):
            fields = {"name": variable.name, **_dtype_and_shape(variable.type)}
            self._numbers[variable] = self._add(variable=fields)
            self.keys[variable] = f"{name}/{position}/.ATTRIBUTES/VARIABLE_VALUE"
        items = {str(position): self._numbers[each] for position, each in enumerate(variables)}
        self.attach(name, number := self.container("trackable_list_wrapper", items))
        self._lists.append({"local_name": f"_model_{name}", "node_id": number})

    def concrete_function(
        self, name: str, arguments: Sequence[Argument], results: Any, captured: Iterable[Variable]
    ) -> int:
        """A function of keywords alone, as a signature is. `arguments` are sorted by keyword."""
        self._trace(name, ((), {each.keyword: each.spec for each in arguments}), results, captured)
        fields = {
            "concrete_function_name": name,
            "argument_keywords": [each.spec.name for each in arguments],
            "allowed_positional_arguments": int(len(arguments) == 1),
        }
        return self._add(bare_concrete_function=fields, children=self._lists)

    def function(
        self, name: str, arguments: Sequence[Argument], results: Any, captured: Iterable[Variable]
    ) -> int:
        """A `tf.function`, which unlike a concrete function can have defaults."""
        specs = tuple(each.spec for each in arguments)
        self._trace(name, (specs, {}), results, captured)
        parts: dict[str, Any] = {
            "args": [each.keyword for each in arguments],
            **dict.fromkeys(["varargs", "varkw"]),
            "defaults": tuple(each.default for each in arguments if each.default is not None),
            "kwonlyargs": [],
            "kwonlydefaults": None,
            "annotations": {},
        }
        values = [{"key": key, "value": self._encoded(part)} for key, part in parts.items()]
        spec = {
            "fullargspec": {"named_tuple_value": {"name": "FullArgSpec", "values": values}},
            "input_signature": self._encoded(specs),
        }
        return self._add(
            function={"concrete_functions": [name], "function_spec": spec}, children=self._lists
        )

    def _trace(self, name: str, arguments: Any, results: Any, captured: Iterable[Variable]) -> None:
        trace = message("SavedConcreteFunction")(
            bound_inputs=[self._numbers[variable] for variable in captured],
            canonicalized_input_signature=self._encoded(arguments),
            output_signature=self._encoded(results),
        )
        self._proto.concrete_functions[name].CopyFrom(trace)

    def _encoded(self, value: Any) -> Any:
        return message("StructuredValue")(**self._fields(value))

    def _fields(self, value: Any) -> dict[str, Any]:
        if value is None:
            return {"none_value": {}}
        if isinstance(value, str):
            return {"string_value": value}
        if isinstance(value, Spec):
            return {"tensor_spec_value": {"name": value.name, **_dtype_and_shape(value.type)}}
        if isinstance(value, np.ndarray):
            return {"tensor_value": encode_default(value, self._payloads)}
        if isinstance(value, dict):
            return {"dict_value": {"fields": {k: self._encoded(v) for k, v in value.items()}}}
        kind = "list_value" if isinstance(value, list) else "tuple_value"
        return {kind: {"values": list(map(self._encoded, value))}}

    def checkpoint(self) -> dict[str, Array]:
        """The variables by their keys, and the copy of the objects that leads a loader to them."""
        saved = message("TrackableObjectGraph")()
        for node in self._proto.nodes:
            saved.nodes.add(children=node.children if node.HasField("user_object") else ())
        for variable, key in self.keys.items():
            saved.nodes[self._numbers[variable]].attributes.add(
                name="VARIABLE_VALUE", full_name=variable.name, checkpoint_key=key
            )
        tensors = {key: variable.array for variable, key in self.keys.items()}
        return {**tensors, _SAVED_OBJECTS: as_array(saved.SerializeToString())}


def encode_default(array: Array, payloads: Payloads) -> dict[str, Any]:
    """The fields of a TensorProto. Zeros, as an unused input's default is, take no room."""
    if array.dtype == STRING or any(np.asarray(part).any() for part in array_chunks(array)):
        return encode_tensor(array, payloads)
    return _dtype_and_shape(array, "tensor_shape")


def _dtype_and_shape(like: Array | TensorType, shape_field: str = "shape") -> dict[str, Any]:
    return {"dtype": encode_dtype(like.dtype), shape_field: encode_shape(like.shape)}


def _user_object(identifier: str) -> dict[str, Any]:
    return {"identifier": identifier, "version": {"producer": 1, "min_consumer": 1}}
