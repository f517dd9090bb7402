"""Bringing the document of an older `.ferry` file, or of an older pickle, up to the current version.

To change the format, or an op in a way that changes what a stored node means, append a step to
`_STEPS`. That raises `VERSION`. The reader then only ever sees the current form.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.formats.ferry.records import checked

Document = dict[str, Any]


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
