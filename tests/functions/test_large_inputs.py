"""Sizes at which the CPU changes its method: long rows, inputs that are read as several streams,
and outputs that are written past the cache."""

import contextlib
import itertools

import numpy as np
import pytest

import halfops
from halfops import _core
from oracles import as_float64, assert_same_values, bf16_round
from reduction_oracles import SELECTING, check
from samples import (
    BFLOAT16,
    FLOAT32,
    array_of,
    assert_identical,
    bits_of,
    each_dtype,
    normal,
    random_bits,
)
from win32 import ON_WINDOWS

STREAMED_INPUT_BYTES, STREAMED_OUTPUT_BYTES = 1 << 23, 1 << 24
PERIOD = 10_007


@contextlib.contextmanager
def streaming(kind):
    """Has the block read several streams and write past the cache, and asserts that it did one."""
    before, usual = _core.streamed_tasks()[kind], _core.set_streaming(True, True)
    try:
        yield
    finally:
        _core.set_streaming(*usual)
    # On Windows halfops does not ask whether an output's pages exist.
    writes = _core.get_cpu_target() in ("avx2", "avx512") and not ON_WINDOWS
    possible = kind == "reads" or writes
    assert (_core.streamed_tasks()[kind] > before) == possible


def repeated(values, count):
    return np.tile(values, -(-count // values.size))[:count]


@each_dtype
@pytest.mark.parametrize("length", [256, 319, 1024, 1700])
def test_one_extreme_anywhere_in_a_long_row(cpu_target, dtype, length):
    places = np.r_[0:length:13, length - 1]
    cases = [(-0.0, -1), (0.0, -0.0), (-0.0, 0.0), (-1, -2), (1, 2), (-3, 2), (np.inf, -np.inf)]
    for value, filler in [*cases, (np.nan, np.inf), (-np.nan, -np.inf), (-np.nan, 1)]:
        x = np.full((places.size, length), filler, np.float32)
        x[np.arange(places.size), places] = value
        x = x.astype(dtype)
        for name in SELECTING:
            check(halfops, name, x, 1)
        check(halfops, "norm", x, 1, ord=np.inf)


def streamed_views(dtype):
    """Yields views and axes for one output, a few, many long rows, and many short ones."""
    count = STREAMED_INPUT_BYTES // dtype.itemsize + 100_000
    x = repeated(normal(PERIOD * 31, dtype), count)
    yield x, None
    yield x[: count // 3 * 3].reshape(3, -1)[:, 1:], None
    for rows in (5, count // 777, count // 100):
        yield x[: count // rows * rows].reshape(rows, -1), 1


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("name", ["sum", "norm", "max", "argmin"])
def test_reduction_of_several_streams(name, dtype):
    for x, axis in streamed_views(dtype):
        with streaming("reads"):
            check(halfops, name, x, axis)
        expected = getattr(halfops, name)(x, axis)
        for target, threads in itertools.product(_core.cpu_targets(), [1, 3, 5]):
            _core.set_cpu_target(target)
            halfops.set_num_threads(threads)
            assert_identical(getattr(halfops, name)(x, axis), expected)


@pytest.mark.parametrize("name", ["sum", "norm", "argmax"])
def test_one_stream_gives_the_bits_of_several(name, request):
    usual = _core.set_streaming(False, False)
    request.addfinalizer(lambda: _core.set_streaming(*usual))
    x = repeated(normal(PERIOD, FLOAT32), STREAMED_INPUT_BYTES // 4 + 54_321)
    scales = np.exp2(np.arange(x.size) // 30_011 % 3 * -25 - 20).astype(FLOAT32)
    options = {} if name == "argmax" else {"dtype": np.float64}
    for view in (x, x * scales):
        before = _core.streamed_tasks()
        expected = getattr(halfops, name)(view, **options)
        assert _core.streamed_tasks() == before
        with streaming("reads"):
            assert getattr(halfops, name)(view, **options) == expected


def test_several_streams_count_each_element_once_and_keep_its_index():
    count = STREAMED_INPUT_BYTES // 2 + 54_321
    x = np.zeros(count, BFLOAT16)
    for found, place in enumerate(np.r_[count - 1 : 0 : -70_001, 0], 1):
        x[place] = 1
        with streaming("reads"):
            assert (halfops.sum(x), halfops.argmax(x)) == (found, place)


@pytest.mark.parametrize("count", [300_000, STREAMED_INPUT_BYTES // 2])
def test_the_first_of_several_nans_wins(threads, count):
    x = repeated(normal(PERIOD, BFLOAT16), count)
    for place in np.r_[count - 1 : 0 : -(count // 9), 0]:
        x[place] = np.nan
        assert (halfops.argmax(x), halfops.argmin(x)) == (place, place)
        assert np.isnan(halfops.min(x))


@pytest.mark.parametrize("offset", [0, 3])
def test_ufuncs_into_a_large_output(threads, offset):
    count = STREAMED_OUTPUT_BYTES // 2 + 1234
    a, b = normal(PERIOD, BFLOAT16), normal(PERIOD, BFLOAT16, 1)
    x, y = repeated(a, count), repeated(b, count)
    cases = [
        (BFLOAT16, as_float64(a) * as_float64(b), lambda out: np.multiply(x, y, out)),
        (BFLOAT16, as_float64(a) + 0.5, lambda out: np.add(x, 0.5, out)),
        (BFLOAT16, as_float64(a), lambda out: np.copyto(out, x.astype(FLOAT32), "unsafe")),
        (FLOAT32, as_float64(a), lambda out: np.copyto(out, x)),
        (FLOAT32, as_float64(a), lambda out: halfops.cast(x, FLOAT32, out=out)),
    ]
    for dtype, exact, call in cases:
        whole = np.ones(count + 64, dtype)
        out = whole[offset:][:count]
        with streaming("writes"):
            call(out)
        assert np.array_equal(bits_of(out), repeated(bits_of(array_of(exact, dtype)), count))
        assert (as_float64(np.r_[whole[:offset], whole[offset + count :]]) == 1).all()


def test_an_error_in_a_large_output_is_reported():
    x = np.ones(STREAMED_OUTPUT_BYTES // 2, BFLOAT16)
    x[-5] = 1e30
    with np.errstate(over="raise"), streaming("writes"), pytest.raises(FloatingPointError):
        np.square(x, out=np.ones_like(x))


def test_stochastic_cast_does_not_depend_on_how_its_output_is_written():
    x = repeated(random_bits(PERIOD, FLOAT32), STREAMED_OUTPUT_BYTES // 2 + 77)
    outs = np.ones(x.size + 3, BFLOAT16)[3:], np.ones(x.size, BFLOAT16)[::-1]
    with streaming("writes"):
        for out in outs:
            halfops.cast(x, BFLOAT16, rounding="stochastic", seed=1, out=out)
    assert np.array_equal(*map(bits_of, outs))


def test_inputs_whose_strides_are_multiples_of_a_page():
    a, b = normal((2, 45, 2048), BFLOAT16)
    assert_same_values(
        a[:, 1] - b[::-1, 2], bf16_round(as_float64(a[:, 1]) - as_float64(b[::-1, 2]))
    )


@pytest.mark.parametrize("shape", [(7, 70_001), (1111, 300)], ids=str)
def test_matrix_times_vector(cpu_target, shape):
    rng = np.random.default_rng(0)
    a, v = rng.integers(-2, 3, shape), rng.integers(-2, 3, shape[1])
    assert_same_values(a.astype(BFLOAT16) @ v.astype(BFLOAT16), bf16_round((a @ v).astype(float)))
