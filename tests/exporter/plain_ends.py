"""Trials whose inputs and outputs onnxruntime's Python interface can pass.

It has no complex numbers, no bfloat16 and no sequences with unwritten places. An export may still
use them inside, so such ends are built from plain tensors, and taken apart again, in the model.
"""

import numpy as np

import graphferry as gf
from graphferry import ops
from graphferry.graph import SequenceType, TensorType, inline
from graphferry.graph.dtypes import is_complex, real_dtype
from tests.exporter.drivers import Trial


def is_bfloat16(type):
    return isinstance(type, TensorType) and type.dtype.name == "bfloat16"


def _is_complex(type):
    return isinstance(type, TensorType) and is_complex(type.dtype)


def _has_unwritten(data):
    return isinstance(data, list) and any(item is None for item in data)


def _parts(type, data):
    """The types and data of the plain inputs that stand for one input, and how to join them."""
    if _is_complex(type):
        part = TensorType(real_dtype(type.dtype), type.shape)
        return [(part, data.real.copy()), (part, data.imag.copy())], ops.complex_from_parts
    if is_bfloat16(type):
        wide = TensorType("float32", type.shape), data.astype(np.float32)
        return [wide], lambda x: ops.cast(x, type.dtype)
    if isinstance(type, SequenceType) and _has_unwritten(data):
        places = [place for place, item in enumerate(data) if item is not None]

        def join(*written):
            items = ops.sequence_empty(dtype=type.element.dtype, shape=type.element.shape)
            items = ops.sequence_resize(items, len(data))
            for place, x in zip(places, written, strict=True):
                items = ops.sequence_set(items, place, x)
            return items

        return [(type.element, data[place]) for place in places], join
    return [(type, data)], lambda x: x


def _plain_outputs(y):
    if _is_complex(y.type):
        return [ops.real(y), ops.imag(y)]
    return [ops.cast(y, "float32") if is_bfloat16(y.type) else y]


def with_plain_ends(trial):
    model = trial.model
    types = [*model.inputs.values(), *model.outputs.values()]
    is_odd = any(_is_complex(type) or is_bfloat16(type) for type in types)
    if not (is_odd or any(map(_has_unwritten, trial.feeds.values()))):
        return trial
    inputs = [_parts(type, trial.feeds[name]) for name, type in model.inputs.items()]
    plain = {f"x{n}": part for n, part in enumerate(part for parts, _ in inputs for part in parts)}

    def wrapped(**values):
        remaining = iter(values.values())
        joined = [join(*(next(remaining) for _ in parts)) for parts, join in inputs]
        results = [part for y in inline(model.program.graph, joined) for part in _plain_outputs(y)]
        return {f"y{position}": y for position, y in enumerate(results)}

    traced = gf.trace(wrapped, **{name: type for name, (type, _) in plain.items()})
    return Trial(traced, {name: data for name, (_, data) in plain.items()})
