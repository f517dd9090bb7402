"""Finding the layer normalisations that Keras 2 runs as a batch normalisation in training mode.

It reshapes its input to `[1, rows, features, 1]`, channels first, so that each row is a channel.
"""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.passes.patterns import Call, Match, Named, Pattern, Rewriter, Rules

RULES = Rules()


def _filled(number: int) -> Pattern:
    same = Named(f"all {number}").where(lambda x: x.known is not None and (x.known == number).all())
    return same | Call(ops.broadcast_to, number, f"shape of {number}")


def _moment(position: int) -> Pattern:
    moments = Call(ops.moments, "rows", axes=(0, 1, 2), keepdims=False)
    return moments.where(lambda y: y.node and y.node.outputs[position] is y)


_SINGLE = Named("x").where(lambda x: x.rank == 4 and x.dims[0] == 1)
_ROWS = Named("rows", Call(ops.transpose, _SINGLE, perm=(0, 2, 3, 1)))
_NORM = Named("norm", Call(ops.batch_norm, _ROWS, _moment(0), _moment(1), _filled(1), _filled(0)))


@RULES.on(Call(ops.transpose, _NORM, perm=(0, 3, 1, 2)))
def _layer_norm(found: Match, rewriter: Rewriter) -> Value:
    x = rewriter.new(found["x"])
    one, zero = (ops.constant(number, x.dtype) for number in (1, 0))
    return ops.layer_norm(x, one, zero, (2, 3), found["norm"].node.attrs["epsilon"])
