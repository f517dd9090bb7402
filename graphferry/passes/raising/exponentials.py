"""Finding softmax, log-softmax and the sigmoid, which JAX spells out with `exp`.

This comes before lowering, so that the attention and SiLU that hold them are found after it.
"""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.ops.rules import normalize_axes
from graphferry.passes.patterns import Call, Match, Named, Number, Rewriter, Rules

RULES = Rules()

_X = Named("x").where(lambda x: x.rank is not None and x.dtype in (FLOAT32, FLOAT64))
_SHIFTED = _X - Named("peak", Call(ops.reduce_max, "x", keepdims=True))
_TOTAL = Named("total", Call(ops.reduce_sum, Call(ops.exp, _SHIFTED), keepdims=True))


@RULES.on(Call(ops.exp, _SHIFTED) / _TOTAL)
@RULES.on(_SHIFTED - Call(ops.log, _TOTAL))
def _softmax(found: Match, rewriter: Rewriter) -> Value | None:
    x, op = found["x"], ops.softmax if found["root"].node.op is ops.divide else ops.log_softmax
    axes, summed = (normalize_axes(found[k].node.attrs["axes"], x.ndim) for k in ("peak", "total"))
    return op(rewriter.new(x), axes[0]) if axes == summed and len(axes) == 1 else None


@RULES.on(Number(1) / (Call(ops.exp, Call(ops.neg, _X)) + 1))
def _sigmoid(found: Match, rewriter: Rewriter) -> Value:
    return ops.sigmoid(rewriter.new(found["x"]))
