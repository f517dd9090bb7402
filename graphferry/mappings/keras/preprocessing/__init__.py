"""The preprocessing layers, of Keras 2 and 3."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from graphferry.mappings import keras_layer
from graphferry.mappings.keras.site import KEEPS_DTYPE

F = TypeVar("F", bound=Callable[..., Any])


def preprocessing_layer(*names: str, **details: Any) -> Callable[[F], F]:
    """Register layers that take their input in its own dtype."""
    KEEPS_DTYPE.update(names)
    return keras_layer(*names, **details)
