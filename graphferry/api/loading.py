"""Opening a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from graphferry.api.model import Model
from graphferry.errors import GraphFerryError
from graphferry.importer.detection import open_source
from graphferry.importer.request import InputSpec, Request
from graphferry.limits import Limits, current_limits


def load(
    source: Any,
    inputs: Sequence[str] | Mapping[str, InputSpec] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    overrides: Mapping[str, Callable[..., Any]] | None = None,
    jit: bool = False,
    *,
    threads: int | None = None,
    fixed: Mapping[str, Any] | None = None,
    tags: Sequence[str] | None = None,
    limits: Limits | None = None,
) -> Model:
    """Import the model at the path `source`, or in a GraphDef or ModelProto.

    `inputs` names tensors to feed, alone or each with a shape or a `TensorType`; one that the model
    computes is cut from what computes it. `outputs` defaults to the model's likely outputs, and
    "all" adds every tensor on the way to those. `fixed` replaces tensors by constants, and
    `overrides` supplies mappings by op type or node name. `signature` and `tags` choose within a
    SavedModel. `jit` runs native code, and `threads` caps the cores that a run uses. `limits`
    holds for the import and the model, in place of `LIMITS`.
    """
    # A copy, since the caller may go on to change an array, or the file that it maps.
    fixed = deepcopy(dict(fixed or {}))
    request = Request.of(inputs, outputs, signature, overrides, fixed, tags)
    if not isinstance(limits, Limits | None):
        raise GraphFerryError(f"limits= takes a graphferry.Limits, got {limits!r:.60}")
    with (limits or current_limits()).applied():
        opened = open_source(source)
        return Model(opened.translate(opened.explicit(request)), jit, threads)
