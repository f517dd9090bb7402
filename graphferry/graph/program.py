"""A graph with the names by which users know its ends: what importers make and exporters take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from graphferry.errors import GraphFerryError, suggestions
from graphferry.graph.core import Graph, Value
from graphferry.graph.dtypes import Array, is_float
from graphferry.graph.feeds import spelling
from graphferry.graph.text import format_graph
from graphferry.graph.types import Type


class UnusedInput(NamedTuple):
    """How the source declares an input that no output needs."""

    type: Type
    position: int
    """Its place among the inputs of an export."""
    is_required: bool
    """Whether the source's own runtime demands a value for it."""


@dataclass(frozen=True)
class Metadata:
    """What the source says about itself. It has no effect on results."""

    doc: str = ""
    domain: str = ""
    version: int = 0
    properties: Mapping[str, str] = field(default_factory=dict)
    graph_name: str = ""
    graph_doc: str = ""
    input_docs: Mapping[str, str] = field(default_factory=dict)
    output_docs: Mapping[str, str] = field(default_factory=dict)
    class_labels: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    """For each tensor that stands for maps from classes to scores, the class of each column."""

    def class_note(self, name: str) -> str:
        labels = list(self.class_labels[name])
        return f"{name!r} is a matrix of scores, whose columns are the classes {labels}"


@dataclass(frozen=True, eq=False)
class Program:
    """The graph takes the `inputs` and then the `state`; it gives the `outputs`, then new state."""

    graph: Graph
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    defaults: Mapping[str, Array] = field(default_factory=dict)
    """The values of the inputs that need not be fed."""
    state: Mapping[str, Array] = field(default_factory=dict)
    """The starting values of the variables that a run updates."""
    unused_inputs: Mapping[str, UnusedInput | None] = field(default_factory=dict)
    """Inputs of the source that the outputs do not need. Feeding one is allowed.

    Exports declare them too, except for those with `None`, which the user has cut away.
    """
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def input_values(self) -> dict[str, Value]:
        return dict(zip(self.inputs, self.graph.inputs, strict=False))

    @property
    def output_values(self) -> dict[str, Value]:
        return dict(zip(self.outputs, self.graph.outputs, strict=False))

    @cached_property
    def tensors(self) -> dict[str, Value]:
        """Every value that has a name: inputs, outputs, intermediates and named constants."""
        constants = {value.name: value for value in self.graph.constants() if value.name}
        state = dict(zip(self.state, self.graph.inputs[len(self.inputs) :], strict=True))
        return {**constants, **state, **self.graph.names, **self.output_values, **self.input_values}

    @cached_property
    def shared_names(self) -> set[str]:
        """Names that several constants have, as those of two ONNX subgraphs may."""
        counts = Counter(value.name for value in self.graph.constants())
        return {name for name, count in counts.items() if name and count > 1}

    def __str__(self) -> str:
        return format_graph(self.graph, (*self.inputs, *self.state), self.outputs)

    def check_replaceable(self, name: str) -> None:
        """Refuse a constant that cannot be given other contents in all the places that use it."""
        if spelling(name, self.shared_names):
            raise GraphFerryError(f"{name!r} is the name of several different constants")
        if spelling(name, self.graph.fixed_weights):
            raise GraphFerryError(
                f"{name!r} decides a shape or a setting, and so was fixed at import; give it "
                "another value with fixed=, or make it an input, when loading the original model"
            )

    def spelled(self, name: str) -> str:
        """The key of `tensors` that `name` means."""
        if (ours := spelling(name, self.tensors)) is None:
            hint = suggestions(name, self.tensors)
            raise GraphFerryError(f"the model has no tensor named {name!r}.{hint}")
        return ours

    def result(self, name: str) -> Value:
        """The value called `name`, to be read. An output goes before an input of the same name."""
        name = self.spelled(name)
        return self.output_values.get(name, self.tensors[name])

    def variable(self, name: str) -> Value:
        """The value called `name`, to be varied: it must have the readers it has in the source."""
        name = self.spelled(name)
        value = self.tensors[name]
        if name in self.inputs or name in self.state:
            return value
        self.check_replaceable(name)
        if value.name in self.graph.fixed_weights:
            self.check_replaceable(value.name)
        is_known = value.known is not None or value.partial is not None
        if not value.is_weight and (value.is_constant or (is_known and not is_float(value.dtype))):
            raise GraphFerryError(
                f"{name!r} was folded into the nodes that read it; "
                "make it an input when loading the original model"
            )
        # An identity leaves no node, so that several names can share a value.
        aliases = [alias for alias, other in self.tensors.items() if other is value]
        maker = value.node.source.name if value.node else value.name
        original = next((a for a in aliases if a in self.inputs), None) or next(
            (a for a in aliases if maker in (a, a.rpartition(":")[0])), aliases[0]
        )
        if spelling(name, [original]) is None:
            readers = sum(value in node.inputs for node in self.graph.walk())
            if readers + self.graph.outputs.count(value) > 1:
                raise GraphFerryError(
                    f"{name!r} was merged with the equal tensor {original!r}; "
                    f"name that, or make {name!r} an input when loading the original model"
                )
        return value
