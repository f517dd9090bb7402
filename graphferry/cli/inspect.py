from __future__ import annotations

import shlex
import textwrap
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from graphferry.cli import options
from graphferry.cli.printing import show, show_json, show_table
from graphferry.errors import NoOpNameFoundException, counted

if TYPE_CHECKING:
    from graphferry.api.inspection import Inspection, Output


@click.command()
@options.model_options
@click.option("--graph", is_flag=True, help="Print the imported graph instead, node by node.")
def inspect(choice: options.ModelChoice, graph: bool, as_json: bool) -> None:
    """Show a model's inputs, outputs and ops, and what to do next."""
    from graphferry.api import inspection

    if graph:
        text = str(choice.imported().program)
        return show_json({"graph": text}) if as_json else show(text)
    found = inspection.inspect(choice.path, choice.request())
    survey = found.survey
    op_counts = dict(sorted(survey.op_counts.items(), key=lambda item: (-item[1], item[0])))
    next_command = shlex.join(["graphferry", *_next_words(choice, found)])
    if as_json:
        show_json(
            {
                "format": survey.format,
                "signatures": list(survey.signatures),
                "inputs": {name: str(type) for name, type in found.inputs.items()},
                "outputs": [_described(output) for output in found.outputs],
                "op_counts": op_counts,
                "parameter_bytes": survey.parameter_bytes,
                "notes": list(found.notes),
                "next": next_command,
            }
        )
        return

    from rich.filesize import decimal

    show(f"{choice.path}: {survey.format}, {decimal(survey.parameter_bytes)} of parameters")
    if survey.signatures:
        show("\nSignatures")
        show_table([key] for key in survey.signatures)
    show("\nInputs" if found.inputs else "\nNo inputs")
    show_table(found.inputs.items())
    show("\nOutputs" if choice.output else "\nLikely outputs")
    show_table((o.name, o.type or ("blocked" if o.blocker else "not tried")) for o in found.outputs)
    show(f"\nOps ({counted(sum(op_counts.values()), 'node')})")
    show_table((op, f"{count:,}") for op, count in op_counts.items())
    blocked: dict[str, list[str]] = {}
    for output in found.outputs:
        if output.blocker:
            blocked.setdefault(str(output.blocker), []).append(repr(output.name))
    for blocker, names in blocked.items():
        show(f"\nWhat blocks {', '.join(names)}\n{textwrap.indent(blocker, '  ')}")
    for note in found.notes:
        show(f"\nNote\n{textwrap.fill(note, 100, initial_indent='  ', subsequent_indent='  ')}")
    show("\nNext")
    show_table([[next_command]])


def _unmapped(output: Output) -> dict[str, list[str]]:
    return output.blocker.ops if isinstance(output.blocker, NoOpNameFoundException) else {}


def _described(output: Output) -> dict[str, Any]:
    return {
        "name": output.name,
        "type": output.type and str(output.type),
        "blocked_by": output.blocker and str(output.blocker),
        "unmapped_ops": _unmapped(output),
    }


def _next_words(choice: options.ModelChoice, found: Inspection) -> list[str]:
    path = choice.word
    working = [output.name for output in found.outputs if output.type]
    if not working:
        blocker = next((o.blocker for o in found.outputs if _unmapped(o)), None)
        if not isinstance(blocker, NoOpNameFoundException):
            return ["inspect", "--help"]
        if blocker.stop_before:
            return ["inspect", path, *replace(choice, output=blocker.stop_before).words()]
        if blocker.start_after:
            return [
                "inspect",
                path,
                *replace(choice, cut=[*choice.cut, *blocker.start_after]).words(),
            ]
        return ["ops"]
    if len(working) < len(found.outputs):
        choice = replace(choice, output=working)
    if choice.path.suffix.lower() == ".ferry":
        feeds = [word for name in found.inputs for word in ("--input", f"{name}=FILE.npy")]
        return ["run", path, *choice.words(), *feeds]
    return ["convert", path, "-o", f"{choice.path.stem or 'model'}.ferry", *choice.words()]
