"""TFLite's schema, as scripts/generate_tflite_schema.py recorded it."""

from __future__ import annotations

import json
from importlib.resources import files
from typing import Any, NamedTuple

Record = dict[str, Any]
"""A table, by the schema's names for its fields.

An enum is the name of its member, a vector of numbers is an array, and any other vector is a list.
A union is two fields: `x` is a record, and `x_type` is the name of its table.
"""


class Field(NamedTuple):
    slot: int
    type: str
    """The name of a NumPy dtype or of a table, or "string" or "union"."""
    vector: bool = False
    default: Any = None
    enum: str | None = None


_SCHEMA = json.loads(files(__package__).joinpath("schema.json").read_text())

LITERT_VERSION: str = _SCHEMA["source"]["version"]
ENUMS: dict[str, dict[str, int]] = _SCHEMA["enums"]
TABLES: dict[str, dict[str, Field]] = {
    table: {name: Field(**field) for name, field in fields.items()}
    for table, fields in _SCHEMA["tables"].items()
}
OPTIONS: dict[str, str | None] = _SCHEMA["options"]
"""Every builtin operator, with the name of the table that holds its options."""
_MEMBERS = {enum: {code: name for name, code in codes.items()} for enum, codes in ENUMS.items()}
_LAST_SHORT_CODE = ENUMS["BuiltinOperator"]["PLACEHOLDER_FOR_GREATER_OP_CODES"]


def member(enum: str, code: int) -> str | int:
    """The name for `code`, or the number itself if it comes from a newer schema."""
    return _MEMBERS[enum].get(code, code)


def defaults(table: str) -> Record:
    """The record of a table in which nothing is set. Vectors, strings and tables are None."""
    return {
        name: member(field.enum, field.default) if field.enum else field.default
        for name, field in TABLES[table].items()
    }


def operator_code(name: str, version: int = 1) -> Record:
    """The `OperatorCode` of a builtin operator, in both the old field and the new one."""
    short = min(ENUMS["BuiltinOperator"][name], _LAST_SHORT_CODE)
    return {"builtin_code": name, "deprecated_builtin_code": short, "version": version}


def operator_name(code: Record) -> str:
    """The builtin's name in an `OperatorCode`, or the name of a custom operator."""
    number: Any = ENUMS["BuiltinOperator"].get(code["builtin_code"], code["builtin_code"])
    name = member("BuiltinOperator", max(number, code["deprecated_builtin_code"]))
    if name == "CUSTOM":
        return code["custom_code"] or name
    return name if isinstance(name, str) else f"BUILTIN_{name}"


def options_fields(name: str, options: Record) -> Record:
    """The fields of an `Operator` that give the builtin `name` these options."""
    if (table := OPTIONS[name]) is None:
        return {}
    union = "builtin_options" if table in ENUMS["BuiltinOptions"] else "builtin_options_2"
    return {f"{union}_type": table, union: options}
