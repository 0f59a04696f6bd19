"""Inputs and comparisons for the tests of the `halfops.*` functions, for every input dtype."""

import numpy as np
import pytest

import halfops
from oracles import as_float64, assert_same_values, bf16_bits

BFLOAT16 = np.dtype(halfops.bfloat16)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
DTYPES = [BFLOAT16, FLOAT16, FLOAT32]

# Bits of precision, and the exponents of the smallest subnormal and of the first overflowing power.
FORMATS = {
    "bfloat16": (8, -133, 128),
    "float16": (11, -24, 16),
    "float32": (24, -149, 128),
    "float64": (53, -1074, 1024),
}

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)


def array_of(values, dtype):
    """float64 values rounded to nearest, without the casts under test."""
    values = np.asarray(values, np.float64)
    if dtype == BFLOAT16:
        return np.asarray(bf16_bits(values)).view(BFLOAT16)
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def normal(shape, dtype, seed=0, scale=1.0, mean=0.0):
    return array_of(np.random.default_rng(seed).normal(mean, scale, shape), dtype)


def full(shape, value, dtype):
    return array_of(np.full(shape, value, np.float64), dtype)


def bits_of(array):
    return array.view(f"u{array.dtype.itemsize}")


def random_bits(shape, dtype, seed=0):
    """Every exponent alike, NaNs, infinities and subnormals among them."""
    bits = np.dtype(f"u{dtype.itemsize}")
    rng = np.random.default_rng(seed)
    return rng.integers(0, np.iinfo(bits).max, shape, bits, endpoint=True).view(dtype)


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def largest(dtype):
    precision, _, overflow = FORMATS[dtype.name]
    return float(np.ldexp(1 - 2.0**-precision, overflow))


def smallest(dtype):
    return 2.0 ** FORMATS[dtype.name][1]


def smallest_normal(dtype):
    return smallest(dtype) * 2.0 ** (FORMATS[dtype.name][0] - 1)


def special_values(dtype):
    tiny = smallest_normal(dtype)
    positive = [0, smallest(dtype), tiny - smallest(dtype), tiny, 1, 2, largest(dtype), np.inf]
    return array_of([*positive, *(-np.array(positive)), np.nan], dtype)


def ulp(values, dtype):
    """The spacing of `dtype` at each of the float64 `values`."""
    precision, lowest, _ = FORMATS[dtype.name]
    exponent = np.where(values == 0, lowest, np.frexp(values)[1] - precision)
    return np.ldexp(1.0, np.maximum(exponent, lowest))


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


def lengths(backend):
    """Lengths around those of the vectors, blocks and tasks, or of the warps and thread blocks."""
    short = [*range(1, 35), *around(64, 128, 256, 1024, 2048, 4096, 8192)]
    return backend.scaled(
        short + around(1 << 14, 1 << 15) + [(1 << 16) + 1, (1 << 17) - 1, (1 << 18) + 77],
        [1, 2, 7, 8, 9, *around(32, 256, 1024), 2049, 8191, 8193, 20_011],
    )


def _inside(x, shape, select):
    """A copy of `x` in part of a larger array, whose other elements would spoil any result."""
    view = select(np.full(shape, -1, f"i{x.dtype.itemsize}"))
    view[...] = x.view(view.dtype)
    return view.view(x.dtype)


LAYOUTS = {
    "contiguous": lambda x: _inside(x, x.shape, lambda base: base),
    "transposed": lambda x: _inside(x, x.shape[::-1], np.transpose),
    "reversed": lambda x: _inside(x, x.shape, np.flip),
    "offset": lambda x: _inside(x, x.size + 2, lambda base: base[1:-1].reshape(x.shape)),
    "stride2": lambda x: _inside(x, (*x.shape, 2), lambda base: base[..., 1]),
    "padded_rows": lambda x: _inside(
        x, (*x.shape[:-1], x.shape[-1] + 3), lambda base: base[..., 1:-2]
    ),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def assert_surroundings_untouched(view):
    """For an array from LAYOUTS: nothing outside the view has been written."""
    inside = bits_of(view)
    kept = inside.copy()
    inside[...] = np.iinfo(inside.dtype).max
    untouched = (view.base == -1).all()
    inside[...] = kept
    assert untouched, "elements outside the view were written"


def assert_identical(actual, expected):
    """The same dtype, shape and bits, but for the sign and payload of NaNs."""
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    if actual.tobytes() == expected.tobytes():
        return
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        assert_same_values(actual, expected)


def assert_within(actual, exact, bound):
    """`actual` is within `bound` of the float64 values `exact`, and equals those not finite."""
    actual, exact = as_float64(actual), np.asarray(exact)
    assert actual.shape == exact.shape
    with np.errstate(invalid="ignore"):
        same = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
        wrong = ~(same | (np.isfinite(exact) & (np.abs(actual - exact) <= bound)))
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} values are off; at {index}, {actual[index]} is not "
            f"within {np.broadcast_to(bound, exact.shape)[index]} of {exact[index]}"
        )
