"""A report as one web page. It is drawn here, and its script only sorts and filters the table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

from graphferry.errors import counted
from graphferry.files import staged
from graphferry.parity.reports.html_figures import error_plot, neighbourhood, number, text

if TYPE_CHECKING:
    from graphferry.parity.reports.report import Comparison, Report


def write_page(report: Report, path: Path) -> None:
    with staged(path) as temporary:
        temporary.write_text(page(report), encoding="utf-8")


def page(report: Report) -> str:
    rows = _rows(report)
    first = report.first_divergence
    focus = first or max(rows, key=lambda row: row.error or 0)
    facts = {"Compared": report.subject, "With": report.reference, "On": report.inputs}
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        status="ok" if report.ok else "differs",
        verdict=report.verdict.capitalize(),
        finding=_finding(report),
        facts="".join(f"<dt>{key}</dt><dd>{text(fact)}</dd>" for key, fact in facts.items()),
        warnings="".join(f'<p class="warning">{text(each)}</p>' for each in report.warnings),
        figures=_figures(report, rows, focus),
        table="" if any(row.own_error is not None for row in rows) else "one-error",
        count=counted(len(rows), "tensor"),
        rows="\n".join(_row(i, row, row.name in report.outputs) for i, row in enumerate(rows)),
    )


def _rows(report: Report) -> list[Comparison]:
    """The tensors, with the outputs' failures; then the outputs that are not among them."""
    rows = {tensor.name: tensor for tensor in report.tensors}
    for name, output in report.outputs.items():
        row = rows.setdefault(name, output)
        if row.ok and not output.ok:
            rows[name] = replace(output, reads=row.reads, own_error=row.own_error)
    return list(rows.values())


def _finding(report: Report) -> str:
    if (first := report.first_divergence) is None:
        if report.unproven:
            return text(f"No difference was found, but {report.unproven}.")
        compared = counted(len(report.tensors or report.outputs), "tensor")
        scope = "No node is at fault" if report.tensors else "The outputs match"
        return f"{scope}: {compared} compared."
    op_type = f" ({text(first.op_type)})" if first.op_type else ""
    where = "First divergence" if first in report.tensors else "First output that differs"
    return f"{where}: <code>{text(first.node)}</code>{op_type}<br>{text(first.problem or '')}"


def _figures(report: Report, rows: Sequence[Comparison], focus: Comparison) -> str:
    title = "Error along the graph" if report.tensors else "Error of each output"
    plot = f"<section><h2>{title}</h2>{error_plot(rows)}</section>"
    if not report.tensors:
        return plot
    title = "Around the divergence" if report.first_divergence else "Around the largest error"
    return f"{plot}<section><h2>{title}</h2>{neighbourhood(rows, focus)}</section>"


def _row(position: int, row: Comparison, is_output: bool) -> str:
    remarks = [row.problem, row.note, row.is_random and "random: only shape and dtype compared"]
    figures = "".join(
        f'<td class="number" data-key="{-1 if value is None else min(value, 1e300)}">'
        f"{number(value)}</td>"
        for value in (row.error, row.own_error, row.tolerance)
    )
    return (
        f'<tr id="t{position}" class="{row.status}">'
        f'<td class="number" data-key="{position}">{position + 1}</td>'
        f'<td class="name">{text(row.name)}{" <small>output</small>" if is_output else ""}</td>'
        f'<td>{text(row.op_type)}</td><td class="type">{text(row.type)}</td>{figures}'
        f"<td><b>{row.status}</b> "
        f"<small>{text('; '.join(remark for remark in remarks if remark))}</small></td></tr>"
    )
