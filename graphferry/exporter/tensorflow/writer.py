"""Writing a graph of TensorFlow nodes, `if` and `while` into a GraphDef and its library."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.exporter.tensorflow.nodes import is_storage_only, is_supported, stored_as
from graphferry.exporter.tensorflow.variables import is_weight
from graphferry.formats.payloads import Payloads
from graphferry.formats.tensorflow.schema import signatures
from graphferry.formats.tensorflow.tensors import Function, encode_attr, encode_dtype
from graphferry.formats.wire import Encoded
from graphferry.graph import Graph, Node, OptionalType, Program, TensorType, Value, constant
from graphferry.graph.dtypes import BOOL, INT64, STRING, Array, DType, dtype_name

MOST_BYTES = 2**31 - 1
"""The size of the largest protocol buffer."""
_FEW_ELEMENTS = 256


def too_large() -> GraphFerryError:
    return GraphFerryError(
        "the model is over 2 GB, which is more than a TensorFlow graph can hold; "
        "write it with --format saved_model, as .onnx or .ferry, or in parts with --output and --cut"
    )


def check_size(program: Program) -> None:
    """Refuse a program whose weights alone are too large, before any work is done on it."""
    arrays = [x.known for x in program.graph.constants() if isinstance(x.type, TensorType)]
    is_large = sum(x.nbytes for x in arrays) > MOST_BYTES
    if is_large and sum(_repeated_unit(x).nbytes for x in arrays) > MOST_BYTES:
        raise too_large()


def write_message(proto: Any, payloads: Payloads, path: Path) -> None:
    try:
        encoded = Encoded(proto, payloads)
    except EncodeError:
        raise too_large() from None
    if encoded.size > MOST_BYTES:
        raise too_large()
    encoded.write(path)


class Names:
    """Gives out node names that TensorFlow allows, each only once."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = stem = re.sub(
            r"^(?![A-Za-z0-9.])", "x", re.sub(r"[^\w./-]", "_", wanted, flags=re.A)
        )
        while name.lower() in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name.lower())
        return name


class Writer:
    """Fills the nodes of a GraphDef or, given its `parent`, those of a function."""

    def __init__(self, nodes: Any, library: Any, parent: Writer | None = None) -> None:
        self.nodes, self.library = nodes, library
        self._parent = parent
        self.names = Names()
        self.tensors: dict[Value, str] = {}
        self.effects: list[str] = []
        """The nodes that must run even though nothing reads them."""
        self.payloads: Payloads = parent.payloads if parent else Payloads()
        """The large constants, for which the nodes hold tokens."""
        self.constant_bytes = 0
        self.passes_weights: bool = bool(parent and parent.passes_weights)
        """Whether weights are variables, which branches and loops then take as parameters."""

    @property
    def root(self) -> Writer:
        return self._parent.root if self._parent else self

    def add(
        self, op_type: str, name: str, inputs: Sequence[str], attrs: Mapping[str, Any]
    ) -> list[str]:
        """Add a node under a name already claimed, and give the names of its outputs."""
        signature = signatures()[op_type]
        kinds = {attr.name: attr.type for attr in signature.attr}
        encoded = {
            key: encode_attr(kinds[key], value, self.payloads) for key, value in attrs.items()
        }
        proto = self.nodes.add(name=name, op=op_type, input=inputs)
        for attr in signature.attr:
            if attr.name in encoded:
                proto.attr[attr.name].CopyFrom(type(attr.default_value)(**encoded[attr.name]))
        ports = [
            f"{arg.name}:{at}" for arg in signature.output_arg for at in range(_count(arg, attrs))
        ]
        if self.root is self:
            return [f"{name}:{port}" if port else name for port in range(len(ports))]
        return [f"{name}:{port}" for port in ports]

    def add_inner(self, op_type: str, inputs: Sequence[str], **attrs: Any) -> str:
        return self.add(op_type, self.names.claim(op_type), inputs, attrs)[0]

    def tensor(self, value: Value) -> str:
        if value not in self.tensors:
            self.tensors[value] = self._constant(value.known, value.name)
        return self.tensors[value]

    def _constant(self, array: Array, name: str | None = None) -> str:
        if not is_supported(array.dtype):
            raise GraphFerryError(
                f"TensorFlow cannot compute with {dtype_name(array.dtype)}; write .onnx or .ferry"
            )
        if not is_storage_only(array.dtype) and (unit := _repeated_unit(array)).size < array.size:
            repeats = np.array(array.shape, INT64) // unit.shape
            inputs = [self._constant(unit, name), self._constant(repeats)]
            return self.add_inner("Tile", inputs, T=array.dtype, Tmultiples=INT64)
        return self._stored(array, name)

    def _stored(self, array: Array, name: str | None) -> str:
        self.root.constant_bytes += (
            sum(map(len, array.flat)) if array.dtype == STRING else array.nbytes
        )
        if self.root.constant_bytes > MOST_BYTES:
            raise too_large()
        return self.add_inner("Const", [], value=array, dtype=array.dtype)

    def _held_as(self, value: Value, slot: Value) -> str:
        """`value`, wrapped if it joins a `slot` that may be absent."""
        if isinstance(value.type, OptionalType) or not isinstance(slot.type, OptionalType):
            return self.tensor(value)
        inputs = [self.tensor(value)]
        return self.add_inner("OptionalFromValue", inputs, Toutput_types=_dtypes([value]))

    def _truth(self, value: Value) -> str:
        """TensorFlow takes any tensor but a scalar as true unless it is empty."""
        if value.rank == 0:
            return self.tensor(value)
        inputs = [self.tensor(value), self.tensor(constant([], INT64))]
        return self.add_inner("Reshape", inputs, T=BOOL, Tshape=INT64)

    def write(self, graph: Graph) -> None:
        """Add the nodes of `graph`, whose inputs must be in `tensors`."""
        for node in graph.nodes:
            if node.op is ops.if_op:
                op_type, (inputs, attrs) = "If", self._if(node)
            elif node.op is ops.while_op:
                op_type, (inputs, attrs) = "While", self._while(node)
            else:
                op_type, attrs = node.attrs["spec"].op_type, node.attrs["spec"].attrs
                inputs = list(map(self.tensor, node.inputs))
            # Without its scopes: those such as `gradients/` would mark the node as training.
            name = self.names.claim(f"{node.source.name}.{op_type}".replace("/", ".").lstrip("."))
            outputs = self.add(op_type, name, inputs, attrs)
            # A loop also gives back its captures.
            self.tensors.update(zip(node.outputs, outputs, strict=False))
            if node.has_effect:
                self.effects.append(name)

    def _weights_in(self, node: Node) -> list[Value]:
        """The constants of its subgraphs that are variables, which it has to be given."""
        constants = (x for graph in node.subgraphs for x in graph.constants())
        return [x for x in dict.fromkeys(constants) if self.passes_weights and is_weight(x.known)]

    def _if(self, node: Node) -> tuple[list[str], dict[str, Any]]:
        weights = self._weights_in(node)
        predicate, *captures = *node.inputs, *weights
        then, otherwise = (branch.graph for branch in node.regions)
        return [self._truth(predicate), *map(self.tensor, captures)], {
            "Tcond": BOOL,
            "Tin": _dtypes(captures),
            "Tout": _dtypes(node.outputs),
            "then_branch": self._function(
                then, [*then.inputs, *_stand_ins(otherwise.inputs), *weights], node.outputs
            ),
            "else_branch": self._function(
                otherwise, [*_stand_ins(then.inputs), *otherwise.inputs, *weights], node.outputs
            ),
            "output_shapes": _shapes(node.outputs),
        }

    def _while(self, node: Node) -> tuple[list[str], dict[str, Any]]:
        """TensorFlow's loops have no captures, so those become state that never changes."""
        (test, body), weights = node.regions, self._weights_in(node)
        state = [*body.state, *_stand_ins(test.captures(node.inputs)), *body.captured, *weights]
        unread = _stand_ins(body.captures(node.inputs))
        return list(map(self._held_as, [*node.inputs, *weights], state)), {
            "T": _dtypes(state),
            "cond": self._function(test.graph, [*test.graph.inputs, *unread, *weights], None),
            "body": self._function(body.graph, state, state),
            "output_shapes": _shapes(state),
        }

    def _function(
        self, graph: Graph, parameters: Sequence[Value], slots: Sequence[Value] | None
    ) -> Function:
        """`slots` have the types of the results, or are None for a loop's test.

        Any beyond the outputs of `graph` are parameters, and are passed on as they are.
        """
        inner = FunctionWriter(self, f"function_{len(self.library.function) + 1}")
        inner.signature.is_stateful = any(node.has_effect or node.is_random for node in graph.nodes)
        inner.tensors |= {value: inner.parameter(stored_as(value.type)) for value in parameters}
        inner.write(graph)
        if slots is None:
            results = [inner._truth(graph.outputs[0])]
        else:
            results = list(
                map(inner._held_as, [*graph.outputs, *slots[len(graph.outputs) :]], slots)
            )
        return inner.finish(results, _dtypes(slots or graph.outputs))


class FunctionWriter(Writer):
    """Adds a function to the library of `parent`."""

    def __init__(self, parent: Writer, name: str) -> None:
        self.function = parent.library.function.add(signature={"name": name})
        self.signature = self.function.signature
        super().__init__(self.function.node_def, parent.library, parent)

    def parameter(self, dtype: DType | str) -> str:
        name = self.names.claim(f"input_{len(self.signature.input_arg)}")
        self.signature.input_arg.add(name=name, type=encode_dtype(dtype))
        return name

    def must_run(self, name: str) -> None:
        self.signature.control_output.append(name)
        self.function.control_ret[name] = name

    def finish(self, results: Sequence[str], dtypes: Sequence[DType | str]) -> Function:
        after = [f"^{name}" for name in self.effects]
        for position, (tensor, dtype) in enumerate(zip(results, dtypes, strict=True)):
            name = self.names.claim(f"output_{position}")
            self.signature.output_arg.add(name=name, type=encode_dtype(dtype))
            self.function.ret[name] = self.add_inner("Identity", [tensor, *after], T=dtype)
        for name in self.effects:
            self.must_run(name)
        return Function(self.signature.name)


def _count(arg: Any, attrs: Mapping[str, Any]) -> int:
    """How many tensors an argument of an op's signature stands for."""
    return len(attrs[arg.type_list_attr]) if arg.type_list_attr else attrs.get(arg.number_attr, 1)


def _stand_ins(values: Sequence[Value]) -> list[Value]:
    """Parameters for the inputs that a function is given but does not read."""
    return [Value(value.type) for value in values]


def _dtypes(values: Sequence[Value]) -> list[Any]:
    return [stored_as(value.type) for value in values]


def _shapes(values: Sequence[Value]) -> list[Any]:
    return [value.shape if isinstance(value.type, TensorType) else () for value in values]


def _repeated_unit(array: Array) -> Array:
    """A part of a large `array` that broadcasts to all of it."""
    if array.size <= _FEW_ELEMENTS:
        return array
    # Bits are compared, so that -0 differs from 0 and NaN equals itself.
    is_viewable = array.dtype != STRING and array.itemsize <= 8
    for axis, stride in enumerate(array.strides):
        first = (*[slice(None)] * axis, slice(1))
        if stride == 0 or (is_viewable and _repeats(array.view(f"u{array.itemsize}"), first)):
            array = array[first]
    return array


def _repeats(bits: Array, first: tuple[slice, ...]) -> bool:
    """A corner is tried first, which settles it for trained weights without reading them."""
    return all((x == x[first]).all() for x in (bits[(slice(4),) * bits.ndim], bits))
