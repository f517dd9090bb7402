"""What the ONNX importer hands to mappings, beside tensors and plain attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from graphferry.graph import Type, Value


class Site(Protocol):
    """What a mapping with a `site` keyword can ask about its node."""

    version: int
    """The opset version that the model imports for the node's domain."""
    outputs: Sequence[str]
    """The names of its outputs; that of an omitted one is empty."""

    def by_definition(self, inputs: Sequence[Value | None]) -> list[Value]:
        """Inline the function body with which ONNX defines the operator."""


class Subgraph(Protocol):
    """The value of a graph attribute. Calling it inlines it."""

    input_count: int
    input_types: Sequence[Type | None]
    output_types: Sequence[Type | None]
    """Both as declared."""

    def __call__(self, *args: Value) -> list[Value]: ...
