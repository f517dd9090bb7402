"""SavedModels and TensorFlow 1 checkpoints: a graph, with its variables kept beside it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphferry.errors import GraphFerryError, refusing_damage, suggestions
from graphferry.formats.payloads import Payloads
from graphferry.formats.protobuf import read_message
from graphferry.formats.tensorflow.bundle import Bundle
from graphferry.formats.tensorflow.schema import message
from graphferry.graph import Program, Value, constant
from graphferry.importer.driver import Ends
from graphferry.importer.listing import Listing
from graphferry.importer.paths import inside_folder
from graphferry.importer.request import Request, unknown_name
from graphferry.importer.source import SourceModel, Survey
from graphferry.importer.tensorflow.graph_def import GraphDefSource, Setup
from graphferry.importer.tensorflow.nodes import Edge, SourceNode

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_DEFAULT_SIGNATURE = "serving_default"


def open_checkpoint(path: Path) -> CheckpointSource:
    meta_graph = read_message(path, message("MetaGraphDef"), payloads := Payloads())
    return CheckpointSource(meta_graph, payloads, path, path.stem)


class CheckpointSource(GraphDefSource):
    """Variables are filled by running the graph's own restore op, so their names never matter."""

    def __init__(
        self,
        meta_graph: Any,
        payloads: Payloads,
        path: Path,
        prefix: str,
        description: str = "checkpoint",
    ) -> None:
        super().__init__(meta_graph.graph_def, payloads, path, description)
        self.meta_graph = meta_graph
        self.prefix = prefix
        self._locate = partial(inside_folder, path, what="file")

    def files(self) -> list[Path]:
        meta, *assets = super().files()
        beside = meta.parent.iterdir()
        own = re.compile(rf"checkpoint|{re.escape(self.prefix)}\.(index|data-.*)")
        return [meta, *assets, *(path for path in beside if own.fullmatch(path.name))]

    def companions(self) -> Iterator[str]:
        assert self.path is not None
        starts = (f"{self.prefix}.index", f"{self.prefix}.data-")
        yield from (p.name for p in self.path.parent.iterdir() if p.name.startswith(starts))
        yield from super().companions()

    def case_name(self) -> str:
        return f"checkpoint/{self.prefix}.meta"

    def setups(self, needed: Sequence[SourceNode]) -> list[Setup]:
        return self._restoring(needed) + super().setups(needed)

    def _restoring(self, needed: Sequence[SourceNode]) -> list[Setup]:
        saver = self.meta_graph.saver_def
        if not saver.restore_op_name:
            return []
        bundle = Bundle(self.prefix, self._locate, self.payloads)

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

    def __init__(
        self, meta_graph: Any, payloads: Payloads, path: Path, signature: str | None
    ) -> None:
        super().__init__(meta_graph, payloads, path, "variables/variables", "SavedModel")
        self._signature = None if signature is None else meta_graph.signature_def[signature]

    def _is_whole_signature(self, ends: Ends[Edge]) -> bool:
        """A signature demands all of its inputs, used or not."""
        return (
            self._signature is not None
            and ends.given.keys() <= ends.declared.keys()
            and set(ends.outputs.values()) >= set(self.outputs().values())
        )

    def is_required(self, tensor: Edge, ends: Ends[Edge]) -> bool:
        has_default = self.body.nodes[tensor.node].op == "PlaceholderWithDefault"
        return self._is_whole_signature(ends) and not has_default

    def cut_away(self, ends: Ends[Edge], nodes: Sequence[SourceNode]) -> set[Edge]:
        return set() if self._is_whole_signature(ends) else super().cut_away(ends, nodes)

    def inputs(self) -> dict[str, Edge]:
        return super().inputs() if self._signature is None else self._edges(self._signature.inputs)

    def outputs(self) -> dict[str, Edge]:
        if self._signature is not None:
            return self._edges(self._signature.outputs)
        if self.meta_graph.HasField("object_graph_def"):
            raise GraphFerryError(
                "this SavedModel has no signature; save it again with "
                "tf.saved_model.save(model, folder, signatures=...), or with model.export(folder)"
            )
        return super().outputs()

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

    def tensor(self, name: str, *, is_output: bool) -> Edge:
        if self._signature is None:
            return self.body.tensor(name)
        inputs, outputs = self.inputs(), self.outputs()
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


class SavedModelSource(SourceModel):
    """It has a graph for each set of tags, and each of those has its signatures."""

    framework = "TensorFlow"
    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.payloads = path, Payloads()
        graphs = read_message(path, message("SavedModel"), self.payloads).meta_graphs
        if not graphs:
            raise GraphFerryError("it has no graph, so it is truncated, damaged or is not a model")
        self._graphs = {frozenset(graph.meta_info_def.tags): graph for graph in graphs}
        self._sources: dict[tuple[frozenset[str], str | None], SignedSource] = {}

    def files(self) -> list[Path]:
        patterns = ("fingerprint.pb", "keras_metadata.pb", "variables/**/*", "assets*/**/*")
        return [self.path, *(path for glob in patterns for path in self.path.parent.glob(glob))]

    def companions(self) -> Iterator[str]:
        folder = self.path.parent
        found = (path for part in ("variables", "assets") for path in (folder / part).rglob("*"))
        return (path.relative_to(folder).as_posix() for path in found if path.is_file())

    def case_name(self) -> str:
        return (
            f"saved_model/saved_model{'.pbtxt' if self.path.suffix.lower() == '.pbtxt' else '.pb'}"
        )

    def applicable(self, request: Request) -> Request:
        # A converter chooses its own key for the only signature.
        return request if self._signatures(request)[1:] else replace(request, signature=None)

    def survey(self, request: Request) -> Survey:
        names = self._signatures(request)
        if request.signature is None and names:
            request = replace(request, signature=names[0])
        source, rest = self.chosen(request)
        signatures = sorted(sorted(names), key=lambda name: name != request.signature)
        return replace(source.survey(rest), signatures=signatures)

    def translate(self, request: Request, listing: Listing | None = None) -> Program:
        source, rest = self.chosen(request)
        return source.translate(rest, listing)

    @refusing_damage()
    def chosen(self, request: Request) -> tuple[SignedSource, Request]:
        """The signature that `request` is about, and the rest of the request."""
        tags, name, names = self._tags(request), request.signature, self._signatures(request)
        if name is not None and name not in names:
            hint = suggestions(name, names) or f" It has {sorted(names) or 'none'}."
            raise GraphFerryError(f"the model has no signature named {name!r}.{hint}")
        if name is None and len(names) > 1 and _DEFAULT_SIGNATURE not in names:
            raise GraphFerryError(f"choose a signature with --signature: one of {names}")
        name = name or next(iter(names), None)
        if (tags, name) not in self._sources:
            self._sources[tags, name] = SignedSource(
                self._graphs[tags], self.payloads, self.path, name
            )
        return self._sources[tags, name], replace(request, signature=None, tags=None)

    def _tags(self, request: Request) -> frozenset[str]:
        """The request's tags; by default those of the only graph, or of the one for serving."""
        tags = frozenset(request.tags or ["serve"])
        if request.tags is None and len(self._graphs) == 1:
            (tags,) = self._graphs
        if tags not in self._graphs:
            choices = " or ".join(repr(",".join(sorted(other))) for other in self._graphs)
            raise GraphFerryError(f"no graph has the tags {sorted(tags)}; give --tags {choices}")
        return tags

    @refusing_damage()
    def _signatures(self, request: Request) -> list[str]:
        """The default one, and then the others."""
        keys = (
            k for k in self._graphs[self._tags(request)].signature_def if not k.startswith("__")
        )
        return sorted(keys, key=lambda key: (key != _DEFAULT_SIGNATURE, key))
