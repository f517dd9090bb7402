"""Writing older opsets. Rules spell each node as opset 18 does, and it is respelled here.

An operator, attribute or dtype that an opset lacks needs no entry if its op has a decomposition or
can be widened: the node then fails the check against the schema, and the rule is passed over.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.emulation import bit_by_bit, product_in_order, scatter_combined
from graphferry.exporter.onnx.loops import LOOP
from graphferry.exporter.onnx.target import DEFAULT_OPSET, OnnxTranslation, first_opset, node
from graphferry.exporter.targets import NATIVE, Inexpressible
from graphferry.graph import Graph, Node, Op, TensorType, Type, Value, inline, subgraph
from graphferry.graph.dtypes import BOOL, FLOAT32, INT64, is_float
from graphferry.graph.types import tensor_type

F = TypeVar("F", bound=Callable[..., Any])


class Form(NamedTuple):
    """The operator and result types of the node that is being respelled."""

    op_type: str
    types: tuple[Type, ...]

    @property
    def result(self) -> TensorType:
        return tensor_type(self.types[0])

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        """The same operator with the same results, on other inputs and attributes."""
        return node(self.op_type, *inputs, result=list(self.types), **attrs)


_RESPELLINGS: dict[str, tuple[int, Callable[..., Any]]] = {}


def before(opset: int, *op_types: str) -> Callable[[F], F]:
    """Register how to write `op_types` in opsets before `opset`.

    The function takes a `Form` and the node's inputs and attributes. It returns `None` for a node
    that is right as it is, which includes those that it makes itself.
    """

    def register(respell: F) -> F:
        _RESPELLINGS.update(dict.fromkeys(op_types, (opset, respell)))
        return respell

    return register


class OlderTranslation(OnnxTranslation):
    """An attempt at any opset, which respells the nodes that have changed since."""

    def adapted(self, graph: Graph, captures: list[Value]) -> tuple[Graph, list[Value]]:
        if not any(map(self._has_changed, graph.walk())):
            return graph, captures
        return subgraph(lambda: inline(graph, captures, self._respelled))

    def _has_changed(self, old: Node) -> bool:
        op_type = old.attrs["spec"].op_type if old.op is NATIVE else ""
        return op_type in _RESPELLINGS and self.opset < _RESPELLINGS[op_type][0]

    def _respelled(self, old: Node, inputs: list[Value]) -> Value | Sequence[Value] | None:
        if not self._has_changed(old):
            return None
        spec, given = old.attrs["spec"], iter(inputs)
        since, respell = _RESPELLINGS[spec.op_type]
        form = Form(spec.op_type, spec.types)
        args = [next(given) if is_given else None for is_given in spec.layout]
        try:
            new = respell(form, *args, **spec.attrs)
        except Inexpressible as error:
            self.wanted_opsets.add(since)
            raise Inexpressible(f"{spec.op_type} {error} takes opset {since} or later") from None
        return ops.ensure_shape(new, form.result.shape) if isinstance(new, Value) else new

    def apply(self, graph: Graph, only: Collection[Op] | None = None) -> Graph:
        """Also note each If and Loop that gives a sequence or an optional too early."""
        graph = super().apply(graph, only)
        for each in graph.walk() if only is None and self.opset < DEFAULT_OPSET else ():
            if each.op in (ops.if_op, LOOP):
                op_type = "Loop" if each.op is LOOP else "If"
                for y in (y for y in each.outputs if not isinstance(y.type, TensorType)):
                    first = first_opset(op_type, [], [y], self.opset)
                    if first not in (None, self.opset):
                        self.wanted_opsets.add(first)
                        reason = f"{op_type}: a result of {y.type} takes opset {first} or later"
                        self.blocked.setdefault(each.source, reason)
        return graph


def _is_among(axes: Value, rank: Value) -> Value:
    """For each of `rank` axes, whether `axes` has it."""
    return ops.reduce_any(
        ops.equal(ops.arange(0, rank, 1)[:, None], axes % ops.maximum(rank, 1)), 1
    )


def _without_axes(x: Value, axes: Value) -> Value:
    kept = ops.nonzero(~_is_among(axes, ops.rank_of(x)))[:, 0]
    return ops.reshape(x, ops.gather(ops.shape_of(x), kept))


@before(13, "ReduceSum")
@before(18, "ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd", "ReduceLogSumExp")
@before(18, "ReduceL1", "ReduceL2", "ReduceSumSquare")
def _reduction(form: Form, x: Value, listed: Value | None = None, /, **attrs: Any) -> Any:
    """The axes are an attribute. Those that are computed take a conditional for each axis."""
    attrs.pop("noop_with_empty_axes", None)
    if listed is None:
        return None
    if listed.known is not None:
        return form(x, axes=listed.known.tolist(), **attrs) if listed.known.size else x
    if x.rank is None:
        raise Inexpressible("over computed axes of a tensor of open rank")
    is_reduced = _is_among(listed, ops.constant(x.rank))

    def along(axis: int, y: Value) -> Value:
        result = ops.reduced_type(y, axis, True, y.dtype)
        reduced = partial(node, form.op_type, y, axes=[axis], keepdims=1, result=[result])
        return ops.cond(is_reduced[axis], reduced, lambda: [y])[0]

    for axis in range(x.rank):
        x = along(axis, x)
    return x if attrs["keepdims"] else _without_axes(x, listed)


@before(13, "Squeeze")
def _squeeze(form: Form, x: Value, listed: Value | None = None, /, **attrs: Any) -> Any:
    if listed is None:
        return None
    return _without_axes(x, listed) if listed.known is None else form(x, axes=listed.known.tolist())


@before(13, "Unsqueeze")
def _unsqueeze(form: Form, x: Value, listed: Value | None = None, /, **attrs: Any) -> Any:
    if listed is None:
        return None
    if listed.known is not None:
        return form(x, axes=listed.known.tolist())
    is_old = ops.cast(~_is_among(listed, ops.rank_of(x) + ops.size_of(listed)), INT64)
    sizes = ops.concat(ops.integers([1]), ops.shape_of(x))
    return ops.reshape(x, ops.gather(sizes, ops.cumsum(is_old, 0) * is_old))


@before(13, "Split")
def _split(form: Form, x: Value, lengths: Value | None = None, /, **attrs: Any) -> Any:
    if lengths is not None and lengths.known is None:
        raise Inexpressible("into computed lengths")
    return None if lengths is None else form(x, split=lengths.known.tolist(), **attrs)


@before(13, "Softmax", "LogSoftmax")
def _softmax(form: Form, x: Value, /, axis: int = -1) -> Any:
    """It works on all the axes from `axis` on, flattened, so only the last one means the same."""
    if axis == -1 or axis + 1 == x.rank:
        return form(x, axis=-1)
    if x.rank is None:
        raise Inexpressible("along an inner axis of a tensor of open rank")
    last = ops.move_axis(x, axis, -1)
    return ops.move_axis(node(form.op_type, last, axis=-1, result=last), -1, axis)


@before(14, "Resize")
def _resize(form: Form, x: Value, roi: Any, scales: Any, sizes: Any = None, /, **attrs: Any) -> Any:
    """An input that is left out has to be an empty tensor, before opset 13."""
    if roi is not None:
        return None
    if sizes is not None and not sizes.is_constant:
        # ONNX's inference must know their number, and in a subgraph it reads no outer constant.
        count = node("Constant", value=np.array([x.ndim], INT64), result=TensorType(INT64, (1,)))
        sizes = node("Reshape", sizes, count, result=sizes)
    nothing = np.zeros(0, FLOAT32)
    return form(x, nothing, nothing if scales is None else scales, sizes, **attrs)


@before(14, "Reshape")
def _reshape(form: Form, x: Value, shape: Value, /, allowzero: int = 0) -> Any:
    """A size of 0 always stands for the input's size on that axis."""
    if not allowzero:
        return None
    sizes, labels = form.result.shape, form.result.labelled_shape or ()
    if sizes is not None and 0 not in sizes:
        if sizes.count(None) == 1:
            return form(x, ops.constant([size or -1 for size in sizes], INT64))
        own, entries = x.tensor.labelled_shape or (), shape.entries() or [None] * len(sizes)
        computed = [axis for axis, size in enumerate(sizes) if size is entries[axis] is None]
        if all(labels[axis] and own[axis : axis + 1] == (labels[axis],) for axis in computed):
            return form(x, shape)
    # The input is first given a size of 0 on each axis where the result has one.
    flat = node("Reshape", x, ops.constant([-1], INT64), result=TensorType(x.dtype, (None,)))
    return form(node("Expand", flat, ops.cast(ops.cast(shape, BOOL), INT64)), shape)


@before(14, "HardSwish")
def _hard_swish(form: Form, x: Value, /) -> Any:
    return x * node("HardSigmoid", x, alpha=1 / 6, beta=0.5, result=x)


@before(12, "GreaterOrEqual", "LessOrEqual")
def _comparison(form: Form, a: Value, b: Value, /) -> Any:
    a, b = (a, b) if form.op_type == "GreaterOrEqual" else (b, a)
    return (a > b) | ops.equal(a, b) if is_float(a.dtype) else ~(a < b)


@before(12, "Max", "Min")
def _extreme(form: Form, a: Value, b: Value | None = None, /) -> Any:
    """They take only floats. With one input, the node is a barrier and has to stay a node."""
    if is_float(a.dtype):
        return None
    if b is None:
        return node("Where", a > a, a, a, result=a)
    return ops.select(a > b if form.op_type == "Max" else a < b, a, b)


@before(18, "BitwiseNot")
def _bitwise_not(form: Form, x: Value, /) -> Any:
    return ~np.zeros((), x.dtype) - x


@before(18, "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _bitwise(form: Form, a: Value, b: Value, /) -> Any:
    return bit_by_bit(form.op_type.removeprefix("Bitwise").lower(), a, b)


@before(18, "ScatterElements")
def _scatter(form: Form, *inputs: Value, axis: int = 0, reduction: str = "none") -> Any:
    return None if reduction == "none" else scatter_combined(*inputs, axis=axis, how=reduction)


@before(26, "CumProd")
def _cumprod(form: Form, x: Value, axis: Value, /, exclusive: int, reverse: int) -> Any:
    if axis.known is None or x.rank is None:
        raise Inexpressible("along a computed axis, or of a tensor of open rank,")
    return product_in_order(x, int(axis.known), bool(exclusive), bool(reverse))
