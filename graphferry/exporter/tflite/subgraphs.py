"""Turning a graph of native nodes, `if` and `while` into the tables of a TFLite model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.targets import made_by
from graphferry.exporter.tflite.target import Operator, Quantization
from graphferry.exporter.tflite.versions import lowest_version
from graphferry.formats.payloads import BULKY_BYTES
from graphferry.formats.tflite.schema import Record, options_fields
from graphferry.formats.tflite.tensors import to_tensor_type
from graphferry.graph import Graph, Node, TensorType, Value, constant
from graphferry.graph.dtypes import INT32, INT64, STRING, Array
from graphferry.graph.types import static_size

_KEEP_QUANTIZATION = (
    *("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "SLICE", "GATHER", "GATHER_ND", "EXPAND_DIMS"),
    *("SQUEEZE", "TILE", "BROADCAST_TO", "REVERSE_V2", "MIRROR_PAD", "REDUCE_MAX", "REDUCE_MIN"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "RESIZE_NEAREST_NEIGHBOR"),
)
"""These only move the elements of their first input, so its parameters pass to their output."""
_JOIN_QUANTIZED = ("CONCATENATION", "MAXIMUM", "MINIMUM")
"""These pick from all their inputs, so parameters pass if the inputs agree on them."""
_IGNORE_QUANTIZATION = ("SHAPE", "CAST", "ARG_MAX", "ARG_MIN")


class Tables:
    """What the subgraphs of a model share."""

    def __init__(self) -> None:
        self.subgraphs: list[Subgraph] = []
        self.buffers: list[Array] = []
        """They are numbered from 1, since a tensor without contents has the buffer 0."""
        self.versions: dict[str, int] = {}
        """The operators in use, in the order of their codes."""
        self._buffer_numbers: dict[Any, list[int]] = {}
        self._initializer: Subgraph | None = None
        self._hash_tables: dict[tuple[bytes, ...], int] = {}

    def buffer(self, array: Array) -> int:
        """Equal arrays share a buffer. Only those that start alike are compared in full."""
        start = _contents(array.flat[: BULKY_BYTES // array.itemsize])
        alike = self._buffer_numbers.setdefault((array.dtype, array.size, start), [])
        for number in alike:
            if _contents(self.buffers[number - 1]) == _contents(array):
                return number
        self.buffers.append(array)
        alike.append(len(self.buffers))
        return len(self.buffers)

    def initializer(self) -> Subgraph:
        """The subgraph that fills variables and hash tables before the first run."""
        if self._initializer is None:
            self._initializer = Subgraph(self, "initialize")
            self.subgraphs[0].add(
                "CALL_ONCE", [], [], {"init_subgraph_index": self._initializer.number}
            )
            operators = self.subgraphs[0].operators
            operators.insert(0, operators.pop())
        return self._initializer

    def hash_table(self, keys: Array) -> int:
        """The number of a table that gives the last position of each string in `keys`."""
        if (items := tuple(keys.tolist())) not in self._hash_tables:
            number = self._hash_tables[items] = len(self._hash_tables)
            places, start = {key: place for place, key in enumerate(items)}, self.initializer()
            entries = constant(list(places), STRING), constant(list(places.values()), INT64)
            start.add(
                "HASHTABLE_IMPORT", [start.hash_table(number), *map(start.tensor, entries)], []
            )
        return self._hash_tables[items]

    def code(self, op_type: str, version: int) -> int:
        self.versions[op_type] = max(version, self.versions.get(op_type, 1))
        return list(self.versions).index(op_type)


class Subgraph:
    def __init__(self, tables: Tables, name: str) -> None:
        self.tables, self.name, self.number = tables, name, len(tables.subgraphs)
        tables.subgraphs.append(self)
        self.tensors: list[Record] = []
        self.operators: list[Record] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self._own: dict[Value, tuple[int, Quantization | None]] = {}
        """The tensor that holds each input or result, and its parameters."""
        self._read: dict[tuple[Value, Quantization | None], int] = {}
        self._names: set[str] = set()

    def record(self) -> Record:
        fields = ("name", "tensors", "inputs", "outputs", "operators")
        return {field: getattr(self, field) for field in fields}

    def declare(self, name: str, **fields: Any) -> int:
        """Add a tensor, whose name is made unique in the whole file, as the quantiser demands."""
        self.tensors.append(fields)
        self.rename(len(self.tensors) - 1, f"{self.name}/{name}" if self.number else name)
        return len(self.tensors) - 1

    def rename(self, tensor: int, name: str) -> None:
        while name in self._names:
            name = f"{name}_{tensor}"
        self._names.add(name)
        self.tensors[tensor]["name"] = name

    def define(self, x: Value, name: str, quantization: Quantization | None = None) -> int:
        """Add the tensor that will hold `x`."""
        tensor = self.declare(name, **_described(x.tensor, quantization))
        self._own[x], self._read[x, quantization] = (tensor, quantization), tensor
        return tensor

    def tensor(self, x: Value, quantization: Quantization | None = None) -> int:
        """A tensor that holds `x` with these parameters, which may take a copy."""
        if (x, quantization) not in self._read:
            if x.is_constant:
                fields = _described(x.tensor, quantization)
                buffer = self.tables.buffer(x.known) if x.known.size else 0
                made = self.declare(x.name or "constant", **fields, buffer=buffer)
            else:
                made = self.copy(x, "relabelled", quantization)
            self._read[x, quantization] = made
        return self._read[x, quantization]

    def as_it_is(self, x: Value) -> int:
        return self.tensor(x, self.quantization(x))

    def quantization(self, x: Value) -> Quantization | None:
        return self._own[x][1] if x in self._own else None

    def copy(self, x: Value, name: str, quantization: Quantization | None = None) -> int:
        """A new tensor with the contents of `x`."""
        self.copy_into(x, made := self.declare(name, **_described(x.tensor, quantization)))
        return made

    def copy_into(self, x: Value, tensor: int) -> None:
        """TFLite has no identity, so this is a reshape."""
        source, sizes = self.as_it_is(x), x.shape
        if sizes == () and x.dtype != STRING:
            self.add("SQUEEZE", [source], [tensor])
            return
        if sizes is not None and None not in sizes:
            shape = self.tensor(constant(sizes, INT32))
        else:
            shape = self.declare("shape", **_described(TensorType(INT32, (x.rank,))))
            self.add("SHAPE", [source], [shape], {"out_type": "INT32"})
        self.add("RESHAPE", [source, shape], [tensor])

    def give(self, y: Value, quantization: Quantization | None = None) -> None:
        """Make `y` the next output. LiteRT hands its memory to the caller, so it must be its own."""
        is_own = y.node is not None and self.tensor(y, quantization) not in self.outputs
        made = self.tensor(y, quantization) if is_own else self.copy(y, "output", quantization)
        self.outputs.append(made)

    def add(
        self,
        op_type: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        options: Mapping[str, Any] | None = None,
        version: int = 1,
    ) -> None:
        code = self.tables.code(op_type, version)
        fields = {"opcode_index": code, "inputs": inputs, "outputs": outputs}
        self.operators.append(fields | options_fields(op_type, dict(options or {})))

    def write(self, graph: Graph) -> None:
        """Add the nodes of `graph`, whose inputs must have been defined."""
        for node in graph.nodes:
            if node.op is ops.if_op:
                self._if(node)
            elif node.op is ops.while_op:
                self._while(node)
            elif made_by(node.outputs[0], "HASHTABLE_FIND"):
                self._find(node)
            else:
                self._native(node)

    def _results(
        self, node: Node, op_type: str, quantization: Quantization | None = None
    ) -> list[int]:
        name = f"{node.source.name}/{op_type}".lstrip("/")
        return [self.define(y, name, quantization) for y in node.outputs]

    def _native(self, node: Node) -> None:
        spec = node.attrs["spec"]
        operator: Operator = spec.attrs["operator"]
        reads, writes = list(operator.reads), operator.writes
        if reads[0] is None and (own := self.quantization(node.inputs[0])):
            if spec.op_type in _IGNORE_QUANTIZATION:
                reads[0] = own
            elif spec.op_type in _KEEP_QUANTIZATION and len(own.scale) == 1 and writes is None:
                reads[0] = writes = own
        if spec.op_type in _JOIN_QUANTIZED and writes is None:
            found = {self.quantization(x) for x in node.inputs if not x.is_constant}
            writes = found.pop() if len(found) == 1 else None
            reads = [writes] * len(reads)
        values, tensors = iter(node.inputs), map(self.tensor, node.inputs, reads)
        given = [next(values) if is_given else None for is_given in spec.layout]
        inputs = [next(tensors) if is_given else -1 for is_given in spec.layout]
        version = lowest_version(spec.op_type, given, node.outputs, operator)
        outputs = self._results(node, spec.op_type, writes)
        self.add(spec.op_type, inputs, outputs, operator.options, version)

    def hash_table(self, number: int) -> int:
        handle = self.declare("table", type="RESOURCE", shape=[1])
        options = {"table_id": number, "key_dtype": "STRING", "value_dtype": "INT64"}
        self.add("HASHTABLE", [], [handle], options)
        return handle

    def _find(self, node: Node) -> None:
        keys, queries = node.inputs
        table = self.hash_table(self.tables.hash_table(keys.known))
        inputs = [table, self.tensor(queries), self.tensor(constant([-1], INT64))]
        self.add("HASHTABLE_FIND", inputs, self._results(node, "HASHTABLE_FIND"))

    def _if(self, node: Node) -> None:
        """Both branches take the captures of both."""
        then, otherwise = (branch.graph for branch in node.regions)
        first = [*then.inputs, *_stand_ins(otherwise.inputs)]
        second = [*_stand_ins(then.inputs), *otherwise.inputs]
        options = {
            "then_subgraph_index": self._region("then", then, first),
            "else_subgraph_index": self._region("else", otherwise, second),
        }
        self.add("IF", list(map(self.tensor, node.inputs)), self._results(node, "IF"), options)

    def _while(self, node: Node) -> None:
        """TFLite's loops have no captures, so those become state that never changes."""
        test, body = node.regions
        fixed = [*_stand_ins(test.captures(node.inputs)), *body.captured]
        tested = [*test.graph.inputs, *_stand_ins(body.captured)]
        options = {
            "cond_subgraph_index": self._region("cond", test.graph, tested),
            "body_subgraph_index": self._region("body", body.graph, [*body.state, *fixed], fixed),
        }
        inputs, outputs = list(map(self.tensor, node.inputs)), self._results(node, "WHILE")
        outputs += [self.define(x, "unchanged") for x in _stand_ins(fixed)]
        self.add("WHILE", inputs, outputs, options)

    def _region(
        self, role: str, graph: Graph, parameters: Sequence[Value], passed: Sequence[Value] = ()
    ) -> int:
        """The number of a new subgraph, which gives the outputs of `graph` and then `passed`."""
        inner = Subgraph(self.tables, f"{role}_{len(self.tables.subgraphs)}")
        inner.inputs = [inner.define(x, "input") for x in parameters]
        if _may_not_fit(role, graph):
            inner._defer_checks()
        inner.write(graph)
        for y in graph.outputs:
            inner.give(y)
        inner.outputs += map(inner.tensor, passed)
        return inner.number

    def _defer_checks(self) -> None:
        """Add an operator with a result of unknown size, at which LiteRT stops looking ahead.

        It would otherwise check the shapes in a subgraph that never runs, and fail on them.
        """
        results = [
            self.declare("barrier", **_described(TensorType(INT32, (n,)))) for n in (None, 1)
        ]
        self.add("UNIQUE", [self.tensor(constant([0], INT32))], results, {"idx_out_type": "INT32"})


def _may_not_fit(role: str, graph: Graph) -> bool:
    """Whether a subgraph may be skipped because open sizes are wrong for it.

    The barrier slows a loop down, so a body counts only if it would fail on an empty tensor.
    """
    if all(static_size(x.shape) is not None for x in graph.inputs):
        return False
    searches = (made_by(node.outputs[0], "ARG_MAX", "ARG_MIN") for node in graph.nodes)
    return role in ("then", "else") or any(searches)


def _contents(array: Array) -> bytes | str:
    return repr(array.ravel().tolist()) if array.dtype == STRING else array.tobytes()


def _stand_ins(values: Sequence[Value]) -> list[Value]:
    """Parameters for the inputs that a subgraph is given but does not read."""
    return [Value(x.type, scope=object()) for x in values]


def _described(type: TensorType, quantization: Quantization | None = None) -> Record:
    """An open size is 1 until the caller resizes the inputs, and -1 in the signature."""
    sizes = type.shape or ()
    fields: Record = {
        "type": to_tensor_type(type.dtype),
        "shape": [1 if size is None else size for size in sizes],
        "has_rank": type.shape is not None,
    }
    if None in sizes:
        fields["shape_signature"] = [-1 if size is None else size for size in sizes]
    if quantization:
        fields["quantization"] = {
            "scale": np.array(quantization.scale, np.float32),
            "zero_point": np.array(quantization.zero_point, np.int64),
            "quantized_dimension": quantization.axis,
        }
    return fields
