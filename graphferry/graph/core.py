"""Values, nodes and graphs, in single-assignment form."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ReferenceType

from graphferry.errors import GraphFerryError
from graphferry.graph.dtypes import Array, DType, as_array, is_float, is_integer
from graphferry.graph.regions import Region
from graphferry.graph.text import format_graph
from graphferry.graph.types import Dim, Shape, TensorType, Type

if TYPE_CHECKING:
    from graphferry.graph.builder import Builder
    from graphferry.graph.op import Op

OPS: dict[str, Op] = {}
"""Every op, by name. This package finds here the few that Python's syntax stands for."""
SYNTAX: dict[str, Callable[..., Value]] = {}
"""The functions of several ops that it stands for: `subscript`, and `list` for `[n, 3]`."""
ACTIVE: ContextVar[Builder | None] = ContextVar("builder", default=None)


class Source(NamedTuple):
    """The node in the user's file that a node came from."""

    name: str = ""
    op_type: str = ""


class Partial(NamedTuple):
    """What is known of a small integer tensor, such as a shape. Each array has its shape."""

    numbers: Array
    mask: Array
    """Which of the numbers are known."""
    labels: Array
    """The label of each entry that is a labelled open size, and otherwise `None`."""


NEEDS_RANK = (
    "needs the rank of its input, which the model leaves open; "
    "give the model's input shapes with --shape NAME=1,224,224,3"
)


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Value]:
    if reflected:
        return lambda self, other: OPS[name](other, self)
    return lambda *operands: OPS[name](*operands)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A constant, an input of a graph, or an output of a node.

    Python's operators build nodes, except `==` and `!=`: values are compared by identity.
    """

    type: Type
    maker: ReferenceType[Node] | None = None
    """Weak, since a cycle with `Node.outputs` would keep the weights until a garbage collection."""
    scope: object | None = None
    """Marks the graph that holds the value. A constant has none, and can be used in any graph."""
    known: Any = None
    """The contents, where they can be told before running."""
    partial: Partial | None = None
    name: str | None = None
    """The source's name for a constant."""

    __array_ufunc__ = None  # makes `array + value` come here

    @property
    def node(self) -> Node | None:
        """The node that produces it, for as long as a graph or a builder holds that."""
        return None if self.maker is None else self.maker()

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise GraphFerryError(f"expected a tensor, got {self.type}")
        return self.type

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The shape, for code that cannot do without the rank."""
        if self.shape is None:
            raise GraphFerryError(NEEDS_RANK)
        return self.shape

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def is_constant(self) -> bool:
        return self.scope is None

    @property
    def is_weight(self) -> bool:
        """Whether it is a named constant of floats, or a quantised matrix or filter.

        Those stay in the graph, so that they can be replaced. Other integers are sizes and axes.
        """
        if self.name is None:
            return False
        is_quantized = is_integer(self.dtype) and self.dtype.itemsize <= 2 and self.ndim > 1
        return is_quantized or is_float(self.dtype)

    def static(self, what: str) -> Any:
        """The contents as Python numbers or lists, for code that cannot wait until run time."""
        if self.known is None:
            raise GraphFerryError(
                f"{what} must be constant, but is computed at run time; "
                "fix the inputs that it depends on with --set or --shape"
            )
        return self.setting().tolist()

    def setting(self) -> Any:
        """`known`, for code that builds the contents into the graph, as an attribute or a size.

        The weights that they come from can then no longer be replaced.
        """
        if self.known is not None and (builder := ACTIVE.get()) is not None:
            builder.fix_weights_of(self)
        return self.known

    def entries(self) -> tuple[Dim, ...] | None:
        """An integer vector's entries, with `None` for each unknown one, or if its length is."""
        if self.known is not None:
            return tuple(self.known.ravel().tolist())
        if self.partial is not None:
            numbers, mask = (array.ravel().tolist() for array in self.partial[:2])
            return tuple(n if known else None for n, known in zip(numbers, mask, strict=True))
        if self.shape == ():
            return (None,)
        if self.shape is None or self.shape[0] is None or self.shape[0] > _MOST_ENTRIES:
            return None
        return (None,) * self.shape[0]

    def made_by(self, op: Op) -> Node | None:
        """The node that produces this value, if it applies `op`."""
        node = self.node
        return node if node is not None and node.op is op else None

    def __repr__(self) -> str:
        origin = self.node.op.name if self.node else "constant" if self.is_constant else "input"
        return f"<{origin} {self.type}>"

    def __bool__(self) -> bool:
        raise GraphFerryError("a traced value has no truth value; use ops.select or ops.cond")

    def __iter__(self) -> Iterator[Value]:
        if not self.dims or self.dims[0] is None:
            raise GraphFerryError(f"cannot unpack {self.type}: its length is not known")
        return (self[position] for position in range(self.dims[0]))

    def __getitem__(self, key: Any) -> Value:
        return SYNTAX["subscript"](self, key)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("boolean_and"), _operator("boolean_and", reflected=True)
    __or__, __ror__ = _operator("boolean_or"), _operator("boolean_or", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("boolean_not")


_MOST_ENTRIES = 1024


def constant(data: Any, dtype: Any = None, *, name: str | None = None) -> Value:
    """A constant tensor. It shares memory with an array given as `data`."""
    array = as_array(data, dtype).view()
    array.flags.writeable = False
    return Value(TensorType(array.dtype, array.shape), known=array, name=name)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    source: Source
    outputs: tuple[Value, ...] = ()
    returns_tuple: bool = False
    has_effect: bool = False
    """Whether it can stop a run on purpose, and so stays even if nothing reads its outputs."""
    is_random: bool = False

    @property
    def subgraphs(self) -> list[Graph]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Graph)]

    @property
    def regions(self) -> Sequence[Region]:
        """Its subgraphs, each with its place among the node's inputs and outputs."""
        return self.op.regions(**self.attrs) if self.op.regions else ()

    @property
    def origin(self) -> Source:
        """What messages call it: its source or, if it was traced and has none, its op."""
        return Source(self.source.name, self.source.op_type or self.op.name)

    def __repr__(self) -> str:
        return f"<{self.op.name} from {self.source.name!r}>"


@dataclass(eq=False, repr=False, slots=True)
class Graph:
    """Nodes in an order in which they can run. It reads only its inputs and constants."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    names: Mapping[str, Value] = field(default_factory=dict)
    """Source names of the tensors that survive in it."""
    fixed_weights: frozenset[str] = frozenset()
    """Names of the weights whose contents were built into it, as attributes or sizes."""

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()

    def readers(self) -> defaultdict[Value, list[Node]]:
        """The nodes that read each value, in subgraphs too. One that reads it twice is there twice."""
        readers = defaultdict(list)
        for node in self.walk():
            for value in node.inputs:
                readers[value].append(node)
        return readers

    def reader_counts(self) -> Counter[Value]:
        """How often each value is read by a node or returned, in subgraphs too."""
        values = list(self.outputs)
        for node in self.walk():
            values += node.inputs
            values += (output for graph in node.subgraphs for output in graph.outputs)
        return Counter(values)

    def constants(self) -> list[Value]:
        """Every constant in use, each once."""
        return [value for value in self.reader_counts() if value.is_constant]

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        return format_graph(self)
