"""Default threads beside one thread, on a busy machine: `python -m benchmarks.contention`."""

from __future__ import annotations

import subprocess
import sys
from contextlib import ExitStack

import click

from benchmarks.latency import OURS, in_turns
from benchmarks.workloads import WORKLOADS, source


@click.command(help=__doc__)
@click.option("--busy", default=2, type=click.IntRange(0), help="Other processes.")
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True)
def main(busy: int, rounds: int) -> None:
    engines = [engine + suffix for engine in OURS for suffix in ("", " on one thread")]
    for name in WORKLOADS:
        source(name)
        with ExitStack() as stack:
            for _ in range(busy):
                process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                stack.callback(stack.enter_context(process).kill)
            a, b, c, d = (t.seconds for t in in_turns([(e, name) for e in engines], 1, rounds))
        click.echo(f"{name}: {a / b:.2f}x, and with jit {c / d:.2f}x, the time with threads=1")


if __name__ == "__main__":
    main()
