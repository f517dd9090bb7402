"""Reading serialised `Example` and `SequenceExample` records."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.exporter.targets import Inexpressible
from graphferry.exporter.tensorflow.nodes import exports, node
from graphferry.formats.tensorflow.schema import message
from graphferry.graph import TensorType, Value, constant
from graphferry.graph.dtypes import BOOL, INT64, STRING, DType, as_array, as_dtype, zeros

_MARKS = {"string": ("bytes_list", b"1"), "float32": ("float_list", 1), "int64": ("int64_list", 1)}


def _filler(dtype: DType, fill: int) -> Value:
    return constant(b"1" * fill if dtype == STRING else fill, dtype)


def _require_plain(keys: Sequence[str]) -> None:
    is_text = all(key.encode(errors="replace").decode() == key for key in keys)
    if len(set(keys)) < len(keys) or not is_text:
        raise Inexpressible("the keys must be distinct, and valid UTF-8")


def _parse(
    records: Value, keys: Sequence[str], dtypes: Sequence[str], is_ragged: bool, fill: int = 0
) -> Sequence[Value]:
    """Each key's values and then each key's row splits, or else for each a matrix padded with `fill`."""
    named, none = constant(as_array(list(keys))), constant(zeros(0, STRING))
    types = list(map(as_dtype, dtypes))
    ragged, dense = (types, []) if is_ragged else ([], types)
    result = [
        *(TensorType(dtype, [None, None]) for dtype in dense),
        *(TensorType(dtype, [None]) for dtype in (*ragged, *[INT64] * len(ragged))),
    ]
    return node(
        "ParseExampleV2",
        *(records, none, none, *((none, named) if is_ragged else (named, none))),
        [_filler(dtype, fill) for dtype in dense],
        num_sparse=0,
        sparse_types=[],
        ragged_value_types=ragged,
        ragged_split_types=[INT64] * len(ragged),
        dense_shapes=[(None,)] * len(dense),
        result=result,
    )


@exports(ops.parse_example)
def parse_example(
    records: Value, keys: Sequence[str], dtypes: Sequence[str], dense: Sequence[str]
) -> list[Value]:
    """TensorFlow tells a missing feature from an empty one only by which of two entries it reads.

    So each record is parsed again, behind one that has a mark for every key.
    """
    _require_plain(keys)
    marks = message("Example")()
    for key, dtype in zip(keys, dtypes, strict=True):
        field, mark = _MARKS[dtype]
        getattr(marks.features.feature[key], field).value.append(mark)
    flat = ops.flatten(records)
    ragged = _parse(flat, keys, dtypes, is_ragged=True)
    marked = constant(as_array([marks.SerializeToString(deterministic=True)])) + flat
    padded_twice = [_parse(flat, keys, dtypes, is_ragged=False, fill=fill) for fill in (0, 1)]
    results = []
    for at, padded in enumerate(_parse(marked, keys, dtypes, is_ragged=False)):
        values, splits = ragged[at], ragged[len(keys) + at]
        counts = splits[1:] - splits[:-1]
        if keys[at] in dense:
            first, second = (matrices[at] for matrices in padded_twice)
            is_value = ops.not_equal(first, _filler(first.dtype, 0)) | ops.equal(first, second)
            values = ops.gather_nd(first, ops.nonzero(is_value))
            counts = ops.reduce_sum(ops.cast(is_value, INT64), 1)
        has_mark = ops.reduce_any(ops.not_equal(padded, ops.zero(padded.dtype)), 1)
        counts = ops.select(ops.equal(counts, 0) & has_mark, -1, counts)
        results += [values, ops.reshape(counts, ops.shape_of(records))]
    return results


def _parse_lists(records: Value, keys: Sequence[str], dtypes: Sequence[str]) -> Sequence[Value]:
    """Each key's values, then each key's splits into records, then each key's splits into steps."""
    none, types = constant(zeros(0, STRING)), list(map(as_dtype, dtypes))
    parsed: Sequence[Value] = node(
        "ParseSequenceExampleV2",
        *(records, *[none] * 6, constant(as_array(list(keys))), constant(zeros(0, BOOL)), []),
        context_sparse_types=[],
        context_ragged_value_types=[],
        context_ragged_split_types=[],
        Nfeature_list_sparse=0,
        Nfeature_list_dense=0,
        Ncontext_sparse=0,
        feature_list_sparse_types=[],
        feature_list_dense_types=[],
        feature_list_ragged_value_types=types,
        feature_list_ragged_split_types=[INT64] * len(keys),
        result=[TensorType(dtype, [None]) for dtype in (*types, *[INT64] * 2 * len(keys))],
    )
    return parsed


@exports(ops.parse_feature_lists)
def parse_feature_lists(records: Value, keys: Sequence[str], dtypes: Sequence[str]) -> list[Value]:
    """A list is missing where it gains a step from a record that is put before its own."""
    _require_plain(keys)
    marks = message("SequenceExample")()
    for key in keys:
        marks.feature_lists.feature_list[key].feature.add()
    flat, count = ops.flatten(records), len(keys)
    marked = constant(as_array([marks.SerializeToString(deterministic=True)])) + flat
    plain, again = (_parse_lists(x, keys, dtypes) for x in (flat, marked))
    results = []
    for at in range(count):
        steps, with_mark = (ops.row_lengths(parsed[count + at]) for parsed in (plain, again))
        steps = ops.reshape(ops.select(with_mark > steps, -1, steps), ops.shape_of(records))
        results += [plain[at], ops.row_lengths(plain[2 * count + at]), steps]
    return results
