"""The loops of add and multiply for float32 and bfloat16 give what NumPy's float32 ones do."""

import numpy as np
import pytest

from oracles import as_float64
from samples import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    assert_identical,
    each_layout,
    full,
    normal,
    random_bits,
)

each_ufunc = pytest.mark.parametrize("ufunc", [np.add, np.multiply], ids=["add", "multiply"])


def widened(x):
    return as_float64(x).astype(FLOAT32)


@each_ufunc
def test_this_numpy_takes_the_loop(ufunc):
    """Otherwise every result is the same, but slower."""
    signature = (FLOAT32, BFLOAT16, FLOAT32)
    assert ufunc.resolve_dtypes((FLOAT32, BFLOAT16, None), signature=signature) == (FLOAT32,) * 3


@each_ufunc
@each_layout
@pytest.mark.parametrize("shape", [(0,), (1,), (2,), (20_001,), (3, 700), (700, 3)], ids=str)
def test_accumulate(ufunc, layout, shape):
    for x in normal(shape, BFLOAT16, scale=0.01, mean=1), random_bits(shape, BFLOAT16):
        for axis in range(x.ndim):
            with np.errstate(all="ignore"):
                expected = ufunc.accumulate(widened(x), axis)
                assert_identical(ufunc.accumulate(layout(x), axis), expected)
                assert_identical(ufunc.accumulate(layout(x), axis, FLOAT32), expected)
                assert_identical(ufunc.accumulate(x, axis, out=layout(widened(x))), expected)


@each_ufunc
def test_overflow_is_reported(ufunc):
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        ufunc.accumulate(full(9, 1e38, BFLOAT16))


@each_ufunc
def test_every_other_use(ufunc):
    x, other = normal((5, 700), BFLOAT16, scale=0.01, mean=1), normal((5, 700), FLOAT32, 1)

    def at(x):
        out = other.copy()
        ufunc.at(out, [0, 0, 4, 1, 0], x)
        return out

    def shifted(x):
        out = other[0].copy()
        return ufunc(out[:-1], x[0, 1:], out=out[1:])

    for use in [
        lambda x: ufunc.reduce(x, None),
        lambda x: ufunc.reduce(x, 0, initial=3),
        lambda x: ufunc.reduce(x, 1, where=other > 0),
        lambda x: ufunc.reduce(x, 1, out=np.ones(5, FLOAT32)),
        lambda x: ufunc.reduce(x[:0]),
        lambda x: ufunc.reduce(x * -0.0),
        lambda x: ufunc.reduceat(x, [0, 9, 4], 1),
        lambda x: ufunc.accumulate(x, dtype=FLOAT64),
        lambda x: ufunc.outer(other[0], x[:, 0]),
        lambda x: ufunc(other, x),
        lambda x: ufunc(other, x, dtype=FLOAT64),
        lambda x: ufunc(other, x, out=np.ones(x.shape), where=other > 0),
        at,
        shifted,
    ]:
        assert_identical(use(x), use(widened(x)))
    with pytest.raises(TypeError, match="Cannot cast"):
        ufunc(other, x, casting="no")
