"""Giving each layer its weights, from the two ways in which Keras lays them out."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphferry.errors import GraphFerryError, counted
from graphferry.graph.dtypes import Array
from graphferry.importer.keras.configs import expect
from graphferry.mappings.keras.site import Layer

# For each kind of layer: the weights that it always has, and the settings that each add some.
_COUNTS: dict[str, tuple[int, dict[str, int]]] = {
    r"Dense|(Depthwise)?Conv\dD(Transpose)?|LocallyConnected\dD": (1, {"use_bias": 1}),
    r"SeparableConv\dD|(SimpleRNN|LSTM|GRU|ConvLSTM\dD)(Cell)?": (2, {"use_bias": 1}),
    r"CuDNN(LSTM|GRU)": (3, {}),
    r"(Batch|SyncBatch|Layer|Group)Normalization(V1)?": (0, {"scale": 1, "center": 1}),
    r"Embedding|PReLU|LayerScale|RMSNormalization": (1, {}),
    r"(MultiHead|GroupedQuery)Attention": (4, {"use_bias": 4}),
    r"EinsumDense": (1, {"bias_axes": 1}),
}


def assign_in_order(layer: Layer, weights: Sequence[tuple[str, Array]]) -> None:
    """Deal out one named list, as HDF5 files have for each outermost layer.

    It holds the trainable weights of all the layers inside, and then the others. Their names
    cannot be relied on, since TensorFlow changes them to keep them unique.
    """
    trainable, frozen = _slots(layer, [name for name, _ in weights])
    slots = [*trainable, *frozen]
    if layer.version >= (3,):
        order = {other: position for position, other in enumerate(layer.walk())}
        start = len(trainable) if layer.config.get("trainable", True) else 0
        slots[start:] = sorted(slots[start:], key=lambda slot: (order[slot[0]], slot[1]))
    if len(slots) != len(weights):
        raise GraphFerryError(
            f"the file has {counted(len(weights), 'weight')} for the layer {layer.name!r}, "
            f"but its config calls for {len(slots)}"
        )
    for (owner, position), (name, array) in zip(slots, weights, strict=True):
        if owner is not layer and "/" in name and not _may_be(name, owner, position):
            raise GraphFerryError(f"the weights of {layer.name!r} are not in Keras's order")
        owner.weights[str(position)] = array
    for owner in layer.walk():
        if owner.config.get("lora_rank") and _count(owner):
            _merge_update(owner)


def _may_be(name: str, layer: Layer, position: int) -> bool:
    """Whether a weight's name fits its place, as far as names can be trusted."""
    if (count := _count(layer)) is None:
        return _is_named_after(name, layer) or layer.op == "SpectralNormalization"
    is_statistic = "moving_" in name or "renorm" in name
    return is_statistic == ("BatchNormalization" in layer.op and position >= count)


def _is_named_after(name: str, layer: Layer) -> bool:
    return layer.config.get("name") in name.split("/")[:-1]


def _merge_update(layer: Layer) -> None:
    """Add a low-rank update to its kernel, as Keras does when it writes a `.keras` file."""
    weights, rank = layer.weights, expect(layer.config["lora_rank"], int, "a lora_rank")
    if len(weights) < 3:
        raise GraphFerryError(f"the layer {layer.name!r} lacks its low-rank weights")
    b, a = (weights.pop(str(len(weights) - 1)) for _ in range(2))
    alpha = layer.config.get("lora_alpha") or rank
    scale = (alpha if isinstance(alpha, float) else expect(alpha, int, "a lora_alpha")) / rank
    weights["0"] = weights["0"] + (scale * (a @ b)).astype(weights["0"].dtype)


Slots = list[tuple[Layer, int]]


def _slots(layer: Layer, names: list[str], is_alone: bool = True) -> tuple[Slots, Slots]:
    """The places for its trainable weights, and for the others."""
    if inner := [child for layers in layer.children.values() for child in layers]:
        own = [(layer, 0)] if layer.op == "SpectralNormalization" else []
        parts = [_slots(child, names, is_alone and len(inner) == 1 and not own) for child in inner]
        trainable = [slot for part, _ in parts for slot in part]
        frozen = [*(slot for _, part in parts for slot in part), *own]
    else:
        trainable, frozen = (
            [(layer, n) for n in part] for part in _positions(layer, names, is_alone)
        )
    # In Keras 3, a layer can be thawed inside a model that is frozen.
    is_trainable = layer.config.get("trainable", True) or (inner and layer.version >= (3,))
    return (trainable, frozen) if is_trainable else ([], trainable + frozen)


def _positions(layer: Layer, names: list[str], is_alone: bool) -> tuple[range, range]:
    """Of a layer's own trainable weights, and of its others."""
    count = _count(layer)
    if count and layer.config.get("lora_rank"):
        return range(1, count + 2), range(1)
    if layer.op == "RandomFourierFeatures":
        return range(1), range(1, 3)
    if is_alone:
        return range(len(names)), range(0)
    if count is None:  # There is nothing but the names to go by.
        own = range(sum(_is_named_after(name, layer) for name in names))
        return (range(0), own) if layer.op == "Normalization" else (own, range(0))
    statistics = (5 if layer.config.get("renorm") else 2) if "BatchNorm" in layer.op else 0
    return range(count), range(count, count + statistics)


def _count(layer: Layer) -> int | None:
    """How many trainable weights it has, if it is of a kind for which the config says so."""
    for pattern, (count, settings) in _COUNTS.items():
        if re.fullmatch(pattern, layer.op) and not layer.config.get("use_gate"):
            return count + sum(more for key, more in settings.items() if layer.config.get(key))
    return None


@dataclass
class Folder:
    """A group of a `.keras` file's weights, together with the folder of assets of the same path."""

    folders: dict[str, Folder] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    assets: dict[str, bytes] = field(default_factory=dict)

    def at(self, path: Sequence[str]) -> Folder:
        """Versions differ in whether they go by an attribute's private name."""
        for name in path:
            name = "layers" if name == "_layer_checkpoint_dependencies" else name.lstrip("_")
            self = self.folders.setdefault(name, Folder())
        return self

    def weights(self, prefix: str = "") -> dict[str, Array]:
        own = self.folders.get("vars", Folder()).arrays
        found = {prefix + key: own[key] for key in sorted(own, key=_in_natural_order)}
        for name in sorted(self.folders.keys() - {"vars"}, key=_in_natural_order):
            if not name.endswith("seed_generator"):
                found |= self.folders[name].weights(f"{prefix}{name}/")
        return found


def _in_natural_order(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def assign_by_path(layer: Layer, folder: Folder, seen: list[Layer] | None = None) -> None:
    """Deal out the tree of a `.keras` file, which names each layer in a list after its class."""
    seen = [] if seen is None else seen
    layer.assets = folder.assets
    if not layer.children:
        layer.weights = folder.weights()
    for attribute, layers in layer.children.items():
        inner = folder.at([attribute])
        is_list = attribute in ("layers", "cells")
        homes = _homes(layers, inner, seen) if is_list else dict.fromkeys(layers, inner)
        for child in layers:
            if child not in homes and (first := _same_as(child, seen)):
                for ours, theirs in zip(child.walk(), first.walk(), strict=False):
                    ours.weights, ours.assets = theirs.weights, theirs.assets
                    ours.constants = theirs.constants
            else:
                assign_by_path(child, homes.get(child, Folder()), seen)
    seen.append(layer)


def _same_as(layer: Layer, earlier: Sequence[Layer]) -> Layer | None:
    """A layer that several models share is described in each of them, but is stored only once."""
    name = layer.config.get("name")
    same = (x for x in earlier if x.op == layer.op and x.config.get("name") == name)
    return next(same, None)


def _homes(layers: list[Layer], folder: Folder, seen: list[Layer]) -> Mapping[Layer, Folder]:
    """Versions leave different gaps in the numbers after a class's name, so only the order counts."""
    stored, described = defaultdict(list), defaultdict(list)
    for name in sorted(folder.folders, key=_in_natural_order):
        stored[re.sub(r"_\d+$|_", "", name)].append(folder.folders[name])
    for layer in layers:
        if not layer.op.startswith("ops."):
            described[re.sub(r"\W|_", "", layer.record["class_name"]).lower()].append(layer)
    homes: dict[Layer, Folder] = {}
    for kind, alike in described.items():
        if len(alike) > len(stored[kind]):
            alike = [x for n, x in enumerate(alike) if not _same_as(x, [*seen, *alike[:n]])]
        if len(alike) == len(stored[kind]):
            homes.update(zip(alike, stored[kind], strict=True))
        elif any(home.weights() for home in stored[kind]):
            raise GraphFerryError(
                f"the file has weights for {len(stored[kind])} layers like {kind!r}, "
                f"but its config has {len(alike)}"
            )
    return homes
