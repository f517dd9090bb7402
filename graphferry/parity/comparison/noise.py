"""Measuring how far rounding alone moves a graph's results, by Monte Carlo arithmetic.

The graph is run again and again, with the operands and results of each inexact op perturbed by
about as much as another runtime's rounding could. One run is in a wider float instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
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
from graphferry.parity.comparison.integer_kernels import with_integer_errors
from graphferry.passes.float16 import fits_float16
from graphferry.passes.lowering import lower
from graphferry.passes.rounding import is_trained_layer

MOST_RUNS = 32
_WIDE_RUN = 2
_PERIOD = 65_521
"""Of the random factors: a prime, so that they never keep step with a tensor's rows."""
_BLOCK = 2 * _PERIOD
"""The elements that are worked on at a time, so that a large tensor needs no large temporaries."""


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
_FLOAT16_GAIN = _PRECISIONS["float16"].amplitude / _PRECISIONS["float32"].amplitude
_RUNNING_TOTALS = 4


class Sample(NamedTuple):
    """A result as it is, and as it came out with other rounding."""

    plain: Any
    perturbed: Any
    spares_exact: bool
    """Whether numbers such as 3 and 0.5 were left alone, so that a tie stayed a tie."""


Samples = Callable[[], Iterator[Sample]]
"""Each sample costs a run, so they are made only as they are asked for."""


Factors = Callable[[Array], Array]


class RoundingNoise:
    """What rounding does to the outputs of one graph.

    `float16` includes that of its weights, and `integer_kernels` that of fixed-point arithmetic.
    """

    def __init__(self, graph: Graph, float16: bool = False, integer_kernels: bool = False) -> None:
        self.float16, self._integer_kernels = float16, integer_kernels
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
        if not self._integer_kernels:
            return lower(self._graph)
        return lower(with_integer_errors(self._graph, partial(_perturb_by, by=self._perturber)))

    @cached_property
    def _runner(self) -> Runner:
        return Runner(_perturbed(self._lowered, self._perturber, self.float16))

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

    def factors(self, dtype: DType) -> Factors:
        """What gives each element of a block a number between 0.5 and 1 in magnitude.

        Real rounding treats equal numbers alike, so that their errors add up, but a vector loop
        and its remainder may not. Each call picks one of the two ways.
        """
        assert self.random is not None
        if self.random.integers(2) and not is_complex(dtype):
            return self.factors_by_value(dtype)
        table = _factor_table()[self.random.integers(_PERIOD) :]
        return lambda block: table[: block.size]

    def factors_by_value(self, dtype: DType, ignored_bits: int = 0) -> Factors:
        assert self.random is not None
        unsigned = np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)
        width = 8 * unsigned.itemsize
        multiplier = self.random.integers(2**width, dtype=unsigned) | 1

        def factors(block: Array) -> Array:
            bits = _bits(block) >> ignored_bits if ignored_bits else _bits(block)
            hashes: Array = bits.astype(unsigned, copy=False) * multiplier
            return _factor_table().take((hashes >> (width - 15)).astype(np.intp))

        return factors


@cache
def _factor_table() -> Array:
    """Long enough for a block, from any start in its first period."""
    random = np.random.default_rng(0)
    period = random.uniform(0.5, 1, _PERIOD) * random.choice([-1, 1], _PERIOD)
    return np.tile(period.astype(np.float32), _BLOCK // _PERIOD + 1)


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _internal(
    name: str, types: Callable[..., Any] = lambda x, *_, **__: x.type
) -> Callable[[Callable[..., Any]], Any]:
    """Declare an op of this module. It is marked as random, so that it is never folded."""
    return primitive(name, types=types, is_random=True, is_registered=False)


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
    real = by.factors(x.dtype)
    imaginary = by.factors(x.dtype) if is_complex(x.dtype) else None

    def errors(block: Array) -> Array:
        parts: Array = real(block) * amplitude
        return parts + 1j * amplitude * imaginary(block) if imaginary else parts

    spares_exact &= by.spares_exact and not is_absolute
    return _with_errors(x, errors, spares_exact, 0.25 * is_absolute)


@_internal("perturb_by")
def _perturb_by(x: Array, amount: Array, /, by: _Perturber) -> Array:
    """`x` with random errors of at most `amount`. Equal numbers may all get the same one."""
    if by.random is None or not x.size:
        return x
    flat, factors = x.reshape(-1), by.factors(x.dtype)
    errors = np.concatenate([factors(flat[i : i + _BLOCK]) for i in range(0, x.size, _BLOCK)])
    return np.asarray(x + errors.reshape(x.shape) * amount, x.dtype)


@_internal("perturb_terms")
def _perturb_terms(x: Array, growth: Array, /, by: _Perturber) -> Array:
    """`x`, as it is rounded when it is added to a total that is `growth` times as large.

    Terms that are nearly equal then round the same way, so that their errors add up.
    """
    if by.random is None or not growth > 2 or is_complex(x.dtype):
        return x
    bits = _PRECISIONS[x.dtype.name].fraction_bits
    lost = min(math.ceil(math.log2(min(float(growth), 2.0**bits))), bits - 4)
    factors = by.factors_by_value(x.dtype, lost)
    return _with_errors(x, lambda block: factors(block) * 2.0 ** (lost - bits - 1), by.spares_exact)


def _with_errors(x: Array, errors: Factors, spares_exact: bool, floor: float = 0.0) -> Array:
    """`errors` are relative to each element's magnitude plus `floor`."""
    flat = x.flatten()
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        block[:] = _changed(block, errors(block), spares_exact, floor)
    return flat.reshape(x.shape)


def _changed(x: Array, errors: Array, spares_exact: bool, floor: float) -> Array:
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


def _perturbed(graph: Graph, by: _Perturber, float16: bool = False) -> Graph:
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
            operands[0] = as_terms(operands[0], inputs[0], _growth(node, inputs))
        outputs = [
            perturb(y, gain, is_absolute=ABSOLUTE in op.accuracy) for y in remake(node, operands)
        ]
        results.update(outputs)
        return outputs

    def as_terms(x: Value, unperturbed: Value, growth: Value) -> Value:
        widening = unperturbed.made_by(ops.cast)
        if widening and _precision(narrow := widening.inputs[0]) and narrow.dtype.itemsize == 2:
            # TensorFlow keeps a few running totals in the narrow float itself.
            return ops.cast(_perturb_terms(narrow, growth / _RUNNING_TOTALS, by=by), x.dtype)
        return _perturb_terms(x, growth, by=by)

    def cast(node: Node, x: Value) -> Value:
        if _precision(x) and x.dtype.itemsize == 2 and node.outputs[0].dtype == FLOAT32:
            # A runtime may do in the narrow float what is done here in float32.
            x = perturb(x, _NARROW_SUM_GAIN)
        (y,) = remake(node, [x])
        if _precision(x) and is_integer(y.dtype):
            return _perturb_overflow(y, x, by=by)
        # A runtime may keep the wider value.
        return perturb(y) if _precision(x) and y.dtype.itemsize < x.dtype.itemsize else y

    def with_rounded_weights(node: Node, inputs: list[Value]) -> Any:
        inputs = [
            perturb(x, _FLOAT16_GAIN, spares_exact=False) if fits_float16(x) else x for x in inputs
        ]
        result = rule(node, inputs)
        return remake(node, inputs, with_rounded_weights) if result is None else result

    return rewrite(graph, with_rounded_weights if float16 else rule, folds_weights=True)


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


@_internal("widen", lambda x, dtype: TensorType(dtype, x.shape))
def _widen_in_run(x: Array, /, dtype: DType) -> Array:
    """A cast that is never folded, so that only one wide copy of a weight exists at a time."""
    return x.astype(dtype)


@_internal("wide_product", lambda x, w: TensorType(x.dtype, x.shape and (*x.shape[:-1], w.dims[1])))
def _wide_product(x: Array, weights: Array, /) -> Array:
    """`x` times a narrower matrix, of which a few columns are widened at a time."""
    step = max(1, 16 * _BLOCK // len(weights))
    parts = (weights[:, start : start + step] for start in range(0, weights.shape[1], step))
    return np.concatenate([ops.matmul.kernel(x, part.astype(x.dtype)) for part in parts], -1)


def _widened(graph: Graph) -> Graph:
    """`graph` with its narrow floats in float32 or, if it has none, with its float32 in float64."""
    dtypes = {x.dtype for x in graph.reader_counts() if _precision(x)}
    narrow = {dtype for dtype in dtypes if dtype.itemsize < 4}
    wider: dict[DType, DType] = dict.fromkeys(narrow, FLOAT32) or {FLOAT32: FLOAT64}

    def widen(x: Value) -> Value:
        if not _precision(x) or x.dtype not in wider:
            return x
        return (
            _widen_in_run(x, dtype=wider[x.dtype]) if is_large(x) else ops.cast(x, wider[x.dtype])
        )

    def is_large(x: Value) -> bool:
        return x.is_constant and bool(_precision(x)) and x.dtype in wider and x.known.size > _BLOCK

    def rule(node: Node, inputs: list[Value]) -> Any:
        if node.op is ops.cast:
            return ops.cast(inputs[0], wider.get(node.attrs["dtype"], node.attrs["dtype"]))
        ends = (*node.inputs, *node.outputs)
        if node.op is ops.bitcast or any(_precision(x) and is_complex(x.dtype) for x in ends):
            pairs = zip(inputs, node.inputs, strict=True)
            return remake(
                node, [ops.cast(x, old.dtype) if _precision(x) else x for x, old in pairs]
            )
        if node.op is ops.gather and is_large(inputs[0]):
            return [widen(y) for y in remake(node, inputs)]
        if node.op is ops.matmul and is_large(inputs[1]) and inputs[1].rank == 2:
            return _wide_product(widen(inputs[0]), inputs[1])
        return remake(node, [widen(x) for x in inputs], rule)

    return rewrite(graph, rule, folds_weights=True)
