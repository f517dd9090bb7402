"""Warm latency beside that of each peer: `python -m benchmarks.latency [MODEL ...]`."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from operator import itemgetter
from subprocess import PIPE, Popen
from typing import NamedTuple

import click
import numpy as np

from benchmarks import workloads
from benchmarks.processes import ROOT, checked_error, engine_command

OURS = ("graphferry", "jit")
_READ_ONNX = ("onnxruntime", "OpenVINO", "onnx.reference")
_TURN_SECONDS = 0.25
_REST_SECONDS = 0.15
"""For the threads of the last engine to stop spinning."""


class Timing(NamedTuple):
    seconds: float
    output: np.ndarray


def _settings(engine: str) -> list[dict[str, str]]:
    """A peer is credited with the fastest of these."""
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "-1"}
    if not engine.startswith("TensorFlow"):
        return [{}]
    return [{**quiet, "TF_ENABLE_ONEDNN_OPTS": setting} for setting in "01"]


def _turn(process: Popen) -> list[float]:
    time.sleep(_REST_SECONDS)
    print(_TURN_SECONDS, file=process.stdin, flush=True)
    return list(map(float, process.stdout.readline().split()))


def in_turns(runs: Sequence[tuple[str, str]], batch: int, rounds: int) -> list[Timing]:
    """The timing of each engine on its workload. Short turns share out the noise."""
    with ExitStack() as stack:
        processes = []
        for engine, name in runs:
            path = workloads.as_onnx(name) if engine in _READ_ONNX else workloads.source(name)
            for settings in _settings(engine):
                inputs = workloads.inputs(name, batch)
                command = stack.enter_context(engine_command(engine, path, inputs))
                pipes = {"stdin": PIPE, "stdout": PIPE, "text": True}
                process = Popen(command, env=os.environ | settings, cwd=ROOT, **pipes)
                _turn(stack.enter_context(process))
                processes.append(((engine, name), process, [], command[-1]))
        for _ in range(rounds):
            for _, process, times, _ in processes:
                times.append(statistics.median(_turn(process)))
        timings = [
            (run, Timing(statistics.median(times), np.load(file)))
            for run, _, times, file in processes
        ]
    return [min((t for r, t in timings if r == run), key=itemgetter(0)) for run in runs]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(workloads.WORKLOADS))
@click.option("--batch", "batches", multiple=True, default=(1, 16), type=click.IntRange(1))
@click.option("--rounds", default=15, type=click.IntRange(1), show_default=True)
@click.option("--quick", is_flag=True, help="Leave out all peers but onnxruntime.")
def main(names: tuple[str, ...], batches: tuple[int, ...], rounds: int, quick: bool) -> None:
    ratios: dict[int, list[list[float]]] = {batch: [] for batch in batches}
    for name in names or workloads.WORKLOADS:
        for batch in batches:
            others = ["OpenVINO"] + ["TensorFlow"] * (name != workloads.MINILM)
            others += ["TensorFlow's private call"] * (name == "Dense")
            others += ["onnx.reference"] * (batch == 1)
            peers = ["onnxruntime", *others * (not quick)]
            ours, jit, *theirs = in_turns([(e, name) for e in (*OURS, *peers)], batch, rounds)
            error = max(checked_error(t.output, theirs[0].output) for t in (ours, jit))
            click.echo(
                f"{name}, batch {batch}: {ours.seconds * 1e3:.4g} ms, "
                f"with jit {jit.seconds * 1e3:.4g} ms; outputs off by {error:.0e}"
            )
            for peer, (seconds, _) in zip(peers, theirs, strict=True):
                click.echo(
                    f"  {ours.seconds / seconds:.2f}x and {jit.seconds / seconds:.2f}x "
                    f"{peer} ({seconds * 1e3:.4g} ms)"
                )
            ratios[batch].append([t.seconds / theirs[0].seconds for t in (ours, jit)])
    for batch, rows in ratios.items():
        default, native = map(statistics.geometric_mean, zip(*rows, strict=True))
        click.echo(f"geometric mean, batch {batch}: {default:.2f}x and {native:.2f}x onnxruntime")


if __name__ == "__main__":
    main()
