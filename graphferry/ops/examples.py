"""Reading the features of serialised `Example` and `SequenceExample` records."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.graph import NoGradient, TensorType, Value, primitive
from graphferry.graph.dtypes import INT64, Array, as_array, as_dtype
from graphferry.graph.traits import EXACT
from graphferry.ops.rules import require, sample

_LISTS = ("string", "float32", "int64")
"""The dtypes that a feature can hold, in the order of their field numbers."""


@cache
def example_class(kind: str = "Example") -> Any:
    """A message with `Example`'s or `SequenceExample`'s wire format. Keys are any bytes."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    add, repeated = file.message_type.add, field.LABEL_REPEATED
    feature = add(name="Feature", oneof_decl=[{"name": "kind"}])
    types = (field.TYPE_BYTES, field.TYPE_FLOAT, field.TYPE_INT64)
    for number, (name, type) in enumerate(zip(_LISTS, types, strict=True), 1):
        add(name=f"List{number}").field.add(name="value", number=1, type=type, label=repeated)
        feature.field.add(name=name, number=number, type_name=f".List{number}", oneof_index=0)
    entry = add(name="Entry")
    entry.field.add(name="key", number=1, type=field.TYPE_BYTES)
    entry.field.add(name="feature", number=2, type_name=".Feature")
    add(name="Features").field.add(name="entries", number=1, type_name=".Entry", label=repeated)
    add(name="Example").field.add(name="features", number=1, type_name=".Features")
    add(name="Steps").field.add(name="features", number=1, type_name=".Feature", label=repeated)
    listed = add(name="ListEntry")
    listed.field.add(name="key", number=1, type=field.TYPE_BYTES)
    listed.field.add(name="steps", number=2, type_name=".Steps")
    add(name="Lists").field.add(name="entries", number=1, type_name=".ListEntry", label=repeated)
    add(name="SequenceExample").field.add(name="features", number=2, type_name=".Lists")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(kind))


def _entries(record: bytes, kind: str = "Example") -> Sequence[Any]:
    from google.protobuf.message import DecodeError

    try:
        example = example_class(kind).FromString(record)
    except DecodeError:
        raise GraphFerryError(f"{record!r:.60} is not a serialised {kind}") from None
    return example.features.entries


def _types(
    records: Value, keys: Sequence[str], dtypes: Sequence[str], dense: Sequence[str]
) -> tuple[TensorType, ...]:
    require(records, "s")
    if len(keys) != len(dtypes) or not set(dtypes) <= set(_LISTS):
        raise GraphFerryError(f"each feature needs one of the dtypes {', '.join(_LISTS)}")
    counts = TensorType(INT64, records.shape)
    return tuple(type for dtype in dtypes for type in (TensorType(dtype, (None,)), counts))


@primitive(
    "parse_example",
    types=_types,
    grad=NoGradient("its input is text"),
    samples=lambda: [
        sample(
            as_array([b"\n\r\n\x0b\n\x01a\x12\x06\x1a\x04\n\x02\x01\x02", b""]),
            keys=("a", "b"),
            dtypes=("int64", "string"),
        )
    ],
    accuracy=EXACT,
)
def parse_example(
    records: Array, /, keys: Sequence[str], dtypes: Sequence[str], dense: Sequence[str] = ()
) -> tuple[Array, ...]:
    """Two results for each key: all its values in one vector, and how many each record gave.

    The count is -1 for a record without that feature. Of several entries for a key, as in records
    that were joined, the last counts; for a key in `dense`, the last that has a kind.
    """
    kept = {key.encode(errors="surrogateescape") for key in dense}
    examples = [
        {e.key: e.feature for e in _entries(record) if e.key not in kept or e.feature.ListFields()}
        for record in records.flat
    ]
    results = []
    for key, dtype in zip(keys, dtypes, strict=True):
        encoded = key.encode(errors="surrogateescape")
        values: list[Any] = []
        counts = np.full(len(examples), -1, INT64)
        for row, features in enumerate(examples):
            if encoded not in features or not (kind := features[encoded].WhichOneof("kind")):
                continue
            if kind != dtype:
                raise GraphFerryError(f"feature {key!r} of record {row} is {kind}, not {dtype}")
            items = getattr(features[encoded], kind).value
            values += items
            counts[row] = len(items)
        results += [np.array(values, as_dtype(dtype)), counts.reshape(records.shape)]
    return tuple(results)


def _list_types(
    records: Value, keys: Sequence[str], dtypes: Sequence[str]
) -> tuple[TensorType, ...]:
    pairs, each_step = _types(records, keys, dtypes, ()), TensorType(INT64, (None,))
    return tuple(
        type for i in range(len(keys)) for type in (pairs[2 * i], each_step, pairs[2 * i + 1])
    )


@primitive(
    "parse_feature_lists",
    types=_list_types,
    grad=NoGradient("its input is text"),
    samples=lambda: [
        sample(
            as_array([b"\x12\x11\n\x0f\n\x01a\x12\n\n\x06\x1a\x04\n\x02\x01\x02\n\x00", b""]),
            keys=("a", "b"),
            dtypes=("int64", "string"),
        )
    ],
    accuracy=EXACT,
)
def parse_feature_lists(
    records: Array, /, keys: Sequence[str], dtypes: Sequence[str]
) -> tuple[Array, ...]:
    """Three results for each key of a `SequenceExample`'s feature lists.

    They are all its values, how many each step gave, and how many steps each record gave, which is
    -1 for a record without that list. `parse_example` reads the context of such records.
    """
    examples = [
        {entry.key: entry.steps.features for entry in _entries(record, "SequenceExample")}
        for record in records.flat
    ]
    results = []
    for key, dtype in zip(keys, dtypes, strict=True):
        lists = [example.get(key.encode(errors="surrogateescape")) for example in examples]
        steps = [feature for features in lists for feature in features or ()]
        if kinds := {feature.WhichOneof("kind") for feature in steps} - {None, dtype}:
            raise GraphFerryError(f"feature list {key!r} holds {min(kinds)}, not {dtype}")
        items = [getattr(feature, dtype).value for feature in steps]
        counts = [-1 if features is None else len(features) for features in lists]
        results += [
            np.array([item for step in items for item in step], as_dtype(dtype)),
            np.array(list(map(len, items)), INT64),
            np.array(counts, INT64).reshape(records.shape),
        ]
    return tuple(results)
