"""Bringing the document of an older `.ferry` file, or of an older pickle, up to the current version.

To change the format, or an op in a way that changes what a stored node means, append a step to
`_STEPS`. That raises `VERSION`. The reader then only ever sees the current form.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.formats.ferry.records import GRAPH, NODE, checked
from graphferry.limits import check_limit

Document = dict[str, Any]


def stored_nodes(graph: Document, depth: int = 0) -> Iterator[Document]:
    """The records of the nodes of a stored graph and of its subgraphs."""
    check_limit("nesting_depth", depth, "the nesting of conditionals and loops")
    for node in checked(graph, GRAPH)["nodes"]:
        yield checked(node, NODE)
        for subgraph in node.get("graphs", {}).values():
            yield from stored_nodes(subgraph, depth + 1)


def change_op(
    document: Document, op: str, name: str = "", attrs: Callable[[Document], Document] = dict
) -> Document:
    """A copy of `document` in which `op` has a new `name`, or has `attrs(its stored attributes)`.

    An attribute that is read at run time is shown to `attrs` as a marker, which it must pass on.
    """
    document = copy.deepcopy(document)
    for node in stored_nodes(document["graph"]):
        stored = node.get("attrs", {})
        if node["op"] == op:
            node.update(op=name or op, attrs=attrs(stored))
        elif node["op"] == "late_bound" and stored.get("op") == op:
            markers = {key: object() for key in stored["late"]}
            new = attrs(dict(stored["fixed"]) | markers)
            late = [key for marker in markers.values() for key in new if new[key] is marker]
            fixed = [[key, attr] for key, attr in new.items() if key not in late]
            stored.update(op=name or op, late=late, fixed=fixed)
    return document


def _from_version_1(document: Document) -> Document:
    """Version 1 has only the names of unused inputs, so exports cannot declare them."""
    names = checked(document, {"unused_inputs": list[str]})["unused_inputs"]
    unused = [{"name": name} for name in names]
    return {**document, "unused_inputs": unused, "fixed_weights": [], "metadata": {}}


_STEPS: tuple[Callable[[Document], Document], ...] = (_from_version_1,)
"""The first takes version 1 to version 2, and so on."""
VERSION = len(_STEPS) + 1


def check_version(version: int) -> None:
    if version > VERSION:
        raise GraphFerryError(
            f"it has format version {version}, and this graphferry reads versions up to "
            f"{VERSION}; upgrade graphferry to open it"
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")


def migrated(document: Document, version: int) -> Document:
    """`document`, which was written as `version`, in the form of `VERSION`."""
    check_version(version)
    for step in _STEPS[version - 1 :]:
        document = step(document)
    return document
