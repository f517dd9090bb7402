"""ONNX's operators on text and tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import FLOAT32, INT64, STRING, Array
from graphferry.mappings import onnx_op
from graphferry.mappings.onnx.lookup import given_list, positions, strings, translate
from graphferry.mappings.table import choice

_CASE_CHANGES = {"NONE": None, "LOWER": ops.string_lower, "UPPER": ops.string_upper}
_DOTLESS_I_LANGUAGES = ("tr", "az")


@onnx_op("StringConcat")
def concat(a: Value, b: Value) -> Value:
    return a + b


@onnx_op("RegexFullMatch", op=ops.regex_full_match)
def full_match(x: Value, *, pattern: str = "") -> Value:
    return ops.regex_full_match(x, pattern)


@onnx_op("StringSplit")
def split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, Value]:
    pieces, counts = ops.string_split(x, constant(strings(delimiter)), maxsplit)
    return _padded(pieces, counts, ""), counts


def _padded(pieces: Value, counts: Value, padding: str) -> Value:
    """`pieces` on a new last axis, whose rows start with `counts` of them."""
    slots = ops.leading_slots(counts)
    blank = ops.broadcast_to(constant(strings(padding)), ops.shape_of(slots))
    return ops.scatter_nd(blank, ops.nonzero(slots), pieces)


@onnx_op(
    "com.microsoft.Tokenizer",
    limits="An input with no strings gains an axis like any other, which onnxruntime leaves out.",
)
def tokenize(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Value:
    if not separators and not tokenexp:
        raise GraphFerryError("it needs either separators or tokenexp")
    patterns = tuple(separators or [tokenexp])
    if patterns == (("",) if separators else (".",)):
        # Both stand for single characters, line ends among them.
        patterns, separators = ("(?s).",), ()
    pieces, counts = ops.regex_tokenize(x, patterns, bool(separators), mincharnum)
    tokens = _padded(pieces, counts, pad_value)
    return _marked(tokens, counts, pad_value) if mark else tokens


def _marked(tokens: Value, counts: Value, padding: str) -> Value:
    """Put each row between the characters STX and ETX, unless no row has a token."""
    start, end, blank = (constant(strings(text)) for text in ("\x02", "\x03", padding))
    edge = ops.concat(ops.shape_of(counts), [ops.minimum(ops.size_of(tokens, -1), 1)])
    rows = ops.concat(ops.broadcast_to(start, edge), tokens, ops.broadcast_to(blank, edge), axis=-1)
    is_end = ops.equal(ops.arange(0, ops.size_of(rows, -1), 1), ops.expand_dims(counts, -1) + 1)
    return ops.select(is_end, end, rows)


@onnx_op("com.microsoft.MurmurHash3")
def murmur_hash(x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    hashes = ops.murmur_hash3(x, seed)
    return hashes if positive == 1 else ops.bitcast(hashes, np.dtype(np.int32))


@onnx_op("StringNormalizer", limits="Turkish and Azeri locales are refused.")
def normalize(
    x: Value,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    if locale.lower().startswith(_DOTLESS_I_LANGUAGES):
        raise GraphFerryError(f"the letter cases of locale {locale!r} are not supported")
    ops.check(ops.equal(ops.shape_of(x)[:-1], 1), message="the input must be a single row")
    if stopwords:
        words, stops = ops.flatten(x), constant(strings(stopwords))
        if not is_case_sensitive:
            words, stops = (ops.string_lower(texts, utf8=True) for texts in (words, stops))
        kept = ops.gather(ops.flatten(x), ops.flatten(ops.nonzero(~ops.is_in(words, stops))))
        # If no word is left, one empty string stands in.
        kept = ops.concat(kept, constant(strings([""])))[: ops.maximum(ops.size_of(kept), 1)]
        x = ops.broadcast_to(kept, ops.full_like(ops.shape_of(x), 1))
    change = choice(case_change_action, _CASE_CHANGES, "case_change_action")
    return change(x, utf8=True) if change else x


def _gram_columns(tokens: Value, grams: Array, columns: Array, stride: int, base: int) -> Value:
    """For each run of `tokens` that are `stride` apart, the column of its n-gram, or -1.

    Tokens are numbered below `base`. Prefixes are renumbered after each token, so none overflows.
    """
    length = grams.shape[1]
    runs = ops.maximum(ops.size_of(tokens, 1) - (length - 1) * stride, 0)
    seen, known = tokens[:, :runs], grams[:, 0]
    for step in range(1, length):
        prefixes, known = np.unique(known * base + grams[:, step], return_inverse=True)
        following = tokens[:, step * stride : step * stride + runs]
        seen = positions(seen * base + following, prefixes)
    return translate(seen, known, columns, -1)


def _column_weights(weights: Sequence[float], columns: Sequence[int]) -> Array:
    table = np.zeros(max(columns) + 1, FLOAT32)
    table[list(columns)] = weights
    if not np.array_equal(table[list(columns)], weights):
        raise GraphFerryError("n-grams that share a column must have the same weight")
    return table


@onnx_op("TfIdfVectorizer", limits="N-grams that share a column must have the same weight.")
def tf_idf(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    choice(mode, dict.fromkeys(["TF", "IDF", "TFIDF"]), "mode")
    pool = given_list("n-grams", pool_int64s, pool_strings)
    vocabulary, numbered = np.unique(pool, return_inverse=True)
    batch, width = ops.shape_of(x)[:-1], max(ngram_indexes) + 1
    rows = ops.reshape(x, [ops.reduce_prod(batch), ops.size_of(x, -1)])
    # Number 0 is for the tokens that the pool lacks.
    tokens = positions(rows if x.dtype == STRING else ops.cast(rows, INT64), vocabulary) + 1
    found, columns = [tokens[:, :0]], np.array(ngram_indexes, INT64)
    for length, part in enumerate(np.split(numbered + 1, ngram_counts)[1:], 1):
        grams = part.reshape(-1, length)
        own, columns = np.split(columns, [len(grams)])
        if grams.size and min_gram_length <= length <= max_gram_length:
            for skip in range(max_skip_count + 1 if length > 1 else 1):
                found.append(_gram_columns(tokens, grams, own, skip + 1, len(vocabulary) + 1))
    hits = ops.concat(*found, axis=1)
    counts = ops.reduce_by_column(ops.full_like(hits, 1, FLOAT32), hits, width, 0)
    if mode == "IDF":
        counts = ops.minimum(counts, 1)
    if weights and mode != "TF":
        counts = counts * constant(_column_weights(weights, ngram_indexes))
    return ops.reshape(counts, ops.concat(batch, [width]))
