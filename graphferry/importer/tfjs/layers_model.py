"""A layers model: the config of a Keras model, with weights that go by their names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, INT32, Array
from graphferry.importer.dataflow import Scope
from graphferry.importer.keras.configs import parse_version, read_model
from graphferry.importer.keras.networks import Call
from graphferry.importer.keras.source import KerasSource
from graphferry.importer.keras.weights import Folder, assign_by_path, assign_in_order
from graphferry.importer.tfjs.weights import field
from graphferry.mappings.keras.operations.image import as_batch
from graphferry.mappings.keras.site import MODELS, Layer
from graphferry.mappings.keras.windows import is_channels_first
from graphferry.mappings.table import Overrides
from graphferry.mappings.tensorflow.resampling import resize_linear

_PORTED_VERSION = (2, 2, 4)
"""The Keras that TF.js's layers follow."""
_WEIGHT_ORDER = """depthwise_kernel pointwise_kernel kernel recurrent_kernel bias
    gamma beta moving_mean moving_variance""".split()  # noqa: SIM905
_UNSET = {"implementation": 1, "mask_zero": False, "unit_forget_bias": False}
"""What TF.js means by null."""


def _bilinear(x: Value, size: Sequence[Any]) -> Value:
    return resize_linear(x, ops.integers(size), align_corners=False, half_pixel_centers=False)


def _upsampling(
    x: Value, *, size: tuple[int, int], data_format: str = "", interpolation: str = "nearest"
) -> Value:
    def enlarged(x: Value) -> Value:
        sizes = [ops.size_of(x, axis) * factor for axis, factor in enumerate(size, 1)]
        if interpolation == "nearest":
            return ops.resize(x, ops.integers(sizes), (1, 2), "nearest", "half_pixel_unshifted")
        return _bilinear(x, sizes)

    return as_batch(enlarged, x, data_format)


def _center_crop(x: Value, *, height: int, width: int) -> Value:
    def cropped(x: Value) -> Value:
        rows, columns = ops.shape_of(x)[1:3].static("the size of the image")
        top, left = (rows - height) // 2, (columns - width) // 2 or int(columns != width)
        if min(top, left) < 0:
            return _bilinear(x, (height, width))
        box = [top / rows, left / columns, (top + height) / rows, (left + width) / columns]
        owners = ops.cast(ops.arange(0, count := ops.size_of(x, 0), 1), INT32)
        boxes = ops.broadcast_to(ops.constant(box, FLOAT32), [count, 4])
        return ops.crop_and_resize(x, boxes, owners, [height, width], "nearest")

    return ops.cast(as_batch(cropped, x, None), x.dtype)


def _average_of_all(x: Value, *, data_format: str = "", keepdims: bool = False) -> Value:
    return ops.reduce_mean(x, 2 if is_channels_first(data_format) else 1, keepdims)


_OWN_LAYERS: Overrides = {
    "CenterCrop": _center_crop,
    "GlobalAveragePooling1D": _average_of_all,
    "UpSampling2D": _upsampling,
}
"""TF.js samples images at other places than Keras does, and pools over masked steps too."""


class LayersModel(KerasSource):
    def __init__(
        self, path: Path, topology: dict[str, Any], weights: Mapping[str, Array], shards: list[str]
    ) -> None:
        saved_by = field(topology, "keras_version", str, "tfjs")
        version = _PORTED_VERSION if saved_by.startswith("tfjs") else parse_version(saved_by)
        model = read_model(topology.get("model_config", topology), version)
        for layer in model.walk():
            _drop_repeats(layer)
        if weights and all(re.search(r"(^|/)vars/\d+$", name) for name in weights):
            root = Folder()
            for name, array in weights.items():
                *folders, key = name.split("/")
                root.at(folders).arrays[key] = array
            assign_by_path(model, root)
        else:
            _assign_by_name(model, [*weights.items()])
        for layer in model.walk():
            _respell(layer)
        super().__init__(path, model, "TF.js layers", "model.json")
        self.others = shards

    def scope(self, overrides: Overrides, values: dict[str, Value | None]) -> Scope[Call]:
        return super().scope({**_OWN_LAYERS, **overrides}, values)

    def _recipe(self) -> str:
        return "Convert the original model again, as a graph model, and load that."


def _drop_repeats(layer: Layer) -> None:
    """TF.js writes the config of a cell into that of its RNN as well."""
    for cell in layer.children.get("cell", []) if layer.op == "RNN" else ():
        layer.children.pop("cells", None)
        for key in cell.config.keys() - {"name", "trainable", "dtype"}:
            layer.config.pop(key, None)


def _respell(layer: Layer) -> None:
    """Put a config that TF.js wrote in Keras's terms."""
    config = layer.config
    config |= {key: x for key, x in _UNSET.items() if config.get(key, x) is None}
    for key in ("activation", "recurrent_activation"):
        if config.get(key) == "gelu_new":
            config[key] = "tfjs>gelu_new"
    if layer.op == "Bidirectional":
        config["zeroes_masked_steps"] = False
    elif layer.op == "Reshape" and isinstance(shape := config.get("target_shape"), list):
        config["target_shape"] = [-1 if size is None else size for size in shape]
    elif layer.op == "DepthwiseConv2D":
        config["dilation_rate"] = None  # TF.js ignores it.
    elif layer.op == "SeparableConv2D" and "0" in layer.weights:
        config.setdefault("depth_multiplier", layer.weights["0"].shape[-1])


def _assign_by_name(layer: Layer, weights: list[tuple[str, Array]]) -> None:
    """A weight's name holds that of its layer, or of a layer inside that one."""
    if layer.op not in MODELS:
        assign_in_order(layer, _in_order(weights))
        return
    children = layer.children.get("layers", [])
    owners = {x.name.rpartition("/")[2]: child for child in children for x in child.walk()}
    owners |= {child.name.rpartition("/")[2]: child for child in children}
    owners |= {str(child.config.get("name")): child for child in children}
    dealt = defaultdict(list)
    for name, array in weights:
        parts = name.split("/")[:-1]
        # A layer's own name may have slashes in it.
        spans = ("/".join(parts[i:j]) for i in range(len(parts)) for j in range(len(parts), i, -1))
        if (owner := next((owners[span] for span in spans if span in owners), None)) is None:
            raise GraphFerryError(f"the weight {name!r} belongs to no layer of the model")
        dealt[owner].append((name, array))
    for child in children:
        _assign_by_name(child, dealt[child])


def _in_order(weights: list[tuple[str, Array]]) -> list[tuple[str, Array]]:
    """In Keras's order if their names show it, and otherwise as the file lists them."""
    names = [(name.count("backward_"), name.rpartition("/")[2]) for name, _ in weights]
    if len(set(names)) < len(names) or not {own for _, own in names} <= set(_WEIGHT_ORDER):
        return weights
    ranks = [(direction, _WEIGHT_ORDER.index(own)) for direction, own in names]
    return [weights[ranks.index(rank)] for rank in sorted(ranks)]
