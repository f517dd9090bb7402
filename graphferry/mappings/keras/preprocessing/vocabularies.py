"""The layers that look tokens up in a vocabulary, which is in their config or in an asset."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import INT64, STRING, Array, DType, as_array, as_dtype
from graphferry.limits import check_limit
from graphferry.mappings.keras.operations.operands import Ints, tensor
from graphferry.mappings.keras.preprocessing import preprocessing_layer
from graphferry.mappings.keras.preprocessing.categories import (
    DENSE,
    encoded,
    hashed,
    output_mode_of,
)
from graphferry.mappings.keras.site import Site
from graphferry.mappings.onnx.lookup import positions
from graphferry.mappings.table import choice
from graphferry.mappings.tensorflow.strings import string_join

_BOOKKEEPING = ["encoding", "has_input_vocabulary"]
_PUNCTUATION = f"[{re.escape(string.punctuation)}]"


@dataclass
class _Lookup:
    """Numbers go to the mask, if the mode is "int", then to unknown tokens, then to known ones."""

    site: Site
    dtype: DType
    mode: str
    mask_token: Any
    oov_token: Any
    oov_count: int

    @property
    def first_oov(self) -> int:
        return int(self.mask_token is not None and self.mode == "int")

    @property
    def first_known(self) -> int:
        return self.first_oov + self.oov_count

    def array(self, tokens: Sequence[Any]) -> Array:
        if not all(isinstance(x, str | bytes if self.dtype == STRING else int) for x in tokens):
            raise GraphFerryError("its vocabulary holds a token of the wrong type")
        return as_array(np.array(tokens, self.dtype))

    def known_tokens(self, vocabulary: Any, size: int | None) -> Array:
        tokens = self.array(self._listed(vocabulary, size))
        special = [self.mask_token] * self.first_oov + [self.oov_token] * self.oov_count
        if None not in special and np.array_equal(self.array(special), tokens[: len(special)]):
            tokens = tokens[len(special) :]
        if size and size != self.first_known + len(tokens):
            raise GraphFerryError(
                f"its vocabulary should have {size} tokens, but has {self.first_known + len(tokens)}"
            )
        return tokens

    def _listed(self, vocabulary: Any, size: int | None) -> Sequence[Any]:
        if isinstance(vocabulary, list | tuple | np.ndarray):
            return vocabulary.tolist() if isinstance(vocabulary, np.ndarray) else vocabulary
        if (data := self.site.layer.assets.get("vocabulary.txt")) is None:
            raise GraphFerryError(
                "its vocabulary is not in the file. Save the model as a .keras file, which holds it"
            )
        try:
            text = data.decode()
        except UnicodeDecodeError:
            raise GraphFerryError(
                "its vocabulary is not UTF-8. Save the model again with PYTHONUTF8=1 set"
            ) from None
        lines = re.split(r"\r?\n", text)
        while len(lines) > (size or 0) and not lines[-1]:
            lines.pop()
        return lines if self.dtype == STRING else [*map(int, lines)]

    def numbers(self, x: Value, tokens: Array, unknown: Value | int) -> Value:
        """A masked token is 0 or, in the modes that count, out of range."""
        found = positions(x, tokens)
        y = ops.select(found < 0, unknown + self.first_oov, found + self.first_known)
        is_missing = found < 0
        if self.mask_token is not None:
            is_masked = ops.equal(x, self.array([self.mask_token])[0])
            y, is_missing = ops.select(is_masked, self.first_oov - 1, y), is_missing & ~is_masked
        if not self.oov_count:
            ops.check(~is_missing, message="a token is not in the vocabulary")
        return y

    def encoded(self, numbers: Value, depth: int) -> Value:
        if self.mode != "tf_idf":
            is_whole = self.site.is_keras3 or self.mode == "int"
            return encoded(numbers, self.mode, depth, INT64 if is_whole else self.site.dtype)
        weights = self.site.layer.weights
        self.site.taken.update(stored := [key for key in weights if key.endswith("idf_weights")])
        if stored:
            idf = self.site.layer.constant(stored[0], "idf_weights")
        elif weights:
            idf = self.site.stored("idf_weights")
        else:
            raise GraphFerryError("its idf weights are not in the file")
        return encoded(numbers, "count", depth, idf.dtype) * ops.ensure_shape(idf, [depth])


@preprocessing_layer(
    "StringLookup", "IntegerLookup", ignores=[*_BOOKKEEPING, "idf_weights"], limits=DENSE
)
def lookup(
    x: Value,
    *,
    num_oov_indices: int,
    mask_token: Any,
    oov_token: Any,
    vocabulary: Any = None,
    vocabulary_size: int | None = None,
    vocabulary_dtype: str = "int64",
    max_tokens: int | None = None,
    pad_to_max_tokens: bool = False,
    output_mode: str = "int",
    invert: bool = False,
    sparse: bool = False,
    oov_method: str = "floormod",
    salt: Ints | None = None,
    site: Site,
) -> Value:
    dtype = STRING if site.layer.op == "StringLookup" else as_dtype(vocabulary_dtype)
    mode = output_mode_of(output_mode, sparse)
    table = _Lookup(site, dtype, mode, mask_token, oov_token, num_oov_indices)
    tokens = table.known_tokens(vocabulary, vocabulary_size)
    size = table.first_known + len(tokens)
    if invert:
        special = [mask_token] * table.first_oov + [oov_token] * num_oov_indices
        every = np.concatenate([table.array(special), tokens, table.array([oov_token])])
        x = ops.cast(x, INT64)
        return ops.gather(constant(every), ops.select((x < 0) | (x > size), size, x))
    x, unknown = ops.cast(x, dtype), tensor(0, INT64)
    if num_oov_indices > 1:
        is_hashed = choice(
            oov_method, {"floormod": dtype == STRING, "farmhash": True}, "oov_method"
        )
        unknown = (
            hashed(x, num_oov_indices, salt) if is_hashed else ops.cast(x % num_oov_indices, INT64)
        )
    depth = max_tokens if pad_to_max_tokens and max_tokens else size
    return table.encoded(table.numbers(x, tokens, unknown), depth)


def _tokens(x: Value, split: str | None) -> Sequence[Value]:
    """The tokens of all the rows, one after another, and how many each row has."""
    if split is None:
        return ops.flatten(x), ops.broadcast_to(ops.size_of(x, 1), ops.shape_of(x)[:1])
    if choice(split, {"whitespace": True, "character": False}, "split"):
        return ops.string_split(x, "")
    codes, *_, counts = ops.unicode_decode(x)
    return ops.unicode_encode(codes, ops.full_like(codes, 1, INT64)), counts


def _ngrams(tokens: Value, rows: Value, widths: Sequence[int]) -> Sequence[Value]:
    """The n-grams and their rows. A row has all those of one width before those of the next."""
    grams, owners = [], []
    for width in widths:
        starts = ops.arange(0, ops.maximum(ops.size_of(rows, 0) - width + 1, 0), 1)
        is_whole = ops.equal(ops.gather(rows, starts), ops.gather(rows, starts + width - 1))
        starts = ops.nonzero(is_whole)[:, 0]
        words = [ops.gather(tokens, starts + n) for n in range(width)]
        grams.append(string_join(words, separator=" "))
        owners.append(ops.gather(rows, starts))
    order = ops.argsort(rows := ops.concat(*owners), 0)
    return ops.gather(ops.concat(*grams), order), ops.gather(rows, order)


@preprocessing_layer(
    "TextVectorization",
    ignores=[*_BOOKKEEPING, "idf_weights"],
    limits="A sparse or ragged output is refused, and so is a function of your own.",
)
def text_vectorization(
    x: Value,
    *,
    standardize: str | None,
    split: str | None,
    ngrams: Ints | None,
    output_mode: str,
    output_sequence_length: int | None,
    vocabulary: Any = None,
    vocabulary_size: int | None = None,
    max_tokens: int | None = None,
    pad_to_max_tokens: bool = False,
    sparse: bool = False,
    ragged: bool = False,
    site: Site,
) -> Value:
    choice(ragged, {False: None}, "ragged")
    known = [None, "lower", "strip_punctuation", "lower_and_strip_punctuation"]
    steps = choice(standardize, {name: name or "" for name in known}, "standardize")
    x = ops.string_lower(x) if "lower" in steps else x
    x = ops.regex_replace(x, _PUNCTUATION, "") if "punctuation" in steps else x
    x = ops.squeeze(x, -1) if split and x.ndim > 1 else x
    *outer, _ = sizes = [*ops.shape_of(x), *[None] * bool(split)]
    count = ops.reduce_prod(ops.integers([1, *outer]))
    tokens, counts = _tokens(ops.flatten(x) if split else ops.reshape(x, [count, sizes[-1]]), split)
    rows = ops.rows_and_columns(ops.row_splits(counts))[0]
    if ngrams:
        check_limit("node_outputs", ngrams if isinstance(ngrams, int) else max(ngrams), "an n-gram")
        widths = range(1, ngrams + 1) if isinstance(ngrams, int) else ngrams
        tokens, rows = _ngrams(tokens, rows, widths)
        counts = ops.segment_sizes(rows, count)
    table = _Lookup(site, STRING, output_mode_of(output_mode, sparse), "", "[UNK]", 1)
    known_tokens = table.known_tokens(vocabulary, vocabulary_size)
    places = ops.stack(ops.rows_and_columns(ops.row_splits(counts)), 1)
    longest = ops.reduce_max(ops.pad(ops.cast(counts, INT64), [[0, 1]], 0))
    padding = ops.broadcast_to(tensor(table.first_oov - 1, INT64), [count, longest])
    y = ops.scatter_nd(padding, places, table.numbers(tokens, known_tokens, 0))
    if output_sequence_length:
        y = ops.ensure_shape(
            ops.with_length(y, output_sequence_length, 1), [None, output_sequence_length]
        )
    size = table.first_known + len(known_tokens)
    y = table.encoded(y, max_tokens if pad_to_max_tokens and max_tokens else size)
    return ops.reshape(y, [*outer, *ops.shape_of(y)[1:]])
