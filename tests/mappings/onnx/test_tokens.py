import numpy as np
import pytest

import graphferry as gf
from graphferry.graph.dtypes import as_array
from tests.mappings.onnx.harness import check

MICROSOFT = {"opset": 18, "domain": ("com.microsoft", 1)}
TEXTS = as_array([["ab, abc  é;中文 a", ""], ["x\ny", " ,;abcab-b"]])
RULES = [
    {"tokenexp": "[a-zA-Z0-9_]+"},
    {"tokenexp": r"\b\w\w+\b"},
    {"tokenexp": "a|ab|abc|中", "mincharnum": 2},
    {"tokenexp": r"^.|\pL*"},
    {"tokenexp": "."},
    {"tokenexp": "nowhere"},
    {"separators": [""]},
    {"separators": ["."]},
    {"separators": [" ", ",|;", "^a"]},
    {"separators": [" +", "b|bc"], "mincharnum": 2},
]


def tokenize(x, **attrs):
    check("Tokenizer", x, **MICROSOFT, **{"mark": 0, "mincharnum": 1, "pad_value": "#", **attrs})


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize(("x", "mark"), [(TEXTS, 0), (TEXTS.ravel(), 1)])
def test_tokenizer(rule, x, mark):
    tokenize(x, mark=mark, **rule)


def test_invalid_text_is_refused():
    with pytest.raises(gf.GraphFerryError, match="not valid UTF-8"):
        gf.ops.regex_tokenize(as_array([b"a\xff"]), patterns=("a",))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_hashes_of_numbers(dtype):
    check("MurmurHash3", np.array([[0, 1], [77, 2**30]], dtype), **MICROSOFT)


@pytest.mark.parametrize(("seed", "positive"), [(0, 0), (-5, 1)])
def test_hashes_of_strings(seed, positive):
    texts = as_array(["héllo, wörld"[:length] for length in range(13)])
    check("MurmurHash3", texts, **MICROSOFT, seed=seed, positive=positive)
