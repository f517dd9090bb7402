"""The existing tables of cases, as models to export and the inputs to run them on."""

from typing import NamedTuple

import graphferry as gf
from graphferry.graph import TensorType
from tests.arrays import assert_close
from tests.ops.test_registry import (
    NEED_BLOCK_COUNT,
    exact,
    inputs_of,
    narrowed,
    program_of,
    without_sizes,
)


class Trial(NamedTuple):
    model: gf.Model
    feeds: dict

    @property
    def is_random(self):
        return any(node.is_random for node in self.model.program.graph.walk())

    def expected(self):
        """The core's results."""
        return list(self.model.run(self.feeds).values())

    def assert_gives(self, results, agree=None):
        """`results` are the core's, as `agree` judges if it is given."""
        expected = self.expected()
        if self.is_random:
            assert [(y.dtype, y.ndim) for y in results] == [(y.dtype, y.ndim) for y in expected]
        elif agree:
            agree(expected, results)
        else:
            for got, want in zip(results, expected, strict=True):
                assert_close(got, want)


def traced(function, *arrays, blur=exact):
    """A trial of `function` of ops, with each array fed."""
    feeds = {f"x{position}": array for position, array in enumerate(arrays)}
    types = {name: blur(TensorType(x.dtype, x.shape)) for name, x in feeds.items()}
    return Trial(gf.trace(lambda **inputs: function(*inputs.values()), **types), feeds)


def sample_trials(op):
    """Each sample of `op`: in float32, static and with unknown sizes, and static in float64."""
    for sample in op.samples():
        wide = inputs_of(op, sample)
        narrow = [narrowed(x, "float32") for x in wide]
        forms = [
            (narrow, exact, True),
            (narrow, without_sizes, op.name in NEED_BLOCK_COUNT),
            (wide, exact, True),
        ]
        for inputs, blur, constant_literals in forms:
            program, data = program_of(op, inputs, sample.attrs, blur, constant_literals)
            yield Trial(gf.Model(program), dict(zip(program.inputs, data, strict=True)))


def parity_cases():
    """The TensorFlow parity cases that have a result, by name."""
    from tests.mappings.tensorflow.harness import all_cases

    return {name: case for name, case in all_cases().items() if not case.fails}


def parity_trials(case, shapes=("static", "unknown sizes")):
    for each in shapes[:1] if case.static_only else shapes:
        yield Trial(case.load(each), case.feeds)
