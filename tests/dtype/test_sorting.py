"""Sorting and searching, against NumPy's on the same values in float64."""

import numpy as np
import pytest

from halfops import bfloat16
from oracles import as_float64, bf16_bits

LENGTHS = [0, 1, 2, 39, 40, 41, 511, 512, 513, 2**15 - 1, 2**15, 70_001]
HAS_DESCENDING = np.lib.NumpyVersion(np.__version__) >= "2.5.0"
DIRECTIONS = [{}, {"descending": True}] if HAS_DESCENDING else [{}]


def sample(length, nans=True):
    """Any bits, with many repeats, zeros and infinities of both signs."""
    rng = np.random.default_rng(length)
    common = np.array([0, 0x8000, 0x7F80, 0xFF80, 0x3F80, 0xFFC0, 0x7F81], np.uint16)
    anything = rng.integers(0, 2**16, length, np.uint16)
    bits = np.where(rng.random(length) < 0.3, rng.choice(common, length), anything)
    if not nans:
        bits[bits & 0x7FFF > 0x7F80] = 0
    return bits.view(bfloat16)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("direction", DIRECTIONS, ids=str)
def test_sort_and_argsort(length, direction):
    x = sample(length)
    bits = x.view(np.uint16)
    order = np.argsort(as_float64(x), stable=True, **direction)
    np.testing.assert_array_equal(np.argsort(x, stable=True, **direction), order)
    np.testing.assert_array_equal(np.argsort(x, **direction), order)
    np.testing.assert_array_equal(np.sort(x, stable=True, **direction).view(np.uint16), bits[order])
    result = np.sort(x, **direction)
    np.testing.assert_array_equal(as_float64(result), as_float64(x)[order])
    np.testing.assert_array_equal(np.sort(result.view(np.uint16)), np.sort(bits))


def layouts(x):
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(bfloat16).reshape(x.shape)
    unaligned[...] = x
    return [x, x[::-1, ::2], x.astype(x.dtype.newbyteorder()), unaligned]


@pytest.mark.parametrize("axis", [0, 1, None])
def test_axes_and_layouts(axis):
    for x in layouts(sample(3000).reshape(30, 100)):
        wide = as_float64(x)
        ordered = np.sort(wide, axis)
        np.testing.assert_array_equal(as_float64(np.sort(x, axis)), ordered)
        np.testing.assert_array_equal(np.argsort(x, axis), np.argsort(wide, axis, stable=True))
        for partitioned in (
            as_float64(np.partition(x, 7, axis)),
            np.take_along_axis(wide, np.argpartition(x, 7, axis), axis),
        ):
            np.testing.assert_array_equal(partitioned.take(7, axis), ordered.take(7, axis))
        for function in (np.argmax, np.argmin, np.count_nonzero):
            np.testing.assert_array_equal(function(x, axis), function(wide, axis))
        np.testing.assert_array_equal(np.nonzero(x), np.nonzero(wide))


@pytest.mark.parametrize("length", LENGTHS[1:])
@pytest.mark.parametrize("nans", [True, False])
def test_argmax_takes_the_first(length, nans):
    zeros = np.array([-0.0, 0.0] * length, bfloat16)
    ramp = bf16_bits(np.linspace(-9, -1, length)).view(bfloat16)
    for x in (sample(length, nans), zeros, zeros[::-1], ramp, ramp[::-1]):
        assert (x.argmax(), x.argmin()) == (as_float64(x).argmax(), as_float64(x).argmin())


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    x, needles = sample(500), sample(300)
    order = np.argsort(as_float64(x))
    expected = np.searchsorted(as_float64(x)[order], as_float64(needles), side)
    np.testing.assert_array_equal(np.searchsorted(x[order], needles, side), expected)
    np.testing.assert_array_equal(np.searchsorted(x, needles, side, sorter=order), expected)
    swapped = x[order].astype(x.dtype.newbyteorder())
    np.testing.assert_array_equal(np.searchsorted(swapped, needles, side), expected)


@pytest.mark.parametrize("length", [20, 999])
def test_lexsort_and_records(length):
    keys = sample(2 * length).reshape(2, length)
    expected = np.lexsort(as_float64(keys))
    np.testing.assert_array_equal(np.lexsort(keys), expected)
    records = np.zeros(length, [("pad", "u1"), ("major", bfloat16), ("minor", ">E2")])
    records["minor"], records["major"] = keys
    np.testing.assert_array_equal(np.argsort(records, stable=True), expected)
