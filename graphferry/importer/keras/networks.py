"""The graph of a Sequential or functional model, with the models nested in it spelled out.

A tensor is named after its layer. `lstm:1` is a layer's second output, `dense@1` the result of a
shared layer's second call, and `backbone/conv1` lies inside a nested model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphferry.errors import GraphFerryError, counted
from graphferry.graph import TensorType
from graphferry.importer.dataflow import DataflowNode
from graphferry.importer.keras.configs import decoded, expect
from graphferry.limits import check_limit
from graphferry.mappings.keras.site import MODELS, Layer, leaves, map_leaves


@dataclass(frozen=True)
class Tensor:
    """Stands for a tensor among the arguments of a call."""

    name: str


@dataclass(eq=False)
class Call(DataflowNode):
    """A call of a layer. `attrs` are its keyword arguments.

    The call of a model only passes on tensors: what goes into it, or what comes out.
    """

    layer: Layer
    args: Sequence[Any]


def tensor_name(call: str, position: int) -> str:
    return f"{call}:{position}" if position else call


def call_name(layer: str, number: int) -> str:
    return f"{layer}@{number}" if number else layer


def _call(name: str, layer: Layer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    found: list[Any] = []
    map_leaves(found.append, [args, kwargs])
    reads = [item.name for item in found if isinstance(item, Tensor)]
    return Call(name, layer.op, reads, [name], kwargs, layer, args)


def _is_history(item: Any) -> bool:
    match item:
        case [str(), int(), int()] | [str(), int(), int(), dict()] | ["_CONSTANT_VALUE", -1, _, _]:
            return True
    return False


def _with_tensors(item: Any, tensor: Callable[[Any], Any]) -> Any:
    """Keras 2 writes a tensor as the list [layer, call, output]."""
    if _is_history(item):
        return tensor(item)
    if isinstance(item, dict):
        return {key: _with_tensors(part, tensor) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return type(item)(_with_tensors(part, tensor) for part in item)
    return item


def _input_type(shape: Any, dtype: Any) -> TensorType:
    if shape is not None:
        shape = [expect(n, int, "an input's size") if n is not None else n for n in leaves(shape)]
    return TensorType(expect(dtype or "float32", str, "an input's dtype"), shape)


def _input_shape(layer: Layer) -> Any:
    return layer.config.get("batch_shape", layer.config.get("batch_input_shape"))


class Network:
    """The calls of one model. The name of each tensor begins with `prefix`."""

    def __init__(self, model: Layer, prefix: str = "", is_training: bool = False) -> None:
        self.model, self.prefix, self.is_training = model, prefix, is_training
        self.calls: list[Call] = []
        self.inputs: dict[str, TensorType] = {}
        self.layers = model.children.get("layers", [])
        self.outputs = self._chain() if model.op == "Sequential" else self._graph()
        self._declare_outputs()

    def _own_name(self, layer: Layer) -> str:
        return str(layer.record.get("name") or layer.config.get("name") or layer.op)

    def _add_input(self, layer: Layer) -> str:
        for kind in ("sparse", "ragged"):
            if layer.config.get(kind):
                raise GraphFerryError(f"the input {layer.name!r} is {kind}, which is not supported")
        name = self.prefix + self._own_name(layer)
        self.inputs[name] = _input_type(_input_shape(layer), layer.config.get("dtype"))
        return name

    def _chain(self) -> list[str]:
        if not (layers := self.layers):
            raise GraphFerryError(f"the model {self.model.name!r} has no layers")
        if layers[0].op == "InputLayer":
            last, layers = self._add_input(layers[0]), layers[1:]
        else:
            last = f"{self.prefix}{self._own_name(layers[0])}_input"
            self.inputs[last] = self._implied_input()
        calls: dict[str, int] = {}
        for layer in layers:
            own = self.prefix + self._own_name(layer)
            calls[own] = calls.get(own, -1) + 1
            self._add(name := call_name(own, calls[own]), layer, [Tensor(last)], {})
            last = name
        if layers and layers[-1].op in MODELS:
            return list(self.calls[-1].outputs)
        return [last]

    def _implied_input(self) -> TensorType:
        """A Sequential with no InputLayer has the input of its first layer, or was built later."""
        first = self.layers[0]
        if first.op in MODELS:
            return next(iter(Network(first).inputs.values()), _input_type(None, None))
        built = expect(decoded(self.model.record.get("build_config") or {}), dict, "a build config")
        shape = self.model.config.get("build_input_shape", built.get("input_shape"))
        return _input_type(_input_shape(first) or shape, first.policy.rpartition("_")[2])

    def _graph(self) -> list[str]:
        layers = {self._own_name(layer): layer for layer in self.layers}
        if len(layers) < len(self.layers):
            raise GraphFerryError(f"two layers of the model {self.model.name!r} have one name")

        def tensor(history: Any, *, is_end: bool = False) -> Tensor:
            if not _is_history(history) or history[0] not in layers or min(history[1:3]) < 0:
                raise GraphFerryError(f"the model reads {history!r:.80}, which no layer gives")
            name, number, position = history[:3]
            if layers[name].op == "InputLayer":
                return Tensor(self.prefix + name)
            check_limit("node_outputs", position, "the number of a layer's outputs")
            number = max(number - self._first_number(layers[name], is_end), 0)
            return Tensor(tensor_name(call_name(self.prefix + name, number), position))

        def ends(key: str) -> list[Any]:
            found = _with_tensors(self.model.config.get(key), lambda x: tensor(x, is_end=True))
            return [expect(item, Tensor, f"one of its {key}").name for item in leaves(found)]

        for name in ends("input_layers"):
            if (layer := layers.get(name.removeprefix(self.prefix))) is None:
                raise GraphFerryError(f"the model's input {name!r} is not an InputLayer")
            self._add_input(layer)
        for name, layer in layers.items():
            nodes = expect(layer.record.get("inbound_nodes", []), list, "a layer's list of calls")
            for number, node in enumerate(nodes):
                self._add(call_name(self.prefix + name, number), layer, *_arguments(node, tensor))
        return ends("output_layers")

    def _first_number(self, layer: Layer, is_end: bool) -> int:
        """The number of a layer's first call. A model counts its own graph as one, in places."""
        if layer.op not in MODELS:
            return 0
        if layer.version >= (3,):
            return int(is_end and layer.op != "Sequential")
        # Whether a Sequential does so depends on how it was built, so the numbers in use decide.
        name, numbers = self._own_name(layer), list[Any]()
        nodes = [other.record.get("inbound_nodes") for other in self.layers]

        def note(history: Any) -> None:
            numbers.extend(history[1:2] if history[0] == name else [])
            _with_tensors(history[3:], note)

        _with_tensors([decoded(nodes), self.model.config.get("output_layers")], note)
        return int(0 not in numbers)

    def _add(self, name: str, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if self.is_training and not layer.op.startswith("ops.") and not kwargs.get("training"):
            kwargs = {**kwargs, "training": True}
        call = _call(name, layer, args, kwargs)
        self.calls += inlined(call) if layer.op in MODELS else [call]
        check_limit("nodes", len(self.calls), "the number of layers")

    def _declare_outputs(self) -> None:
        """A file does not say how many outputs a layer has, only which of them are read."""
        calls = {call.name: call for call in self.calls if call.op not in MODELS}
        for name in (*self.outputs, *(name for call in self.calls for name in call.reads)):
            maker, _, position = name.rpartition(":")
            if maker in calls and position.isdecimal():
                count = max(len(calls[maker].outputs), int(position) + 1)
                calls[maker].outputs = [tensor_name(maker, n) for n in range(count)]

    def distinct_outputs(self) -> list[str]:
        """The outputs, with a name of its own for each repeat of one."""
        names: list[str] = []
        for position, name in enumerate(self.outputs):
            if name in names:
                self.calls.append(_call(f"{name}#{position}", self.model, [Tensor(name)], {}))
                name = self.calls[-1].name
            names.append(name)
        return names


def _arguments(node: Any, tensor: Callable[[Any], Tensor]) -> tuple[list[Any], dict[str, Any]]:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        args = decoded(node["args"], tensor)
        args = expect(list(args) if isinstance(args, tuple) else args, list, "a call's arguments")
        return args, expect(decoded(node["kwargs"], tensor), dict, "a call's keywords")
    kwargs: dict[str, Any] = {}

    def argument(history: Any) -> Any:
        if history[3:]:
            kwargs.update(_with_tensors(expect(history[3], dict, "a call's keywords"), tensor))
        return history[2] if history[0] == "_CONSTANT_VALUE" else tensor(history)

    first = _with_tensors(decoded(node), argument)
    is_single = isinstance(first, list) and len(first) == 1 and not _is_history(node)
    return [first[0] if is_single else first], kwargs


def inlined(call: Call) -> list[Call]:
    """The calls inside a nested model, between those that pass tensors in and out."""
    kwargs = dict(call.attrs)
    network = Network(call.layer, f"{call.name}/", bool(kwargs.pop("training", False)))
    given = list(leaves([*call.args, kwargs.pop("inputs", [])]))
    masks = list(leaves(kwargs.pop("mask", None)))
    if kwargs:
        raise GraphFerryError(f"the model {call.name!r} is called with {min(kwargs)!r}")
    if len(given) != len(network.inputs):
        count = counted(len(network.inputs), "input")
        raise GraphFerryError(f"the model {call.name!r} has {count}, but is given {len(given)}")
    # A Sequential that has no InputLayer takes whatever it is given.
    is_typed = any(layer.op == "InputLayer" for layer in network.layers)
    entries = [
        _call(name, call.layer, [x], {"mask": mask, "type": type if is_typed else None})
        for (name, type), x, mask in zip(
            network.inputs.items(), given, masks + [None] * len(given), strict=False
        )
    ]
    names = [tensor_name(call.name, position) for position in range(len(network.outputs))]
    exit = _call(call.name, call.layer, [Tensor(name) for name in network.outputs], {})
    return [*entries, *network.calls, replace(exit, outputs=names)]
