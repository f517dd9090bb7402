"""The Keras layers that run another layer: in both directions, or at every step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.recurrent import DROPS_MASKS
from graphferry.mappings.keras.site import Masked, Site, leaves, map_leaves
from graphferry.mappings.table import choice

_MERGES: dict[str | None, Callable[[Value, Value], list[Value]]] = {
    "concat": lambda a, b: [ops.concat(a, b, axis=-1)],
    "sum": lambda a, b: [a + b],
    "mul": lambda a, b: [a * b],
    "ave": lambda a, b: [(a + b) / 2],
    None: lambda a, b: [a, b],
}


@keras_layer("Bidirectional")
def bidirectional(
    inputs: Any,
    states: Any = None,
    *,
    merge_mode: str | None,
    initial_state: Any = None,
    constants: None = None,
    zeroes_masked_steps: bool = True,  # TF.js repeats the last output instead.
    site: Site,
) -> list[Any]:
    x, *given = [item for item in leaves([inputs, states, initial_state]) if item is not None]
    mask = site.mask if site.receives_mask else None
    half, results = len(given) // 2, []
    for attribute, initial in (("forward_layer", given[:half]), ("backward_layer", given[half:])):
        layer = site.child(attribute)
        has_sequences = bool(layer.config.get("return_sequences"))
        settings = {
            "zero_output_for_mask": has_sequences and zeroes_masked_steps,
            "flipped": attribute != "forward_layer",
        }
        results.append(site.call(layer, site.masked(x), initial, mask=mask, **settings))
    (forward, *states), (backward, *more) = results
    merged = choice(merge_mode, _MERGES, "merge_mode")(
        *map(site.cast, (forward.value, backward.value))
    )
    return [*(Masked(y, forward.mask) for y in merged), *states, *more]


@keras_layer("TimeDistributed")
def time_distributed(inputs: Any, *, site: Site) -> list[Masked]:
    if not (xs := list(leaves(inputs))) or not all(isinstance(x, Value) for x in xs):
        raise GraphFerryError("its inputs must be tensors")
    layer, (batch, count) = site.child("layer"), ops.shape_of(xs[0])[:2]
    if any(inner.config.get("stateful") for inner in layer.walk()):
        raise GraphFerryError("a stateful layer inside it is not supported")
    if site.is_training and any("BatchNormalization" in inner.op for inner in layer.walk()):
        raise GraphFerryError("a batch norm inside it is called with training=True")

    def joined(x: Value) -> Value:
        return ops.reshape(x, ops.concat((batch * count)[None], ops.shape_of(x)[2:]))

    def parted(y: Value) -> Value:
        return ops.reshape(y, ops.concat(ops.integers([batch, count]), ops.shape_of(y)[1:]))

    outer = site.mask if site.version < DROPS_MASKS else None
    if layer.op == "Dense" and len(xs) == 1 and xs[0].ndim > 2:  # It takes any leading axes.
        return [Masked(site.call(layer, xs[0])[0].value, outer)]
    mask = None if site.mask is None else joined(site.mask)
    results = site.call(layer, map_leaves(lambda x: Masked(joined(x), mask), inputs))
    if site.is_keras3:
        return [Masked(parted(y.value), outer) for y in results]
    # Where the layer drops the mask, Keras 2 keeps one entry of it for each step.
    if outer is not None and outer.ndim > 2:
        outer = ops.reduce_any(outer, list(range(2, outer.ndim)))
    return [Masked(parted(y.value), outer if y.mask is None else parted(y.mask)) for y in results]
