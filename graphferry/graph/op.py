"""Ops: how one is declared, and what calling one does."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from graphferry.errors import GraphFerryError, as_extension, at_node, is_builtin
from graphferry.graph import folding
from graphferry.graph.builder import ACTIVE, Builder, current_builder
from graphferry.graph.calls import Declaration, P, R, Signature
from graphferry.graph.core import OPS, SYNTAX, Node, Value, constant
from graphferry.graph.dtypes import (
    BOOL,
    FLOAT32,
    Array,
    as_array,
    as_dtype,
    dtype_name,
    is_integer,
    is_narrow_float,
)
from graphferry.graph.labels import with_labels
from graphferry.graph.regions import Region
from graphferry.graph.signatures import check_operands, checked_attributes
from graphferry.graph.traits import Traits
from graphferry.graph.types import TensorType, format_shape, type_of

Attrs = Mapping[str, Any]
F = TypeVar("F", bound=Callable[..., Any])


class Kind(enum.Enum):
    """ND4J's op types. An op's number is unique only within its kind."""

    CUSTOM = enum.auto()
    TRANSFORM_BOOL = enum.auto()
    PAIRWISE_BOOL = enum.auto()
    REDUCE_SAME = enum.auto()
    REDUCE_FLOAT = enum.auto()
    REDUCE_LONG = enum.auto()
    REDUCE_BOOL = enum.auto()
    REDUCE3 = enum.auto()
    INDEXREDUCE = enum.auto()


@dataclass(frozen=True)
class NoGradient:
    """Stands for a gradient rule, or for one input's gradient, and says why there is none."""

    reason: str


@dataclass(eq=False, repr=False, kw_only=True)
class Op(Traits, Signature[P, R]):
    """An operation. Call it on arrays to compute, or on values to add a node.

    It has a kernel, a decomposition or both. A back end that lacks the op gets the decomposition.

    In the signature of either, the inputs are those before `/`, or `*args`; the rest are
    attributes. An attribute may be given as a value: if that is not constant, it is read at run time.
    """

    name: str
    kernel: Any = None
    """Computes it on NumPy arrays: a pure function, exact about the dtype that it returns."""
    decomposition: Callable[..., Any] | None = None
    """Computes it with other ops, which supply any type rule, gradient or export that it lacks."""
    function: Any = None
    """The one of those two that it was declared by, which gives its signature and its docstring."""
    types: Any = None
    """`types(*inputs, **attrs)` gives the output's type, or a tuple of types."""
    same: Sequence[int] | Literal["all"] = ()
    """Inputs that must share a dtype. Python numbers among them take that dtype."""
    grad: Callable[..., Any] | NoGradient | None = None
    """`grad(g, y, *inputs, **attrs)` gives a gradient for each input, or `None` for zero.

    Where it touches only a part of an input, it may give a function that adds to the total so far.
    """
    samples: Callable[[], Sequence[Any]] | None = None
    """Calls to check types and gradients on."""
    simplify: Callable[..., Any] | None = None
    """`simplify(*inputs, **attrs)` may give the result without a node, such as for a no-op."""
    kind: Kind = Kind.CUSTOM
    number: int | None = None
    converts_out: bool = False
    """Whether `out=` may have another dtype than the result."""
    allocates: bool = False
    """Whether its results never share memory with anything, so that a caller needs no copy."""
    is_registered: bool = True
    """False for an op that exists only inside a pass or an exporter, and is never saved."""
    partial: Callable[..., Any] | None = None
    """`partial(*inputs)` gives the entries of the output, with `None` for each unknown one."""
    ufunc: np.ufunc | None = None
    """The NumPy function that the kernel amounts to, if any. A plan calls it with `out`."""
    widens: bool = False
    """Floats narrower than float32 are computed in float32, and rounded once."""
    has_effect: bool = False
    is_random: bool = False
    rebuild: Callable[..., Any] | None = None
    """`rebuild(inline, *inputs, **attrs)` makes the node again, if a plain call would not do."""
    regions: Callable[..., Sequence[Region]] | None = None
    """`regions(**attrs)` describes the subgraphs among the attributes."""

    def __post_init__(self) -> None:
        self.function = self.function or self.kernel or self.decomposition
        if self.types is None and self.decomposition is None:
            raise GraphFerryError(f"{self.name} needs `types`, since it has no decomposition")
        self.types = self.types or self._decomposed_types
        if self.kernel and self.widens:
            self.kernel = _widened(self.kernel, lambda x, dtype: x.astype(dtype))
        if self.is_registered and OPS.setdefault(self.name, self) is not self:
            raise GraphFerryError(f"an op named {self.name!r} already exists")
        # So that `help` and editors show the op as it was declared.
        self.__doc__, self.__wrapped__ = self.function.__doc__, self.function
        if not self.is_builtin:
            for field in fields(self):
                if callable(code := getattr(self, field.name)) and field.name != "ufunc":
                    setattr(self, field.name, as_extension(code, f"your op {self.name!r}"))

    @cached_property
    def is_builtin(self) -> bool:
        return is_builtin(self.__wrapped__)

    @property
    def is_judged_by_parts(self) -> bool:
        """Whether to learn what it does from its decomposition, since its traits may not say.

        Only the ops that we declare by their kernels have traits that tests hold to be complete.
        """
        is_described = self.is_builtin and self.function is not self.decomposition
        return self.decomposition is not None and not is_described

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def _parameters(self) -> tuple[int | None, dict[str, Any]]:
        """The number of inputs (`None` if it varies) and the attributes' defaults."""
        every = self.signature.parameters.values()
        kinds = [p.kind for p in every]
        variadic = inspect.Parameter.VAR_POSITIONAL in kinds
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        attributes = named[1:] if variadic else named
        return (
            None if variadic else kinds.count(inspect.Parameter.POSITIONAL_ONLY),
            {p.name: p.default for p in every if p.kind in attributes},
        )

    @cached_property
    def _fewest_inputs(self) -> int:
        return sum(p.kind is p.POSITIONAL_ONLY for p in self.signature.parameters.values())

    def _call(self, *args: Any, out: Array | None = None, **attrs: Any) -> Any:
        if ACTIVE.get() is None:
            return self._compute(args, attrs, out)
        if out is not None:
            raise GraphFerryError(f"{self.name}: out= takes an array, and cannot be traced")
        count, defaults = self._parameters
        if count is not None and len(args) != count:
            if not count < len(args) <= count + len(defaults):
                raise GraphFerryError(f"{self.name} takes {count} inputs, got {len(args)}")
            args, attrs = args[:count], dict(zip(defaults, args[count:], strict=False), **attrs)
        if count is None and len(args) < self._fewest_inputs:
            raise GraphFerryError(f"{self.name} takes {self._fewest_inputs} or more inputs")
        inputs = self._values(args)
        if self.is_builtin:
            check_operands(self.name, self.function, inputs)
        if defaults or attrs:
            attrs = self._attributes(defaults, attrs)
            if any(isinstance(attr, Value) for attr in attrs.values()):
                return self._bind_late(inputs, attrs)
        if self.simplify and (simpler := self.simplify(*inputs, **attrs)) is not None:
            return simpler
        return self.apply(current_builder(), inputs, attrs)

    if not TYPE_CHECKING:
        __call__ = _call

    def apply(self, builder: Builder, inputs: Sequence[Value], attrs: Attrs) -> Any:
        """Add a node, or what replaces it, for inputs and attributes that have been checked."""
        if self.kernel is None:
            if builder.replaces(self):
                return self.expand(inputs, attrs)
            return self._apply_decomposition(builder, inputs, attrs)
        inferred = self.types(*inputs, **attrs)
        returns_tuple = isinstance(inferred, tuple)
        types = inferred if returns_tuple else (inferred,)
        if builder.replaces(self):
            result = self.expand(inputs, attrs)
            # The type rule may know sizes that inference through the decomposition loses.
            pairs = zip(result if returns_tuple else [result], types, strict=True)
            ys = [
                OPS["ensure_shape"](y, t.shape) if isinstance(t, TensorType) else y
                for y, t in pairs
            ]
            return tuple(ys) if returns_tuple else ys[0]
        folded = folding.fold_constants(builder, self, inputs, attrs, types, returns_tuple)
        outputs = folded.constants
        if outputs is None:
            node = builder.add(self, inputs, attrs, with_labels(self, inputs, attrs, types))
            _describe(node, returns_tuple, [n for graph in node.subgraphs for n in graph.nodes])
            node.has_effect |= self.has_effect
            node.is_random |= self.is_random
            folded.annotate(outputs := node.outputs)
        return outputs if returns_tuple else outputs[0]

    def define_decomposition(self, function: F) -> F:
        """A decorator that gives a declared op its decomposition."""
        if self.decomposition is not None:
            raise GraphFerryError(f"{self.name} already has a decomposition")
        owner = f"your decomposition of {self.name!r}"
        self.decomposition = function if is_builtin(function) else as_extension(function, owner)
        return function

    def expand(self, inputs: Sequence[Value], attrs: Attrs) -> Any:
        """The result of its decomposition, in the graph being built."""
        assert self.decomposition is not None
        function = _widened(self.decomposition, OPS["cast"]) if self.widens else self.decomposition
        return function(*inputs, **attrs)

    def _apply_decomposition(self, builder: Builder, inputs: Sequence[Value], attrs: Attrs) -> Any:
        """Add one node, whose types and known contents come from tracing the decomposition."""
        with builder.child() as scratch:
            scratch.expands = lambda op: True
            result = self.expand(inputs, attrs)
        returns_tuple = isinstance(result, tuple)
        traced = result if returns_tuple else (result,)
        effects = any(node.has_effect for node in scratch.nodes)
        types = [value.type for value in traced]
        folds = not effects and all(value.is_constant or value in inputs for value in traced)
        if folds and not folding.stays_compressed(builder, self, inputs, types):
            return result
        node = builder.add(self, inputs, attrs, types)
        _describe(node, returns_tuple, scratch.nodes)
        for output, value in zip(node.outputs, traced, strict=True):
            output.known, output.partial = value.known, value.partial
        return node.outputs if returns_tuple else node.outputs[0]

    def _decomposed_types(self, *inputs: Value, **attrs: Any) -> Any:
        with Builder(expands=lambda op: True) as scratch:
            args = [x if x.is_constant else scratch.input(x.type) for x in inputs]
            result = self.expand(args, attrs)
        return tuple(y.type for y in result) if isinstance(result, tuple) else result.type

    def _bind_late(self, inputs: Sequence[Value], attrs: Attrs) -> Any:
        """Add a node that reads at run time the attributes that are values."""
        late = {name: attr for name, attr in attrs.items() if isinstance(attr, Value)}
        fixed = [(name, attr) for name, attr in attrs.items() if name not in late]
        args = (*inputs, *late.values())
        results = OPS["late_bound"](*args, op=self.name, late=tuple(late), fixed=fixed)
        return results if len(results) > 1 else results[0]

    def _values(self, args: Sequence[Any]) -> list[Value]:
        shared = range(len(args)) if self.same == "all" else self.same
        typed = [args[i] for i in shared if isinstance(args[i], Value | np.ndarray | np.generic)]
        dtype = as_dtype(typed[0].dtype) if typed else None
        if shared and dtype is None:
            dtype = np.result_type(*(as_array(args[i]).dtype for i in shared))
        values = [as_value(arg, dtype if i in shared else None) for i, arg in enumerate(args)]
        if any(values[i].dtype != dtype for i in shared):
            found = " and ".join(dict.fromkeys(dtype_name(values[i].dtype) for i in shared))
            raise GraphFerryError(f"{self.name} needs inputs of one dtype, got {found}")
        return values

    def _attributes(self, defaults: Attrs, given: Attrs) -> dict[str, Any]:
        attrs = {name: _plain(attr) for name, attr in {**defaults, **given}.items()}
        for name, attr in attrs.items():
            if name not in defaults or attr is inspect.Parameter.empty:
                problem = "needs the" if name in defaults else "has no"
                raise GraphFerryError(f"{self.name} {problem} attribute {name!r}")
        if attrs.get("dtype") is not None:
            attrs["dtype"] = as_dtype(attrs["dtype"])
        return checked_attributes(self.name, self.function, attrs) if self.is_builtin else attrs

    def _compute(self, args: Sequence[Any], attrs: Attrs, out: Array | None) -> Any:
        if any(isinstance(arg, Value) and not arg.is_constant for arg in args):
            current_builder()
        try:
            with Builder(eager=True):
                result = self(*args, **attrs)
        except (ValueError, IndexError, ArithmeticError) as error:
            raise at_node("", self.name, error) from error
        values = result if isinstance(result, tuple) else (result,)
        arrays = [_owned(value.known, self.allocates) for value in values]
        if out is not None:
            self._check_out(out, arrays[0])
            out[...] = arrays[0]
            arrays[0] = out
        return tuple(arrays) if isinstance(result, tuple) else arrays[0]

    def _check_out(self, out: Array, result: Array) -> None:
        if not isinstance(out, np.ndarray) or not out.flags.writeable:
            raise GraphFerryError(f"{self.name}: out must be a writeable array")
        converts = self.converts_out and out.dtype.kind not in "OSUT"
        if out.shape != result.shape or not (converts or out.dtype == result.dtype):
            raise GraphFerryError(
                f"{self.name}: out must be {type_of(result)}, "
                f"got {out.dtype}{format_shape(out.shape)}"
            )


def primitive(name: str, **declaration: Any) -> Declaration:
    """Declare an op by its NumPy kernel. The keywords are the fields of `Op`."""
    return lambda kernel: Op(name=name, kernel=kernel, **declaration)


def composite(name: str, **declaration: Any) -> Declaration:
    """Declare an op by its decomposition into other ops. The keywords are the fields of `Op`."""
    return lambda function: Op(name=name, function=function, decomposition=function, **declaration)


def as_value(data: Any, dtype: Any = None) -> Value:
    """`data` as a value. Python numbers take `dtype`; a list may mix integers and values."""
    if isinstance(data, Value):
        return data
    if isinstance(data, np.ndarray | np.generic):
        return constant(data)
    if isinstance(data, list | tuple):
        if any(isinstance(item, Value | list | tuple) and _has_value(item) for item in data):
            return SYNTAX["list"](data)
        if not data and dtype is None:
            dtype = np.int64
    try:
        value = constant(data, dtype)
        is_discrete = value.dtype == BOOL or is_integer(value.dtype)
        if not is_discrete or np.array_equal(value.known, data):
            return value
    except (OverflowError, ValueError, TypeError):
        if dtype is None:
            raise
    raise GraphFerryError(f"{data!r:.60} is not a value of {dtype_name(as_dtype(dtype))}")


def _has_value(data: Any) -> bool:
    return any(map(_has_value, data)) if isinstance(data, list | tuple) else isinstance(data, Value)


def _describe(node: Node, returns_tuple: bool, inner: Sequence[Node]) -> None:
    node.returns_tuple = returns_tuple
    if inner:
        node.has_effect = any(other.has_effect for other in inner)
        node.is_random = any(other.is_random for other in inner)


def _plain(attr: Any) -> Any:
    """An attribute in the one form that nodes hold: Python scalars and tuples."""
    if isinstance(attr, Value) and attr.known is not None:
        attr = attr.setting()
    if isinstance(attr, np.ndarray | np.generic):
        attr = attr.tolist()
    if isinstance(attr, list | tuple | range):
        items = tuple(map(_plain, attr))
        return as_value(items) if _has_value(items) else items
    return attr


def _owned(result: Any, is_new: bool) -> Any:
    if is_new:
        result.flags.writeable = True
        return result
    return result.copy() if isinstance(result, np.ndarray) else result


def _widened(function: Callable[..., Any], cast: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, of arrays or of values, with narrow floats computed in float32."""

    def run(*inputs: Any, **attrs: Any) -> Any:
        dtype = inputs[0].dtype
        if not is_narrow_float(dtype):
            return function(*inputs, **attrs)

        def narrow(y: Any) -> Any:
            return cast(y, dtype) if y.dtype == FLOAT32 else y

        result = function(*(cast(x, FLOAT32) if x.dtype == dtype else x for x in inputs), **attrs)
        return tuple(map(narrow, result)) if isinstance(result, tuple) else narrow(result)

    return run
