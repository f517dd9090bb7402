"""A model's source tensors, as far as both a framework and the core can be asked for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphferry.api.model import Model
from graphferry.graph import Program, TensorType, Value
from graphferry.importer.listing import Listing, SourceTensor
from graphferry.importer.request import Request
from graphferry.importer.source import SourceModel


def first_arguments(program: Program, feeds: Mapping[str, Any]) -> list[Any]:
    """What the graph of `program` takes on a first run: the inputs, and then the saved state."""
    return [*Model(program).arguments(feeds), *program.state.values()]


@dataclass(frozen=True)
class Trace:
    program: Program
    tensors: dict[str, SourceTensor]
    """In graph order. Each reads only others of these, and inputs."""
    calls: Sequence[str] = ()
    """The calls that a framework must have inlined to reach them."""
    has_integer_kernels: bool = False
    """Whether its framework has."""

    def arguments(self, feeds: Mapping[str, Any]) -> list[Any]:
        return first_arguments(self.program, feeds)

    @classmethod
    def of(cls, source: SourceModel, request: Request) -> Trace:
        """Translate `source` again, this time keeping what is folded away on the way."""
        listing, reference = Listing(), source.format.references[0]
        program = source.translate(request, listing)
        graph = program.graph
        live = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
        tensors: dict[str, SourceTensor] = {}
        behind: dict[str, tuple[str, ...]] = {}
        for name, tensor in listing.tensors.items():
            reads = tuple(
                dict.fromkeys(n for read in tensor.reads for n in behind.get(read, [read]))
            )
            value = tensor.value
            is_computed = value in live or value.is_constant
            can_fetch = isinstance(value.type, TensorType) and reference.passes(value.dtype)
            if name in listing.used and is_computed and can_fetch:
                tensors[name] = tensor._replace(reads=reads)
            else:
                behind[name] = reads
        return cls(program, tensors, listing.calls, reference.has_integer_kernels)

    @classmethod
    def of_program(cls, program: Program) -> Trace:
        """For a model with no source behind it: its named values."""
        graph = program.graph
        names = {value: name for name, value in reversed(list(graph.names.items()))}
        behind: dict[Value, tuple[str, ...]] = {
            value: (name,) for name, value in program.input_values.items()
        }
        tensors = {}
        for node in graph.nodes:
            reads = tuple(dict.fromkeys(n for value in node.inputs for n in behind.get(value, ())))
            for value in node.outputs:
                behind[value] = reads
                if (name := names.get(value)) and isinstance(value.type, TensorType):
                    tensors[name] = SourceTensor(name, *node.source, reads, value)
                    behind[value] = (name,)
        return cls(program, tensors)
