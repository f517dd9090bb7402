"""What the rules for convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphferry import ops
from graphferry.exporter.onnx.target import node
from graphferry.exporter.targets import expected_types
from graphferry.graph import TensorType, Value
from graphferry.graph.types import tensor_type
from graphferry.ops.windows import Padding, Sweep


def sizes_of(x: Value) -> list[Any]:
    """Each size, as an integer if it is known and as a value if not."""
    return [ops.size_of(x, axis) if n is None else n for axis, n in enumerate(x.dims)]


def is_empty(*shaped: Value | Sequence[Any]) -> bool:
    """Whether any of these tensors or shapes is known to hold nothing."""
    return any(0 in ((x.shape or ()) if isinstance(x, Value) else x) for x in shaped)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def layer(op_type: str, x: Value, *others: Value | None, **attrs: Any) -> Value:
    """A channels-first operator, applied to channels-last `x` to give the exported op's result."""
    expected = tensor_type(expected_types()[0])
    batch, *spatial, channels = expected.shape or (None,) * x.ndim
    result = TensorType(expected.dtype, (batch, channels, *spatial))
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


def padded(x: Value, sweeps: Sequence[Sweep], fill: Any) -> Value:
    return ops.pad(x, ops.integers([[0, 0], *([s.before, s.after] for s in sweeps), [0, 0]]), fill)
