"""SavedModels and TensorFlow 1 checkpoints: a graph, with its variables kept beside it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphferry.errors import ChoiceNeeded, GraphFerryError, refusing_damage, suggestions
from graphferry.formats.payloads import Payloads
from graphferry.formats.protobuf import read_message
from graphferry.formats.tensorflow.bundle import Bundle, Checkpoint, SingleFileCheckpoint
from graphferry.formats.tensorflow.folders import graph_and_prefix, is_single_file_checkpoint
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import decode_shape
from graphferry.graph import Program, TensorType, Type
from graphferry.importer.driver import Ends
from graphferry.importer.listing import Listing
from graphferry.importer.paths import inside_folder
from graphferry.importer.request import Request, refined, unknown_name
from graphferry.importer.source import SourceModel, Survey
from graphferry.importer.tensorflow.graph_def import GraphDefSource
from graphferry.importer.tensorflow.nodes import CONTROL, PLACEHOLDERS, Edge, SourceNode
from graphferry.importer.tensorflow.object_graph import (
    captured_objects,
    name_anonymous_tables,
    restore_objects,
)
from graphferry.importer.tensorflow.restoring import RestoreGraph, restore_mappings
from graphferry.importer.tensorflow.saved_functions import INIT_SIGNATURE, add_signatures
from graphferry.importer.tensorflow.setups import Setup, needed_steps, resources

_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_DEFAULT_SIGNATURES = ("serving_default", "__call__")


def open_checkpoint(path: Path) -> CheckpointSource:
    """`path` is the checkpoint's graph or, if it has none of its own, its weights."""
    meta, prefix = graph_and_prefix(path)
    meta_graph = read_message(meta, message("MetaGraphDef"), payloads := Payloads())
    return CheckpointSource(meta_graph, payloads, meta, prefix)


class CheckpointSource(GraphDefSource):
    """A MetaGraphDef, whose variables are restored and whose tables are then filled."""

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
        self._folder = path.parent
        self._body_as_saved = self.body
        """With the calls that a request may have inlined in `body`."""
        self._locate = partial(inside_folder, path, what="file")

    def files(self) -> list[Path]:
        meta, *assets = super().files()
        return [meta, *assets, *self._folder.glob("checkpoint"), *self._weight_files()]

    def companions(self) -> Iterator[str]:
        yield from (path.name for path in self._weight_files())
        yield from super().companions()

    def _weight_files(self) -> list[Path]:
        own = re.compile(rf"{re.escape(self.prefix)}\.(index|data-.*)")
        beside = [path for path in self._folder.iterdir() if own.fullmatch(path.name)]
        return [self._folder / self.prefix] if self._is_single_file() else beside

    def _is_single_file(self) -> bool:
        has_index = (self._folder / f"{self.prefix}.index").exists()
        return not has_index and is_single_file_checkpoint(self._folder / self.prefix)

    def _open_weights(self) -> Checkpoint:
        if self._is_single_file():
            return SingleFileCheckpoint(self._locate(self.prefix))
        return Bundle(self.prefix, self._locate, self.payloads)

    def case_name(self) -> str:
        return f"checkpoint/{self.prefix}.meta"

    def setups(self, needed: Sequence[SourceNode]) -> list[Setup]:
        wanted = resources(self.body, needed)
        # First, since an initialiser may read variables that the outputs do not.
        steps = needed_steps(self.body, self._initializers(needed), wanted)
        setups = self._restoring(needed, wanted), Setup(self.body, steps, self._asset_paths())
        return [setup for setup in setups if setup.steps]

    def _restoring(self, needed: Sequence[SourceNode], wanted: set[str]) -> Setup:
        saver, feeds = self.meta_graph.saver_def, self._asset_paths()
        graph, weights = (
            RestoreGraph(self.body, self.library, self.prefix),
            cache(self._open_weights),
        )
        if saver.restore_op_name:
            graph.add_saver(self._step(saver.restore_op_name), {node.name for node in needed})
            feeds[self.body.tensor(saver.filename_tensor_name)] = self.prefix
        else:
            for variable in self._variables("variables"):
                node = self.body.nodes[self.body.tensor(variable.variable_name).node]
                graph.add_listed_variable(node, variable.save_slice_info_def)
        if handles := self._unsaved_objects(wanted):
            restore_objects(graph, self.body, self.meta_graph.object_graph_def, handles, weights())
        steps = needed_steps(graph.body(), graph.targets, wanted)
        return Setup(graph.narrowed(steps), steps, feeds, restore_mappings(self.prefix, weights))

    def _unsaved_objects(self, wanted: set[str]) -> dict[Edge, int]:
        """The objects that may be in the checkpoint although no saver restores them."""
        captured = captured_objects(self.meta_graph.object_graph_def, self._body_as_saved)
        saved = self._saved_nodes()
        return {
            handle: number
            for handle, number in captured.items()
            if (node := self.body.nodes[handle.node]).name not in saved
            and (node.op == "VarHandleOp" or not saved)
            and not wanted.isdisjoint(resources(self.body, [node]))
        }

    def _saved_nodes(self) -> set[str]:
        """The nodes that the saver's restore op needs, among which are the resources that it fills."""
        name = self.meta_graph.saver_def.restore_op_name
        return {node.name for node in self.body.prune([self._step(name)] if name else [], ())}

    def _initializers(self, needed: Sequence[SourceNode]) -> list[Edge]:
        """Those of local variables and of tables, but for any that would undo the restoring."""
        steps = [self._step(v.initializer_name) for v in self._variables("local_variables")]
        steps += self._listed_steps("table_initializer") or super()._initializers(needed)
        saved = self._saved_nodes()
        return [
            step
            for step in steps
            if not any(edge.node in saved for edge in self.body.nodes[step.node].inputs[:1])
        ]

    def _asset_paths(self) -> dict[Edge, str]:
        return {}

    def _step(self, name: str) -> Edge:
        return Edge(self.body.edge(name, name).node, CONTROL)

    def _collection(self, key: str) -> Any:
        return self.meta_graph.collection_def.get(key) or message("CollectionDef")()

    def _listed_steps(self, key: str) -> list[Edge]:
        return list(map(self._step, self._collection(key).node_list.value))

    def _variables(self, key: str) -> list[Any]:
        return _parsed("VariableDef", self._collection(key).bytes_list.value, "variables")


def _parsed(kind: str, items: Sequence[bytes], what: str) -> list[Any]:
    try:
        return [message(kind).FromString(item) for item in items]
    except DecodeError:
        raise GraphFerryError(f"its list of {what} is damaged") from None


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

    def resolve(self, request: Request) -> Ends[Edge]:
        """A signature may feed a tensor that the graph also computes. That is then cut."""
        ends = super().resolve(request)
        if not (cuts := [edge for edge in self._computed_inputs() if edge not in ends.given]):
            return ends
        # Unless the request supplies what it is computed from.
        cuts = [edge for edge in cuts if not self._is_computed_from(edge, ends)]
        nodes = self.needed(ends.outputs.values(), {*ends.given, *cuts})
        read = {*ends.outputs.values(), *(edge for node in nodes for edge in node.inputs)}
        for edge, name in ends.declared.items():
            is_fed = edge in cuts or self.body.nodes[edge.node].op in PLACEHOLDERS
            if is_fed and edge in read and edge not in ends.given:
                ends.inputs[edge] = name
                ends.given[edge] = refined(name, self.declared_type(edge), None)
        return ends

    def _computed_inputs(self) -> list[Edge]:
        edges = self.inputs().values()
        return [e for e in edges if not self.body.nodes[e.node].op.startswith("Placeholder")]

    def _is_computed_from(self, tensor: Edge, ends: Ends[Edge]) -> bool:
        sources = (edge for node in self.needed([tensor], ends.given) for edge in node.inputs)
        return any(edge in ends.given and edge not in ends.declared for edge in sources)

    def declared_type(self, tensor: Edge) -> TensorType | None:
        type = super().declared_type(tensor)
        if type and self._signature is not None and tensor in self._computed_inputs():
            for info in self._signature.inputs.values():
                if info.name and self.body.tensor(info.name) == tensor:
                    has_shape = info.HasField("tensor_shape")
                    return TensorType(
                        type.dtype, decode_shape(info.tensor_shape) if has_shape else None
                    )
        return type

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
                "this SavedModel has no signature, and no function to call; save it again with "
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

    def _asset_paths(self) -> dict[Edge, str]:
        packed = [item.value for item in self._collection("saved_model_assets").any_list.value]
        assets = self.meta_graph.asset_file_def or _parsed("AssetFileDef", packed, "assets")
        return {self.body.tensor(a.tensor_info.name): f"assets/{a.filename}" for a in assets}

    def _initializers(self, needed: Sequence[SourceNode]) -> list[Edge]:
        """The model's own init op, if it names one in any of the three ways."""
        if signature := self.meta_graph.signature_def.get(INIT_SIGNATURE):
            return [self._step(info.name) for info in signature.outputs.values()]
        listed = filter(None, map(self._listed_steps, _INIT_COLLECTIONS))
        return next(listed, None) or super()._initializers(needed)


def _signature_keys(meta_graph: Any) -> list[str]:
    """The default one, and then the others."""
    keys = sorted(key for key in meta_graph.signature_def if not key.startswith("__saved_model"))
    defaults = [key for key in _DEFAULT_SIGNATURES if key in keys]
    return [*defaults, *(key for key in keys if key not in defaults)]


class SavedModelSource(SourceModel):
    """It has a graph for each set of tags, and each of those has its signatures."""

    framework = "TensorFlow"
    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.payloads = path, Payloads()
        graphs = read_message(path, message("SavedModel"), self.payloads).meta_graphs
        if not graphs:
            raise GraphFerryError("it has no graph, so it is truncated, damaged or is not a model")
        self._graphs: dict[frozenset[str], Any] = {}
        for graph in graphs:
            # Of several graphs with the same tags, TensorFlow loads the first.
            self._graphs.setdefault(frozenset(graph.meta_info_def.tags), graph)
            if graph.object_graph_def.nodes:
                name_anonymous_tables(graph.graph_def)
                if not _signature_keys(graph):
                    add_signatures(graph)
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

    def input_types(self, request: Request) -> Mapping[str, Type]:
        source, rest = self.chosen(request)
        return source.input_types(rest)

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
        if name is None and len(names) > 1 and names[0] not in _DEFAULT_SIGNATURES:
            problem = f"choose a signature with --signature: one of {names}"
            raise ChoiceNeeded(problem, "signature", names)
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
            problem = f"no graph has the tags {sorted(tags)}; give --tags {choices}"
            raise ChoiceNeeded(problem, "tags", [sorted(other) for other in self._graphs])
        return tags

    @refusing_damage()
    def _signatures(self, request: Request) -> list[str]:
        return _signature_keys(self._graphs[self._tags(request)])
