"""TensorFlow's ops that join tokens, and that format tensors."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import INT64, STRING
from graphferry.limits import check_limit
from graphferry.mappings import tensorflow_op


def _padded(tokens: Value, counts: Value) -> tuple[Value, Value]:
    """A matrix whose rows start with `counts` of the tokens, and which of its places they fill."""
    slots = ops.leading_slots(counts)
    return ops.scatter_nd(ops.full_like(slots, "", STRING), ops.nonzero(slots), tokens), slots


def _joined(matrix: Value, is_separated: Value, separator: str) -> Value:
    return ops.reduce_join(ops.select(is_separated, ops.constant(separator), "") + matrix)


@tensorflow_op("UnsortedSegmentJoin")
def segment_join(data: Value, ids: Value, count: Value, *, separator: str) -> Value:
    ids, count = ops.cast(ids, INT64), ops.cast(ops.scalar(count), INT64)
    ops.check((ids >= 0) & (ids < count), message="a segment id is out of range")
    outer, inner = ops.shape_of(data)[: ops.rank_of(ids)], ops.shape_of(data)[ops.rank_of(ids) :]
    ops.check(ops.equal(outer, ops.shape_of(ids)), message="each slice needs one segment id")
    width = ops.reduce_prod(inner)
    cells = ops.flatten(ops.flatten(ids)[:, None] * width + ops.arange(0, width, 1))
    (tokens,) = ops.sort_by(cells, ops.flatten(data))
    matrix, slots = _padded(tokens, ops.segment_sizes(cells, count * width))
    # TensorFlow writes no separator until it has written some text.
    written = ops.cumsum(ops.string_length(matrix), 1, exclusive=True)
    joined = _joined(matrix, slots & (written > 0), separator)
    return ops.reshape(joined, ops.concat(ops.integers([count]), inner))


@tensorflow_op("StringNGrams")
def ngrams(
    tokens: Value,
    splits: Value,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Value, Value]:
    if min(ngram_widths, default=1) < 1:
        raise GraphFerryError(f"ngram_widths={list(ngram_widths)} must be positive")
    check_limit("folded_bytes", 64 * (sum(ngram_widths) + pad_width), "the widths of the n-grams")
    tokens = ops.ensure_rank(tokens, 1)
    size, batch = ops.size_of(tokens), ops.size_of(splits) - 1
    lengths = ops.segment_sizes(owners := ops.checked_rows(splits, size), batch)
    starts = ops.row_splits(lengths)
    padded = ops.concat(tokens, ops.stack([ops.constant(left_pad), ops.constant(right_pad)]))
    grams, rows = [tokens[:0]], [owners[:0]]
    for width in ngram_widths:
        pad = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        # Without any token in the batch, TensorFlow makes no n-grams of padding either.
        counts = ops.select(size > 0, ops.maximum(lengths + (2 * pad - width + 1), 0), 0)
        row, column = ops.rows_and_columns(ops.row_splits(counts))
        start, length = (ops.gather(x, row, wrap=False)[:, None] for x in (starts, lengths))
        at = column[:, None] + ops.arange(-pad, width - pad, 1)
        at = ops.select(at < 0, size, ops.select(at < length, start + at, size + 1))
        words = ops.gather(padded, at, wrap=False)
        gram = words[:, 0]
        for position in range(1, width):
            gram = gram + separator + words[:, position]
        grams.append(gram)
        rows.append(row)
    if preserve_short_sequences:
        is_short = (lengths > 0) & ops.equal(ops.segment_sizes(ops.concat(*rows), batch), 0)
        ops.check(~is_short | (pad_width >= 0), message="a short sequence needs a fixed pad_width")
        before, after = (left_pad + separator) * pad_width, (separator + right_pad) * pad_width
        matrix, slots = _padded(tokens, lengths)
        is_later = ops.arange(0, ops.size_of(slots, 1), 1) > 0
        whole = ops.constant(before) + _joined(matrix, slots & is_later, separator) + after
        gram, row = ops.compress_rows(is_short, whole, ops.arange(0, batch, 1))
        grams.append(gram)
        rows.append(row)
    owners = ops.concat(*rows)
    result_splits = ops.row_splits(ops.segment_sizes(owners, batch))
    return ops.sort_by(owners, ops.concat(*grams))[0], ops.cast(result_splits, splits.dtype)


@tensorflow_op("StringFormat", limits="Complex numbers are refused.")
def string_format(
    inputs: Sequence[Value], *, template: str, placeholder: str, summarize: int
) -> Value:
    pieces = template.split(placeholder) if placeholder else []
    if len(pieces) != len(inputs) + 1:
        raise GraphFerryError("the template needs one placeholder for each input")
    text = ops.constant(pieces[0])
    for x, piece in zip(inputs, pieces[1:], strict=True):
        text = text + ops.summarize(x, summarize) + piece
    return text
