"""Recognising and opening a `model.json`, which holds a graph model or a layers model."""

from __future__ import annotations

import json
import re
from pathlib import Path

from graphferry.errors import GraphFerryError
from graphferry.importer.source import SourceModel
from graphferry.importer.tfjs.weights import field, read_weights, shard_names

_OWN_WORD = re.compile(
    r'\s*\{.*"(modelTopology|weightsManifest|(graph|layers)-model|convertedBy|userDefinedMetadata)"',
    re.S,
)


def is_tfjs(head: bytes) -> bool:
    return bool(_OWN_WORD.match(head.decode(json.detect_encoding(head), errors="ignore")))


def model_file(path: Path) -> Path | None:
    """The model in the folder `path`, if it has one."""
    return path / "model.json" if (path / "model.json").is_file() else None


def open_tfjs(path: Path) -> SourceModel:
    try:
        model = json.loads(path.read_bytes())
    except ValueError as error:
        raise GraphFerryError(f"the JSON is truncated or damaged: {error}") from None
    if not (topology := field(model, "modelTopology", dict, {})):
        raise GraphFerryError("it has no 'modelTopology', so it holds weights but no model")
    manifest = field(model, "weightsManifest", list, [])
    weights, shards = read_weights(path, manifest), shard_names(manifest)
    if "node" in topology:
        from graphferry.importer.tfjs.graph_model import GraphModel

        return GraphModel(path, model, weights, shards)
    from graphferry.importer.tfjs.layers_model import LayersModel

    return LayersModel(path, topology, weights, shards)
