from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import click

from graphferry.cli import options
from graphferry.cli.printing import show, show_json, show_table
from graphferry.errors import NoOpNameFoundException, suggestions

if TYPE_CHECKING:
    from graphferry.graph import Op
    from graphferry.mappings.table import MappingTable


@click.command()
@click.argument("name", required=False)
@options.json_option
@options.debug_option
def ops(name: str | None, as_json: bool) -> None:
    """List the supported ops, or look one up by any of its names."""
    from graphferry import ops as op_set
    from graphferry.formats.registry import FORMATS
    from graphferry.graph import OPS, Op
    from graphferry.mappings import stablehlo_table

    found = (format.mappings() for format in FORMATS.values() if format.mappings)
    tables = {table.framework.lower(): table for table in (*found, stablehlo_table())}
    functions = {op: key for key, op in vars(op_set).items() if isinstance(op, Op)}
    entries = {
        "graphferry": {
            key: _op_entry(op, functions.get(op), tables) for key, op in sorted(OPS.items())
        },
        **{framework: _source_entries(table) for framework, table in tables.items()},
    }
    if name is not None:
        entries["graphferry"] |= {
            key: entries["graphferry"][op.name] for op, key in functions.items() if key not in OPS
        }
        known = [key for group in entries.values() for key in group]
        if name not in known:
            message = f"no supported op is named {name!r}.{suggestions(name, known)}"
            raise NoOpNameFoundException(message, {name: []})
        entries = {owner: {name: group[name]} for owner, group in entries.items() if name in group}
    if as_json:
        show_json(entries)
        return
    for owner, group in entries.items():
        if name is not None:
            show(f"{name} ({owner})")
            show_table((field, _text(detail)) for field, detail in group[name].items())
        elif group:
            show(f"{owner} ({len(group)})")
            show_table((key, _summary(entry)) for key, entry in group.items())


def _op_entry(op: Op, function: str | None, tables: dict[str, MappingTable]) -> dict[str, Any]:
    from graphferry.graph import NoGradient

    return {
        "name": op.name,
        "function": function and f"gf.ops.{function}",
        "summary": " ".join((inspect.getdoc(op.function) or "").split("\n\n")[0].split()),
        "tier": "primitive" if op.kernel else "composite",
        "parameters": list(op.signature.parameters),
        "kind": op.kind.name,
        "number": op.number,
        **({"no gradient": op.grad.reason} if isinstance(op.grad, NoGradient) else {}),
        **{framework: table.names_for(op) for framework, table in tables.items()},
    }


def _source_entries(table: MappingTable) -> dict[str, dict[str, Any]]:
    rows: dict[str, tuple[Op | None, str]] = {name: (op, "") for name, op in table.aliases.items()}
    rows |= {name: (found[-1].op, found[-1].limits) for name, found in table.mappings.items()}
    return {
        name: {"imported as": op.name if op else "several ops", "limits": limits}
        for name, (op, limits) in sorted(rows.items())
    }


def _summary(entry: dict[str, Any]) -> str:
    if "tier" in entry:
        return f"{entry['tier']}  {entry['function'] or ''}"
    return f"-> {entry['imported as']}  {entry['limits']}"


def _text(detail: Any) -> str:
    text = ", ".join(detail) if isinstance(detail, list) else "" if detail is None else str(detail)
    return text or "-"
