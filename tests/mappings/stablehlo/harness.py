"""Small StableHLO programs, wrapped in XlaCallModule, with TensorFlow's or JAX's results."""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import numpy as np
from jaxlib.mlir.dialects import stablehlo
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

import graphferry as gf
from graphferry.formats.stablehlo.decoding import decode_module
from tests.arrays import assert_close
from tests.mappings.tensorflow.harness import tf

# A module would otherwise record its callers' paths, and seeded damage would differ between checkouts.
jax.config.update("jax_traceback_in_locations_limit", 0)


def serialized(text):
    return stablehlo.serialize_portable_artifact_str(text, "1.12.0")


def graph_def(module, inputs, is_open=False, **attrs):
    """A graph from `x0`, `x1`... to `y0`, `y1`... With `is_open`, its inputs have no sizes."""
    decoded = decode_module(module)
    results = [decoded.types[number] for number in decoded.functions["main"].returned]
    dtypes = [getattr(type, "storage", type).dtype for type in results if type]
    with tf.Graph().as_default() as graph:
        shapes = [[None] * x.ndim if is_open else x.shape for x in inputs]
        xs = [tf.compat.v1.placeholder(x.dtype, shapes[i], f"x{i}") for i, x in enumerate(inputs)]
        attrs = {"version": 10, "platforms": ["CPU"], "module": module} | attrs
        ys = gen_xla_ops.xla_call_module(xs, Tout=dtypes, Sout=[None] * len(dtypes), **attrs)
        for position, y in enumerate(ys):
            tf.identity(y, f"y{position}")
    return graph.as_graph_def()


def load(graph):
    return gf.load(graph, outputs=[f"{n.name}:0" for n in graph.node if n.op == "Identity"])


def feeds_of(inputs):
    return {f"x{position}:0": x for position, x in enumerate(inputs)}


def run_in_tensorflow(graph, inputs):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph, name="")
        names = [f"{node.name}:0" for node in graph.node if node.op == "Identity"]
        return [np.asarray(y) for y in session.run(names, feeds_of(inputs))]


@dataclasses.dataclass(eq=False)
class Case:
    program: Callable | str
    """A JAX function, or the body of `main` in MLIR, whose last line returns the results."""
    inputs: tuple
    shapes: str = ""
    """JAX's symbolic shapes for the inputs, with semicolons between them."""
    reference: Callable | None = None
    """For the programs that TensorFlow cannot run."""
    tolerance: float | None = None

    @functools.cached_property
    def module(self):
        if isinstance(self.program, str):
            return serialized(self._text())
        shapes = self.shapes.split(";") if self.shapes else [None] * len(self.inputs)
        with jax.enable_x64():
            specs = jax.export.symbolic_args_specs(self.inputs, tuple(shapes))
            return jax.export.export(jax.jit(self.program, keep_unused=True))(
                *specs
            ).mlir_module_serialized

    def _text(self):
        """`[2x3xf32]` is short for `tensor<2x3xf32>`."""
        names = {"float32": "f32", "int32": "i32", "uint32": "ui32", "uint64": "ui64", "bool": "i1"}
        types = ("".join(f"{n}x" for n in x.shape) + names[x.dtype.name] for x in self.inputs)
        arguments = ", ".join(f"%x{at}: tensor<{type}>" for at, type in enumerate(types))
        body = re.sub(r"\[((?:[\d?]+x)*(?:u?i|b?f)\d+\w*)\]", r"tensor<\1>", self.program)
        results = body.rpartition("return")[2].partition(":")[2]
        return f"func.func @main({arguments}) -> ({results}) {{ {body} }}"

    @functools.cached_property
    def graph(self):
        return graph_def(self.module, self.inputs, bool(self.shapes))

    @functools.cached_property
    def expected(self):
        if self.reference is None:
            return run_in_tensorflow(self.graph, self.inputs)
        with jax.enable_x64():
            return [np.asarray(y) for y in jax.tree.leaves(self.reference(*self.inputs))]

    def check(self, results):
        for position, (got, want) in enumerate(zip(results, self.expected, strict=True)):
            try:
                assert_close(np.asarray(got), want, self.tolerance)
            except AssertionError as error:
                raise AssertionError(f"result {position}: {error}") from None


CASES = {}


def case(*inputs, by_jax=False, **options):
    """Register the decorated JAX function."""

    def register(function):
        reference = jax.jit(function) if by_jax else None
        CASES[function.__name__] = Case(function, inputs, reference=reference, **options)
        return function

    return register


def text_case(name, text, *inputs, **options):
    CASES[name] = Case(text, inputs, **options)
