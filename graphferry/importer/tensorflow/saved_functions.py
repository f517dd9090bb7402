"""Signatures for a SavedModel that was saved with none, from the functions of its root object."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from graphferry.errors import GraphFerryError, suppress_refusal
from graphferry.formats.tensorflow.tensors import decode_text, encode_dtype
from graphferry.importer.tensorflow.restoring import GraphEditor

INIT_SIGNATURE = "__saved_model_init_op"
_TRAINING_FLAGS = ("training", "is_training")


def add_signatures(meta_graph: Any) -> None:
    """Give `meta_graph` a graph that calls those functions, as Python's loader would.

    Its own graph does not say which of its nodes stands for which object, so that goes, and the
    saver with it. A function is left out if it takes or captures what cannot be rebuilt.
    """
    builder = _CallBuilder(meta_graph)
    signatures = {}
    for name, function in _root_functions(meta_graph.object_graph_def):
        with suppress_refusal():
            signatures[name] = builder.signature(name, function)
    if not signatures:
        return
    signatures[INIT_SIGNATURE] = {"outputs": {INIT_SIGNATURE: {"name": builder.add_init_op()}}}
    for field in ("saver_def", "signature_def", "asset_file_def", "collection_def"):
        meta_graph.ClearField(field)
    meta_graph.graph_def.ClearField("node")
    nodes = {"node": builder.protos.values()}
    meta_graph.MergeFrom(type(meta_graph)(graph_def=nodes, signature_def=signatures))


def _root_functions(objects: Any) -> Iterator[tuple[str, str]]:
    """A name for each trace that is not for training, with the function in the library."""
    for child in objects.nodes[0].children:
        node = _object(objects, child.node_id)
        traces = _traces(node)
        traces = [name for name in traces if not _is_training(objects, node, name)] or traces
        if child.local_name == "__call__" or not child.local_name.startswith("_"):
            for position, trace in enumerate(traces):
                yield child.local_name + (f"/{position}" if traces[1:] else ""), trace


def _object(objects: Any, number: int) -> Any:
    if number not in range(len(objects.nodes)):
        raise GraphFerryError("its list of objects is damaged")
    return objects.nodes[number]


def _traces(node: Any) -> list[str]:
    bare = node.bare_concrete_function.concrete_function_name
    return [bare] if bare else list(node.function.concrete_functions)


def _is_training(objects: Any, node: Any, trace: str) -> bool:
    spec = node.function.function_spec
    fields = {pair.key: pair.value for pair in spec.fullargspec.named_tuple_value.values}
    given = objects.concrete_functions[trace].canonicalized_input_signature.tuple_value.values
    if "args" not in fields or len(given) != 2:
        return False
    names = [name.string_value for name in fields["args"].list_value.values][spec.is_method :]
    arguments = dict(zip(names, given[0].tuple_value.values, strict=False))
    arguments.update(given[1].dict_value.fields)
    return any(arguments[flag].bool_value for flag in _TRAINING_FLAGS if flag in arguments)


class _CallBuilder(GraphEditor):
    def __init__(self, meta_graph: Any) -> None:
        graph = meta_graph.graph_def
        super().__init__([node for node in graph.node if node.op == "Const" and not node.input])
        self._objects, self._assets = meta_graph.object_graph_def, meta_graph.asset_file_def
        self._functions = {f.signature.name: f for f in graph.library.function}
        self._tensors: dict[int, str | None] = {}
        """What stands for each object; `None` if it is being built, or could not be."""
        self._initializers: list[str] = []

    def signature(self, name: str, trace: str) -> dict[str, Any]:
        """Add a call of `trace` on placeholders. The result is the fields of its SignatureDef."""
        function, saved = self._function(trace), self._objects.concrete_functions[trace]
        captures = list(map(self._tensor, saved.bound_inputs))
        args = function.signature.input_arg[: len(function.signature.input_arg) - len(captures)]
        if any(arg.type == encode_dtype("resource") for arg in args):
            raise GraphFerryError("it takes a variable")
        keys = [_attr(function, i, "_user_specified_name") for i in range(len(args))]
        keys = [decode_text(key.s) if key else "" for key in keys]
        if not all(keys) or len(set(keys)) < len(keys):
            keys = [arg.name for arg in args]
        scope = name.strip("_") or "call"
        inputs = {
            key: self.add(
                f"{scope}_{arg.name}",
                "Placeholder",
                dtype={"type": arg.type},
                shape={"shape": _shape(function, position)},
            )
            for position, (key, arg) in enumerate(zip(keys, args, strict=True))
        }
        call = self._call(scope, trace, [*inputs.values(), *captures])
        outputs = _output_keys(saved.output_signature, len(function.signature.output_arg))
        return {
            "inputs": {key: {"name": f"{node}:0"} for key, node in inputs.items()},
            "outputs": {key: {"name": f"{call}:{port}"} for port, key in enumerate(outputs)},
        }

    def add_init_op(self) -> str:
        """For every resource, since one that nothing captures may fill a table by its shared name."""
        for number, node in enumerate(self._objects.nodes):
            if node.HasField("resource"):
                with suppress_refusal():
                    self._tensor(number)
        return self.add("initialize", "NoOp", [f"^{name}" for name in self._initializers])

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            raise GraphFerryError(f"the function {name!r} is not in the file")
        return self._functions[name]

    def _call(self, name: str, function: str, inputs: Sequence[str]) -> str:
        signature = self._function(function).signature
        return self.add(
            name,
            "StatefulPartitionedCall",
            inputs,
            f={"func": {"name": function}},
            Tin={"list": {"type": [arg.type for arg in signature.input_arg]}},
            Tout={"list": {"type": [arg.type for arg in signature.output_arg]}},
        )

    def _tensor(self, number: int) -> str:
        """What a function is given when it captures the object `number`."""
        if number not in self._tensors:
            self._tensors[number] = None
            try:
                self._tensors[number] = self._rebuilt(number, _object(self._objects, number))
            except GraphFerryError:
                self._tensors[number] = None
                raise
        if (tensor := self._tensors[number]) is None:
            raise GraphFerryError("it captures an object that cannot be rebuilt")
        return tensor

    def _rebuilt(self, number: int, node: Any) -> str | None:
        if node.HasField("variable"):
            variable = node.variable
            dtype, shape = {"type": variable.dtype}, {"shape": variable.shape}
            name = self.add(variable.name or "Variable", "VarHandleOp", dtype=dtype, shape=shape)
            self.protos[name].attr["shared_name"].s = name.encode()
            return name
        if node.HasField("constant") and node.constant.operation in self.protos:
            return str(node.constant.operation)
        if node.HasField("asset") and node.asset.asset_file_def_index in range(len(self._assets)):
            filename = self._assets[node.asset.asset_file_def_index].filename
            return self.add_strings(f"asset_{number}", f"assets/{filename}")
        if node.HasField("resource"):
            handle = self._tensors[number] = self._call_method(number, "_create_resource")
            self._initializers.append(self._call_method(number, "_initialize"))
            return handle
        return None

    def _call_method(self, number: int, method: str) -> str:
        for child in self._objects.nodes[number].children:
            if child.local_name == method:
                for trace in _traces(_object(self._objects, child.node_id)):
                    bound = self._objects.concrete_functions[trace].bound_inputs
                    return self._call(f"{method[1:]}_{number}", trace, [*map(self._tensor, bound)])
        raise GraphFerryError(f"a resource has no {method}")


def _attr(function: Any, position: int, name: str) -> Any:
    return function.arg_attr[position].attr.get(name) if position in function.arg_attr else None


def _shape(function: Any, position: int) -> Any:
    """The shape of an argument, which is recorded with it or, in older files, with the function."""
    own, shared = _attr(function, position, "_output_shapes"), function.attr.get("_input_shapes")
    shapes = own.list.shape if own else shared.list.shape[position:] if shared else ()
    return shapes[0] if shapes else {"unknown_rank": True}


def _output_keys(structure: Any, count: int) -> list[str]:
    """The keys of a plain dictionary of tensors; or else numbers, as TensorFlow gives them."""
    fields = structure.dict_value.fields
    if len(fields) == count and all(x.HasField("tensor_spec_value") for x in fields.values()):
        return sorted(fields)
    return [f"output_{port}" for port in range(count)]
