"""Small TFLite files, written operator by operator, and LiteRT's results for them."""

from dataclasses import dataclass, field, replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import graphferry as gf
from graphferry.formats.tflite.flatbuffer import encode
from graphferry.formats.tflite.schema import OPTIONS, operator_code, options_fields
from graphferry.formats.tflite.tensors import to_bytes, to_tensor_type
from graphferry.graph.dtypes import as_array, as_dtype

_RANDOM = np.random.default_rng(0)


def reseed():
    """So that the numbers drawn next do not depend on which other tests were collected."""
    _RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def floats(*shape, low=-1.0, high=1.0):
    return _RANDOM.uniform(low, high, shape).astype(np.float32)


def ints(*shape, low=-9, high=10, dtype="int32"):
    return _RANDOM.integers(low, high, shape).astype(dtype)


def levels(*shape, dtype="int8"):
    return ints(*shape, low=np.iinfo(dtype).min + 1, high=np.iinfo(dtype).max + 1, dtype=dtype)


@dataclass(eq=False)
class Tensor:
    role: str
    data: np.ndarray
    scale: object = None
    zero: object = 0
    axis: int = 0
    fields: dict = field(default_factory=dict)


def fed(data, *quantization, **fields):
    return Tensor("fed", as_array(data), *quantization, fields=fields)


def const(data, *quantization, **fields):
    data = as_array(data) if isinstance(data, np.ndarray | np.generic) else np.array(data, "int32")
    return Tensor("const", data, *quantization, fields=fields)


def weights(*shape):
    return const(floats(*shape))


def state(shape, dtype="float32", *quantization):
    return Tensor("state", np.zeros(shape, dtype), *quantization, fields={"is_variable": True})


def out(dtype="float32", *quantization, shape=(), **fields):
    return Tensor("out", np.zeros(shape, as_dtype(dtype)), *quantization, fields=fields)


def resource():
    return out("int32", shape=[1], type="RESOURCE")


@dataclass
class Operator:
    """An input that is an array is fed."""

    name: str
    inputs: list
    outputs: list
    options: dict
    fields: dict


def op(name, *inputs, to=None, fields=None, **options):
    tensors = [x if x is None or isinstance(x, Tensor) else fed(x) for x in inputs]
    if to is None:
        first = tensors[0]
        to = out(first.data.dtype, first.scale, first.zero)
    return Operator(name, tensors, to if isinstance(to, list) else [to], options, fields or {})


@dataclass
class Graph:
    operators: list
    outputs: list | None = None
    """By default, those of the last operator."""
    inputs: list | None = None

    def __post_init__(self):
        every = [x for o in self.operators for x in (*o.inputs, *o.outputs) if x]
        self.outputs = self.operators[-1].outputs if self.outputs is None else self.outputs
        inner = [x for o in self.operators for x in o.fields.get("intermediates", ())]
        self.tensors = list(dict.fromkeys([*(self.inputs or ()), *every, *inner, *self.outputs]))
        if self.inputs is None:
            self.inputs = [x for x in self.tensors if x.role == "fed"]

    def indices(self, tensors):
        return [-1 if x is None else self.tensors.index(x) for x in tensors]

    def name(self, tensor):
        return tensor.fields.get("name", f"t{self.tensors.index(tensor)}")

    @property
    def feeds(self):
        return {self.name(x): x.data for x in self.inputs}


def model_record(*graphs):
    codes, buffers = [], [{}]

    def tensor_record(graph, x):
        record = {
            "name": graph.name(x),
            "shape": x.data.shape,
            "type": to_tensor_type(x.data.dtype),
        }
        if x.role == "const":
            record["buffer"] = len(buffers)
            buffers.append({"data": to_bytes(x.data)})
        if x.scale is not None:
            scale = np.ravel(x.scale)
            zero = np.broadcast_to(x.zero, scale.shape)
            record["quantization"] = {
                "scale": scale,
                "zero_point": zero,
                "quantized_dimension": x.axis,
            }
        return record | x.fields

    def operator_record(graph, o):
        is_builtin = o.name in OPTIONS
        code = operator_code(o.name if is_builtin else "CUSTOM", 1 + (o.name == "BROADCAST_TO"))
        codes.append(code if is_builtin else code | {"custom_code": o.name})
        ends = {"inputs": graph.indices(o.inputs), "outputs": graph.indices(o.outputs)}
        options = options_fields(o.name, o.options) if is_builtin else {}
        inner = {"intermediates": graph.indices(o.fields.get("intermediates", ()))}
        return {"opcode_index": len(codes) - 1, **ends, **options, **o.fields, **inner}

    subgraphs = [
        {
            "tensors": [tensor_record(graph, x) for x in graph.tensors],
            "operators": [operator_record(graph, o) for o in graph.operators],
            "inputs": graph.indices(graph.inputs),
            "outputs": graph.indices(graph.outputs),
        }
        for graph in graphs
    ]
    return {"version": 3, "operator_codes": codes, "subgraphs": subgraphs, "buffers": buffers}


def as_graphs(case):
    """A case is an operator, or the graphs of a model."""
    return [Graph([case])] if isinstance(case, Operator) else case


def name_of(case):
    return as_graphs(case)[0].operators[-1].name


def write(folder, model):
    record = model if isinstance(model, dict) else model_record(*as_graphs(model))
    (path := folder / "model.tflite").write_bytes(encode(record))
    return path


def litert_runs(path, feeds, runs, resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for _ in range(runs):
        for detail in interpreter.get_input_details():
            interpreter.set_tensor(detail["index"], feeds[detail["name"]])
        interpreter.invoke()
        yield [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]


def check(folder, case, atol=1e-5, **options):
    """Three runs in a row give what LiteRT gives."""
    path, feeds = write(folder, case), as_graphs(case)[0].feeds
    model = gf.load(path)
    for expected in litert_runs(path, feeds, 3, **options):
        for ours, theirs in zip(model.run(feeds).values(), map(as_array, expected), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if ours.dtype.kind in "Ob":
                np.testing.assert_array_equal(ours, theirs)
            else:
                rtol = 1e-5 if ours.dtype.kind in "fc" else 0
                np.testing.assert_allclose(ours * 1.0, theirs * 1.0, rtol, atol)
    return path, feeds


def run_litert_in_process(monkeypatch):
    """So that `verify` costs no subprocess."""
    from graphferry.formats.registry import FORMATS
    from graphferry.importer.tflite.worker import start

    format = FORMATS["tflite"]
    reference = replace(format.references[0], start=start)
    monkeypatch.setitem(FORMATS, "tflite", replace(format, references=[reference]))
