"""ONNX's constants, conditionals and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Type, Value, constant, subgraph
from graphferry.graph.dtypes import BOOL, INT64
from graphferry.graph.types import TensorType, tensor_type
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.site import Site, Subgraph

_CONSTANT_DTYPES = {"float": "float32", "int": "int64", "string": "string"}


@onnx_op("Constant")
def constant_node(*, site: Site, **attrs: Any) -> Value:
    if len(attrs) != 1:
        raise GraphFerryError("it must have exactly one attribute")
    ((name, value),) = attrs.items()
    dtype = _CONSTANT_DTYPES.get(name.removeprefix("value_").removesuffix("s"))
    return constant(value, dtype, name=site.outputs[0])


@onnx_op("Identity", op=ops.identity)
def identity(x: Value) -> Value:
    return x


@onnx_op("If", op=ops.if_op)
def if_else(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    return ops.cond(ops.scalar(condition), then_branch, else_branch)


def _shape_when_empty(declared: Type | None) -> list[int]:
    """The shape of one step's output if there was no step: onnxruntime puts 0 for an open size."""
    shape = tensor_type(declared).shape if declared else None
    return [size or 0 for size in shape or ()]


def _in_declared_rank(x: Value, declared: Type | None) -> Value:
    """A body may declare its step number and its condition as vectors of one element."""
    shape = declared.shape if isinstance(declared, TensorType) else None
    return ops.reshape(x, [1] * len(shape)) if shape else x


@onnx_op("Loop", op=ops.while_op)
def loop(
    most: Value | None = None, going: Value | None = None, *initial: Value, body: Subgraph
) -> list[Value]:
    split = len(initial)
    first = constant(True) if going is None else ops.scalar(going)
    bound = None if most is None else ops.scalar(most)

    def condition(i: Value, is_going: Value, *carried: Value) -> Value:
        return is_going if bound is None else is_going & (i < bound)

    def run_body(i: Value, is_going: Value, *state: Value) -> list[Value]:
        return body(*map(_in_declared_rank, (i, is_going), [*body.input_types, None, None]), *state)

    def step(i: Value, is_going: Value, *carried: Value) -> list[Value]:
        # Inside the body the condition is true, which lets a counted loop be seen as one.
        again, *results = run_body(i, constant(True), *carried[:split])
        rows = [
            ops.sequence_append(*pair)
            for pair in zip(carried[split:], results[split:], strict=True)
        ]
        again = ops.scalar(again)
        stays = again.is_constant and again.known.item()
        return [i + 1, is_going if stays else again, *results[:split], *rows]

    declared = list(body.output_types[1 + split :])
    if None in declared:
        trial, _ = subgraph(
            lambda i, going: run_body(i, going, *initial),
            [TensorType(t, ()) for t in (INT64, BOOL)],
        )
        dtypes = [y.dtype for y in trial.outputs[1 + split :]]
    else:
        dtypes = [tensor_type(type).dtype for type in declared if type]
    blanks = [ops.sequence_empty(dtype=dtype) for dtype in dtypes]
    _, _, *final = ops.while_loop(condition, step, [0, first, *initial, *blanks])
    pairs = zip(final[split:], declared, strict=True)
    return [
        *final[:split],
        *(ops.sequence_stack(rows, _shape_when_empty(type)) for rows, type in pairs),
    ]


@onnx_op("Scan", since=9, op=ops.scan_op)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    split = len(inputs) - num_scan_inputs

    def step(state: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(*state, *xs)
        return results[:split], results[split:]

    xs = []
    for position, x in enumerate(inputs[split:]):
        if scan_input_axes and scan_input_axes[position]:
            x = ops.move_axis(x, scan_input_axes[position], 0)
        xs.append(x[::-1] if scan_input_directions and scan_input_directions[position] else x)
    for x in xs[1:]:
        ops.check(ops.equal(ops.size_of(x, 0), ops.size_of(xs[0], 0)), message="lengths differ")
    final, ys = ops.scan(step, inputs[:split], xs)
    for position, y in enumerate(ys):
        y = y[::-1] if scan_output_directions and scan_output_directions[position] else y
        axis = scan_output_axes[position] if scan_output_axes else 0
        ys[position] = ops.move_axis(y, 0, axis) if axis else y
    return [*final, *ys]


@onnx_op("Scan", since=8)
def batched_scan(
    lengths: Value | None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """Every tensor has a batch axis first. Outputs are padded with zeros beyond each length."""
    split = len(inputs) - num_scan_inputs

    def one_item(_: list[Value], item: list[Value]) -> tuple[list[Value], list[Value]]:
        state, xs = item[:split], item[split : len(inputs)]
        spare = 0 if lengths is None else ops.size_of(xs[0], 0) - item[-1]
        xs = xs if lengths is None else [x[: item[-1]] for x in xs]
        results = scan(
            *state, *xs, body=body, num_scan_inputs=len(xs), scan_input_directions=directions
        )
        for position, y in enumerate(results[split:], split):
            results[position] = ops.pad(
                y, [[0, spare]] + [[0, 0]] * (y.ndim - 1), ops.zero(y.dtype)
            )
        return [], results

    return ops.scan(one_item, [], [*inputs, *([] if lengths is None else [lengths])])[1]
