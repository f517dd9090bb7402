"""The steps of an import that are the same for every format.

Names are resolved, tensors cut and fixed, the graph pruned to its outputs and overrides checked.
If translating then fails for want of mappings, one error lists them all, with the ways round.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from graphferry.errors import (
    GraphFerryError,
    InternalError,
    NoOpNameFoundException,
    counted,
    refusing_damage,
    suppress_refusal,
)
from graphferry.formats.advice import WaysRound, refusal, ways_round
from graphferry.graph import Program, Type, Value, constant
from graphferry.graph.feeds import conform
from graphferry.graph.program import UnusedInput
from graphferry.graph.types import tensor_type
from graphferry.importer.listing import Listing
from graphferry.importer.request import InputSpec, Request, refined, unknown_name
from graphferry.importer.source import SourceModel, Survey
from graphferry.mappings.table import Overrides
from graphferry.ops.loop_limits import check_trip_counts

Tensor = TypeVar("Tensor", bound=Hashable)
"""How a format refers to a tensor. As a string, that is the name by which users know it."""
Node = TypeVar("Node", bound=Any)
"""A node of a format: anything with a `name` and an `op`."""


@dataclass
class Ends(Generic[Tensor]):
    """A request's names, resolved to tensors."""

    outputs: dict[str, Tensor]
    declared: dict[Tensor, str]
    """The inputs that the source declares, with their names."""
    inputs: dict[Tensor, str] = field(default_factory=dict)
    """The tensors that the user asked to feed, with their names."""
    fixed: dict[Tensor, Value] = field(default_factory=dict)
    given: dict[Tensor, Type] = field(default_factory=dict)
    """The type of each of `inputs` and `fixed`. What computes these tensors is not needed."""


class SourceGraph(SourceModel, Generic[Tensor, Node]):
    """The import driver. A format provides the abstract methods, and may refine the others."""

    description: str
    """The kind of file, as `inspect` shows it."""

    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """All the nodes of the main graph."""

    @abstractmethod
    def inputs(self) -> dict[str, Tensor]:
        """The inputs that the source declares."""

    @abstractmethod
    def outputs(self) -> dict[str, Tensor]:
        """The outputs to use when the request names none, the likeliest first."""

    @abstractmethod
    def tensor(self, name: str, *, is_output: bool) -> Tensor:
        """The tensor that a user calls `name`."""

    @abstractmethod
    def declared_type(self, tensor: Tensor) -> Type | None: ...

    @abstractmethod
    def reads(self, node: Node) -> Sequence[Tensor]: ...

    @abstractmethod
    def producer(self, tensor: Tensor) -> Node | None:
        """The node that computes `tensor`. An input has none."""

    @abstractmethod
    def needed(self, outputs: Iterable[Tensor], given: Collection[Tensor]) -> list[Node]:
        """The nodes that compute `outputs`, when the tensors in `given` are supplied."""

    @abstractmethod
    def unmapped(self, nodes: Sequence[Node], overrides: Overrides) -> list[Node]:
        """Those of `nodes`, and of the nodes nested in them, that have no mapping."""

    @abstractmethod
    def build(
        self, ends: Ends[Tensor], nodes: list[Node], overrides: Overrides, listing: Listing | None
    ) -> Program:
        """Translate `nodes`, which are those that `ends` need."""

    def model_nodes(self) -> Sequence[Node]:
        """The nodes that `inspect` counts: all, but for any that only keep the model's files."""
        return self.nodes()

    def with_nested(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """`nodes`, with those of their subgraphs and of the functions that they call."""
        return nodes

    def override_keys(self, nodes: Sequence[Node], wanted: Collection[str]) -> set[str]:
        """The names by which overrides can apply to `nodes`, or at least those that are `wanted`."""
        return {key for node in nodes for key in (node.name, node.op)}

    def input_name(self, name: str, tensor: Tensor, ends: Ends[Tensor]) -> str:
        """What the model calls an input that the user asked for as `name`."""
        return ends.declared.get(tensor, str(tensor))

    def needs_inference(self, tensor: Tensor, is_plain_cut: bool) -> bool:
        """Whether to find the type of a tensor that is cut or fixed by importing what computes it."""
        declared = self.declared_type(tensor)
        return declared is None or tensor_type(declared).shape is None

    def is_required(self, tensor: Tensor, ends: Ends[Tensor]) -> bool:
        """Whether the source's own runtime demands a value for this input, even if it is unused."""
        return True

    def cut_away(self, ends: Ends[Tensor], nodes: Sequence[Node]) -> set[Tensor]:
        """Of the inputs that `nodes` do not read, at least those that the rest of the model needs."""
        outputs = self.outputs().values()
        return {*outputs, *(x for node in self.needed(outputs, ()) for x in self.reads(node))}

    def namer(self, ends: Ends[Tensor], nodes: list[Node]) -> Callable[[Tensor], str | None]:
        """Gives the name of a tensor for advice, or `None` if it can be neither cut nor fetched."""
        return str

    def remarks(self, unmapped: Sequence[Node]) -> list[str]:
        """What else to say about nodes that have no mapping."""
        return []

    def inlined(self, request: Request, *, wholly: bool = False) -> tuple[Self, Request]:
        """This graph with the calls spelled out that `request` names tensors in, or with all."""
        return self, request

    def survey_of(self, inputs: Mapping[str, Type], parameter_bytes: int) -> Survey:
        counts = Counter(node.op for node in self.with_nested(self.model_nodes()))
        outputs = list(self.outputs())
        return Survey(
            self.description, inputs, outputs, dict(counts.most_common()), parameter_bytes
        )

    @refusing_damage()
    def translate(self, request: Request, listing: Listing | None = None) -> Program:
        source, rest = self.inlined(request)
        try:
            return source._translate_part(rest, listing)
        except NoOpNameFoundException as error:
            # Inside calls, the nodes at fault have fuller names, and closer ways round.
            raise self._refusal_inside_calls(request) or error from error.__cause__

    @refusing_damage()
    def input_types(self, request: Request) -> dict[str, Type]:
        source, rest = self.inlined(request)
        ends = source.resolve(rest)
        nodes = source.needed(ends.outputs.values(), ends.given)
        read = {x for node in nodes for x in source.reads(node)} - ends.fixed.keys()
        names = {x: name for x, name in (ends.declared | ends.inputs).items() if x in read}
        types = {name: ends.given.get(x) or source.declared_type(x) for x, name in names.items()}
        return {name: type for name, type in types.items() if type}

    def _refusal_inside_calls(self, request: Request) -> NoOpNameFoundException | None:
        with suppress_refusal():
            source, rest = self.inlined(request, wholly=True)
            if source is not self:
                ends = source.resolve(rest)
                nodes = source.needed(ends.outputs.values(), ends.given)
                return source._unmapped_refusal(nodes, rest.overrides, ends)
        return None

    def _translate_part(self, request: Request, listing: Listing | None) -> Program:
        ends = self.resolve(request)
        nodes = self.needed(ends.outputs.values(), ends.given)
        if overrides := request.overrides:
            known = self.override_keys(self.with_nested(self.nodes()), overrides)
            for key in sorted(overrides.keys() - known):
                raise unknown_name("node or op type", key, known)
        with self.blaming_unmapped(nodes, overrides, ends):
            program = self.build(ends, nodes, overrides, listing)
        check_trip_counts(program.graph)
        return program

    def resolve(self, request: Request) -> Ends[Tensor]:
        if request.signature is not None or request.tags is not None:
            raise GraphFerryError(f"{self.description} models have no signatures or tags to choose")
        if request.outputs is None:
            outputs = self.outputs()
        else:
            outputs = {name: self.tensor(name, is_output=True) for name in request.outputs}
        ends = Ends(outputs, {tensor: name for name, tensor in self.inputs().items()})
        names = {self.tensor(name, is_output=False): name for name in request.inputs}
        specs = {tensor: request.inputs[name] for tensor, name in names.items()}
        for name, data in request.fixed.items():
            tensor = self.tensor(name, is_output=False)
            type = self._given_type(name, tensor, specs.pop(tensor, None), request, is_fed=False)
            if not isinstance(array := conform(name, data, type), np.ndarray):
                raise GraphFerryError(f"{name!r} is {type}; only a tensor can be fixed")
            ends.fixed[tensor], ends.given[tensor] = constant(array), type
        for tensor, spec in specs.items():
            ends.inputs[tensor] = name = self.input_name(names[tensor], tensor, ends)
            ends.given[tensor] = self._given_type(name, tensor, spec, request, is_fed=True)
        return ends

    def _given_type(
        self, name: str, tensor: Tensor, spec: InputSpec, request: Request, *, is_fed: bool
    ) -> Type:
        declared = self.declared_type(tensor)
        if self.producer(tensor) and self.needs_inference(tensor, is_fed and spec is None):
            with suppress_refusal():
                uncut = replace(request, outputs=[str(tensor)], inputs={}, fixed={})
                declared = self.translate(uncut).graph.outputs[0].type
        return refined(name, declared, spec)

    def unused_inputs(
        self,
        ends: Ends[Tensor],
        nodes: Sequence[Node],
        fed: Collection[str],
        constants: Collection[Tensor] = (),
    ) -> dict[str, UnusedInput | None]:
        """The declared inputs that are not `fed`. Those that were cut away keep no declaration.

        `constants` are inputs whose defaults were built in: a feed must be refused, not ignored.
        """
        closed = {*ends.fixed, *constants}
        names = {tensor: name for tensor, name in ends.declared.items() if tensor not in closed}
        unused: dict[str, UnusedInput | None] = {n: None for n in names.values() if n not in fed}
        cut_away = self.cut_away(ends, nodes) if unused else set()
        kept = [(x, name) for x, name in names.items() if name in fed or x not in cut_away]
        for position, (tensor, name) in enumerate(kept):
            # A type that cannot be read is no reason to refuse a model that never uses it.
            with suppress_refusal():
                if name in unused and (type := self.declared_type(tensor)):
                    unused[name] = UnusedInput(type, position, self.is_required(tensor, ends))
        return unused

    @contextmanager
    def blaming_unmapped(
        self, nodes: list[Node], overrides: Overrides, ends: Ends[Tensor] | None = None
    ) -> Iterator[None]:
        """Replace a refusal in the block by a list of the ops with no mapping, if `nodes` have any.

        They are not looked for beforehand, since one in a dead branch does no harm.
        """
        try:
            yield
        except InternalError:
            raise
        except GraphFerryError as error:
            if (listed := self._unmapped_refusal(nodes, overrides, ends)) is None:
                raise
            raise listed from error.__cause__

    def _unmapped_refusal(
        self, nodes: list[Node], overrides: Overrides, ends: Ends[Tensor] | None
    ) -> NoOpNameFoundException | None:
        if not (unmapped := self.unmapped(nodes, overrides)):
            return None
        ops: dict[str, list[str]] = {}
        for node in unmapped:
            ops.setdefault(node.op, []).append(node.name)
        count = counted(len(ops), f"{self.framework} op")
        return refusal(
            f"the model needs {count} that {'has' if len(ops) == 1 else 'have'} no mapping",
            ops,
            self.remarks(unmapped),
            self._ways_round(ends, nodes, overrides) if ends else WaysRound(),
            "To supply your own:   gf.load(..., overrides=...), as in docs/extending.md",
        )

    def _ways_round(self, ends: Ends[Tensor], nodes: list[Node], overrides: Overrides) -> WaysRound:
        return ways_round(
            {node: self.reads(node) for node in nodes},
            lambda tensor: None if tensor in ends.given else self.producer(tensor),
            {node for node in nodes if self.unmapped([node], overrides)},
            {*ends.declared, *ends.inputs},
            ends.outputs,
            self.namer(ends, nodes),
        )
