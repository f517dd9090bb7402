"""The report's two figures, as SVG. Each mark links to its row, whose id is `t` and its position."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphferry.errors import printable

if TYPE_CHECKING:
    from graphferry.parity.reports.report import Comparison

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 290, 48, 540, 12, 262
_BOX_WIDTH, _BOX_HEIGHT, _COLUMN, _ROW = 172, 38, 184, 62
_LEVELS, _MOST_IN_A_LEVEL, _MOST_LETTERS = 2, 3, 23


def text(words: str) -> str:
    """`words` as markup that shows them as they are."""
    return html.escape(printable(words))


def number(value: float | None) -> str:
    return "" if value is None else "0" if value == 0 else f"{value:.1e}"


def error_plot(rows: Sequence[Comparison]) -> str:
    """Errors on a logarithmic scale, with zero on the floor and other failures on the ceiling."""
    figures = [v for row in rows for v in (row.error, row.own_error, row.tolerance) if v]
    powers = [math.log10(figure) for figure in figures if math.isfinite(figure)] or [-8, -3]
    high = math.ceil(max(powers))
    low = max(math.floor(min(powers)), high - 18) - 1

    def x(position: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (position + 0.5) / len(rows), 1)

    def y(value: float) -> float:
        power = min(max(math.log10(value), low), high) if value else low
        return round(_BOTTOM - (_BOTTOM - _TOP) * (power - low) / (high - low), 1)

    def line(kind: str, values: Sequence[float | None]) -> str:
        points = [(x(i), y(value)) for i, value in enumerate(values) if value is not None]
        if points and kind == "tolerance":
            points = [(_LEFT, points[0][1]), *points, (_RIGHT, points[-1][1])]
        return f'<polyline class="{kind}" points="{" ".join(f"{a},{b}" for a, b in points)}"/>'

    parts = []
    for power in range(low, high + 1, 1 + (high - low) // 10):
        level = y(10.0**power)
        parts.append(
            f'<path class="grid" d="M{_LEFT} {level}H{_RIGHT}"/><text class="end" '
            f'x="{_LEFT - 6}" y="{level + 4}">{0 if power == low else f"1e{power}"}</text>'
        )
    for position in {round(step * (len(rows) - 1) / 4) for step in range(5)}:
        parts.append(f'<text x="{x(position)}" y="{_BOTTOM + 20}">{position + 1}</text>')
    parts.append(line("tolerance", [row.tolerance for row in rows]))
    if has_own := any(row.own_error is not None for row in rows):
        parts.append(line("accumulated", [row.error for row in rows]))
    # Failures are drawn last, so that no other mark hides them.
    for position, row in sorted(enumerate(rows), key=lambda item: not item[1].ok):
        value = row.error if row.own_error is None else row.own_error
        if not row.ok:
            value = next(
                (v for v in (value, row.error) if (v or 0) > (row.tolerance or 0)), math.inf
            )
        if value is not None:
            radius = 5 if not row.ok else 3 if len(rows) < 200 else 1.5
            parts.append(
                f'<a href="#t{position}" tabindex="-1"><circle class="{row.status}" '
                f'cx="{x(position)}" cy="{y(value)}" r="{radius}"/>{_tooltip(row)}</a>'
            )
    keys = {"ok": "&#9679; own error" if has_own else "&#9679; error"}
    keys |= {row.status: f"&#9679; {row.status}" for row in rows if row.status != "ok"}
    keys |= {"accumulated": "&#9473; accumulated"} if has_own else {}
    keys |= {"tolerance": "&#9476; tolerance"}
    legend = "".join(f'<span class="{kind}">{label}</span>' for kind, label in keys.items())
    return f'{_svg(parts, _HEIGHT, "Error by tensor")}<p class="legend">{legend}</p>'


def neighbourhood(rows: Sequence[Comparison], focus: Comparison) -> str:
    """`focus`, under what it is computed from and over what is computed from it."""
    positions = {row.name: position for position, row in reversed(list(enumerate(rows)))}
    reads = {name: rows[position].reads for name, position in positions.items()}
    readers: dict[str, list[str]] = {}
    for name, sources in reads.items():
        for source in sources:
            readers.setdefault(source, []).append(name)
    before, hidden_before = _levels(focus.name, reads)
    after, hidden_after = _levels(focus.name, readers)
    levels = [*reversed(before), [focus.name], *after]
    places = {
        name: (_WIDTH / 2 + (column - (len(level) - 1) / 2) * _COLUMN, 4 + depth * _ROW)
        for depth, level in enumerate(levels)
        for column, name in enumerate(level)
    }
    parts = []
    for name, (x, y) in places.items():
        for start, top in (places[source] for source in reads.get(name, ()) if source in places):
            bottom = top + _BOX_HEIGHT
            # An edge that skips a level, or stays in one, bends around the boxes in its way.
            bend = 0 if y - top == _ROW else _COLUMN * 0.7
            curve = f"C{start + bend} {bottom + 12} {x + bend} {y - 16} {x} {y - 4}"
            parts.append(f'<path class="edge" d="M{start} {bottom}{curve}m-3 -3l3 6l3 -6"/>')
    for name, (x, y) in places.items():
        parts.append(_box(name, x, y, rows, positions.get(name), name == focus.name))
    figure = _svg(parts, (len(levels) - 1) * _ROW + _BOX_HEIGHT + 8, "Neighbouring tensors")
    hidden = hidden_before + hidden_after
    return figure + (f'<p class="legend">{hidden:,} more at this distance</p>' if hidden else "")


def _levels(start: str, links: Mapping[str, Sequence[str]]) -> tuple[list[list[str]], int]:
    """The names at each distance from `start`, and how many there was no room for."""
    levels, seen, hidden = [[start]], {start}, 0
    for _ in range(_LEVELS):
        linked = dict.fromkeys(other for name in levels[-1] for other in links.get(name, ()))
        if fresh := [name for name in linked if name not in seen]:
            levels.append(fresh[:_MOST_IN_A_LEVEL])
            hidden += len(fresh[_MOST_IN_A_LEVEL:])
            seen.update(fresh)
    return levels[1:], hidden


def _box(
    name: str, x: float, y: float, rows: Sequence[Comparison], position: int | None, is_focus: bool
) -> str:
    row = None if position is None else rows[position]
    kind = "input" if row is None else row.status
    detail = "input" if row is None else f"{row.op_type}  {number(row.error)}"
    shapes = (
        f'<rect class="{kind}{" focus" if is_focus else ""}" x="{x - _BOX_WIDTH / 2}" y="{y}" '
        f'width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="6"/>'
        f'<text class="name" x="{x}" y="{y + 16}">{_short(name)}</text>'
        f'<text x="{x}" y="{y + 31}">{_short(detail)}</text>'
    )
    if row is None:
        return f"<g>{shapes}<title>{text(name)}</title></g>"
    return f'<a href="#t{position}">{shapes}{_tooltip(row)}</a>'


def _short(words: str) -> str:
    """The end of a long name tells it from its neighbours."""
    return text(words if len(words) <= _MOST_LETTERS else "\u2026" + words[1 - _MOST_LETTERS :])


def _tooltip(row: Comparison) -> str:
    return f"<title>{text(str(row))}</title>"


def _svg(parts: Sequence[str], height: int, label: str) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" aria-label="{label}">{"".join(parts)}</svg>'
