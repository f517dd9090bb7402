"""How the inputs and outputs of a node line up with those of its subgraphs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from graphferry.graph.core import Graph, Node, Value

T = TypeVar("T")


class Region(NamedTuple):
    """A subgraph's place in its node. An op declares them, so that no pass decodes its inputs.

    The methods take anything that is in the order of the node's inputs: values, arrays or names.
    """

    graph: Graph
    operands: Sequence[int]
    """For each input of `graph`, the position of the node's input that it comes from."""
    first_capture: int = 0
    """From this position on, the inputs of `graph` are outer values, the same in every run."""
    carried: slice = slice(0)
    """The inputs of `graph` that hold a loop's state. The body's first outputs replace them."""
    is_condition: bool = False
    """Whether it only decides if a loop goes on. If not, each output gives one of the node's."""

    @property
    def state(self) -> Sequence[Value]:
        return self.graph.inputs[self.carried]

    @property
    def sliced(self) -> slice:
        """The inputs of `graph` that get another row of the node's input in each step."""
        return slice(self.carried.stop, self.first_capture)

    @property
    def captured(self) -> Sequence[Value]:
        return self.graph.inputs[self.first_capture :]

    def arguments(self, inputs: Sequence[T]) -> list[T]:
        """The node's input behind each input of `graph`."""
        return [inputs[position] for position in self.operands]

    def initial(self, inputs: Sequence[T]) -> list[T]:
        """The node's inputs that give `state` its first values."""
        return self.arguments(inputs)[self.carried]

    def captures(self, inputs: Sequence[T]) -> list[T]:
        """The node's inputs that `captured` stands for."""
        return self.arguments(inputs)[self.first_capture :]


def flows(node: Node) -> Iterator[tuple[Value, Value]]:
    """Each value that enters, goes round or leaves the regions of `node`, with what it becomes."""
    regions = node.regions
    for region in regions:
        yield from zip(region.arguments(node.inputs), region.graph.inputs, strict=True)
        if not region.is_condition:
            yield from zip(region.graph.outputs, node.outputs, strict=True)
            yield from zip(region.state, node.outputs, strict=False)
            for reader in regions:
                yield from zip(region.graph.outputs, reader.state, strict=False)
