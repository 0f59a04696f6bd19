"""A Python number in place of an array is rounded once, silently, in any floating-point mode."""

import math

import numpy as np
import pytest

import halfops
from flushing import flushing_subnormals
from samples import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, each_dtype, full, smallest

PRECISIONS = {BFLOAT16: 8, FLOAT32: 24}


def as_operand(number, dtype):
    """What logaddexp makes of the number: its result beside minus infinity."""
    return halfops.logaddexp(full(1, -math.inf, dtype), number)[0]


def test_cast_of_a_float():
    result = halfops.cast(0.1, halfops.bfloat16, rounding="down")
    assert (type(result), float(result)) == (halfops.bfloat16, 0.099609375)
    assert float(halfops.cast(0.1, BFLOAT16, rounding="up")) == 0.10009765625
    assert halfops.cast(0.1, FLOAT64) == 0.1
    assert halfops.cast(True, FLOAT16) == 1
    out = np.zeros((), FLOAT16)
    assert halfops.cast(-3, FLOAT16, out=out) is out
    assert out == -3


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_long_int_is_rounded_once(sign, dtype):
    low, ulp = 2**100, 2 ** (101 - PRECISIONS[dtype])
    away = "up" if sign > 0 else "down"
    for number, rounding, expected in [
        (low + ulp // 2 + 1, "nearest", low + ulp),
        (low + ulp // 2, "nearest", low),
        (low + 3 * ulp // 2 - 1, "nearest", low + ulp),
        (low + 1, away, low + ulp),
        (low, away, low),
        (low + ulp - 1, "toward_zero", low),
        (10**400, "nearest", math.inf),
        (10**400, "toward_zero", 2**128 - 2 ** (128 - PRECISIONS[dtype])),
    ]:
        assert float(halfops.cast(sign * number, dtype, rounding=rounding)) == sign * expected
        if rounding == "nearest":
            assert float(as_operand(sign * number, dtype)) == sign * expected


def test_int_that_float64_cannot_hold():
    assert halfops.cast(2**53 + 2, FLOAT64) == 2**53 + 2
    for number in 2**53 + 1, 10**400:
        with pytest.raises(ValueError, match=r"^x .*float64"):
            halfops.cast(number, FLOAT64)


@each_dtype
@pytest.mark.filterwarnings("error")
def test_number_out_of_range_raises_no_warning(dtype):
    with np.errstate(all="raise"):
        assert (as_operand(1e300, dtype), as_operand(1e-300, dtype)) == (math.inf, 0)


@each_dtype
def test_subnormal_number_when_the_caller_flushes(dtype, cpu_target):
    tiny = 5 * smallest(dtype)
    x, expected = full(1, -math.inf, dtype), full(1, tiny, dtype)
    with flushing_subnormals():
        results = [
            halfops.logaddexp(x, tiny),
            halfops.logaddexp2(tiny, x),
            halfops.cast(tiny, dtype),
            halfops.weighted_sum([np.ones(1, dtype)], [tiny]),
        ]
    assert [result.tobytes() for result in results] == [expected.tobytes()] * 4
