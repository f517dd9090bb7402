"""The functions of scalars by which reductions combine, and sorts compare."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Op, TensorType, Value, current_builder, subgraph
from graphferry.graph.dtypes import DType
from graphferry.graph.rewrite import replay
from graphferry.mappings.stablehlo.site import Region
from graphferry.passes.patterns import Call

ELEMENTWISE_ONLY = "Its function may hold elementwise ops only."
_EXTREMES = {
    ops.maximum: Call(ops.select, Call(ops.less, "a", "b"), "b", "a"),
    ops.minimum: Call(ops.select, Call(ops.less, "b", "a"), "b", "a"),
}


class ScalarFunction:
    """A region, traced on scalars of `dtypes`, so that it can be recognised or applied to tensors."""

    def __init__(self, region: Region, dtypes: Sequence[DType]) -> None:
        def expanded(*args: Value) -> Sequence[Value]:
            current_builder().expands = lambda op: True
            return region(*args)

        types = [TensorType(dtype, ()) for dtype in dtypes]
        self.graph, self._captures = subgraph(expanded, types)
        self.arguments = self.graph.inputs[: len(dtypes)]

    @property
    def binary_op(self) -> Op | None:
        """The op that it applies to its first two arguments, if it does nothing else."""
        result, *others = self.graph.outputs
        if others or result.node is None:
            return None
        first, second = self.arguments[:2]
        for op, pattern in _EXTREMES.items():
            if (found := pattern.first(result)) and {found["a"], found["b"]} == {first, second}:
                return op
        is_symmetric = result.node.op.commutative or result.node.op in (
            ops.boolean_and,
            ops.boolean_or,
        )
        orders = [[first, second], *[[second, first]] * is_symmetric]
        return result.node.op if list(result.node.inputs) in orders else None

    def evaluate(self, wanted: Sequence[Value], args: Sequence[Value]) -> list[Value]:
        """The `wanted` values of its graph, for each element of `args`, which broadcast."""
        for node in self.graph.nodes:
            is_elementwise = node.op.elementwise or node.op is ops.bitcast
            if not is_elementwise or any(x.rank for x in (*node.inputs, *node.outputs)):
                raise GraphFerryError(
                    f"its function holds {node.op.name}, which is not elementwise"
                )
        values = replay(self.graph, [*args, *self._captures])
        return [values.get(value, value) for value in wanted]

    def __call__(self, *args: Value) -> list[Value]:
        if (op := self.binary_op) in _EXTREMES:
            # Unlike the choice that spells them, these are associative even with NaN.
            return [op(*args)]
        return self.evaluate(self.graph.outputs, args)


def shaped_like(y: Value, x: Value) -> Value:
    """A function's result, which is a scalar if it does not depend on a tensor, as large as `x`."""
    return y if y.rank == x.rank else ops.broadcast_to(y, ops.shape_of(x))
