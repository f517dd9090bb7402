"""TensorFlow 2's calls, conditionals and loops, and the ops that check values."""

from __future__ import annotations

from functools import partial
from typing import Any

from graphferry import ops
from graphferry.formats.tensorflow.tensors import Function
from graphferry.graph import Shape, Value
from graphferry.graph.dtypes import BOOL, INT32, DType
from graphferry.mappings import tensorflow_op
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.state import Site

CONSOLE_STREAMS = ("stdout", "stderr", "log(info)", "log(warning)", "log(error)")
"""Where PrintV2 can print without writing a file."""


@tensorflow_op(
    "PartitionedCall",
    "StatefulPartitionedCall",
    ignores=["config", "config_proto", "executor_type"],
)
def call(args: list[Any], *, f: Function, site: Site) -> list[Any]:
    return site.call(f, args)


def _truth(x: Value) -> Value:
    """A scalar is true unless it is zero, and anything else unless it is empty."""
    if x.rank is None and x.dtype == BOOL:
        return ops.select(ops.equal(ops.rank_of(x), 0), ops.reduce_any(x), ops.size_of(x) > 0)
    if x.ndim:
        return ops.size_of(x) > 0
    return x if x.dtype == BOOL else ops.not_equal(x, ops.zero(x.dtype))


@tensorflow_op("If", "StatelessIf", op=ops.if_op, ignores=["output_shapes"])
def if_else(
    condition: Value, args: list[Any], *, then_branch: Function, else_branch: Function, site: Site
) -> list[Any]:
    branches = (partial(site.call, branch, args) for branch in (then_branch, else_branch))
    return site.store.cond(_truth(condition), *branches)


@tensorflow_op("Case", "StatelessCase", ignores=["output_shapes"])
def case(index: Value, args: list[Any], *, branches: tuple[Function, ...], site: Site) -> list[Any]:
    return site.store.switch(index, [partial(site.call, branch, args) for branch in branches])


@tensorflow_op(
    "While", "StatelessWhile", op=ops.while_op, ignores=["parallel_iterations", "output_shapes"]
)
def while_loop(initial: list[Any], *, cond: Function, body: Function, site: Site) -> list[Any]:
    return site.store.while_loop(
        lambda *state: _truth(site.call(cond, state)[0]),
        lambda *state: site.call(body, state),
        initial,
    )


_KEPT_FOR_GRADIENT = object()


@tensorflow_op("OptionalFromValue", "OptionalNone", limits="The contents cannot be read back.")
def optional(*contents: list[Value]) -> object:
    """A conditional that was trained through also returns its intermediates, wrapped in these."""
    return _KEPT_FOR_GRADIENT


@tensorflow_op("Assert", op=ops.check, ignores=["summarize"])
def check(condition: Value, details: list[Value]) -> None:
    ops.check(condition, *details, message="assertion failed:")


@tensorflow_op("CheckNumerics", "CheckNumericsV2")
def check_numerics(x: Value, *, message: str) -> Value:
    ops.check(ops.is_finite(x), message.encode(errors="replace"), message="found NaN or infinity:")
    return x


tensorflow_op("ToBool")(_truth)


@tensorflow_op("BatchFunction", limits="Each run is one batch, which is never padded or split.")
def batched_call(
    args: list[Any], captures: list[Any], *, f: Function, site: Site, **scheduling: Any
) -> list[Any]:
    """Its other attributes only say how a server gathers requests into batches."""
    return site.call(f, [*args, *captures])


@tensorflow_op("DeviceIndex")
def device_index(*, device_names: tuple[str, ...]) -> Value:
    """Chooses the branch that was written for a CPU, or else the default one."""
    return ops.constant([*device_names, "CPU"].index("CPU"), INT32)


@tensorflow_op("FakeParam")
def unused_output(*, dtype: DType | str, shape: Shape) -> Any:
    """Fills a branch's place for a result that only the other branch's gradient reads."""
    if isinstance(dtype, str):
        return _KEPT_FOR_GRADIENT
    return ops.broadcast_to(ops.zero(dtype), [size or 0 for size in shape or ()])


@tensorflow_op("Print", ignores=["message", "first_n", "summarize"], limits="Nothing is printed.")
def unprinted(x: Any, details: list[Any]) -> Any:
    return x


@tensorflow_op(
    "PrintV2", ignores=["end"], limits="Nothing is printed. A file to print to is refused."
)
def unprinted_text(text: Value, *, output_stream: str) -> None:
    choice(output_stream, dict.fromkeys(CONSOLE_STREAMS), "output_stream")
