"""What the rules for convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.target import node
from graphferry.exporter.targets import Site
from graphferry.graph import TensorType, Value
from graphferry.ops.windows import Padding, Sweep


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def layer(
    site: Site, op_type: str, x: Value, *others: Value | None, dtype: Any = None, **attrs: Any
) -> Value:
    """A channels-first operator, applied to channels-last `x` to give the exported op's result."""
    batch, *spatial, channels = site.shape or (None,) * x.ndim
    result = TensorType(x.dtype if dtype is None else dtype, (batch, channels, *spatial))
    return ops.move_axis(node(op_type, channels_first(x), *others, result=result, **attrs), 1, -1)


def window_attributes(sweeps: Sequence[Sweep], padding: Padding) -> dict[str, Any] | None:
    """`None` if the padding depends on unknown sizes in a way that onnxruntime does not follow."""
    attrs: dict[str, Any] = {
        "kernel_shape": [sweep.window for sweep in sweeps],
        "strides": [sweep.stride for sweep in sweeps],
    }
    if is_dilated := any(sweep.dilation != 1 for sweep in sweeps):
        attrs["dilations"] = [sweep.dilation for sweep in sweeps]
    if padding == "valid":
        return attrs
    pads = [*(sweep.before for sweep in sweeps), *(sweep.after for sweep in sweeps)]
    if all(isinstance(n, int) for n in pads):
        return {**attrs, "pads": pads}
    if is_dilated or any(sweep.window < sweep.stride for sweep in sweeps):
        return None
    return {**attrs, "auto_pad": str(padding).upper()}
