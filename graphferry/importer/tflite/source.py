"""A TFLite model as a source model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphferry.errors import ChoiceNeeded, GraphFerryError, refusing_damage, suggestions
from graphferry.graph import Builder, Program, Type, Value
from graphferry.graph.feeds import spelling
from graphferry.importer.dataflow import DataflowSource
from graphferry.importer.driver import Ends
from graphferry.importer.listing import Listing
from graphferry.importer.ordering import check_calls
from graphferry.importer.request import Request, refined
from graphferry.importer.source import SourceModel, Survey
from graphferry.importer.tflite.subgraphs import ModelFile, Operator, Subgraph
from graphferry.importer.tflite.translation import Scope, Translator, find_mapping
from graphferry.mappings import tflite_op
from graphferry.mappings.table import OpMapping, Overrides
from graphferry.mappings.tensorflow.state import State

_DEFAULT_SIGNATURE = "serving_default"


class TfliteSource(SourceModel):
    """Chooses a signature, and passes the request on."""

    framework = tflite_op.framework

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, ModelFile(path)
        self._sources: dict[str | None, SubgraphSource] = {}

    @refusing_damage()
    def chosen(self, request: Request) -> tuple[SubgraphSource, Request]:
        """The subgraph that `request` is about, and the rest of the request."""
        name, names = request.signature, list(self.file.signatures)
        if name is not None and name not in names:
            hint = suggestions(name, names) or f" It has {sorted(names) or 'none'}."
            raise GraphFerryError(f"the model has no signature named {name!r}.{hint}")
        if name is None and names[1:] and _DEFAULT_SIGNATURE not in names:
            problem = f"choose a signature with --signature: one of {names}"
            raise ChoiceNeeded(problem, "signature", names)
        if name is None and names:
            name = _DEFAULT_SIGNATURE if names[1:] else names[0]
        if name not in self._sources:
            self._sources[name] = SubgraphSource(self.path, self.file, name)
        return self._sources[name], replace(request, signature=None)

    def applicable(self, request: Request) -> Request:
        # A converter chooses its own key for the only signature.
        signature = request.signature if len(self.file.signatures) > 1 else None
        return replace(request, signature=signature, tags=None)

    def survey(self, request: Request) -> Survey:
        names = list(self.file.signatures)
        if request.signature is None and names and _DEFAULT_SIGNATURE not in names:
            request = replace(request, signature=names[0])
        source, rest = self.chosen(request)
        return replace(source.survey(rest), signatures=names)

    def translate(self, request: Request, listing: Listing | None = None) -> Program:
        source, rest = self.chosen(request)
        return source.translate(rest, listing)

    def input_types(self, request: Request) -> dict[str, Type]:
        source, rest = self.chosen(request)
        return source.input_types(rest)


class SubgraphSource(DataflowSource[Operator]):
    body: Subgraph

    def __init__(self, path: Path | None, file: ModelFile, signature: str | None) -> None:
        self.file, self.signature = file, signature
        entry = None if signature is None else file.signatures[signature]
        body = Subgraph(file, entry["subgraph_index"] if entry else 0, entry)
        super().__init__(path, tflite_op, body, {})

    def outputs(self) -> dict[str, str]:
        return self.body.results

    def tensor(self, name: str, *, is_output: bool) -> str:
        body = self.body
        name = name or spelling(name, body.results if is_output else body.inputs) or name
        if name in body.results and (is_output or name not in body.tensors):
            return body.results[name]
        own = name if name in body.tensors else body.aliases.get(name, name)
        return super().tensor(own, is_output=is_output)

    def declared_type(self, tensor: str) -> Type | None:
        declared = self.body.tensors.get(tensor)
        return declared.type if declared and declared.is_data else None

    def needs_inference(self, tensor: str, is_plain_cut: bool) -> bool:
        """LiteRT computes the shapes of inner tensors anew, so that a file's may be stale."""
        return True

    def parameter_bytes(self) -> int:
        return sum(len(self.file.buffer(i)) for i in range(len(self.file.record["buffers"] or ())))

    def with_nested(self, nodes: Sequence[Operator]) -> list[Operator]:
        return self.file.with_nested(nodes)

    def mapping(self, node: Operator, overrides: Overrides) -> OpMapping | None:
        return find_mapping(node, overrides)

    def _set_up(self, nodes: Sequence[Operator], translator: Translator) -> None:
        """Run what CALL_ONCE calls, if `nodes` can see what it does."""
        if not any(node.has_resources for node in self.with_nested(nodes)):
            return
        calls = [node for node in self.with_nested(self.body.nodes) if node.op == "CALL_ONCE"]
        for index in dict.fromkeys(index for node in calls for index in node.callees):
            body = self.file.subgraph(index)
            with translator.store.setting_up():
                Scope(translator, body, {}).run(body.with_effects(()), ())

    def build(
        self, ends: Ends[str], nodes: list[Operator], overrides: Overrides, listing: Listing | None
    ) -> Program:
        check_calls(
            [node.callees for node in self.body.nodes],
            lambda index: [node.callees for node in self.file.subgraph(index).nodes],
        )
        translator = Translator(overrides)
        self._set_up(nodes, translator)
        outputs = list(ends.outputs.values())
        read = {*outputs, *(name for node in nodes for name in node.reads)}
        types = {name: ends.given[name] for name in ends.inputs}
        for name in ends.declared:
            if name in read and name not in ends.given:
                types[name] = refined(name, self.declared_type(name), None)
        state = State(translator.store)
        while True:
            with Builder() as builder:
                inputs = {name: builder.input(type) for name, type in types.items()}
                state.add_inputs(builder)
                scope = Scope(translator, self.body, {**inputs, **ends.fixed})
                results = scope.run(nodes, outputs)
                for name, result in zip(ends.outputs, results, strict=True):
                    if not isinstance(result, Value):
                        raise GraphFerryError(f"{name!r} is a resource, not a tensor")
                if state.is_complete():
                    named = {name: x for name, x in scope.values.items() if isinstance(x, Value)}
                    graph = builder.finish([*results, *state.results()], named)
                    break
        if listing is not None:
            self.list_tensors(listing, ends, nodes, named, read)
        unused = self.unused_inputs(ends, nodes, inputs)
        return Program(graph, tuple(inputs), tuple(ends.outputs), {}, state.starts(), unused)
