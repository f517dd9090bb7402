"""SavedModels and TensorFlow 1 checkpoints: a graph, with its variables kept beside it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphferry.errors import GraphFerryError, refusing_damage, suggestions
from graphferry.formats.tensorflow.bundle import Bundle
from graphferry.formats.tensorflow.schema import message
from graphferry.graph import Program, Value, constant
from graphferry.importer.listing import Listing
from graphferry.importer.paths import inside_folder
from graphferry.importer.request import Request, Survey, unknown_name
from graphferry.importer.tensorflow.extraction import SessionJob, Setup
from graphferry.importer.tensorflow.graph_def import Ends, GraphDefSource
from graphferry.importer.tensorflow.nodes import Edge, SourceNode

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_DEFAULT_SIGNATURE = "serving_default"


class CheckpointSource(GraphDefSource):
    """Variables are filled by running the graph's own restore op, so their names never matter."""

    def __init__(
        self, meta_graph: Any, path: Path, prefix: str, format: str = "checkpoint"
    ) -> None:
        super().__init__(meta_graph.graph_def, path, format)
        self.meta_graph = meta_graph
        self.prefix = prefix
        self._locate = partial(inside_folder, path, what="file")

    def files(self) -> list[Path]:
        meta, *assets = super().files()
        beside = meta.parent.iterdir()
        own = re.compile(rf"checkpoint|{re.escape(self.prefix)}\.(index|data-.*)")
        return [meta, *assets, *(path for path in beside if own.fullmatch(path.name))]

    def setups(self, needed: Sequence[SourceNode]) -> list[Setup]:
        return self._restoring(needed) + super().setups(needed)

    def _restoring(self, needed: Sequence[SourceNode]) -> list[Setup]:
        saver = self.meta_graph.saver_def
        if not saver.restore_op_name:
            return []
        bundle = Bundle(self.prefix, self._locate)

        def restore(prefix: Value, names: Value, slices: Value) -> list[Value]:
            if prefix.static("the checkpoint's path") != self.prefix.encode():
                raise GraphFerryError("it reads another file than the model's own checkpoint")
            pairs = zip(names.static("a name"), slices.static("a slice"), strict=True)
            return [constant(bundle.read(name)[_slices(spec)]) for name, spec in pairs]

        steps = self._steps_of(saver.restore_op_name, {node.name for node in needed})
        feeds = {self.body.tensor(saver.filename_tensor_name): self.prefix}
        return [Setup(steps, feeds, {"RestoreV2": restore})] if steps else []

    def _steps_of(self, group: str, needed: set[str]) -> list[Edge]:
        """The nodes that the op `group` runs, less those that restore what nothing needs."""
        steps, pending, seen = [], [self.body.edge(f"^{group.split(':')[0]}", group)], set()
        while pending:
            if (edge := pending.pop()) in seen:
                continue
            seen.add(edge)
            node = self.body.nodes[edge.node]
            if node.op == "NoOp":
                pending += node.edges
            elif node.callees() or any(source.node in needed for source in node.inputs[:1]):
                steps.append(edge)
        return steps


def _slices(spec: bytes) -> Any:
    """The subscript for a spec such as "10 4 0,5:-": the whole shape, then each start and length."""
    if not isinstance(spec, bytes):
        raise GraphFerryError("the slices to restore must be a vector of strings")
    extents = [extent.split(b",") for extent in spec.split()[-1].split(b":")] if spec else []
    return (
        *(slice(int(e[0]), int(e[0]) + int(e[1])) if e[1:] else slice(None) for e in extents),
        ...,
    )


class SignedSource(CheckpointSource):
    """One graph of a SavedModel. Its tensors go by their signature keys, or by `node:port`."""

    def __init__(self, meta_graph: Any, path: Path) -> None:
        super().__init__(meta_graph, path, "variables/variables", "SavedModel")
        self.signatures = sorted(
            key for key in meta_graph.signature_def if not key.startswith("__")
        )

    def signature_name(self, request: Request) -> str | None:
        name = request.signature
        if name is not None and name not in self.signatures:
            hint = suggestions(name, self.signatures) or f" It has {self.signatures or 'none'}."
            raise GraphFerryError(f"the model has no signature named {name!r}.{hint}")
        if name is not None or not self.signatures:
            return name
        if _DEFAULT_SIGNATURE in self.signatures:
            return _DEFAULT_SIGNATURE
        if len(self.signatures) > 1:
            raise GraphFerryError(f"choose a signature with --signature: one of {self.signatures}")
        return self.signatures[0]

    def check_choice(self, request: Request) -> None:
        self.signature_name(request)

    def survey(self, request: Request) -> Survey:
        if request.signature is None and _DEFAULT_SIGNATURE not in self.signatures:
            request = replace(request, signature=next(iter(self.signatures), None))
        chosen = self.signature_name(request)
        signatures = sorted(self.signatures, key=lambda name: name != chosen)
        return replace(super().survey(request), signatures=signatures)

    def resolve(self, request: Request) -> Ends:
        ends = super().resolve(request)
        ends.is_whole_signature = (
            self.signature_name(request) is not None
            and ends.given <= ends.names.keys()
            and set(ends.outputs.values()) >= set(self.named_outputs(request).values())
        )
        return ends

    def named_inputs(self, request: Request) -> dict[str, Edge]:
        if (name := self.signature_name(request)) is None:
            return super().named_inputs(request)
        return self._edges(self.meta_graph.signature_def[name].inputs)

    def named_outputs(self, request: Request) -> dict[str, Edge]:
        if (name := self.signature_name(request)) is not None:
            return self._edges(self.meta_graph.signature_def[name].outputs)
        if self.meta_graph.HasField("object_graph_def"):
            raise GraphFerryError(
                "this SavedModel has no signature; save it again with "
                "tf.saved_model.save(model, folder, signatures=...), or with model.export(folder)"
            )
        return super().named_outputs(request)

    def _edges(self, infos: Any) -> dict[str, Edge]:
        """A sparse or ragged tensor goes by its parts, as `key.values` and so on."""
        names = {}
        for key, info in sorted(infos.items()):
            if info.HasField("coo_sparse"):
                for part in ("indices", "values", "dense_shape"):
                    names[f"{key}.{part}"] = getattr(info.coo_sparse, f"{part}_tensor_name")
            elif info.HasField("composite_tensor"):
                parts = info.composite_tensor.components
                names.update(
                    {f"{key}.{position}": part.name for position, part in enumerate(parts)}
                )
            else:
                names[key] = info.name
        return {key: self.body.tensor(name) for key, name in names.items()}

    def tensor(self, name: str, request: Request, *, is_output: bool) -> Edge:
        if self.signature_name(request) is None:
            return self.body.tensor(name)
        inputs, outputs = self.named_inputs(request), self.named_outputs(request)
        keys = {**inputs, **outputs} if is_output else {**outputs, **inputs}
        if name in keys:
            return keys[name]
        if name.partition(":")[0] not in self.body.nodes:
            raise unknown_name("tensor", name, [*keys, *(f"{node}:0" for node in self.body.nodes)])
        return self.body.tensor(name)

    def setups(self, needed: Sequence[SourceNode]) -> list[Setup]:
        assets = {
            self.body.tensor(asset.tensor_info.name): f"assets/{asset.filename}"
            for asset in self._assets()
        }
        steps = [self.body.edge(f"^{name.split(':')[0]}", name) for name in self._init_ops()]
        return self._restoring(needed) + ([Setup(steps, assets)] if steps else [])

    def _assets(self) -> Sequence[Any]:
        collections = self.meta_graph.collection_def
        if self.meta_graph.asset_file_def or "saved_model_assets" not in collections:
            return list(self.meta_graph.asset_file_def)
        packed = collections["saved_model_assets"].any_list.value
        try:
            return [message("AssetFileDef").FromString(item.value) for item in packed]
        except DecodeError:
            raise GraphFerryError("its list of assets is damaged") from None

    def _init_ops(self) -> list[str]:
        signatures, collections = self.meta_graph.signature_def, self.meta_graph.collection_def
        if _INIT_SIGNATURE in signatures:
            return [info.name for info in signatures[_INIT_SIGNATURE].outputs.values()]
        present = [key for key in _INIT_COLLECTIONS if key in collections]
        return list(collections[present[0]].node_list.value) if present else []


class SavedModelSource:
    framework = "tensorflow"

    def __init__(self, saved_model: Any, path: Path) -> None:
        self.path = path
        self._graphs = {frozenset(g.meta_info_def.tags): g for g in saved_model.meta_graphs}
        self._sources: dict[frozenset[str], SignedSource] = {}

    def files(self) -> list[Path]:
        patterns = ("fingerprint.pb", "keras_metadata.pb", "variables/**/*", "assets*/**/*")
        return [self.path, *(path for glob in patterns for path in self.path.parent.glob(glob))]

    @refusing_damage()
    def chosen(self, request: Request) -> SignedSource:
        """The graph with the request's tags; by default the only one, or the one for serving."""
        tags = frozenset(request.tags or ["serve"])
        if request.tags is None and len(self._graphs) == 1:
            (tags,) = self._graphs
        if tags not in self._graphs:
            choices = " or ".join(repr(",".join(sorted(other))) for other in self._graphs)
            raise GraphFerryError(f"no graph has the tags {sorted(tags)}; give --tags {choices}")
        if tags not in self._sources:
            self._sources[tags] = SignedSource(self._graphs[tags], self.path)
        return self._sources[tags]

    def survey(self, request: Request) -> Survey:
        return self.chosen(request).survey(request)

    def translate(self, request: Request, listing: Listing | None = None) -> Program:
        return self.chosen(request).translate(request, listing)

    def session_job(self, request: Request) -> SessionJob:
        return self.chosen(request).session_job(request)
