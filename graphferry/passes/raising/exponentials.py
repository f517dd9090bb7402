"""Finding softmax, log-softmax, the sigmoid and erfc, which JAX spells out with `exp`.

This comes before lowering, so that the attention, SiLU and GELU that hold them are found after it.
"""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT32, FLOAT64
from graphferry.ops.rules import normalize_axes
from graphferry.passes.patterns import Call, Match, Named, Number, Pattern, Rewriter, Rules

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


def _polynomial(x: Pattern, highest: float, *others: float) -> Pattern:
    total: Pattern = Number(highest)
    for coefficient in others:
        total = total * x + coefficient
    return total


def _erfc_pattern() -> Pattern:
    """The approximation for float32 that takes erfc's place when a StableHLO module is saved."""
    x = Named("x").where(lambda x: x.dtype == FLOAT32)
    size, square = Call(ops.abs, x), x * x
    exponent, inverse = Call(ops.neg, square), Number(1) / square
    near = (7.8538615e-05, -8.0101937e-04, 5.1883277e-03, -0.026853813, 0.112835854, -0.37612626)
    middle = (0.0232682, -0.13870394, 0.36874247, -0.5824733, 0.62100047, -0.49445152, 0.340488)
    far = (-10.477664, 12.9772, -7.4955187, 2.921019, -1.0152652, 0.42184633, -0.28207675)
    series = Call(
        ops.select,
        Call(ops.less, size, 2),
        _polynomial(inverse, *middle, -0.2741127, 0.56382596),
        _polynomial(inverse, *far, 0.5641895),
    )
    product = Call(ops.exp, exponent) * (Number(1) / size) * series
    tail = Named("tail", Call(ops.select, Call(ops.less, exponent, -88.72284), 0, product))
    return Call(
        ops.select,
        Call(ops.less, size, 1),
        Number(1) - x * _polynomial(square, *near, 1.1283791),
        Call(ops.select, Call(ops.less, x, 0), Number(2) - tail, "tail"),
    )


@RULES.on(_erfc_pattern())
def _erfc(found: Match, rewriter: Rewriter) -> Value:
    return ops.erfc(rewriter.new(found["x"]))
