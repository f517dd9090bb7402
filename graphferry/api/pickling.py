"""A model as plain data for pickle: the document of a `.ferry` file, beside flat byte arrays.

Pickle would recurse once for each node of a graph. It sends the arrays out of band under protocol 5.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.formats.ferry.container import packed, unpacked
from graphferry.formats.ferry.migrations import VERSION, migrated
from graphferry.formats.ferry.reading import FerryFile
from graphferry.formats.ferry.writing import encode
from graphferry.graph import OPS, Program
from graphferry.graph.dtypes import Array
from graphferry.limits import Limits, current_limits

if TYPE_CHECKING:
    from graphferry.api.model import Model


def encoded(program: Program) -> tuple[str, list[Array]]:
    for node in program.graph.walk():
        if OPS.get(node.op.name) is not node.op:
            raise GraphFerryError(
                f"the model cannot be pickled: its op {node.op.name!r} is not registered, and ops "
                "travel by name; declare it with gf.primitive or gf.composite (docs/extending.md)"
            )
    document, tensors = encode(program)
    pairs = [packed(tensor) for tensor in tensors]
    document |= {"version": VERSION, "tensors": [record for record, _ in pairs]}
    payloads = [np.frombuffer(payload, np.uint8) for _, payload in pairs]
    return json.dumps(document, separators=(",", ":")), payloads


def restored(
    kind: type[Model],
    text: str,
    payloads: Sequence[Any],
    jit: bool,
    threads: int | None,
    limits: dict[str, int] | None = None,
) -> Model:
    document = json.loads(text)
    if document["version"] > VERSION:
        raise GraphFerryError("the model was pickled by a newer graphferry; upgrade this one")
    with (Limits(**limits) if limits else current_limits()).applied():
        document = migrated(document, document["version"])
        pairs = zip(document["tensors"], payloads, strict=True)
        tensors = [unpacked(record, memoryview(payload)) for record, payload in pairs]
        return kind(
            FerryFile(Path("the pickled model"), (document, tensors)).program(), jit, threads
        )
