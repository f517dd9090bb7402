"""Writing a program as a SavedModel, laid out as TensorFlow 2 writes one.

One function computes the model from its inputs and the handles of its variables. The main graph
calls it for sessions and servers, and two short functions call it for `tf.saved_model.load`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.exporter.options import Written
from graphferry.exporter.tensorflow.files import Exported, export_program, write_ends
from graphferry.exporter.tensorflow.objects import (
    Argument,
    ObjectGraph,
    Spec,
    as_keyword,
    choose_keywords,
    encode_default,
)
from graphferry.exporter.tensorflow.variables import TiedWeights, Variable, is_weight
from graphferry.exporter.tensorflow.writer import FunctionWriter, Names, Writer, write_message
from graphferry.formats.tensorflow.bundle_writing import write_bundle
from graphferry.formats.tensorflow.release import GRAPH_DEF_VERSION, TENSORFLOW_VERSION
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import Function, encode_dtype, encode_shape
from graphferry.graph import Program, Shape, TensorType, Value, constant
from graphferry.graph.dtypes import INT32, STRING, Array, as_array


class _Endpoint(FunctionWriter):
    """A function that declares its shapes, and takes variables after its other parameters."""

    def __init__(self, parent: Writer, name: str, inputs: Mapping[str, Value]) -> None:
        super().__init__(parent, name)
        self.signature.is_stateful = True
        self.handles: dict[Variable, str] = {}
        self.inputs = {key: self._shaped(x.dtype, x.shape) for key, x in inputs.items()}

    def _shaped(self, dtype: Any, shape: Shape) -> str:
        self.function.attr["_input_shapes"].list.shape.add(**encode_shape(shape))
        return self.parameter(dtype)

    def handle(self, variable: Variable) -> str:
        if variable not in self.handles:
            self.handles[variable], type = self._shaped("resource", ()), variable.type
            self.signature.input_arg[-1].handle_data.add(
                dtype=encode_dtype(type.dtype), shape=encode_shape(type.shape)
            )
        return self.handles[variable]

    def read(self, variable: Variable) -> str:
        name = self.names.claim(f"{variable.name}.Read".replace("/", "."))
        attrs = {"dtype": variable.array.dtype}
        (value,) = self.add("ReadVariableOp", name, [self.handle(variable)], attrs)
        self.must_run(name)
        return value


class _Model(_Endpoint):
    """The function that computes the model."""

    def __init__(self, parent: Writer, exported: Exported) -> None:
        super().__init__(parent, "model", exported.inputs)
        self.exported, self.passes_weights = exported, True
        self.variable_names, self._tied = Names(), TiedWeights()
        self._reads: dict[Variable, str] = {}
        self.tensors |= {x: self.inputs[key] for key, x in exported.inputs.items()}
        self.write(exported.graph)
        results = exported.outputs.values()
        self.finish(list(map(self.tensor, results)), [y.dtype for y in results])

    def _stored(self, array: Array, name: str | None) -> str:
        if not is_weight(array):
            return super()._stored(array, name)
        name = self.variable_names.claim((name or "weight").removesuffix(":0"))
        new = Variable(name, array, TensorType(array.dtype, array.shape))
        variable, is_transposed = self._tied.share(new)
        if variable not in self._reads:
            self._reads[variable] = self.read(variable)
        if not is_transposed:
            return self._reads[variable]
        inputs = [self._reads[variable], self.tensor(constant([1, 0], INT32))]
        return self.add_inner("Transpose", inputs, T=array.dtype, Tperm=INT32)

    def call(
        self, caller: Writer, inputs: Mapping[str, str], handles: Sequence[str]
    ) -> dict[str, str]:
        """Add a call of this function to `caller`, and give the tensor of each output."""
        ends, name = self.exported, caller.names.claim("StatefulPartitionedCall")
        attrs = {
            "Tin": [*(x.dtype for x in ends.inputs.values()), *["resource"] * len(handles)],
            "Tout": [y.dtype for y in ends.outputs.values()],
            "f": Function(self.signature.name),
        }
        given = [*(inputs[key] for key in ends.inputs), *handles]
        results = caller.add("StatefulPartitionedCall", name, given, attrs)
        for y in ends.outputs.values():
            caller.nodes[-1].attr["_output_shapes"].list.shape.add(**encode_shape(y.shape))
        if isinstance(caller, FunctionWriter):
            caller.must_run(name)
        return dict(zip(ends.outputs, results, strict=True))


def write_saved_model(program: Program, path: Path, float16: bool = False) -> Written:
    """`path` is the folder to create. The signature's keys are the program's own names."""
    exported = export_program(program, float16)
    saved_model = message("SavedModel")(saved_model_schema_version=1)
    meta_graph = saved_model.meta_graphs.add(
        meta_info_def={
            "tags": ["serve"],
            "tensorflow_version": TENSORFLOW_VERSION,
            "stripped_default_attrs": True,
        },
        graph_def={"versions": {"producer": GRAPH_DEF_VERSION}},
    )
    main = Writer(meta_graph.graph_def.node, meta_graph.graph_def.library)
    model = _Model(main, exported)
    objects = ObjectGraph(meta_graph.object_graph_def, main.payloads)
    objects.attach_variables("variables", list(model.handles))
    _fill_main_graph(meta_graph, main, model, objects.keys)
    keywords = choose_keywords(exported.inputs)
    signature = _add_signature(main, model, objects, keywords)
    objects.attach("signatures", objects.container("signature_map", {"serving_default": signature}))
    # The function that `tf.saved_model.save` makes the signature, unless it is told of another.
    objects.attach("_default_save_signature", signature)
    objects.attach("serve", _add_serve(main, model, objects, keywords))
    (path / "variables").mkdir(parents=True)
    write_message(saved_model, main.payloads, path / "saved_model.pb")
    write_bundle(path / "variables" / "variables", objects.checkpoint())
    notes = [
        f"in Python, the signature takes the input {name!r} by the keyword {word}"
        for name, word in keywords.items()
        if word != as_keyword(name)
    ]
    return Written(carried=exported.carried, notes=[*exported.notes, *notes])


def _fill_main_graph(
    meta_graph: Any, main: Writer, model: _Model, keys: Mapping[Variable, str]
) -> None:
    """The graph, signature and saver that sessions and servers use."""
    exported = model.exported
    handles: dict[Variable, str] = {}

    def compute() -> None:
        for variable in model.handles:
            array, name = variable.array, main.names.claim(variable.name)
            attrs = {"shared_name": name, "dtype": array.dtype, "shape": array.shape}
            handles[variable] = main.add("VarHandleOp", name, [], attrs)[0]
        fed = {key: main.tensor(x) for key, x in exported.inputs.items()}
        results = model.call(main, fed, list(handles.values()))
        main.tensors |= {y: results[key] for key, y in exported.outputs.items()}

    inputs, outputs = write_ends(main, exported, compute)
    signature = message("SignatureDef")(
        method_name="tensorflow/serving/predict",
        inputs={key: _tensor_info(name, exported.inputs[key]) for key, name in inputs.items()},
        outputs={key: _tensor_info(name, exported.outputs[key]) for key, name in outputs.items()},
        defaults={
            key: message("TensorProto")(**encode_default(array, main.payloads))
            for key, array in exported.defaults.items()
            if key in inputs
        },
    )
    meta_graph.signature_def["serving_default"].CopyFrom(signature)
    if handles:
        meta_graph.saver_def.CopyFrom(_add_saver(main, handles, keys))


def _tensor_info(name: str, x: Value) -> Any:
    fields = {"dtype": encode_dtype(x.dtype), "tensor_shape": encode_shape(x.shape)}
    return message("TensorInfo")(name=name, **fields)


def _add_saver(main: Writer, handles: Mapping[Variable, str], keys: Mapping[Variable, str]) -> Any:
    """The nodes that restore the variables in a session, and save them from one."""
    prefix, save, restore = map(main.names.claim, ("saver_filename", "save", "restore"))
    main.add("Placeholder", prefix, [], {"dtype": STRING, "shape": ()})
    listed = [as_array([keys[each] for each in handles]), np.full(len(handles), b"", STRING)]
    located = [prefix, *(main.tensor(constant(names)) for names in listed)]
    dtypes = [variable.array.dtype for variable in handles]
    stored = main.add("RestoreV2", main.names.claim("RestoreV2"), located, {"dtypes": dtypes})
    assigned, values = [], []
    for handle, tensor, dtype in zip(handles.values(), stored, dtypes, strict=True):
        assigned.append(f"^{_assign(main, handle, tensor, dtype)}")
        values.append(main.add_inner("ReadVariableOp", [handle], dtype=dtype))
    main.add("NoOp", restore, assigned, {})
    main.add("SaveV2", saving := main.names.claim("SaveV2"), located + values, {"dtypes": dtypes})
    main.add("Identity", save, [prefix, f"^{saving}"], {"T": STRING})
    return message("SaverDef")(
        filename_tensor_name=f"{prefix}:0",
        save_tensor_name=f"{save}:0",
        restore_op_name=restore,
        version="V2",
    )


def _assign(writer: Writer, handle: str, tensor: str, dtype: Any) -> str:
    name = writer.names.claim("AssignVariableOp")
    writer.add("AssignVariableOp", name, [handle, tensor], {"dtype": dtype})
    return name


def _arguments(exported: Exported, keywords: Mapping[str, str]) -> dict[str, Argument]:
    """The required ones first. Saving the model again makes a node of each spec's name."""
    names = Names()
    order = sorted(keywords, key=lambda key: key in exported.defaults)
    return {
        key: Argument(
            keywords[key],
            Spec(exported.inputs[key].tensor, names.claim(keywords[key])),
            exported.defaults.get(key),
        )
        for key in order
    }


def _add_signature(
    main: Writer, model: _Model, objects: ObjectGraph, keywords: Mapping[str, str]
) -> int:
    exported = model.exported
    arguments = _arguments(exported, {key: keywords[key] for key in exported.inputs})
    has_defaults = any(each.default is not None for each in arguments.values())
    if not has_defaults:
        arguments = dict(sorted(arguments.items(), key=lambda item: item[1].keyword))
    wrapper = _Endpoint(main, "signature_wrapper", {key: exported.inputs[key] for key in arguments})
    results = model.call(wrapper, wrapper.inputs, list(map(wrapper.handle, model.handles)))
    specs = _finish(wrapper, results, exported.outputs)
    add = objects.function if has_defaults else objects.concrete_function
    return add(wrapper.signature.name, list(arguments.values()), specs, wrapper.handles)


def _add_serve(
    main: Writer, model: _Model, objects: ObjectGraph, keywords: Mapping[str, str]
) -> int:
    """The endpoint that Keras looks for. It keeps the model's state in variables between calls."""
    exported, carried = model.exported, model.exported.carried
    state = {
        key: Variable(
            model.variable_names.claim(key.removesuffix(":0")),
            exported.defaults[key],
            exported.inputs[key].tensor,
        )
        for key in carried.values()
    }
    objects.attach_variables("state", list(state.values()))
    named = _arguments(
        exported, {key: keywords[key] for key in exported.inputs if key not in state}
    )
    required = sorted(key for key, each in named.items() if each.default is None)
    optional = [key for key in named if key not in required]
    arguments = [named[key] for key in (*required, *optional)]
    if len(required) > 1:
        together = {key: named[key].spec for key in required}
        arguments[: len(required)] = [Argument(keywords[required[0]], together)]
    serve = _Endpoint(main, "serve", {key: exported.inputs[key] for key in (*required, *optional)})
    fed = serve.inputs | {key: serve.read(variable) for key, variable in state.items()}
    results = model.call(serve, fed, list(map(serve.handle, model.handles)))
    for after, key in carried.items():
        dtype = exported.inputs[key].dtype
        serve.must_run(_assign(serve, serve.handle(state[key]), results[after], dtype))
    specs = _finish(serve, results, {k: y for k, y in exported.outputs.items() if k not in carried})
    given = next(iter(specs.values())) if len(specs) == 1 else specs
    return objects.function(serve.signature.name, arguments, given, serve.handles)


def _finish(
    endpoint: _Endpoint, results: Mapping[str, str], outputs: Mapping[str, Value]
) -> dict[str, Spec]:
    """TensorFlow flattens a dictionary in the order of its keys."""
    keys = sorted(outputs)
    endpoint.finish([results[key] for key in keys], [outputs[key].dtype for key in keys])
    return {key: Spec(outputs[key].tensor) for key in keys}
