"""Write a `.ferry` file for each family of ops with the code of a release, and record its results.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/formats/data/release-1/make.py

These files were written by commit 5b7d9d0. Never write them again: they must always open. For a
later release, copy this script to a new folder.
"""

import gzip
import json
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import graphferry as gf
from graphferry import ops
from graphferry.graph import OPS, Builder, Graph, Program, TensorType, inline
from graphferry.graph.dtypes import as_array
from graphferry.graph.types import type_of

HERE = Path(__file__).resolve().parent


def borrowed_samples(names):
    """The samples that this checkout has for ops to which the release gives none."""
    code = (
        "import pickle, sys; from graphferry import ops; from graphferry.graph import OPS; "
        f"sys.stdout.buffer.write(pickle.dumps({{n: OPS[n].samples() for n in {names}}}))"
    )
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[3])}
    return pickle.loads(
        subprocess.check_output([sys.executable, "-P", "-c", code], env=environment)
    )


class Draft:
    """A model in the making. Each input has a default, so that the file holds its own feeds."""

    def __init__(self, builder):
        self.builder, self.defaults, self.outputs = builder, {}, {}

    def input(self, data):
        self.defaults[f"x{len(self.defaults)}"] = data
        return self.builder.input(type_of(data))

    def argument(self, data):
        if isinstance(data, np.ndarray | np.generic):
            return self.input(np.asarray(data))
        if isinstance(data, list) and any(isinstance(item, np.ndarray) for item in data):
            if all(item is not None for item in data):
                return self.input(data)
            items = ops.sequence_resize(ops.sequence_empty(dtype="float64"), len(data))
            for place, item in enumerate(data):
                items = items if item is None else ops.sequence_set(items, place, self.input(item))
            return items
        return data

    def add(self, op, number, sample):
        args = [self.argument(data) for data in sample.inputs]
        if not any(isinstance(x, gf.Value) and not x.is_constant for x in args):
            # A call on constants alone would leave no node.
            args = [
                self.input(as_array(x)) if isinstance(x, int | float | list) and x else x
                for x in args
            ]
        if any(isinstance(attr, Graph) for attr in sample.attrs.values()):
            args = [x if isinstance(x, gf.Value) else ops.constant(x) for x in args]
            result = op.rebuild(inline, *args, **sample.attrs)
        else:
            result = op(*args, **sample.attrs)
        for position, y in enumerate(result if isinstance(result, tuple) else [result]):
            self.outputs[f"{op.name}/{number}/{position}"] = y

    def model(self, state=None, updates=()):
        graph = self.builder.finish([*self.outputs.values(), *updates])
        ends = tuple(self.defaults), tuple(self.outputs)
        return gf.Model(Program(graph, *ends, self.defaults, state or {}))


def family_model(calls):
    with Builder() as builder:
        draft = Draft(builder)
        for call in calls:
            draft.add(*call)
        return draft.model()


def stateful_model():
    """State, a weight, captures in nested subgraphs, and attributes that are read at run time."""
    with Builder() as builder:
        draft = Draft(builder)
        x, axis = draft.input(np.float32([[1, -2, 3], [4, 5, -6]])), draft.input(np.array(1))
        runs = builder.input(TensorType("int64", ()))
        w = ops.constant(np.float32([0.5, 2, 3]), name="w")

        def step(i, y):
            return [i + 1, *ops.cond(i < runs, lambda: [y * w], lambda: [y + x])]

        # These ops leave a node only where a size, or the presence of a value, is open.
        found = ops.nonzero(x > 0)
        (maybe,) = ops.cond(
            axis > 0, lambda: [ops.optional_of(x)], lambda: [ops.optional_empty(dtype="float32")]
        )
        draft.outputs = {
            "shape": ops.shape_of(found),
            "ensured": ops.ensure_shape(found, (4, 2)),
            "is_present": ops.optional_has_value(maybe),
            "present": ops.optional_value(maybe),
            "loop": ops.while_loop(lambda i, y: i < 3, step, [0, x])[1],
            "late_mean": ops.reduce_mean(x, axis, keepdims=True),
            "late_cumprod": ops.cumprod(x, axis, reverse=True),
            "late_softmax": ops.softmax(x, axis),
            "late_transpose": ops.transpose(x, ops.stack([axis, 1 - axis])),
        }
        return draft.model({"runs": np.array(0)}, [runs + 1])


def described(data):
    """A result as JSON: None, a list for a sequence, or a record for a tensor."""
    if data is None or isinstance(data, list):
        return data and [described(item) for item in data]
    content = [s.hex() for s in data.flat] if data.dtype == object else data.tobytes().hex()
    return {"dtype": data.dtype.name, "shape": data.shape, "content": content}


def main():
    borrowed = borrowed_samples([name for name, op in OPS.items() if not op.samples])
    # The release takes only float32 boxes.
    borrowed["crop_and_resize"] = [
        each._replace(inputs=(each.inputs[0], np.float32(each.inputs[1]), *each.inputs[2:]))
        for each in borrowed["crop_and_resize"]
    ]
    families = defaultdict(list)
    for name, op in OPS.items():
        for number, sample in enumerate(borrowed.get(name) or op.samples()):
            families[op.function.__module__.rpartition(".")[2]].append((op, number, sample))
    models = {name: family_model(calls) for name, calls in families.items()}
    results = {}
    for name, model in {**models, "state": stateful_model()}.items():
        model.save(HERE / f"{name}.ferry")
        loaded = gf.load(HERE / f"{name}.ferry")
        runs = [loaded.run({}, seed=0) for _ in range(2 if name == "state" else 1)]
        results[name] = [{key: described(y) for key, y in run.items()} for run in runs]
    record = json.dumps({"ops": sorted(OPS), "results": results})
    (HERE / "results.json.gz").write_bytes(gzip.compress(record.encode(), mtime=0))


if __name__ == "__main__":
    main()
