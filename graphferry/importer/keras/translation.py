"""Calling the mappings of Keras layers, with their dtypes, masks and state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError, counted
from graphferry.graph import TensorType, Value, current_builder
from graphferry.graph.dtypes import Array, is_float
from graphferry.graph.op import as_value
from graphferry.graph.types import type_of
from graphferry.importer.dataflow import Dataflow, Scope
from graphferry.importer.keras.networks import Call, Tensor, inlined
from graphferry.mappings import keras_table
from graphferry.mappings.keras.site import (
    FOR_TRAINING,
    KEEPS_DTYPE,
    MODELS,
    Layer,
    Masked,
    Site,
    leaves,
    map_leaves,
)
from graphferry.mappings.table import OpMapping, Overrides, override

_IMPLIED = {"name", "trainable", "dtype", "seed", "batch_input_shape", "autocast"}


def find_mapping(layer: Layer, overrides: Overrides, name: str = "") -> OpMapping | None:
    own = override(overrides, (name, layer.name, layer.op), layer.op, tuple)
    return own or keras_table().find(layer.op)


def _mask_of(item: Any) -> Value | None:
    return item.mask if isinstance(item, Masked) else None


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Masked | Value)


def _bare(item: Any) -> Any:
    return item.value if isinstance(item, Masked) else item


class KerasScope(Scope[Call]):
    def __init__(self, overrides: Overrides, values: dict[str, Value | None]) -> None:
        self.overrides, self.values = overrides, values
        self.masks: dict[str, Value | None] = {}
        self.state: dict[str, Array] = {}
        self.updates: dict[str, Value] = {}

    def find(self, name: str) -> Value:
        raise GraphFerryError(f"{name!r} is read, but no layer gives it")

    def run(self, nodes: Sequence[Call], outputs: Sequence[str]) -> list[Value]:
        return [*super().run(nodes, outputs), *self.updates.values()]

    def read_state(self, name: str, initial: Array) -> Value:
        if name not in self.state:
            self.state[name], self.updates[name] = (
                initial,
                current_builder().input(type_of(initial)),
            )
        return self.updates[name]

    def write_state(self, name: str, value: Value) -> None:
        self.updates[name] = value

    def _masked(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        value = self.read(item.name)
        assert value is not None
        return Masked(value, self.masks.get(item.name))

    def translate(self, node: Call) -> list[Value]:
        args, kwargs = map_leaves(self._masked, [node.args, node.attrs])
        if node.op in MODELS:
            results = [_passed_on(x, **kwargs) for x in args]
        else:
            results = self._apply(node.layer, args, kwargs, node.name)
        for name, result in zip(node.outputs, results, strict=False):
            if name not in self.values:
                self.masks[name] = result.mask
        return [result.value for result in results]

    def call(self, layer: Layer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Masked]:
        if layer.op not in MODELS:
            return self._apply(layer, args, kwargs)
        inner = KerasScope(self.overrides, {})
        inner.state, inner.updates = self.state, self.updates

        def named(item: Any) -> Any:
            if not _is_tensor(item):
                return item
            name = f"#{len(inner.values)}"
            inner.values[name], inner.masks[name] = _bare(item), _mask_of(item)
            return Tensor(name)

        args, kwargs = map_leaves(named, [args, kwargs])
        calls = inlined(Call(layer.name, layer.op, [], [], kwargs, layer, args))
        outputs = calls[-1].outputs
        inner.run(
            Dataflow(calls, list(inner.values), [], {}).needed(x.name for x in calls), outputs
        )
        return [inner._masked(Tensor(name)) for name in outputs]

    def _apply(
        self, layer: Layer, args: Sequence[Any], kwargs: Mapping[str, Any], name: str = ""
    ) -> list[Masked]:
        if (mapping := find_mapping(layer, self.overrides, name)) is None:
            raise GraphFerryError(f"{layer.op!r} has no mapping")
        kwargs = dict(kwargs)
        site = self._site(layer, args, kwargs)
        is_cast = not (layer.op.startswith("ops.") or layer.op in KEEPS_DTYPE)

        def operand(item: Any) -> Any:
            is_a_float = isinstance(item := _bare(item), Value) and is_float(item.dtype)
            return site.cast(item) if is_a_float and is_cast else item

        is_cast = is_cast and layer.config.get("autocast", True)
        inputs, kwargs = map_leaves(operand, [args, kwargs])
        attrs, site.keywords = layer.config | kwargs, kwargs
        if mapping is keras_table().find(layer.op):
            implied = {key for key in attrs if key.endswith(FOR_TRAINING)} | _IMPLIED
            result = mapping.apply(inputs, attrs, implied, site)
            if len(site.taken) < len(layer.weights):
                count = counted(len(layer.weights), "weight")
                raise GraphFerryError(
                    f"the file has {count} for it, but it takes {len(site.taken)}"
                )
        else:
            attrs["weights"] = [x.constant(key, key) for x in layer.walk() for key in x.weights]
            attrs["mask"] = site.mask
            result = mapping.apply(inputs, attrs, attrs, site)
        for tensor in self.masks if site.stripped else ():
            if self.values[tensor] in site.stripped:
                self.masks[tensor] = None
        if (3,) <= layer.version < (3, 4) and args and isinstance(args[0], list | tuple):
            result = map_leaves(
                _bare, result
            )  # These look for the mask to pass on in the list itself.
        return [Masked(as_value(_bare(y)), _mask_of(y)) for y in leaves(result)]

    def _site(self, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> Site:
        """It takes `mask` and `training` out of `kwargs`."""
        if layer.op.startswith("ops.") or layer.op.endswith("OpLambda"):
            given, training = None, False  # These are arguments like any other.
        else:
            given, training = kwargs.pop("mask", None), kwargs.pop("training", False)
        masks = [_bare(mask) for mask in leaves(given)]
        if not all(isinstance(mask, Value | None) for mask in masks):
            raise GraphFerryError("a mask that is not a tensor is not supported")
        tensors = [x for x in (*args, *kwargs.values()) if any(map(_is_tensor, leaves(x)))]
        receives_mask = (
            layer.version < (3,) or len(tensors) == 1 or any(m is not None for m in masks)
        )
        if all(mask is None for mask in masks):
            masks = [_mask_of(x) for x in leaves(args[:1] or list(kwargs.values())[:1])]
        others: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        return Site(
            layer,
            self,
            masks,
            {k: _mask_of(x) for k, x in others.items()},
            receives_mask,
            bool(training),
        )


def _passed_on(x: Any, mask: Any = None, type: TensorType | None = None) -> Masked:
    """What enters or leaves a nested model. Keras fits an input to the type that is declared."""
    if not isinstance(x, Masked):
        raise GraphFerryError("a model's input must be a tensor")
    y = x.value
    if type is not None:
        y = ops.cast(y, type.dtype)
        if type.shape and y.shape and len(y.shape) == len(type.shape) + 1 and y.shape[-1] == 1:
            y = ops.squeeze(y, -1)
        elif type.shape and y.rank == len(type.shape) - 1 and type.shape[-1] == 1:
            y = y[..., None]
    return Masked(y, mask.value if isinstance(mask, Masked) else x.mask)
