"""The shapes of a node's results, and the contents of shape tensors, in terms of open sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import BAD_DATA, GraphFerryError
from graphferry.graph import Builder, Node, Op, TensorType, Value, constant
from graphferry.graph.dtypes import BOOL, INT32, INT64, Array, DType
from graphferry.graph.interpreter import call_kernel
from graphferry.ops.rules import normalize_axes, normalize_axis
from graphferry.runtime.fused import ATTENTIONS
from graphferry.runtime.schedule.sizes import Size, SizeTable, is_symbolic
from graphferry.runtime.schedule.steps import (
    Extents,
    View,
    broadcast_shape,
    fits_buffer,
    may_fit_buffer,
    product,
)

_MOST_ENTRIES = 64
ROW_OPS = (ops.softmax, ops.layer_norm, ops.rms_norm)
"""Each result has the shape of the first input, whose rows are read before they are written."""


def is_elementwise(op: Op) -> bool:
    return op.elementwise or op is ops.gelu


def result_shapes(node: Node, operands: Sequence[View], table: SizeTable) -> list[Extents] | None:
    """None if a result is empty or depends on the data, or if the operands do not fit."""
    is_fixed = not any(is_symbolic(x.shape) or x.has_symbolic_contents for x in operands)
    if is_fixed and all(fits_buffer(x.type) for x in (*node.inputs, *node.outputs)):
        return [y.dims for y in node.outputs]  # type: ignore[misc]
    if not all(may_fit_buffer(y.type) for y in node.outputs):
        return None
    try:
        if is_elementwise(node.op) and len(node.outputs) == 1:
            return (
                None
                if (shape := broadcast_shape(*(x.shape for x in operands))) is None
                else [shape]
            )
        if (rule := _SHAPE_RULES.get(node.op)) and (shape := rule(*operands, **node.attrs)):
            return [shape]
        return None if node.op in _FIT_BY_RULE else _by_type_rule(node, operands, table)
    except (GraphFerryError, *BAD_DATA):
        return None  # The kernel reports it, if the node is ever run.


def _row_shape(*operands: View, **attrs: Any) -> Extents | None:
    shape = operands[0].shape
    return shape if broadcast_shape(*(x.shape for x in operands)) == shape else None


def _attention_shape(*operands: View, **attrs: Any) -> Extents | None:
    q, k, v, *mask = (x.shape for x in operands)
    batch = broadcast_shape(q[:-2], k[:-2])
    if batch is None or q[-1] != k[-1] or k[-2] != v[-2]:
        return None
    scores = (*batch, q[-2], k[-2])
    fits = broadcast_shape(batch, v[:-2]) == batch and broadcast_shape(scores, *mask) == scores
    return (*batch, q[-2], v[-1]) if fits else None


def _matmul_shape(a: View, b: View) -> Extents | None:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        return None
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    return None if batch is None else (*batch, a.shape[-2], b.shape[-1])


def _reduced_shape(x: View, axes: Any, keepdims: bool) -> Extents:
    axes = normalize_axes(axes, x.ndim)
    return tuple(1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes)


def _gather_shape(x: View, indices: View, axis: int, batch_dims: int, wrap: bool) -> Any:
    axis = normalize_axis(axis, x.ndim)
    return not batch_dims and (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _gather_nd_shape(x: View, indices: View, batch_dims: int, wrap: bool) -> Any:
    *picked, depth = indices.shape
    return not batch_dims and isinstance(depth, int) and (*picked, *x.shape[depth:])


def _range_shape(*bounds: View) -> Extents | None:
    if bounds[0].dtype.kind != "i" or any(x.known is None for x in bounds):
        return None
    start, stop, step = (x.known.item() for x in bounds)
    return (count,) if step and (count := -((start - stop) // step)) > 0 else None


_SHAPE_RULES: dict[Op, Callable[..., Extents | None]] = {
    **dict.fromkeys(ROW_OPS, _row_shape),
    **dict.fromkeys((ops.reduce_sum, ops.reduce_max, ops.reduce_min), _reduced_shape),
    **dict.fromkeys(ATTENTIONS, _attention_shape),
    ops.matmul: _matmul_shape,
    ops.gather: _gather_shape,
    ops.gather_nd: _gather_nd_shape,
    ops.arange: _range_shape,
}
"""For the usual forms of the usual ops, so that a new shape need not call their type rules."""
_FIT_BY_RULE = (*ROW_OPS, *ATTENTIONS)
"""Their steps take only the operands that their shape rule accepts."""


def _by_type_rule(node: Node, operands: Sequence[View], table: SizeTable) -> list[Extents] | None:
    """The op's own type rule is called again for each new shape, once for all nodes that are alike."""
    args = tuple(
        (x.shape, tuple(x.known.flat) if x.has_symbolic_contents and x.known is not None else None)
        for x in operands
    )
    known = [None if x.has_symbolic_contents else x.known for x in operands]
    infer = partial(_inferred, node.op, node.attrs, [x.dtype for x in operands], known)
    shapes = infer(*table.samples(args))
    if not is_symbolic(args):
        return shapes
    # No size depends on the contents of weights, so that the layers of a model share one call.
    settings = [
        x.tobytes() if x is not None and x.ndim < 3 and x.size <= 1024 else None for x in known
    ]
    key = node.op, repr(node.attrs), *settings, *(x.dtype for x in operands)
    ranks = [len(shape) for shape in shapes]
    sizes = iter(table.derive(partial(_flattened, infer, ranks), args, key))
    given = [
        x for shape, entries in args for x in (*shape, *(entries or ())) if isinstance(x, Size)
    ]

    def simplest(size: Size, declared: int | None) -> Any:
        """A size that it equals, so that later comparisons need no guards."""
        likely = [*given, 1] if declared is None else [declared]
        return next((x for x in likely if table.samples(x) == size.sample and x == size), size)

    return [
        tuple(
            simplest(next(sizes), y.dims[axis] if y.rank == rank else None) for axis in range(rank)
        )
        for y, rank in zip(node.outputs, ranks, strict=True)
    ]


def _inferred(op: Op, attrs: Any, dtypes: Sequence[DType], known: Sequence[Any], *args: Any) -> Any:
    with Builder() as builder:
        inputs = []
        for dtype, data, (shape, entries) in zip(dtypes, known, args, strict=True):
            data = data if entries is None else np.array(entries, dtype).reshape(shape)
            inputs.append(
                builder.input(TensorType(dtype, shape)) if data is None else constant(data)
            )
        types = op.types(*inputs, **attrs)
    types = types if isinstance(types, tuple) else (types,)
    if not all(map(fits_buffer, types)):
        raise GraphFerryError("a result is empty, or its size depends on the data")
    return [type.shape for type in types]


def _flattened(infer: Callable[..., Any], ranks: Sequence[int], *args: Any) -> list[int]:
    shapes = infer(*args)
    if list(map(len, shapes)) != ranks:
        raise GraphFerryError("a result has another rank")
    return [size for shape in shapes for size in shape]


_ARITHMETIC: dict[Op, Callable[..., Any]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.neg: operator.neg,
    ops.floor_div: operator.floordiv,
    ops.floor_mod: operator.mod,
    ops.divide: lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b),
    ops.abs: lambda a: -a if a < 0 else a,
    ops.maximum: max,
    ops.minimum: min,
    ops.equal: operator.eq,
    ops.not_equal: operator.ne,
    ops.less: operator.lt,
    ops.less_equal: operator.le,
    ops.greater: operator.gt,
    ops.greater_equal: operator.ge,
    ops.select: lambda condition, a, b: a if condition else b,
    ops.cast: lambda a: a,
}


def folded(node: Node, operands: Sequence[View]) -> View | None:
    """The result of shape arithmetic, which then needs no step."""
    op, ys = node.op, node.outputs
    if op is ops.shape_of:
        return _entries(_objects(operands[0].shape), INT64)
    is_known = all(x.known is not None and x.known.size <= _MOST_ENTRIES for x in operands)
    if not is_known or len(ys) != 1 or op.is_random or node.has_effect or not op.kernel:
        return None
    if not _is_small(ys[0]) or node.subgraphs:
        return None
    arrays, dtype = [x.known for x in operands], ys[0].dtype
    symbolic = {i for i, x in enumerate(operands) if x.has_symbolic_contents}
    is_whole = {dtype, *(x.dtype for x in operands)} <= {INT32, INT64, BOOL}
    try:
        if not symbolic:
            (result,) = call_kernel(op, arrays, node.attrs, [ys[0].type], node.returns_tuple)
            return View.of(result) if result.size else None
        if symbolic <= set(moved := op.moved(len(arrays))):
            arrays = [x.astype(object) if i in moved else x for i, x in enumerate(arrays)]
            return _entries(op.kernel(*arrays, **node.attrs), dtype)
        if is_whole and op in _ARITHMETIC:
            function = np.frompyfunc(_ARITHMETIC[op], len(arrays), 1)
            return _entries(function(*(x.astype(object) for x in arrays)), dtype)
        if op is ops.reduce_prod and arrays[0].ndim == 1 and ys[0].shape in ((), (1,)):
            result = _objects([product(list(arrays[0]))])
            return None if node.attrs["axes"] == () else _entries(result.reshape(ys[0].dims), dtype)
    except (GraphFerryError, *BAD_DATA):
        pass  # The kernel reports it, if the node is ever run.
    return None


def _is_small(y: Value) -> bool:
    return fits_buffer(y.type) and product(y.dims) <= _MOST_ENTRIES


def _objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _entries(result: Any, dtype: DType) -> View | None:
    array = result if isinstance(result, np.ndarray) else _objects([result]).reshape(())
    if not array.size:
        return None
    if dtype == BOOL or not is_symbolic(tuple(array.flat)):
        return View.of(array.astype(dtype, order="C"))
    # A sum that would wrap around is left to the kernel.
    bounds = np.iinfo(dtype)
    fits = all(bounds.min <= entry <= bounds.max for entry in array.flat)
    return View.of(array.copy(), dtype) if fits else None
