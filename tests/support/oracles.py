"""References for the tests. Nothing here calls halfops: bfloat16 is handled as uint16 bits."""

import importlib
import os
from fractions import Fraction

import numpy as np
import pytest


def peer(name):
    """Imports another package. Without it the test is skipped, or fails in CI."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


def bf16_value(bits):
    """The float64 value of bfloat16 bits."""
    with np.errstate(invalid="ignore"):
        return (np.asarray(bits).astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def bf16_round(values, to_integer=np.rint):
    """float64 values rounded once to bfloat16, as float64. Overflow gives infinity."""
    with np.errstate(all="ignore"):
        values = np.asarray(values, np.float64)
        ulp_exponent = np.maximum(np.frexp(values)[1] - 8, -133)
        rounded = np.ldexp(to_integer(np.ldexp(values, -ulp_exponent)), ulp_exponent)
        return np.where(np.abs(rounded) >= 2.0**128, np.copysign(np.inf, values), rounded)


def bf16_bits(values):
    """The bits of float64 values rounded once to the nearest bfloat16."""
    return (bf16_round(values).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def as_float64(array):
    """The exact values of a bfloat16, float16, float32 or float64 array or scalar."""
    array = np.asarray(array)
    if array.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            return array.astype(np.float64)
    return bf16_value(array.view(np.dtype(np.uint16).newbyteorder(array.dtype.byteorder)))


def assert_same_values(actual, expected):
    """Exact equality, in which -0 differs from +0 and any NaN equals any other."""
    actual, expected = as_float64(actual), as_float64(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual)[zeros], np.signbit(expected)[zeros])


def bf16_round_exact(fraction):
    """A Fraction rounded once to the nearest bfloat16, as a float."""
    size = abs(fraction)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    ulp = Fraction(2) ** max(exponent - 7, -133)
    rounded = round(size / ulp) * ulp
    return (np.inf if rounded >= 2**128 else float(rounded)) * (-1 if fraction < 0 else 1)
