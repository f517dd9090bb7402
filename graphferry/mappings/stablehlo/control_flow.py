"""Branches, loops, calls, tuples and tokens, and the ops that only place or order work."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError, printable
from graphferry.graph import Value
from graphferry.mappings import stablehlo_op
from graphferry.mappings.stablehlo.site import Region, Site

_SHARDING = ["sharding", "group_id", "in_shardings", "out_shardings", "manual_axes", "name"]
_COLLECTIVE = ["replica_groups", "channel_handle", "use_global_device_ids", "source_target_pairs"]
_COLLECTIVE += [
    "all_gather_dim",
    "scatter_dimension",
    "split_dimension",
    "concat_dimension",
    "split_count",
]
_ONE_DEVICE = "Only in a module for one device."


@stablehlo_op("stablehlo.if")
def if_else(predicate: Value, *, site: Site) -> Sequence[Value]:
    return ops.cond(predicate, *site.regions)


def _switch(index: Value, branches: Sequence[Region], first: int = 0) -> Sequence[Value]:
    """Search by halves, so that many branches are not nested deeply."""
    if len(branches) == 1:
        return branches[0]()
    half = len(branches) // 2
    is_early = (index >= first) & (index < first + half)
    early = partial(_switch, index, branches[:half], first)
    return ops.cond(is_early, early, partial(_switch, index, branches[half:], first + half))


@stablehlo_op("stablehlo.case")
def case(index: Value, *, site: Site) -> Sequence[Value]:
    """An index that is out of range takes the last branch."""
    return _switch(index, site.regions)


@stablehlo_op("stablehlo.while")
def while_loop(*initial: Value, site: Site) -> Sequence[Value]:
    condition, body = site.regions
    return ops.while_loop(lambda *state: condition(*state)[0], body, initial)


@stablehlo_op("func.call", ignores=["no_inline", "arg_attrs", "res_attrs"])
def call(*args: Any, site: Site) -> Sequence[Any]:
    return site.regions[0](*args)


@stablehlo_op("stablehlo.composite", ignores=["version"])
def composite(
    *args: Any, name: str, composite_attributes: Mapping[str, Any] | None = None, site: Site
) -> Any:
    """JAX wraps CHLO's ops in composites, and ours are shorter than their decompositions."""
    if name.startswith("chlo.") and (mapping := stablehlo_op.find(name)):
        attrs = composite_attributes or {}
        if mapping.keywords.union(mapping.ignores).issuperset(attrs):
            return mapping.apply(args, attrs, site=site)
    return site.regions[-1](*args)


@stablehlo_op("@tf.call_tf_function", ignores=["called_func"])
def call_tensorflow(
    *args: Value, called_index: int, has_token_input_output: bool = False, site: Site
) -> list[Any]:
    functions, tokens = site.context.foreign_functions, int(has_token_input_output)
    if not 0 <= called_index < len(functions):
        raise GraphFerryError(f"there is no TensorFlow function {called_index} to call")
    return [*args[:tokens], *functions[called_index](*args[tokens:])]


@stablehlo_op("stablehlo.tuple")
def make_tuple(*items: Any) -> list[Any]:
    return [items]


@stablehlo_op("stablehlo.get_tuple_element")
def tuple_element(items: Any, *, index: int) -> list[Any]:
    return [items[index]]


@stablehlo_op("stablehlo.create_token", "stablehlo.after_all")
def token(*earlier: Any) -> Value:
    """Nodes run in the order in which they are made, so any constant can stand for a token."""
    return ops.constant(False)


@stablehlo_op(
    "stablehlo.optimization_barrier",
    "builtin.unrealized_conversion_cast",
    "sdy.sharding_constraint",
    "sdy.reshard",
    "@Sharding",
    "@LayoutConstraint",
    "@annotate_device_placement",
    "@xla.sdy.FuncResultSharding",
    ignores=_SHARDING,
)
def unchanged(*operands: Any) -> list[Any]:
    return list(operands)


@stablehlo_op("sdy.sharding_group", "@xla.sdy.ShardingGroup", ignores=_SHARDING)
def sharding_group(x: Value, *, site: Site) -> list[Value]:
    return [x] * len(site.results)


def _require_one_device(site: Site) -> None:
    if site.context.devices != 1:
        raise GraphFerryError(f"it needs {site.context.devices} devices; export the model for one")


@stablehlo_op(
    *(f"stablehlo.{name}" for name in ("all_gather", "all_reduce", "all_to_all", "reduce_scatter")),
    "stablehlo.collective_broadcast",
    "stablehlo.cross-replica-sum",
    "@SPMDFullToShardShape",
    "@SPMDShardToFullShape",
    ignores=_COLLECTIVE,
    limits=_ONE_DEVICE,
)
def collective(*operands: Value, site: Site) -> list[Value]:
    _require_one_device(site)
    return [ops.cast(x, site.result(position).dtype) for position, x in enumerate(operands)]


@stablehlo_op("stablehlo.collective_permute", ignores=["channel_handle"], limits=_ONE_DEVICE)
def collective_permute(x: Value, *, source_target_pairs: Any, site: Site) -> Value:
    _require_one_device(site)
    return x if len(source_target_pairs) else ops.zeros_like(x)


@stablehlo_op("stablehlo.replica_id", "stablehlo.partition_id", limits=_ONE_DEVICE)
def device_id(*, site: Site) -> Value:
    _require_one_device(site)
    return ops.zero(site.result().dtype)


@stablehlo_op("sdy.manual_computation", ignores=_SHARDING, limits=_ONE_DEVICE)
def manual_computation(*operands: Value, site: Site) -> Sequence[Value]:
    _require_one_device(site)
    return site.regions[0](*operands)


@stablehlo_op("@shape_assertion")
def shape_assertion(holds: Value, *sizes: Value, error_message: str, site: Site) -> list[Value]:
    """The message refers to the sizes as {0}, {1} and so on. Those that are open follow it."""

    def spelled(field: re.Match[str]) -> str:
        known = sizes[int(field[1])].known if int(field[1]) < len(sizes) else None
        return field[0] if known is None else str(known)

    if site.context.checks_shapes:
        text = re.sub(r"\{(\d+)\}", spelled, error_message).partition(" Please see ")[0]
        if holds.known is not None and not holds.known:
            raise GraphFerryError(printable(text))
        ops.check(holds, *sizes, message=f"{printable(text)} The sizes are")
    return []
