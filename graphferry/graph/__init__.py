"""The graph that every model becomes, and the means to build, rewrite and interpret one."""

from graphferry.graph.builder import Builder, current_builder, subgraph
from graphferry.graph.core import OPS, Graph, Node, Source, Value, constant
from graphferry.graph.op import Kind, NoGradient, Op, composite, primitive
from graphferry.graph.program import Program
from graphferry.graph.rewrite import inline, rewrite
from graphferry.graph.types import OptionalType, SequenceType, Shape, TensorType, Type

__all__ = [
    "OPS",
    "Builder",
    "Graph",
    "Kind",
    "NoGradient",
    "Node",
    "Op",
    "OptionalType",
    "Program",
    "SequenceType",
    "Shape",
    "Source",
    "TensorType",
    "Type",
    "Value",
    "composite",
    "constant",
    "current_builder",
    "inline",
    "primitive",
    "rewrite",
    "subgraph",
]
