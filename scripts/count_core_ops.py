"""List the ops that a numeric back end must implement: `python -m scripts.count_core_ops`."""

from __future__ import annotations

from graphferry import ops
from graphferry.graph import OPS, Op

_NOT_NUMERIC = (
    *("strings", "encodings", "hashing", "tokens", "printing", "examples", "serialization"),
    *("image_decoding", "image_encoding", "jpeg_windows", "audio", "compression"),
)
"""The families that work on text, or that encode and decode files and messages."""


def core_ops() -> list[Op]:
    """The numeric ops that have no decomposition. A back end receives every other one expanded."""
    left_out = {f"{ops.__name__}.{family}" for family in _NOT_NUMERIC}
    return [
        op
        for op in OPS.values()
        if op.is_builtin and op.decomposition is None and op.function.__module__ not in left_out
    ]


if __name__ == "__main__":
    print(*sorted(op.name for op in core_ops()))
    print(f"{len(core_ops())} of {len(OPS)} ops")
