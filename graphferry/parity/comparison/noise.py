"""Measuring how far rounding alone moves a graph's results, by Monte Carlo arithmetic.

The graph is run again and again, with the operands and results of each inexact op perturbed by
about as much as another runtime's rounding could. One run is in a wider float instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Graph, Node, TensorType, Value, primitive, rewrite
from graphferry.graph.dtypes import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    finite_range,
    is_complex,
    is_integer,
    real_dtype,
)
from graphferry.graph.interpreter import Runner
from graphferry.graph.randomness import seeded
from graphferry.graph.rewrite import remake
from graphferry.graph.traits import ABSOLUTE, EXACT, ITERATIVE, SUMMED
from graphferry.passes.lowering import lower
from graphferry.passes.rounding import is_trained_layer

MOST_RUNS = 32
_WIDE_RUN = 2


class _Precision(NamedTuple):
    amplitude: float
    """The largest relative perturbation. Kernels in the narrow floats round only once."""
    fraction_bits: int


_PRECISIONS = {
    "float64": _Precision(2.0**-40, 52),
    "float32": _Precision(2.0**-19, 23),
    "float16": _Precision(2.0**-10, 10),
    "bfloat16": _Precision(2.0**-7, 7),
}
_MOST_AMPLITUDE = 2.0**-5

_ITERATIVE_GAIN = 8.0
_NARROW_SUM_GAIN = 2.0


class Sample(NamedTuple):
    """A result as it is, and as it came out with other rounding."""

    plain: Any
    perturbed: Any
    spares_exact: bool
    """Whether numbers such as 3 and 0.5 were left alone, so that a tie stayed a tie."""


Samples = Callable[[], Iterator[Sample]]
"""Each sample costs a run, so they are made only as they are asked for."""


class RoundingNoise:
    """What rounding does to the outputs of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = Graph(graph.inputs, graph.nodes, graph.outputs)
        self._perturber = _Perturber()

    def samples(self, args: Sequence[Any]) -> list[Samples]:
        """For each output, on `args`. The outputs share their runs."""

        @cache
        def plain() -> tuple[Sequence[Any] | None, int]:
            return self._run(lambda: self._runner, args, None, math.inf), self._perturber.calls

        @cache
        def run(number: int) -> Sequence[Any] | None:
            # A loop that runs until it converges may never do so when it is perturbed.
            budget = 4 * plain()[1] + 1000
            if number == _WIDE_RUN:
                return self._run(lambda: self._wide_runner, args, None, budget)
            return self._run(lambda: self._runner, args, number, budget)

        def of_output(position: int) -> Samples:
            def samples() -> Iterator[Sample]:
                if (results := plain()[0]) is None:
                    return
                for number in range(MOST_RUNS):
                    if (others := run(number)) is not None:
                        yield Sample(results[position], others[position], _spares_exact(number))

            return samples

        return [of_output(position) for position in range(len(self._graph.outputs))]

    def _run(
        self, runner: Callable[[], Runner], args: Sequence[Any], seed: int | None, budget: float
    ) -> Sequence[Any] | None:
        """The outputs, or `None` if other rounding makes the graph fail."""
        self._perturber.start(seed, budget)
        try:
            with seeded(0):
                return runner()(*args)
        except InternalError:
            raise
        except GraphFerryError:
            return None

    @cached_property
    def _lowered(self) -> Graph:
        return lower(self._graph)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(_perturbed(self._lowered, self._perturber))

    @cached_property
    def _wide_runner(self) -> Runner:
        return Runner(_perturbed(_widened(self._lowered), self._perturber))


def _spares_exact(run: int) -> bool:
    return run % 4 != 3


def _precision(x: Value) -> _Precision | None:
    return _PRECISIONS.get(real_dtype(x.dtype).name) if isinstance(x.type, TensorType) else None


class _Perturber:
    """The random state of one run."""

    def start(self, seed: int | None, budget: float) -> None:
        """Begin a run of at most `budget` perturbations. Without a `seed`, they change nothing."""
        self.random = None if seed is None else np.random.default_rng(seed)
        self.spares_exact = seed is None or _spares_exact(seed)
        self.calls, self._budget = 0, budget

    def count_call(self) -> None:
        self.calls += 1
        if self.calls > self._budget:
            raise GraphFerryError("the perturbed run does not end")

    def factors(self, x: Array) -> Array:
        """For each element, a number between 0.5 and 1 in magnitude.

        Real rounding treats equal numbers alike, so that their errors add up, but a vector loop
        and its remainder may not. Each call picks one of the two ways.
        """
        assert self.random is not None
        if self.random.integers(2) and not is_complex(x.dtype):
            return self.factors_by_value(_bits(x))
        table = _factor_table()
        start = self.random.integers(table.size)
        if start + x.size > table.size:
            table = np.tile(table, x.size // table.size + 2)
        return table[start : start + x.size].reshape(x.shape)

    def factors_by_value(self, bits: Array) -> Array:
        assert self.random is not None
        bits = bits.astype(np.uint64 if bits.itemsize == 8 else np.uint32, copy=False)
        width = 8 * bits.itemsize
        hashes: Array = bits * (self.random.integers(2**width, dtype=bits.dtype) | 1)
        return _factor_table().take((hashes >> (width - 15)).astype(np.intp))


@cache
def _factor_table() -> Array:
    random = np.random.default_rng(0)
    size = 65_521  # a prime, so that it never keeps step with a tensor's rows
    return (random.uniform(0.5, 1, size) * random.choice([-1, 1], size)).astype(np.float32)


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _internal(name: str) -> Callable[[Callable[..., Any]], Any]:
    return primitive(name, types=lambda x, *_, **__: x.type, is_random=True, is_registered=False)


@_internal("perturb")
def _perturb(
    x: Array,
    /,
    by: _Perturber,
    gain: float = 1.0,
    is_absolute: bool = False,
    spares_exact: bool = True,
) -> Array:
    """`x` with a random relative error, of `gain` times the amplitude of its dtype."""
    by.count_call()
    if by.random is None or not x.size:
        return x
    amplitude = min(gain * _PRECISIONS[real_dtype(x.dtype).name].amplitude, _MOST_AMPLITUDE)
    errors: Array = by.factors(x) * amplitude
    if is_complex(x.dtype):
        errors = errors + 1j * amplitude * by.factors(x)
    spares_exact &= by.spares_exact and not is_absolute
    return _with_errors(x, errors, spares_exact, 0.25 * is_absolute)


@_internal("perturb_terms")
def _perturb_terms(x: Array, growth: Array, /, by: _Perturber) -> Array:
    """`x`, as it is rounded when it is added to a total that is `growth` times as large.

    Terms that are nearly equal then round the same way, so that their errors add up.
    """
    if by.random is None or not growth > 2 or is_complex(x.dtype):
        return x
    bits = _PRECISIONS[x.dtype.name].fraction_bits
    lost = min(math.ceil(math.log2(min(float(growth), 2.0**bits))), bits - 4)
    errors = by.factors_by_value(_bits(x) >> lost) * 2.0 ** (lost - bits - 1)
    return _with_errors(x, errors, by.spares_exact)


def _with_errors(x: Array, errors: Array, spares_exact: bool, floor: float = 0.0) -> Array:
    """`errors` are relative to each element's magnitude plus `floor`."""
    if spares_exact and not is_complex(x.dtype):
        # A number that needs only half of its bits is most likely free of rounding.
        low_bits = 2 ** (_PRECISIONS[x.dtype.name].fraction_bits // 2) - 1
        errors = errors * (_bits(x) & low_bits != 0)
    wide = x.astype(FLOAT32) if x.itemsize < 4 else x
    changed = wide + errors * (wide + np.copysign(floor, wide.real) if floor else wide)
    if not (is_finite := np.isfinite(wide)).all():
        changed = np.where(is_finite, changed, wide)
    return np.asarray(changed, x.dtype)


@_internal("perturb_overflow")
def _perturb_overflow(y: Array, x: Array, /, by: _Perturber) -> Array:
    """`y`, an integer cast of `x`, with random values where `x` does not fit: no format says which."""
    low, high = finite_range(y.dtype)
    wide = x.astype(FLOAT64)
    fits = (wide > low - 1.0) & (wide < high + 1.0)
    if by.random is None or fits.all():
        return y
    ends = np.array([low, high], y.dtype)
    return np.where(fits, y, by.random.choice(ends, y.shape))


def _perturbed(graph: Graph, by: _Perturber) -> Graph:
    """`graph`, with a perturbation of each float that an inexact op reads or gives."""
    results: set[Value] = set()

    def perturb(x: Value, gain: float = 1.0, **how: bool) -> Value:
        return _perturb(x, by=by, gain=gain, **how) if _precision(x) else x

    def rule(node: Node, inputs: list[Value]) -> Any:
        op = node.op
        if node.subgraphs or node.is_random or op.moves or EXACT in op.accuracy:
            return None
        if op is ops.cast:
            return cast(node, *inputs)
        if not any(map(_precision, node.outputs)):
            return None
        gain = _ITERATIVE_GAIN if ITERATIVE in op.accuracy else 1.0
        if is_trained_layer(node):
            # The data's errors stand for the weights' too, which are far more.
            operands = [x if x.is_constant else perturb(x, spares_exact=False) for x in inputs]
        else:
            operands = [x if op.elementwise and x in results else perturb(x, gain) for x in inputs]
        if SUMMED in op.accuracy:
            operands[0] = _perturb_terms(operands[0], _growth(node, inputs), by=by)
        outputs = [
            perturb(y, gain, is_absolute=ABSOLUTE in op.accuracy) for y in remake(node, operands)
        ]
        results.update(outputs)
        return outputs

    def cast(node: Node, x: Value) -> Value:
        if _precision(x) and x.dtype.itemsize == 2 and node.outputs[0].dtype == FLOAT32:
            # A runtime may do in the narrow float what is done here in float32.
            x = perturb(x, _NARROW_SUM_GAIN)
        (y,) = remake(node, [x])
        if _precision(x) and is_integer(y.dtype):
            return _perturb_overflow(y, x, by=by)
        # A runtime may keep the wider value.
        return perturb(y) if _precision(x) and y.dtype.itemsize < x.dtype.itemsize else y

    return rewrite(graph, rule, folds_weights=True)


def _growth(node: Node, inputs: Sequence[Value]) -> Value:
    """How much larger a sum's running total is than its terms, on average."""
    x = inputs[0]
    if is_complex(x.dtype):
        return ops.constant(0.0)
    x = ops.cast(x, FLOAT32)
    (y,) = remake(node, [x, *inputs[1:]])
    growth = ops.reduce_mean(abs(y)) / ops.reduce_mean(abs(x))
    if node.op is ops.avg_pool:
        return growth * math.prod(node.attrs["window"]) / 2
    return growth if node.op is ops.cumsum else growth / 2


def _widened(graph: Graph) -> Graph:
    """`graph` with its narrow floats in float32 or, if it has none, with its float32 in float64."""
    dtypes = {x.dtype for x in graph.reader_counts() if _precision(x)}
    narrow = {dtype for dtype in dtypes if dtype.itemsize < 4}
    wider: dict[DType, DType] = dict.fromkeys(narrow, FLOAT32) or {FLOAT32: FLOAT64}

    def widen(x: Value) -> Value:
        return ops.cast(x, wider[x.dtype]) if _precision(x) and x.dtype in wider else x

    def rule(node: Node, inputs: list[Value]) -> Any:
        if node.op is ops.cast:
            return ops.cast(inputs[0], wider.get(node.attrs["dtype"], node.attrs["dtype"]))
        ends = (*node.inputs, *node.outputs)
        if node.op is ops.bitcast or any(_precision(x) and is_complex(x.dtype) for x in ends):
            pairs = zip(inputs, node.inputs, strict=True)
            return remake(
                node, [ops.cast(x, old.dtype) if _precision(x) else x for x, old in pairs]
            )
        return remake(node, [widen(x) for x in inputs], rule)

    return rewrite(graph, rule, folds_weights=True)
