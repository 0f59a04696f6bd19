"""astype between bfloat16 and every numeric dtype."""

import warnings
from fractions import Fraction

import numpy as np
import pytest

from flushing import flushing_subnormals
from halfops import bfloat16
from oracles import (
    as_float64,
    assert_same_values,
    bf16_bits,
    bf16_round,
    bf16_round_exact,
    bf16_value,
)

ALL_BITS = np.arange(2**16, dtype=np.uint16)
ALL = ALL_BITS.view(bfloat16)
VALUES = bf16_value(ALL_BITS)
INTEGERS = list(np.typecodes["AllInteger"])
NUMBERS = ["?", *INTEGERS, *np.typecodes["AllFloat"]]
SWAPPED = np.dtype(bfloat16).newbyteorder()


def around_ties():
    """Every bfloat16, followed by each of the low halves that decide a rounding."""
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    return ((ALL_BITS.astype(np.uint32) << 16)[:, None] | low).ravel().view(np.float32)


def errors_of(function, *args):
    seen = set()
    with np.errstate(all="call", call=lambda kind, _: seen.add(kind)):
        function(*args)
    return seen


def test_from_float32(cpu_target, threads):
    x = around_ties()
    with np.errstate(over="ignore"):
        assert_same_values(x.astype(bfloat16), bf16_round(as_float64(x)))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.longdouble, np.clongdouble])
def test_wide_floats_round_once(dtype, cpu_target):
    real = np.finfo(dtype).dtype.type
    bits = ALL_BITS[:0x7F80:1] if dtype is np.float64 else ALL_BITS[:0x7F80:37]
    lower, upper = bf16_value(bits), bf16_value(bits + 1)
    ties = ((lower + np.minimum(upper, 2.0**128)) / 2).astype(real)
    even = np.where(bits & 1, upper, lower)
    with np.errstate(over="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        for x, expected in [
            (np.nextafter(ties, real(0)), lower),
            (ties, even),
            (np.nextafter(ties, real(np.inf)), upper),
        ]:
            assert_same_values(x.astype(dtype).astype(bfloat16), expected)
            assert_same_values((-x).astype(dtype).astype(bfloat16), -expected)
        info = np.finfo(real)
        extremes = np.array([info.max, -info.smallest_subnormal, np.inf, np.nan, -0.0], dtype)
        assert_same_values(extremes.astype(bfloat16), [np.inf, -0.0, np.inf, np.nan, -0.0])


def test_float16_both_ways(cpu_target):
    halves = ALL_BITS.view(np.float16)
    assert_same_values(halves.astype(bfloat16), bf16_round(as_float64(halves)))
    with np.errstate(over="ignore", invalid="ignore"):
        assert_same_values(ALL.astype(np.float16), VALUES.astype(np.float16))


@pytest.mark.parametrize("dtype", list("fdgFDG"))
def test_widening_is_exact(dtype, cpu_target):
    with np.errstate(invalid="ignore"):
        wide = ALL.astype(dtype)
        assert_same_values(wide.real, VALUES)
    assert not wide.imag.any()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_from_integers(dtype):
    info = np.iinfo(dtype)
    ties = [odd << shift for odd in (257, 259, 511) for shift in range(56)]
    near = [sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    numbers = [
        n for n in [*range(-130, 260), *near, info.min, info.max] if info.min <= n <= info.max
    ]
    expected = [bf16_round_exact(Fraction(n)) for n in numbers]
    assert_same_values(np.array(numbers, dtype).astype(bfloat16), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_to_integers_truncates(dtype):
    info = np.iinfo(dtype)
    fits = (info.min - 1 < VALUES) & (info.max + 1 > VALUES)
    assert ALL[fits].astype(dtype).tolist() == [int(value) for value in VALUES[fits]]
    for bad in (np.nan, np.inf, -np.inf, 2.0**64):
        assert errors_of(np.array([1, bad], bfloat16).astype, dtype) == {"invalid value"}


def test_narrow_integers_wrap_as_from_float16():
    for dtype in (np.int8, np.uint8, np.uint16):
        wrapped = np.array([300, -1], bfloat16).astype(dtype)
        assert wrapped.tolist() == np.array([300, -1]).astype(dtype).tolist()


def test_bool():
    np.testing.assert_array_equal(ALL.astype(bool), ALL_BITS & 0x7FFF != 0)
    assert np.array([0, 1, 2], np.uint8).view(bool).astype(bfloat16).tolist() == [0, 1, 1]


def test_complex_warns_once():
    with pytest.warns(np.exceptions.ComplexWarning) as caught:
        x = np.full((3, 20000), 1.5 + 2j)[:, :-1].astype(bfloat16)
    assert len(caught) == 1
    assert (as_float64(x) == 1.5).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_length_and_alignment(dtype, cpu_target):
    source = np.random.default_rng(0).standard_normal(1100).astype(dtype)
    expected = bf16_bits(source)
    for length in [*range(140), *range(1020, 1060)]:
        offset = length % 7
        memory = np.full(offset + 2 * length + 2, 0xAB, np.uint8)
        narrow = memory[offset:-2].view(bfloat16)
        narrow[:] = source[:length]
        np.testing.assert_array_equal(narrow.view(np.uint16), expected[:length])
        assert memory[-2:].tolist() == [0xAB, 0xAB]
        memory = np.full(offset + source.itemsize * length + 1, 0xAB, np.uint8)
        wide = memory[offset:-1].view(dtype)
        wide[:] = narrow
        assert_same_values(wide, bf16_value(expected[:length]).astype(dtype))
        assert memory[-1] == 0xAB


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_strides_and_byte_orders(dtype):
    source = (np.arange(6000).reshape(60, 100) % 101).astype(dtype)
    for other in (source.dtype, source.dtype.newbyteorder()):
        for ours in (np.dtype(bfloat16), SWAPPED):
            x = source.astype(other)[::-2, 1::3].astype(ours)
            assert x.dtype == ours
            assert_same_values(x, source[::-2, 1::3].real.astype(float))
            np.testing.assert_array_equal(x.T[::-1].astype(other), source[::-2, 1::3].T[::-1])


def test_a_cast_in_place():
    halves = np.linspace(-3, 3, 1000).astype(np.float16)
    expected = bf16_round(halves)
    halves.view(bfloat16)[:] = halves
    assert_same_values(halves.view(bfloat16), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.longdouble])
@pytest.mark.parametrize(
    ("value", "errors"),
    [
        (float.fromhex("0x1.ffp127"), {"overflow"}),
        (-float.fromhex("0x1.ffp127"), {"overflow"}),
        (float.fromhex("0x1.fefffep127"), set()),
        (np.inf, set()),
        (np.nan, set()),
        (-0.0, set()),
        (2.0**-133, set()),
        (2.0**-126 + 2.0**-149, set()),
        (2.0**-126 - 2.0**-149, {"underflow"}),
        (2.0**-149, {"underflow"}),
    ],
)
def test_errstate_from_floats(dtype, value, errors, cpu_target):
    for position in (0, 70, 130):
        x = np.ones(131, dtype)
        x[position] = value
        assert errors_of(x.astype, bfloat16) == errors


def test_errstate_to_float16(cpu_target):
    for value in (1e5, 65280, 65536, 2.0**-14, 2.0**-24, 3 * 2.0**-25, 1e-30, np.inf, np.nan, 0):
        x = np.array([1] * 20 + [value], bfloat16)
        assert errors_of(x.astype, np.float16) == errors_of(as_float64(x).astype, np.float16)


def test_errstate_from_worker_threads(threads):
    x = np.ones(2**21, np.float32)
    x[-100_000] = 3.4e38
    assert errors_of(x.astype, bfloat16) == {"overflow"}


@pytest.mark.parametrize("dtype", [code for code in NUMBERS if code != "e"])
@pytest.mark.parametrize("casting", ["no", "equiv", "safe", "same_kind", "unsafe"])
def test_can_cast_as_float16_can(dtype, casting):
    assert np.can_cast(dtype, bfloat16, casting) == np.can_cast(dtype, np.float16, casting)
    assert np.can_cast(bfloat16, dtype, casting) == np.can_cast(np.float16, dtype, casting)


def test_neither_16_bit_float_holds_the_other():
    for pair in [(bfloat16, np.float16), (np.float16, bfloat16)]:
        assert not np.can_cast(*pair)
        assert np.can_cast(*pair, "same_kind")
    assert np.can_cast(SWAPPED, bfloat16, "equiv")
    assert not np.can_cast(SWAPPED, bfloat16, "no")


@pytest.mark.parametrize(
    ("source", "target", "kept", "changed"),
    [
        (np.float64, bfloat16, np.nan, 1 + 2**-40),
        (np.float32, bfloat16, np.inf, 0.1),
        (np.int64, bfloat16, 2**62, 2**62 + 1),
        (np.uint16, bfloat16, 256, 257),
        (bfloat16, np.float16, 0.5, 1e5),
        (bfloat16, np.int8, -128, 128),
        (bfloat16, np.uint64, 2**63, -1),
        (bfloat16, np.int32, 3, 2.5),
        (bfloat16, np.int64, -0.0, np.nan),
    ],
)
def test_same_value(source, target, kept, changed):
    result = np.array([1, kept], source).astype(target, casting="same_value")
    np.testing.assert_array_equal(result.tolist(), [1, kept])
    with pytest.raises(ValueError, match="same_value"):
        np.array([1, changed], source).astype(target, casting="same_value")


def test_flush_to_zero_changes_nothing(cpu_target):
    x = ALL[:0x100]
    wide = [VALUES[:0x100].astype(dtype) for dtype in "fdg"]

    def results():
        arrays = [x.astype(dtype) for dtype in ("?", "d", "D", str, object)]
        arrays += [x.astype(np.float32).view(np.uint32)]
        arrays += [each.astype(bfloat16) for each in (*wide, wide[1].astype(object), x.astype(str))]
        arrays += [np.array([each * 2 for each in x]), np.dot(x[:, None], ALL[None, 0x4000:0x4002])]
        return [array.tolist() for array in [*arrays, np.sort(x[::-1]), np.argmax(x[:9])]]

    expected = results()
    with flushing_subnormals():
        actual = results()
    assert actual == expected
