"""The fields of the records in a `.ferry` document, which are checked before any is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphferry.graph.signatures import fits

Fields = Mapping[str, Any]
"""The annotation of each field. A name that ends in "?" is that of an optional field."""

DOCUMENT: Fields = {
    "inputs": list[dict],
    "outputs": list[str],
    "defaults": dict,
    "state": list[dict],
    "unused_inputs": list[dict],
    "fixed_weights": list[str],
    "metadata": dict,
    "graph": dict,
    "constants": list[dict],
}
GRAPH: Fields = {"inputs": int, "nodes": list[dict], "outputs": list[int], "names": dict}
NODE: Fields = {
    "op": str,
    "inputs": list[int],
    "outputs": int,
    "attrs?": dict,
    "graphs?": dict,
    "source?": tuple[str, str],
}
INPUT: Fields = {"name": str, "type": dict}
STATE: Fields = {**INPUT, "data": Any}
UNUSED_INPUT: Fields = {**INPUT, "position": int, "required": bool}
CONSTANT: Fields = {"data": Any, "name?": str, "type?": dict}
TENSOR: Fields = {
    "dtype": str,
    "shape": list[int],
    "stored_shape?": list[int],
    "offset": int,
    "bytes": int,
}


def checked(record: Any, fields: Fields) -> Any:
    """`record`, provided that it has `fields`. Otherwise a `ValueError`, as for other damage."""
    if not isinstance(record, dict):
        raise ValueError(f"{record!r:.40} is not a record")
    for field, annotation in fields.items():
        name = field.removesuffix("?")
        if name in record and not fits(record[name], annotation):
            raise ValueError(f"{record[name]!r:.40} is not valid as {name!r}")
        if name not in record and name == field:
            raise ValueError(f"it lacks {name!r}")
    return record
