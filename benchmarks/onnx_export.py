"""Our ONNX files beside tf2onnx's, in nodes and in onnxruntime: `python -m benchmarks.onnx_export`."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
import onnx
import onnxruntime

import graphferry as gf
from benchmarks import workloads
from benchmarks.models import NAMES
from benchmarks.processes import checked_error

_MODELS = ("Dense", "LSTM", *NAMES)
_WARM_UP_RUNS = 3


def operators(graph: onnx.GraphProto) -> Counter[str]:
    """Those in subgraphs count too. A Constant does not, since it could be an initialiser."""
    own = Counter(node.op_type for node in graph.node if node.op_type != "Constant")
    inner = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return sum(map(operators, inner), own)


def measure(paths: list[Path], x: np.ndarray, runs: int) -> tuple[list[float], list[np.ndarray]]:
    """The median seconds and the output of each. They take turns, so that noise hits both alike."""
    options = onnxruntime.SessionOptions()
    # Otherwise the idle session's threads would take cores from the other's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    seconds: list[list[float]] = [[] for _ in paths]
    for _ in range(_WARM_UP_RUNS + runs):
        outputs = []
        for session, times in zip(sessions, seconds, strict=True):
            feeds, start = {session.get_inputs()[0].name: x}, time.perf_counter()
            outputs.append(session.run(None, feeds)[0])
            times.append(time.perf_counter() - start)
    return [statistics.median(times[_WARM_UP_RUNS:]) for times in seconds], outputs


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(_MODELS))
@click.option("--batch", default=1, type=click.IntRange(1), show_default=True)
@click.option("--runs", default=200, type=click.IntRange(1), show_default=True)
def main(names: tuple[str, ...], batch: int, runs: int) -> None:
    for name in names or _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, "ours.onnx"), workloads.as_onnx(name)]
            gf.load(workloads.source(name)).save(paths[0])
            (ours, theirs), outputs = measure(paths, *workloads.inputs(name, batch), runs)
            counts = [operators(onnx.load(path).graph) for path in paths]
        nodes, their_nodes = (each.total() for each in counts)
        click.echo(
            f"{name}: {nodes / their_nodes:.2f}x tf2onnx's nodes ({nodes} against {their_nodes}), "
            f"Transposes: {counts[0]['Transpose']} against {counts[1]['Transpose']}"
        )
        click.echo(
            f"{name}: {ours / theirs:.2f}x tf2onnx's time ({ours * 1e3:.2f} ms against "
            f"{theirs * 1e3:.2f} ms), outputs off by {checked_error(*outputs):.1e}"
        )


if __name__ == "__main__":
    main()
