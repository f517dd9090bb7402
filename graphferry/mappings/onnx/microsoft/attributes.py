"""Checking the attributes that a mapping passes on, since no schema has checked them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphferry.mappings.table import OpMapping


def checked_call(
    function: Callable[..., Any], inputs: Sequence[Any], attrs: Mapping[str, Any]
) -> Any:
    """Call `function` as a mapping: what does not fit its signature is refused."""
    return OpMapping(function.__name__, function).apply(inputs, attrs)


def window_attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """`attrs`, which may only say how a window moves."""
    return checked_call(_window, (), attrs)


def _window(
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> dict[str, Any]:
    return {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
