"""Speed and memory, as ratios to a peer in the same run."""

import os

# They can hold NumPy to the kernels of an older processor. Every benchmark's processes inherit this.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
