"""The peak memory of `convert` with its check, beside the size of the weights.

    python -m benchmarks.memory [MODEL_FILE ...]

Each model is converted to every format, in a process of its own. The figure is the peak resident
size of that process alone, without the references' workers. Linux only.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import ROOT

TARGETS = {"onnx": "m.onnx", "graph_def": "m.pb", "saved_model": "m", "ferry": "m.ferry"}
_MEASURED = """
import atexit, re, sys
from graphferry.cli import main
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
main()
"""


def measure(*words: str | Path) -> tuple[dict, float]:
    """What a command prints as JSON, and its peak in megabytes."""
    command = [sys.executable, "-c", _MEASURED, *words, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stdout}{done.stderr}")
    return json.loads(done.stdout), int(done.stderr.split()[-1]) * 1024 / 1e6


def main() -> None:
    from benchmarks.models import frozen_model

    for path in [Path(name).resolve() for name in sys.argv[1:]] or [frozen_model("ResNet50")]:
        survey, peak = measure("inspect", path)
        weights = survey["parameter_bytes"] / 1e6
        allowed = 2.5 * weights + 300
        print(f"{path}: {weights:.0f} MB of weights; inspect {peak:.0f} MB", flush=True)
        for format, name in TARGETS.items():
            with tempfile.TemporaryDirectory() as folder:
                outcome, peak = measure(
                    "convert", path, "-o", Path(folder, name), "--format", format
                )
            print(
                f"  to {format}: {peak:.0f} MB, {peak / allowed:.2f} of 2.5 x weights + 300 MB; "
                f"{outcome['verdict']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
