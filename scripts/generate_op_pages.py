"""Write the docs page that lists the supported ops: `python scripts/generate_op_pages.py`."""

from __future__ import annotations

import textwrap
from pathlib import Path

from graphferry.mappings import (
    keras_table,
    onnx_table,
    stablehlo_table,
    tensorflow_table,
    tflite_table,
)
from graphferry.mappings.table import MappingTable

PAGE = Path(__file__).parent.parent / "docs" / "supported-ops.md"
INTRODUCTION = """\
# Supported ops

<!-- Written by scripts/generate_op_pages.py from the mapping tables. -->

An op is supported with all its attributes and dtypes, but for the limits listed. Anything else is
refused by name. `graphferry ops NAME` shows one op, and [Adding an op](extending.md) shows how to
add one.
"""


def section(table: MappingTable) -> str:
    names = sorted(table.mappings)
    limited: dict[str, list[str]] = {}
    for name in names:
        for limits in dict.fromkeys(m.limits for m in table.mappings[name] if m.limits):
            limited.setdefault(limits, []).append(name)
    rows = "".join(f"| {', '.join(ops)} | {limits} |\n" for limits, ops in limited.items())
    listing = textwrap.fill(", ".join(names), 100)
    heading = f"## {table.framework}: {len(names)} op types"
    return f"\n{heading}\n\n{listing}\n\n| Op | Limits |\n|---|---|\n{rows}"


def page() -> str:
    tables = (tensorflow_table(), onnx_table(), tflite_table(), keras_table(), stablehlo_table())
    return INTRODUCTION + "".join(section(table) for table in tables if table.mappings)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
