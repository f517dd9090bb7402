"""A program's state, as resource variables that keep their values from one run to the next."""

from __future__ import annotations

import numpy as np

from graphferry.exporter.tflite.subgraphs import Subgraph
from graphferry.graph import TensorType, Value, constant
from graphferry.graph.dtypes import Array, is_float
from graphferry.graph.types import static_size


class Variable:
    """It is read into `x` where it is made. `start` is its value before the first run."""

    def __init__(self, main: Subgraph, name: str, x: Value, start: Array) -> None:
        self.main, self.name = main, name
        is_fixed = static_size(x.shape) is not None and 0 not in x.dims
        # XNNPACK assigns floats in place, even if they have grown, so those are stored as bits.
        self.is_bits = is_float(x.dtype) and not is_fixed
        self.dtype = np.dtype(f"i{x.dtype.itemsize}") if self.is_bits else x.dtype
        first = main.tables.initializer()
        value = first.tensor(constant(start.view(self.dtype) if self.is_bits else start))
        first.add("ASSIGN_VARIABLE", [self._handle(first), value], [])
        self.handle = self._handle(main)
        # READ_VARIABLE resizes only a tensor that declares no shape, and overruns any other.
        stored = x if is_fixed else Value(TensorType(self.dtype), scope=x.scope)
        main.add("READ_VARIABLE", [self.handle], [main.define(stored, name)])
        if self.is_bits:
            main.add("BITCAST", [main.tensor(stored)], [main.define(x, name)])
        elif not is_fixed:
            main.copy_into(stored, main.define(x, name))

    def assign(self, y: Value) -> None:
        value = self.main.tensor(y)
        if self.is_bits:
            bits = self.main.define(
                Value(TensorType(self.dtype, y.shape), scope=y.scope), self.name
            )
            self.main.add("BITCAST", [value], [bits])
            value = bits
        self.main.add("ASSIGN_VARIABLE", [self.handle, value], [])

    def _handle(self, subgraph: Subgraph) -> int:
        handle = subgraph.declare(f"{self.name}/handle", type="RESOURCE", shape=[])
        subgraph.add("VAR_HANDLE", [], [handle], {"container": "", "shared_name": self.name})
        return handle
