"""Dropping arithmetic that gives back its operand, as the `x * 1` in Keras's SiLU does."""

from __future__ import annotations

from graphferry.graph import Graph, Value
from graphferry.graph.dtypes import is_float, is_integer
from graphferry.graph.text import logged
from graphferry.passes.patterns import Match, Named, Pattern, Rewriter, Rules, constant

_RULES = Rules()


@logged
def drop_identities(graph: Graph) -> Graph:
    return _RULES.apply(graph, folds_weights=True)


def _neutral(number: int) -> Pattern:
    """A constant of one element, which adds no axis to "x"."""

    def fits(found: Match) -> bool:
        array = found["neutral"].known
        is_single = array.size == 1 and array.ndim <= (found["x"].rank or 0)
        # The sign of a zero counts, since `-0.0 - -0.0` is `0.0`.
        return is_single and array.tobytes() == array.dtype.type(number).tobytes()

    return constant("neutral").given(fits)


_WHOLE = Named("x").where(lambda x: is_integer(x.dtype))
_REAL = _WHOLE | Named("x").where(lambda x: is_float(x.dtype) and x.dtype.itemsize > 1)


# A float plus zero stays, since that turns -0.0 into 0.0.
@_RULES.on(_REAL * _neutral(1) | _REAL / _neutral(1) | _REAL - _neutral(0) | _WHOLE + _neutral(0))
def _operand(found: Match, rewriter: Rewriter) -> Value:
    return rewriter.new(found["x"])
