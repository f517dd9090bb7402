"""Windows for TensorFlow and TFLite, whose operators know only the paddings SAME and VALID."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.graph import Value
from graphferry.ops.decompositions.windows import padded
from graphferry.ops.pooling import averaged_counts
from graphferry.ops.windows import Sweep, plan_sweeps


def padding_mode(sweeps: Sequence[Sweep], padding: Any, ceil_mode: bool = False) -> str | None:
    """TensorFlow's name for the padding, if it has one."""
    if all(isinstance(sweep.stops, int) for sweep in sweeps):
        if all(sweep.before == sweep.overhang == 0 for sweep in sweeps):
            return "VALID"
        same = [
            plan_sweeps([s.size], [s.window], s.stride, s.dilation, "same_upper") for s in sweeps
        ]
        is_same = [(s.before, s.stops) for (s,) in same] == [(s.before, s.stops) for s in sweeps]
        return "SAME" if is_same else None
    if isinstance(padding, str):
        return (
            "SAME"
            if padding == "same_upper"
            else "VALID"
            if padding == "valid" and not ceil_mode
            else None
        )
    if not np.any(padding) and not ceil_mode:
        return "VALID"
    return "SAME" if all(map(_is_same_for_any_size, sweeps)) else None


def _is_same_for_any_size(sweep: Sweep) -> bool:
    if sweep.stride != 1 or not isinstance(sweep.window, int):
        return False
    margin = (sweep.window - 1) * sweep.dilation
    return (sweep.before, sweep.after) == (margin // 2, margin - margin // 2)


def average_by_modes(
    pool: Callable[[Value, str], Value],
    x: Value,
    sweeps: Sequence[Sweep],
    count_include_pad: bool,
    geometry: Mapping[str, Any],
) -> Value:
    """`avg_pool`, given `pool(x, mode)`, which does not count the padding that it adds."""
    ceil_mode = geometry["ceil_mode"]
    mode = padding_mode(sweeps, geometry["padding"], ceil_mode)
    if mode == "VALID" or (mode and not count_include_pad):
        return pool(x, mode)
    y = pool(padded(x, sweeps, 0, ceil_mode), "VALID")
    if count_include_pad and not ceil_mode:
        return y
    # So far, each mean is over a whole window.
    for axis, sweep in enumerate(sweeps):
        share = ops.cast(averaged_counts(sweep, count_include_pad), x.dtype) / sweep.window
        y = y / ops.expand_dims(share, range(1, len(sweeps) - axis + 1))
    return y
