from __future__ import annotations

import time
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from graphferry.cli import options
from graphferry.cli.printing import show, show_json, show_table
from graphferry.errors import counted

if TYPE_CHECKING:
    from graphferry.runtime.profiling import Profile


@click.command()
@options.model_options
@options.input_option
@options.speed_options
@click.option(
    "--seconds",
    default=2.0,
    type=click.FloatRange(0, 3600),
    metavar="S",
    show_default=True,
    help="How long to time it.",
)
@click.option(
    "--top",
    default=10,
    type=click.IntRange(min=1),
    metavar="N",
    show_default=True,
    help="Rows in each table.",
)
def bench(
    choice: options.ModelChoice,
    files: options.InputFiles,
    jit: bool,
    threads: int | None,
    seconds: float,
    top: int,
    as_json: bool,
) -> None:
    """Measure a model's latency and memory, and where its time goes."""
    from graphferry.api.model import Model
    from graphferry.graph.types import type_of
    from graphferry.parity.inputs import generate_feeds
    from graphferry.runtime.profiling import profile

    start = time.perf_counter()
    imported = choice.imported()
    model, load_seconds = Model(imported.program, jit, threads), time.perf_counter() - start
    feeds = options.given_feeds(files, imported) or generate_feeds(model.program, 0, batch=1)
    args = model.arguments(feeds)
    found = profile(model.executor, [*args, *model.program.state.values()], seconds)
    summary = {
        "inputs": {
            name: str(type_of(x) if hasattr(x, "shape") else type)
            for (name, type), x in zip(model.inputs.items(), args, strict=True)
        },
        "load_seconds": load_seconds,
        "first_run_seconds": found.first_seconds,
        "median_seconds": found.median,
        "fastest_seconds": found.seconds[0],
        "slowest_seconds": found.seconds[-1],
        "runs": len(found.seconds),
        "constant_bytes": sum(x.known.nbytes for x in model.program.graph.constants()),
        "buffer_bytes": found.buffer_bytes,
        "passing_bytes": found.passing_bytes,
    }
    if as_json:
        nodes = [{"node": n, "op_type": op, "seconds": s} for (n, op), s in found.nodes.items()]
        show_json({**summary, "op_types": found.op_types, "nodes": nodes})
    else:
        _show(summary, found, top)


def _show(summary: dict[str, Any], found: Profile, top: int) -> None:
    from rich.filesize import decimal

    spread = f"{_time(found.seconds[0])} to {_time(found.seconds[-1])}"
    memory = [decimal(summary[f"{kind}_bytes"]) for kind in ("constant", "buffer", "passing")]
    rows = [
        ("inputs", ", ".join(map(" ".join, summary["inputs"].items())) or "none"),
        ("load", _time(summary["load_seconds"])),
        ("first run", _time(found.first_seconds)),
        (
            "latency",
            f"{_time(found.median)} (median of {counted(summary['runs'], 'run')}, {spread})",
        ),
        ("memory", "{} of constants, {} of buffers, and {} more during a run".format(*memory)),
    ]
    show_table(rows, indent="")
    total = sum(found.nodes.values()) or 1
    by_type = {(op_type,): seconds for op_type, seconds in found.op_types.items()}
    by_node = {(op_type, name): seconds for (name, op_type), seconds in found.nodes.items()}
    for title, times in (("op type", by_type), ("node", by_node)):
        show(f"\nTime by {title}" + (f" ({top} of {len(times):,})" if len(times) > top else ""))
        show_table(
            (f"{_time(seconds):>9}", f"{seconds / total:6.1%}", *labels)
            for labels, seconds in islice(times.items(), top)
        )


def _time(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:.{1 if seconds / size >= 10 else 2}f} {unit}"
