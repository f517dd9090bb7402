"""Cases that are run in TensorFlow and in graphferry, and must agree.

Each module in `cases/` has a list `CASES`; there is no list of modules to edit.

    raw("Conv2D", input=floats(1, 5, 5, 2), filter=floats(3, 3, 2, 4), strides=[1] * 4, padding="SAME")
    raw("Sum", input=awkward(3, 4), axis=[1])
    case("swish", lambda x: x * tf.sigmoid(x), floats(3))

A NumPy array is fed through a placeholder, so that nothing is folded away, and so is each array in
a list. Anything else is a constant or an attribute: wrap an array in `const` to keep it constant.
Every case is imported three times: with the shapes of its placeholders known, with their sizes
unknown, and with their ranks unknown. Only the last may be refused, and only where
`test_cases.py` lists it.

Adjust a case with `.using(...)` and the fields of `Case`.
"""

import dataclasses
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import tensorflow as tf
from tensorflow.python.framework.op_def_library import apply_op

import graphferry as gf
from graphferry.formats.tensorflow.schema import signatures
from graphferry.graph.dtypes import as_array
from graphferry.graph.types import compatible
from tests.arrays import SHAPES, assert_close, declared_shape
from tests.refusals import refused

_CONFIG = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
_CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    build: Callable
    """Takes a placeholder for each input, and returns a tensor or a nest of them."""
    inputs: tuple
    reference: Callable | None = None
    """Like `build`: an equivalent graph, for a form that TensorFlow cannot run on a CPU."""
    producer: int | None = None
    """An old GraphDef version, under which TensorFlow still accepts a retired op."""
    compare: Callable | None = None
    """`compare(ours, theirs)`, on lists of arrays, for results that are not unique or are random."""
    fails: str | None = None
    """TensorFlow rejects these inputs, and we must too, with a message that matches this."""
    tolerance: float | None = None
    """Say why, beside any case that needs one."""
    static_only: bool = False
    """For a graph that TensorFlow itself cannot build without static shapes."""
    ranked_only: bool = False
    """For one that it cannot build without ranks."""

    using = dataclasses.replace

    @property
    def shapes(self):
        return SHAPES[: 1 if self.static_only else 2 if self.ranked_only else 3]

    @property
    def feeds(self):
        return {f"in{position}:0": array for position, array in enumerate(self.inputs)}

    def graph(self, shapes="static", build=None):
        """The TensorFlow graph, and the names of its outputs."""
        with tf.Graph().as_default() as graph:
            if self.producer is not None:
                tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": self.producer}))
            placeholders = [
                tf.compat.v1.placeholder(
                    tf.as_dtype(x.dtype), declared_shape(x, shapes), f"in{position}"
                )
                for position, x in enumerate(self.inputs)
            ]
            results = tf.nest.flatten((build or self.build)(*placeholders), expand_composites=True)
            return graph, [
                tf.identity(y, f"out{position}").name for position, y in enumerate(results)
            ]

    def load(self, shapes="static"):
        graph, outputs = self.graph(shapes)
        return gf.load(graph.as_graph_def(), outputs=outputs)

    def expected(self):
        graph, outputs = self.graph(build=self.reference)
        with tf.compat.v1.Session(graph=graph, config=_CONFIG) as session:
            session.run(graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS))
            return [_plain(y) for y in session.run(outputs, self.feeds)]

    def assert_agrees(self, ours, theirs):
        for got, want in zip(ours, theirs, strict=True):
            assert got.dtype == want.dtype
        if self.compare:
            self.compare(ours, theirs)
            return
        for got, want in zip(ours, theirs, strict=True):
            assert_close(got, want, self.tolerance)

    def check(self, rank_refusal=None):
        """`rank_refusal` is the reason that the case is refused with unknown ranks, if it is."""
        if self.fails:
            self._check_failure()
            return
        expected = self.expected()
        for shapes in self.shapes:
            if rank_refusal and shapes == "unknown rank":
                with refused(rank_refusal):
                    self.load(shapes)
                continue
            model = self.load(shapes)
            results = list(model.run(self.feeds).values())
            self.assert_agrees(results, expected)
            for type, result in zip(model.outputs.values(), results, strict=True):
                assert compatible(type.shape, result.shape), f"inferred {type} with {shapes}"

    def _check_failure(self):
        import pytest

        with pytest.raises((tf.errors.OpError, ValueError)):
            self.expected()
        with refused(self.fails):
            self.load("unknown sizes").run(self.feeds)


def _plain(result):
    array = as_array(result)
    return array.view(array.dtype[0]) if array.dtype.names else array


@dataclasses.dataclass
class const:
    """An array to be stored in the graph, rather than fed."""

    array: np.ndarray


def case(name, build, *inputs):
    return Case(name, build, tuple(map(as_array, inputs)))


def raw(op_type, /, **arguments):
    """A case of one op, with its arguments named as in `tf.raw_ops`."""
    leaves = tf.nest.flatten(arguments)
    fed = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]

    def build(*placeholders):
        remaining = iter(placeholders)

        def tensor(leaf):
            if isinstance(leaf, const):
                return tf.constant(leaf.array)
            return next(remaining) if isinstance(leaf, np.ndarray) else leaf

        filled = tf.nest.pack_sequence_as(arguments, [tensor(leaf) for leaf in leaves])
        if not op_type.startswith("_"):
            return getattr(tf.raw_ops, op_type)(**filled)
        # `tf.raw_ops` lacks the ops that only TensorFlow's own optimisers write.
        signature = signatures()[op_type]
        implied = {name for x in signature.input_arg for name in (x.type_attr, x.number_attr)}
        optional = {attr.name for attr in signature.attr if attr.HasField("default_value")}
        defaults = dict.fromkeys(optional - implied)
        return apply_op(op_type, name=op_type[1:], **{**defaults, **filled})

    return case(op_type, build, *fed)


@functools.cache
def all_cases():
    """Every case, by a unique name of the form `module-name-number`."""
    found = {}
    for path in sorted((Path(__file__).parent / "cases").glob("*.py")):
        counts = {}
        for item in importlib.import_module(f"tests.mappings.tensorflow.cases.{path.stem}").CASES:
            counts[item.name] = counts.get(item.name, 0) + 1
            found[f"{path.stem}-{item.name}-{counts[item.name]}"] = item
    return found
