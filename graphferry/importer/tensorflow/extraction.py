"""Describing part of a GraphDef so that TensorFlow can run it on a CPU."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphferry.errors import GraphFerryError, printable
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import encode_dtype
from graphferry.formats.wire import Encoded
from graphferry.graph.dtypes import STRING, DType
from graphferry.graph.types import tensor_type
from graphferry.importer.driver import Ends
from graphferry.importer.extraction import Extract, Part, Reproducer
from graphferry.importer.tensorflow.inlining import inline_calls
from graphferry.importer.tensorflow.nodes import Body, Edge, Library, SourceNode
from graphferry.importer.tensorflow.setups import Setup
from graphferry.importer.tensorflow.unfusing import unfuse_padded_convolutions
from graphferry.mappings import tensorflow_table
from graphferry.mappings.tensorflow.control_flow import CONSOLE_STREAMS


def extract(part: Part) -> Extract:
    graph, ends, setups = _graph(part)
    unfuse_padded_convolutions(graph)
    path = part.source.path
    plan = {
        "folder": path and str(path.parent.resolve()),
        "setups": [
            [[step.node for step in setup.steps], {str(e): file for e, file in setup.feeds.items()}]
            for setup in setups
        ],
        "has_state": bool(part.program.state),
        "is_quantized": any(
            node.op == "QuantizeV2" or node.op.startswith("Quantized")
            for nodes in (graph.node, *(function.node_def for function in graph.library.function))
            for node in nodes
        ),
    }
    return Extract(
        [str(edge) for edge in ends.outputs.values()],
        {str(edge): value.known for edge, value in ends.fixed.items()},
        lambda folder: Encoded(graph, part.source.payloads).write(folder / "graph.pb"),
        {name: str(edge) for edge, name in ends.declared.items()},
        plan,
    )


def _graph(part: Part) -> tuple[Any, Ends[Edge], list[Setup]]:
    """The nodes that `part` and its setups need, as a graph in which its tensors can be fetched."""
    source, request = part.source.chosen(replace(part.request, outputs=part.program.outputs))
    source, request = source.inlined(request)
    body, library, ends = source.body, source.library, source.resolve(request)
    needed = body.prune(ends.outputs.values(), ends.given)
    setups = source.setups(needed)
    nodes = {node.name: node for node in needed}
    _refuse_effects(library.with_callees(needed), library.definitions)
    for setup in setups:
        steps = setup.nodes()
        _refuse_effects(library.with_callees(steps), {*library.definitions, *setup.mappings})
        nodes.update((node.name, node) for node in steps)
    dtypes = {edge: tensor_type(type).dtype for edge, type in ends.given.items()}
    dtypes.update({edge: STRING for setup in setups for edge in setup.feeds})
    graph = _subgraph(source.graph_def, list(nodes.values()), library, dtypes)
    if part.calls:
        inline_calls(graph, part.calls)
    return graph, ends, setups


def _refuse_effects(nodes: Iterable[SourceNode], allowed: Collection[str]) -> None:
    """Keep from TensorFlow any op with effects that graphferry does not know to be harmless.

    An import does not vouch for it: it may lie in a dead branch, or have a user's override.
    """
    for node in nodes:
        has_effects = node.is_unsafe or (node.signature and node.signature.is_stateful)
        is_known = node.op in allowed or tensorflow_table().find(node.op)
        prints_to_file = node.op == "PrintV2" and node.attr("output_stream") not in CONSOLE_STREAMS
        if prints_to_file or (has_effects and not is_known):
            raise GraphFerryError(
                f"node {node.name!r} ({printable(node.op)}) may touch files or run Python, so the "
                "graph is not given to TensorFlow; cut it out, or convert with --no-verify"
            )


def _subgraph(
    graph_def: Any, nodes: Sequence[SourceNode], library: Library, given: Mapping[Edge, DType]
) -> Any:
    """A graph of `nodes` alone, in which each tensor of `given` can still be fed by its name."""
    graph = message("GraphDef")(versions=graph_def.versions)
    graph.node.extend(node.proto for node in nodes)
    for name in dict.fromkeys(f for node in library.with_callees(nodes) for f in node.callees()):
        function = graph.library.function.add()
        function.CopyFrom(library.definitions[name])
        del function.node_def[:]
        function.node_def.extend(node.proto for node in library.needed(name))
    present = {node.name for node in nodes}
    for name in dict.fromkeys(edge.node for edge in given if edge.node not in present):
        ports = {edge.port: dtype for edge, dtype in given.items() if edge.node == name}
        _add_stand_in(graph, name, ports)
        present.add(name)
    for node in graph.node:
        node.input[:] = [text for text in node.input if text[0] != "^" or text[1:] in present]
    for node in (*graph.node, *(node for f in graph.library.function for node in f.node_def)):
        node.ClearField("device")
        for name in ("_class", "_output_shapes"):
            node.attr.pop(name, None)
    return graph


def isolate(part: Part, name: str, known: Mapping[str, Any]) -> Reproducer:
    """A graph from placeholders for what the tensor `name` reads to that tensor."""
    graph_def, ends, _ = _graph(part)
    library = Library(graph_def)
    body = Body(graph_def.node, library)
    # Constants stay in the model, since many ops need theirs before the run.
    constants = {n for n, tensor in part.tensors.items() if tensor.op_type == "Const"}
    values = {**known, **{str(e): known[key] for e, key in ends.declared.items() if key in known}}
    values |= {str(edge): value.known for edge, value in ends.fixed.items()}
    reads = (read for read in part.tensors[name].reads if read in values and read not in constants)
    given = {body.tensor(read): values[read] for read in reads}
    graph = _subgraph(graph_def, body.prune([body.tensor(name)], given), library, {})
    names = {edge: f"{edge.node}/output_{edge.port}" if edge.port else edge.node for edge in given}
    for node in graph.node:
        node.input[:] = [names.get(body.edge(text, node.name), text) for text in node.input]
    for edge, data in given.items():
        attrs = graph.node.add(name=names[edge], op="Placeholder").attr
        attrs["dtype"].type = encode_dtype(data.dtype)
        attrs["shape"].shape.SetInParent()
        for size in data.shape:
            attrs["shape"].shape.dim.add(size=size)
    feeds = {f"{names[edge]}:0": data for edge, data in given.items()}
    return Reproducer("model.pb", Encoded(graph, part.source.payloads).write, feeds)


def _add_stand_in(graph: Any, name: str, ports: Mapping[int, DType]) -> None:
    """A node in place of one that was cut away, with at least the outputs `ports`."""
    if list(ports) == [0]:
        graph.node.add(name=name, op="Placeholder").attr["dtype"].type = encode_dtype(ports[0])
        graph.node[-1].attr["shape"].shape.unknown_rank = True
        return
    filler = next(iter(ports.values()))
    dtypes = [ports.get(port, filler) for port in range(max(ports) + 1)]
    sources = [f"{name}/stand_in_{port}" for port in range(len(dtypes))]
    for source, dtype in zip(sources, dtypes, strict=True):
        _add_stand_in(graph, source, {0: dtype})
    node = graph.node.add(name=name, op="IdentityN", input=sources)
    node.attr["T"].list.type.extend(map(encode_dtype, dtypes))
