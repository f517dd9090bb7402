"""The graph that restores a model from its checkpoint: its own saver, and what that leaves out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.formats.tensorflow.bundle import Checkpoint
from graphferry.formats.tensorflow.schema import message
from graphferry.formats.tensorflow.tensors import encode_tensor
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import STRING, as_array
from graphferry.importer.ordering import check_calls
from graphferry.importer.tensorflow.inlining import inlinable_body, inlined
from graphferry.importer.tensorflow.nodes import CONTROL, Body, Edge, Library, SourceNode


class GraphEditor:
    """Adds and replaces nodes in a variant of a graph, whose own nodes stay as they are."""

    def __init__(self, protos: Sequence[Any]) -> None:
        self.protos = {proto.name: proto for proto in protos}

    def add(self, name: str, op: str, inputs: Sequence[str] = (), **attrs: Any) -> str:
        """Each attribute is the fields of an AttrValue. The result is the name that was free."""
        while name in self.protos:
            name += "_"
        self.protos[name] = message("NodeDef")(name=name, op=op, input=inputs, attr=attrs)
        return name

    def add_strings(self, name: str, data: Any) -> str:
        tensor = encode_tensor(as_array(data, STRING))
        return self.add(name, "Const", dtype={"type": tensor["dtype"]}, value={"tensor": tensor})

    def edit(self, name: str) -> Any:
        """A copy of a node, which takes its place."""
        original, self.protos[name] = self.protos[name], message("NodeDef")()
        self.protos[name].CopyFrom(original)
        return self.protos[name]


class RestoreGraph(GraphEditor):
    def __init__(self, body: Body, library: Library, prefix: str) -> None:
        super().__init__([node.proto for node in body])
        self.library, self.prefix = library, prefix
        self.targets: list[Edge] = []

    def body(self) -> Body:
        return Body(list(self.protos.values()), self.library)

    def add_saver(self, target: Edge, kept: Collection[str]) -> None:
        """Run a saver's restore op. Its calls, but for those `kept`, are inlined to be pruned."""
        self.targets.append(target)
        body = self.body()
        check_calls(
            [node.callees() for node in self._nodes_of(body)],
            lambda name: [node.callees() for node in self.library.needed(name)],
        )
        while calls := [
            node
            for node in self._nodes_of(body)
            if node.name not in kept and inlinable_body(node, body, ())
            # A call that makes a resource may also be among the nodes of another setup.
            if "resource" not in (node.output_dtypes() or ())
        ]:
            nodes = (node for call in calls for node in inlined(call.proto, self.library))
            self.protos.update((node.name, node) for node in nodes)
            body = self.body()

    def _nodes_of(self, body: Body) -> list[SourceNode]:
        return body.prune(self.targets, ())

    def add_variable(self, variable: SourceNode, key: bytes, dtype: int, spec: bytes = b"") -> None:
        name = f"{variable.name}/restore"
        inputs = [variable.name, self._add_read(name, [key], [dtype], [spec])]
        if variable.op in ("Variable", "VariableV2"):
            step = self.add(name, "Assign", inputs, T={"type": dtype})
        else:
            step = self.add(name, "AssignVariableOp", inputs, dtype={"type": dtype})
        self.targets.append(Edge(step, CONTROL))

    def add_listed_variable(self, variable: SourceNode, part: Any) -> None:
        """Restore it as a default saver would: by its name, or as `part` of a larger variable."""
        key, spec = part.full_name or variable.name, ""
        if part.full_name:
            extents = (f"{a},{n}" for a, n in zip(part.var_offset, part.var_shape, strict=True))
            spec = " ".join([*map(str, part.full_shape), ":".join(extents)])
        dtype = variable.proto.attr.get("dtype")
        if dtype and variable.op in ("Variable", "VariableV2", "VarHandleOp"):
            self.add_variable(variable, key.encode(), dtype.type, spec.encode())

    def add_table(self, table: Edge, keys: Sequence[bytes], dtypes: Sequence[int]) -> None:
        name = f"{table.node}/restore"
        read = self._add_read(name, keys, dtypes, [b"", b""])
        types = {"Tin": {"type": dtypes[0]}, "Tout": {"type": dtypes[1]}}
        step = self.add(name, "LookupTableImportV2", [str(table), read, f"{read}:1"], **types)
        self.targets.append(Edge(step, CONTROL))

    def _add_read(
        self,
        name: str,
        keys: Sequence[bytes],
        dtypes: Sequence[int],
        specs: Sequence[bytes],
        prefix: str | None = None,
    ) -> str:
        inputs = [
            prefix or self.add_strings(f"{name}/prefix", self.prefix),
            self.add_strings(f"{name}/tensor_names", keys),
            self.add_strings(f"{name}/shape_and_slices", specs),
        ]
        return self.add(f"{name}/RestoreV2", "RestoreV2", inputs, dtypes={"list": {"type": dtypes}})

    def narrowed(self, steps: Sequence[Edge]) -> Body:
        """The graph in which no RestoreV2 reads a tensor that `steps` do not use."""
        body = self.body()
        nodes = body.prune(steps, ())
        used: dict[str, set[int]] = {}
        for edge in (edge for node in nodes for edge in node.inputs):
            used.setdefault(edge.node, set()).add(edge.port)
        moved: dict[Edge, str] = {}
        for node in nodes:
            if node.op == "RestoreV2" and node.name in used:
                moved |= self._add_narrower(body, node, sorted(used[node.name]))
        for node in nodes:
            if not moved.keys().isdisjoint(node.inputs):
                self.edit(node.name).input[:] = [
                    moved.get(body.edge(text, node.name), text) for text in node.proto.input
                ]
        return self.body()

    def _add_narrower(self, body: Body, node: SourceNode, ports: list[int]) -> dict[Edge, str]:
        """Add a RestoreV2 that gives only the outputs `ports` of `node`, and say where they are."""
        dtypes = node.proto.attr["dtypes"].list.type if node.output_dtypes() else []
        sources = [body.nodes[edge.node] for edge in node.inputs[1:]]
        lists = [source.attr("value") for source in sources if source.op == "Const"]
        is_plain = [(x.dtype, x.shape) for x in lists] == [(STRING, (len(dtypes),))] * 2
        if not is_plain or ports[-1] >= len(dtypes) or len(ports) == len(dtypes):
            return {}
        keys, specs = (x[ports].tolist() for x in lists)
        kept = [dtypes[port] for port in ports]
        read = self._add_read(node.name, keys, kept, specs, str(node.inputs[0]))
        return {Edge(node.name, port): f"{read}:{place}" for place, port in enumerate(ports)}


def restore_mappings(
    prefix: str, checkpoint: Callable[[], Checkpoint]
) -> dict[str, Callable[..., Any]]:
    """For the ops that read a checkpoint, which may read no other than the model's own."""

    def restore(path: Value, names: Value, slices: Value | None = None) -> list[Value]:
        if path.static("the checkpoint's path") != as_array(prefix).item():
            raise GraphFerryError("it reads another file than the model's own checkpoint")
        keys = _strings(names)
        specs = [b""] * len(keys) if slices is None else _strings(slices)
        return [constant(checkpoint().read(*pair)) for pair in zip(keys, specs, strict=True)]

    return dict.fromkeys(("RestoreV2", "RestoreSlice", "Restore"), restore)


def _strings(value: Value) -> list[bytes]:
    return list(as_array(value.static("what to restore"), STRING).flat)
