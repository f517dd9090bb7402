"""A feed arrives with its values, give or take float rounding, or is refused."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry.cli import main
from graphferry.graph import TensorType
from graphferry.graph.dtypes import as_array, as_dtype, finite_range
from graphferry.graph.feeds import conform

ODD = 2**60 + 1
NARROW = (
    "float16 bfloat16 float32 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float6_e2m3fn float4_e2m1fn"
)


def fed(data, dtype):
    array = conform("x", data, TensorType(dtype))
    assert array.dtype == as_dtype(dtype)
    return array.tolist()


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        ([2**63 + 1, 1], "uint64", [2**63 + 1, 1]),
        ([[2**64 - 1], [0]], "uint64", [[2**64 - 1], [0]]),
        ([-ODD, 2.0, True], "int64", [-ODD, 2, 1]),
        ((np.uint64(ODD), np.int64(-1)), "int64", [ODD, -1]),
        ([np.array([ODD], "uint64"), np.array([-1])], "int64", [[ODD], [-1]]),
        ([np.array(ODD, "uint64"), np.array(-1)], "int64", [ODD, -1]),
        ([2**64, 0.5], "float32", [2.0**64, 0.5]),
        (np.array([2.0**60]), "int64", [2**60]),
    ],
)
def test_large_integers_keep_every_bit(data, dtype, expected):
    assert fed(data, dtype) == expected


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([2**63, -1], "int64"),
        ([2**63, -1], "uint64"),
        ([2**64], "uint64"),
        ([ODD, 0.5], "int64"),
        ([ODD, float("nan")], "int64"),
        (float(ODD), "int64"),
        (np.array([2.0**63]), "int64"),
        (np.array([2**63], "uint64"), "int64"),
        ([10**400], "float64"),
        ([complex(1e300, np.inf)], "complex64"),
        ([np.inf], "float8_e4m3fn"),
        ([np.inf], "float4_e2m1fn"),
        ([np.nan], "float4_e2m1fn"),
        ([7.1], "float4_e2m1fn"),
        ([-1.0], "float8_e8m0fnu"),
    ],
)
def test_values_that_do_not_fit_are_refused(data, dtype):
    with pytest.raises(gf.GraphFerryError, match=f"must be {dtype}"):
        fed(data, dtype)


@pytest.mark.parametrize("dtype", NARROW.split())
def test_a_narrow_float_rounds_but_does_not_saturate(dtype):
    low, high = finite_range(as_dtype(dtype))
    assert fed([low, high * (1 + 1e-9), 1e-300], dtype) == [low, high, 0]
    for data in ([0, high * 1.2], np.array([low * 1.2]), [1e300], [int(high) * 2]):
        with pytest.raises(gf.GraphFerryError, match="cannot hold"):
            fed(data, dtype)


def test_infinities_and_nan_pass_where_the_dtype_has_them():
    for dtype in ("float16", "float8_e5m2", "complex64"):
        np.testing.assert_array_equal(fed([-np.inf, np.nan, 1], dtype), [-np.inf, np.nan, 1])


def test_a_list_of_integers_is_never_read_as_floats():
    assert as_array([2**63 + 1, 1]).tolist() == [2**63 + 1, 1]
    with pytest.raises(gf.GraphFerryError, match="no integer dtype"):
        as_array([2**63, -1])


@pytest.mark.parametrize("option", ["--set", "--input"])
def test_the_command_line_keeps_every_bit(option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gf.trace(lambda x: x + 1, x=TensorType("uint64", [2])).save("m.ferry")
    (tmp_path / "x.json").write_text(text := json.dumps([2**63 + 1, 1]))
    given = f"x={text if option == '--set' else 'x.json'}"
    result = CliRunner().invoke(main, ["run", "m.ferry", option, given, "--json"])
    assert json.loads(result.stdout) == {"output": [2**63 + 2, 2]}


@pytest.mark.parametrize("words", [["--set", "x=1e400"], ["--input", "x.json"]])
def test_text_does_not_overflow_to_infinity(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gf.trace(lambda x: x + 1, x=TensorType("float64", [])).save("m.ferry")
    (tmp_path / "x.json").write_text("1e400")
    result = CliRunner().invoke(main, ["run", "m.ferry", *words])
    assert result.exit_code == 2
    assert "float64 cannot hold" in result.output
