"""Finding elements among keys that an attribute lists."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import FLOAT32, INT64, STRING, Array, as_array


def strings(texts: Any) -> Array:
    """The bytes that a string attribute, or a list of them, had in the file."""
    encode = np.vectorize(lambda text: text.encode(errors="surrogateescape"), [STRING])
    return np.asarray(encode(np.array(texts, object)), STRING)


def given_list(what: str, *alternatives: Any) -> Array:
    """The one that is set, of attributes that offer the same list in different types."""
    given = [items for items in alternatives if items is not None and len(items)]
    if len(given) != 1:
        raise GraphFerryError(f"exactly one list of {what} must be given, not {len(given)}")
    items = given[0]
    if isinstance(items, np.ndarray):
        return items.ravel()
    if isinstance(items[0], str):
        return strings(items)
    return as_array(items, FLOAT32 if isinstance(items[0], float) else INT64)


def positions(x: Value, keys: Array) -> Value:
    """Where each element of `x` last occurs in `keys`, or -1. NaN matches NaN."""
    order = np.argsort(keys, kind="stable")
    return ops.gather(constant(np.append(order, -1), INT64), ops.find_sorted(keys[order], x))


def translate(x: Value, keys: Array, values: Array, default: Any) -> Value:
    """The value that goes with each element of `x`, or `default` if it is not a key."""
    if len(keys) != len(values):
        raise GraphFerryError(f"there are {len(keys)} keys, but {len(values)} values")
    table = np.concatenate([values, as_array(default, values.dtype).reshape(1)])
    return ops.gather(constant(table), positions(x, keys))
