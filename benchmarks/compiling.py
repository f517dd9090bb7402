"""The first answer with `jit`, beside the default's: `python -m benchmarks.compiling`."""

from __future__ import annotations

import os
import tempfile
from functools import partial

import click

from benchmarks import workloads
from benchmarks.processes import Usage, run_engine
from benchmarks.startup import compare


def first_answer(engine: str, name: str) -> Usage:
    return run_engine(engine, workloads.source(name), workloads.inputs(name, 1))[0]


@click.command(help=__doc__)
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True)
def main(rounds: int) -> None:
    for name in workloads.WORKLOADS:
        native, default = (partial(first_answer, engine, name) for engine in ("jit", "graphferry"))
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GRAPHFERRY_CACHE"] = folder
            compare(f"{name}, with an empty cache", native, default, 1)
            compare(f"{name}, with a warm cache", native, default, rounds)


if __name__ == "__main__":
    main()
