import numpy as np
import tensorflow as tf

from tests.arrays import awkward, bools, complexes, ints, strings
from tests.mappings.tensorflow.harness import const, raw

TEXTS = strings(" a b\t", "", "Éa,,ß İΣ, ", "a", "x\0\udcffY\0", "  ", "baaac\n", "日本 語 a  b ")
VALID = np.delete(TEXTS, 4)
CUBE = strings(*"abcdefghijkl").reshape(2, 3, 2)
NOTHING = TEXTS[:0]
FLOATS = strings(" 1.5 ", "-2e3", "+.5", "inf", "-Infinity", "nan", "1e400", "0x1A", "5.", "1e-60")

CASES = [
    *(
        raw("AsString", input=np.append(awkward(16), np.float32([1e20, -np.nan])), **attrs)
        for attrs in [
            {},
            {"precision": 0, "fill": "#"},
            {"scientific": True, "precision": 2, "width": 12, "fill": "0"},
            {"shortest": True, "fill": "+"},
            {"width": 11, "fill": "-"},
        ]
    ),
    raw("AsString", input=awkward(4, dtype=tf.bfloat16.as_numpy_dtype)),
    raw("AsString", input=ints(2, 3, dtype=np.int8), width=4, fill="0"),
    raw("AsString", input=np.uint64([2**64 - 1, 0]), fill="+"),
    raw("AsString", input=bools(4), width=7),
    raw("AsString", input=complexes(3), precision=2),
    raw("AsString", input=TEXTS, width=5),
    raw("AsString", input=ints(2), precision=2).using(fails="precision"),
    raw("StringToNumber", string_tensor=FLOATS),
    raw("StringToNumber", string_tensor=FLOATS, out_type=tf.float64),
    raw("StringToNumber", string_tensor=strings(" -7 ", "007", "+3"), out_type=tf.int32),
    raw("StringToNumber", string_tensor=strings(str(2**64 - 1)), out_type=tf.uint64),
    *(
        raw("StringToNumber", string_tensor=strings(text), out_type=dtype).using(
            fails="cannot read"
        )
        for text, dtype in [
            ("", tf.float32),
            ("1_0", tf.float32),
            ("1.0", tf.int32),
            (str(2**31), tf.int32),
            ("-1", tf.uint32),
        ]
    ),
    *(
        raw("ReduceJoin", inputs=CUBE, reduction_indices=axes, separator="é", keep_dims=keep)
        for axes, keep in [(-1, False), ([0, 2], True), ([2, 0], False), (np.int32([1, 0]), False)]
    ),
    raw("ReduceJoin", inputs=CUBE, reduction_indices=const(np.int32([]))),
    raw("ReduceJoin", inputs=CUBE[:, :0], reduction_indices=1),
    raw("StringJoin", inputs=[TEXTS, "-", TEXTS[::-1]], separator=", "),
    raw("StringJoin", inputs=[strings("a\0").reshape(()), strings("b\0").reshape(())]),
    *(raw("StringLength", input=TEXTS, unit=unit) for unit in ("BYTE", "UTF8_CHAR")),
    *(
        raw(op, input=TEXTS.reshape(2, 4), encoding=encoding)
        for op in ("StringLower", "StringUpper")
        for encoding in ("", "utf-8")
    ),
    raw("StringStrip", input=np.append(TEXTS, strings("\v\f\x1c a\u00a0"))),
    raw("StringStrip", input=NOTHING),
    raw(
        "StringToHashBucketFast",
        input=np.append(TEXTS, strings(*("xy" * n for n in (10, 20, 40, 300)))),
        num_buckets=2**62 + 1,
    ),
    raw("Substr", input=TEXTS, pos=0, len=3),
    raw("Substr", input=TEXTS[[2, 7]], pos=np.int64([[-2], [1]]), len=np.int64([[5], [-1]])),
    raw("Substr", input=TEXTS[[2, 7, 3]], pos=[-4, 1, 1], len=[2, 3, 1], unit="UTF8_CHAR"),
    raw("Substr", input=TEXTS[[2, 7]], pos=1, len=-1, unit="UTF8_CHAR"),
    raw("Substr", input=TEXTS, pos=1, len=1).using(fails="out of range"),
    *(raw("StaticRegexFullMatch", input=TEXTS, pattern=p) for p in (r"[\pL\s]*", ".*", "")),
    raw("StaticRegexFullMatch", input=TEXTS, pattern="(?=a)").using(fails="invalid pattern"),
    raw("RegexFullMatch", input=TEXTS, pattern="[[:alpha:]]+"),
    *(
        raw(
            "StaticRegexReplace",
            input=VALID,
            pattern=pattern,
            rewrite=rewrite,
            replace_global=every,
        )
        for pattern, rewrite, every in [
            ("[[:punct:]]", "", True),
            ("a*", "-", True),
            ("", "é", True),
            (r"^.|\b", "|", True),
            ("(a)|(b)", r"<\2\0\\1>", True),
            (r"\s", "_", False),
            ("a", r"\1", True),
        ]
    ),
    raw("RegexReplace", input=TEXTS, pattern="a+", rewrite=r"\0\0"),
    *(
        raw("StringSplit", input=TEXTS, delimiter=marks, skip_empty=skip)
        for marks in ("", " ", "^, ]")
        for skip in (False, True)
    ),
    *(
        raw("StringSplitV2", input=TEXTS, sep=separator, maxsplit=limit)
        for separator in ("", ",", "aa")
        for limit in (-1, 0, 1, 2)
    ),
    raw("StringSplitV2", input=NOTHING, sep=strings(",").reshape(())),
]
