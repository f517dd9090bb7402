"""Every benchmark, one after another: `python -m benchmarks`. It needs an idle machine."""

import subprocess
import sys

from benchmarks.processes import ROOT

for name in (
    "startup",
    "latency",
    "quantized",
    "contention",
    "compiling",
    "onnx_export",
    "tflite_export",
    "node_by_node",
    "memory",
    "gradients",
    "encoding",
    "big_inputs",
):
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True, cwd=ROOT)
