"""Reading and writing bfloat16 as text."""

import io
import locale
import math
import os
from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.dtypes import StringDType

from halfops import bfloat16
from oracles import assert_same_values, bf16_round, bf16_value


def from_file(words, folder):
    (path := folder / "numbers.txt").write_text(" , ".join(words))
    return np.fromfile(path, bfloat16, sep=",")


READERS = {
    "scalar": lambda words, _: np.array([bfloat16(word) for word in words]),
    "list": lambda words, _: np.array(words, bfloat16),
    "str": lambda words, _: np.array(words).astype(bfloat16),
    "swapped str": lambda words, _: np.array(words, ">U200").astype(bfloat16),
    "bytes": lambda words, _: np.array(words, bytes).astype(bfloat16),
    "StringDType": lambda words, _: np.array(words, StringDType()).astype(bfloat16),
    "object": lambda words, _: np.array(words, object).astype(bfloat16),
    "loadtxt": lambda words, _: np.loadtxt([",".join(words)], bfloat16, delimiter=","),
    "fromstring": lambda words, _: np.fromstring(",".join(words), bfloat16, sep=","),
    "fromfile": from_file,
}


@pytest.fixture(params=READERS)
def read(request, tmp_path):
    return lambda words: READERS[request.param](words, tmp_path)


def test_spellings(read):
    words = ["NaN", "-nan", "-Infinity", "+INF", " 1.5 ", "\t1E5", ".5", "5.", "-0", "007", "1e-99"]
    result = read(words)
    assert result.dtype == bfloat16
    assert_same_values(result, bf16_round([float(word) for word in words]))


def test_text_is_rounded_once(read):
    words, expected = [], []
    with localcontext(prec=200):
        for bits in [0, 1, 0x7F, *range(0x80, 0x7F7F, 331)]:
            lower, upper = bf16_value([bits, bits + 1]).tolist()
            tie = Decimal((lower + upper) / 2)
            hair = tie.scaleb(-25)
            words += [f"{tie - hair:e}", f"{tie:f}", f"{tie:.110E}", f"-{tie + hair:f}"]
            even = upper if bits % 2 else lower
            expected += [lower, even, even, -upper]
    assert_same_values(read(words), expected)


@pytest.mark.parametrize("junk", ["abc", "1.5x", "1 2", "--1", "0x10", "1e", "1+2j"])
def test_junk_is_a_value_error(read, junk):
    with pytest.raises(ValueError, match=r"could not|unmatched data"):
        read(["1", junk, "2"])


def test_what_python_alone_reads():
    assert float(bfloat16("2_57.000_000_000_000_000_000_1")) == 258
    assert float(bfloat16("٢٥٧.0000000000000000001")) == 258


def test_a_locale_with_a_decimal_comma(read):
    before = locale.setlocale(locale.LC_NUMERIC)
    for name in ("de_DE.UTF-8", "fr_FR.UTF-8", "de_DE"):
        try:
            locale.setlocale(locale.LC_NUMERIC, name)
            break
        except locale.Error:
            continue
    else:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no locale has a decimal comma")
    try:
        assert read(["1.5", "257.00000000000000000001"]).astype(str).tolist() == ["1.5", "258.0"]
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)


@pytest.mark.parametrize("dtype", [str, bytes, ">U12", StringDType(), StringDType, object])
def test_round_trip(dtype):
    x = np.arange(0, 2**16, 13, dtype=np.uint16).view(bfloat16)[::-1]
    assert_same_values(x.astype(dtype).astype(bfloat16), x)


def test_casts_to_text():
    x = np.array([0.1, -1e30, np.nan], bfloat16)
    assert x.astype(str).tolist() == x.astype(StringDType()).tolist() == ["0.1", "-1e+30", "nan"]
    assert x.astype("S3").tolist() == [b"0.1", b"-1e", b"nan"]
    for dtype in (str, bytes):
        assert x.astype(dtype).dtype == np.ones(1, np.float16).astype(dtype).dtype
    assert [type(item) for item in x.astype(object)] == [float] * 3


def test_missing_strings():
    for marker, expected in [(np.nan, math.nan), ("2", 2.0)]:
        texts = np.array(["1", marker], StringDType(na_object=marker))
        assert_same_values(texts.astype(bfloat16), [1, expected])
    with pytest.raises(ValueError, match="missing value None"):
        np.array(["1", None], StringDType(na_object=None)).astype(bfloat16)


@pytest.mark.parametrize("form", ["%.18e", "%s", "%.4g"])
@pytest.mark.parametrize("load", [np.loadtxt, np.genfromtxt])
def test_savetxt(form, load):
    x = np.arange(0, 2**16, 32, dtype=np.uint16).view(bfloat16).reshape(-1, 4)
    file = io.StringIO()
    np.savetxt(file, x, form)
    loaded = load(file.getvalue().splitlines(), dtype=bfloat16)
    assert loaded.dtype == bfloat16
    assert_same_values(loaded, x)


def test_genfromtxt_with_gaps():
    x = np.genfromtxt(["1,,0.5", "4,5,"], dtype=bfloat16, delimiter=",")
    assert_same_values(x, [[1, np.nan, 0.5], [4, 5, np.nan]])


def test_tofile_as_text(tmp_path):
    x = np.array([0.1, -np.inf, 3e38], bfloat16)
    x.tofile(tmp_path / "x", sep="\n")
    assert_same_values(np.fromfile(tmp_path / "x", bfloat16, sep="\n"), x)


def test_arrays_print_their_dtype():
    assert repr(np.array([1.5, 2.5], bfloat16)) == "array([1.5, 2.5], dtype=bfloat16)"
