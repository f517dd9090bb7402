"""The nodes of an ONNX graph or function, and the order in which they can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from graphferry.errors import GraphFerryError
from graphferry.importer.dataflow import Dataflow
from graphferry.importer.naming import by_name
from graphferry.limits import check_limit


class FunctionKey(NamedTuple):
    domain: str
    name: str
    overload: str

    def __repr__(self) -> str:
        return repr(".".join(filter(None, self)))


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def versions_of(proto: Any) -> dict[str, int]:
    """The opset version of each domain that a model or a function imports."""
    return {domain_of(opset): opset.version for opset in proto.opset_import}


def _check_texts(texts: Iterable[Any]) -> None:
    """protobuf gives bytes for a string that is not valid UTF-8."""
    for text in texts:
        if not isinstance(text, str):
            raise GraphFerryError(f"the name {text!r:.60} is not valid UTF-8")


class SourceNode:
    def __init__(self, proto: Any, depth: int) -> None:
        self.proto = proto
        _check_texts((proto.name, proto.op_type, proto.domain, proto.overload, *proto.input))
        _check_texts((*proto.output, *(attr.name for attr in proto.attribute)))
        self.domain = domain_of(proto)
        self.op: str = f"{self.domain}.{proto.op_type}" if self.domain else proto.op_type
        self.outputs: list[str] = list(proto.output)
        # A node need not have a name, but what it computes does.
        self.name: str = proto.name or next(filter(None, self.outputs), proto.op_type)
        self.bodies = {a.name: Body(a.g, depth + 1) for a in proto.attribute if a.HasField("g")}

    @property
    def function_key(self) -> FunctionKey:
        return FunctionKey(self.domain, self.proto.op_type, self.proto.overload)

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from around it."""
        captured = (name for body in self.bodies.values() for name in body.captures)
        return list(filter(None, (*self.proto.input, *captured)))

    def __repr__(self) -> str:
        return repr(self.name)


class Body(Dataflow[SourceNode]):
    """A GraphProto or a FunctionProto."""

    def __init__(self, proto: Any, depth: int = 0) -> None:
        check_limit("nesting_depth", depth, "the nesting of conditionals and loops")
        check_limit("nodes", len(proto.node), "the number of nodes")
        self.proto = proto
        inputs = [getattr(item, "name", item) for item in proto.input]
        outputs = [getattr(item, "name", item) for item in proto.output]
        stored = [(tensor.name, tensor) for tensor in getattr(proto, "initializer", ())]
        stored += [(s.values.name, s) for s in getattr(proto, "sparse_initializer", ())]
        initializers = by_name(stored, "initializer")
        _check_texts((*inputs, *outputs, *initializers))
        super().__init__([SourceNode(n, depth) for n in proto.node], inputs, outputs, initializers)

    @cached_property
    def steps(self) -> list[SourceNode]:
        return self.needed(self.outputs)

    @cached_property
    def captures(self) -> list[str]:
        read = [*self.outputs, *(name for node in self.steps for name in node.reads)]
        return [name for name in dict.fromkeys(read) if name not in self.defined]


def walk(nodes: Sequence[SourceNode]) -> Iterator[SourceNode]:
    """`nodes` and the nodes that their subgraphs need."""
    for node in nodes:
        yield node
        for body in node.bodies.values():
            yield from walk(body.steps)
