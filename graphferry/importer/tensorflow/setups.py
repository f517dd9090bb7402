"""The part of a model's restore and initialisation ops that its outputs need.

A saved graph also sets up optimisers, input pipelines and summary writers. Leaving those out
saves reading them, and keeps their ops from blocking the import.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphferry.formats.advice import reachable
from graphferry.formats.tensorflow.tensors import decode_text, encode_dtype
from graphferry.importer.tensorflow.frames import FRAME_OPS
from graphferry.importer.tensorflow.nodes import CONTROL, Body, Edge, SourceNode

_ONLY_READ = ("ReadVariableOp", "VarIsInitializedOp", "IsVariableInitialized")


@dataclass(frozen=True)
class Setup:
    """Nodes to run once, before the model is used."""

    body: Body
    """The model's graph, or a variant of it in which the nodes that the outputs need are the same."""
    steps: Sequence[Edge]
    feeds: Mapping[Edge, str] = field(default_factory=dict)
    """Paths, relative to the model's folder."""
    mappings: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """For ops that are allowed here alone."""

    def nodes(self) -> list[SourceNode]:
        return self.body.prune(self.steps, self.feeds)


def resources(body: Body, nodes: Sequence[SourceNode]) -> set[str]:
    """The names by which `nodes`, and the functions that they call, may share resources."""
    inner = body.library.with_callees(nodes)
    shared = (
        node.proto.attr["shared_name"].s for node in inner if "shared_name" in node.proto.attr
    )
    return {*map(decode_text, filter(None, shared)), *(n.name for n in inner if _may_declare(n))}


def _may_declare(node: SourceNode) -> bool:
    if node.signature is None or node.callees():
        return True
    handle = encode_dtype("resource")
    return any(arg.is_ref or arg.type == handle for arg in node.signature.output_arg)


def needed_steps(body: Body, targets: Sequence[Edge], wanted: set[str]) -> list[Edge]:
    """Of the nodes that `targets` run, those that may write to the resources `wanted`.

    The resources that those nodes use in turn are added to `wanted`.
    """
    nodes = body.prune(targets, ())
    declared = {node: resources(body, [node]) for node in nodes if _may_declare(node)}
    while True:
        holders = [node for node, names in declared.items() if not wanted.isdisjoint(names)]
        steps = [Edge(node.name, CONTROL) for node in _writers(nodes, holders)]
        if any(node.op in FRAME_OPS for node in body.prune(steps, ())):
            # A step inside a branch or a loop cannot be run alone.
            steps = list(targets)
        if (used := resources(body, body.prune(steps, ()))) <= wanted:
            return steps
        wanted |= used


def _writers(nodes: Sequence[SourceNode], holders: Collection[SourceNode]) -> list[SourceNode]:
    """Those of `nodes` that are given a handle of `holders`, or declare one in a function."""
    readers: dict[str, list[SourceNode]] = {}
    for node in nodes:
        for edge in node.inputs:
            readers.setdefault(edge.node, []).append(node)

    def given_its_handle(node: SourceNode) -> Iterable[SourceNode]:
        users = [user for user in readers.get(node.name, ()) if user.op not in _ONLY_READ]
        if node.signature is None or "resource" in (node.output_dtypes() or ()):
            return users
        # Other ops take a reference for its value.
        is_reference = any(arg.is_ref for arg in node.signature.output_arg)
        return filter(_takes_reference, users) if is_reference else ()

    found = reachable(holders, given_its_handle)
    return [node for node in nodes if node in found and (node.inputs or node.callees())]


def _takes_reference(node: SourceNode) -> bool:
    return node.signature is None or any(arg.is_ref for arg in node.signature.input_arg)
