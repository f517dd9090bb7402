"""The objects of a TensorFlow 2 SavedModel, which say what its graph does not.

Python's loader restores through them, and ignores the saver. That may be missing, or may fill
copies of the variables that no signature reads, as it does for Keras 3.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.bundle import Checkpoint
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.sstable import damaged
from graphferry.formats.tensorflow.tensors import encode_dtype
from graphferry.importer.tensorflow.nodes import Body, Edge
from graphferry.importer.tensorflow.restoring import RestoreGraph

_SAVED_OBJECTS = b"_CHECKPOINTABLE_OBJECT_GRAPH"


def name_anonymous_tables(graph_def: Any) -> None:
    """Make the tables that are objects of the model outlast a run, as their handles do in Python.

    They are declared in the main graph, or in a function that returns a new handle.
    """
    scopes, handle = {"": graph_def.node}, encode_dtype("resource")
    for function in graph_def.library.function:
        signature = function.signature
        is_given_one = any(arg.type == handle for arg in signature.input_arg)
        if [arg.type for arg in signature.output_arg] == [handle] and not is_given_one:
            scopes[signature.name] = function.node_def
    for scope, nodes in scopes.items():
        for node in nodes:
            if re.fullmatch(r"Anonymous\w*HashTable\w*", node.op):
                node.op = f"{node.op.removeprefix('Anonymous')}V2"
                node.attr["shared_name"].s = f"anonymous/{scope}/{node.name}".encode()


def captured_objects(objects: Any, body: Body) -> dict[Edge, int]:
    """The object behind each tensor that a call in `body` passes as a capture, after its arguments."""
    found: dict[Edge, int] = {}
    for node in body if objects.concrete_functions else ():
        for name in filter(objects.concrete_functions.__contains__, node.callees()):
            bound = objects.concrete_functions[name].bound_inputs
            found.update(zip(reversed(node.inputs), reversed(bound), strict=False))
    return found


def restore_objects(
    graph: RestoreGraph, body: Body, objects: Any, handles: Mapping[Edge, int], saved: Checkpoint
) -> None:
    """Add to `graph` the restoring of the variables and tables `handles`."""
    matches = _matched(objects, _saved_objects(saved))
    for handle, number in handles.items():
        if number not in matches:
            continue
        keys = sorted(_tensor_keys(matches[number], saved))
        dtypes = [saved.describe(key)[0] for key in keys]
        if len(keys) == 1 and keys[0].endswith(b"/VARIABLE_VALUE") and handle.port == 0:
            graph.add_variable(body.nodes[handle.node], keys[0], dtypes[0])
        elif [key.rpartition(b"-")[2] for key in keys] == [b"keys", b"values"]:
            graph.add_table(handle, keys, dtypes)
        elif keys or matches[number].registered_saver.name:
            raise GraphFerryError(
                f"{handle.node!r} is restored by code of its own, and the model has no saver for "
                "it; save the model again with a signature, and without experimental_skip_saver"
            )


def _saved_objects(saved: Checkpoint) -> Any:
    content = saved.read(_SAVED_OBJECTS).tolist()
    try:
        return message("TrackableObjectGraph").FromString(content)
    except (DecodeError, TypeError):
        raise damaged("its list of objects cannot be parsed") from None


def _matched(objects: Any, saved: Any) -> dict[int, Any]:
    """For each of the model's objects, the checkpoint's that the same path leads to from the root."""
    matches: dict[int, int] = {}

    def follow(own: Mapping[Any, int], theirs: Mapping[Any, int]) -> Iterator[int]:
        for key, number in own.items():
            is_valid = number in range(len(objects.nodes)) and key in theirs
            if is_valid and number not in matches and theirs[key] in range(len(saved.nodes)):
                matches[number] = theirs[key]
                yield number

    def children(node: Any) -> dict[str, int]:
        return {child.local_name: child.node_id for child in node.children}

    pending = list(follow({"root": 0}, {"root": 0}))
    for number in pending:
        pending += follow(children(objects.nodes[number]), children(saved.nodes[matches[number]]))
    # An optimiser's slots go by their names and by the variables that they belong to.
    for number in pending:
        own = {
            (
                matches.get(slot.original_variable_node_id),
                slot.slot_name,
            ): slot.slot_variable_node_id
            for slot in objects.nodes[number].slot_variables
        }
        theirs = {
            (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
            for slot in saved.nodes[matches[number]].slot_variables
        }
        list(follow(own, theirs))
    return {number: saved.nodes[match] for number, match in matches.items()}


def _tensor_keys(saved_object: Any, saved: Checkpoint) -> Collection[bytes]:
    """A table has one attribute, but saves two tensors."""
    keys = []
    for attribute in saved_object.attributes:
        if attribute.name != "OBJECT_CONFIG_JSON":
            key = attribute.checkpoint_key.encode()
            keys += [key + b"-keys", key + b"-values"] if key + b"-keys" in saved else [key]
    return keys
