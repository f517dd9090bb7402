"""What a TFLite mapping with a `site` keyword can ask of the importer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import DType
from graphferry.mappings.tensorflow.state import Store
from graphferry.mappings.tflite.quantization import Quantization


class Site(Protocol):
    name: str
    store: Store

    def dtype(self, output: int = 0) -> DType:
        """The dtype that the file declares for one of the operator's outputs."""

    def types(self) -> list[TensorType]:
        """The types that the file declares for the operator's outputs."""

    def quantization(self, input: int) -> Quantization | None:
        """How one of the operator's inputs is quantised."""

    def output_quantization(self) -> Quantization | None:
        """How its first output is quantised."""

    def intermediate(self, position: int) -> Quantization | None:
        """How one of the values inside a fused operator is quantised."""

    def update(self, input: int, value: Value) -> None:
        """Keep real numbers in an input for the next run, if that input is a variable tensor."""

    def call(self, subgraph: int, args: Sequence[Any]) -> list[Any]:
        """Inline a subgraph."""
