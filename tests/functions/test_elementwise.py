"""halfops.logaddexp, logaddexp2, isinf, isnan and isfinite."""

import functools

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import halfops
import strategies
from halfops import _core
from oracles import as_float64
from samples import (
    BFLOAT16,
    DTYPES,
    FLOAT16,
    FLOAT32,
    array_of,
    assert_identical,
    assert_surroundings_untouched,
    assert_within,
    each_dtype,
    each_layout,
    every_value,
    lengths,
    normal,
    random_bits,
    special_values,
    ulp,
)

each_logaddexp = pytest.mark.parametrize("name", ["logaddexp", "logaddexp2"])
each_predicate = pytest.mark.parametrize("name", ["isinf", "isnan", "isfinite"])


@functools.cache
def side_of(name, a, b, boundary):
    """Whether the exact result is above (1), at (0) or below (-1) `boundary`."""
    with mpmath.workprec(600):
        base = mpmath.e if name == "logaddexp" else mpmath.mpf(2)
        return int(mpmath.sign(sum(base ** (mpmath.mpf(x) - boundary) for x in (a, b)) - 1))


def in_float64(name, a, b):
    with np.errstate(all="ignore"):
        return np.asarray(getattr(np, name)(as_float64(a), as_float64(b)))


def correctly_rounded(name, a, b):
    """The bfloat16 result: from float64, or from mpmath where float64 is too near a boundary."""
    a, b = (x.ravel() for x in np.broadcast_arrays(as_float64(a), as_float64(b)))
    value = in_float64(name, a, b)
    with np.errstate(all="ignore"):
        error = 2.0**-48 * (np.abs(value) + np.abs(np.maximum(a, b)))
        error = np.where(np.isfinite(error), error, 0)
        low, high = (as_float64(array_of(value + step, BFLOAT16)) for step in (-error, error))
    result = as_float64(array_of(value, BFLOAT16))
    for i in np.flatnonzero((low < high) & (value != 0)):
        boundary = (low[i] + high[i]) / 2
        result[i] = [boundary, high[i], low[i]][side_of(name, a[i], b[i], boundary)]
    return array_of(result, BFLOAT16)


def check_logaddexp(name, actual, a, b):
    exact = in_float64(name, a, b)
    if actual.dtype == BFLOAT16:
        assert_identical(actual, correctly_rounded(name, a, b).reshape(exact.shape))
    elif actual.dtype == FLOAT16:
        assert_within(actual, exact, ulp(exact, FLOAT16))
    else:
        # NumPy's own float32 loop adds log1p(exp(-|a - b|)) to the larger operand, and so has the
        # roundings of those two terms and of the difference.
        with np.errstate(all="ignore"):
            a, b = as_float64(a), as_float64(b)
            larger, gap = np.maximum(a, b), np.minimum(np.abs(a - b), 200)
            bound = 2 * ulp(exact, FLOAT32) + (exact - larger) * (4 + gap) * 2.0**-24
        assert_within(actual, exact, np.nan_to_num(bound))


@each_dtype
@each_logaddexp
def test_logaddexp_of_special_values(backend, name, dtype):
    x = special_values(dtype)
    with np.errstate(all="raise"):
        actual = getattr(backend, name)(x[:, None], x)
    assert actual.dtype == dtype
    check_logaddexp(name, actual, x[:, None], x)


@each_dtype
@each_logaddexp
def test_logaddexp_of_random_pairs(backend, name, dtype):
    size = backend.scaled(100_000, 10_000)
    probability = np.random.default_rng(3).uniform(0.001, 0.999, size)
    log = np.log if name == "logaddexp" else np.log2
    pairs = [
        (random_bits(size, dtype, 1), random_bits(size, dtype, 2)),
        (normal(size, dtype, 1, scale=3), normal(size, dtype, 2, scale=3)),
        # The result is near zero, and the two terms cancel.
        (array_of(log(probability), dtype), array_of(log(1 - probability), dtype)),
        # The result is the small term alone, down into the subnormals.
        (np.zeros(size, dtype), array_of(-160 * probability, dtype)),
    ]
    for a, b in pairs:
        actual = getattr(backend, name)(a, b)
        check_logaddexp(name, actual, a, b)
        if backend.is_cuda:
            assert_identical(actual, getattr(halfops, name)(a, b))


@functools.cache
def hardest_pairs(name):
    """Of all pairs with magnitudes from 2^-6 to 8, those nearest to a rounding boundary."""
    x = as_float64(every_value(BFLOAT16))
    x = x[(np.abs(x) >= 2**-6) & (np.abs(x) < 8)]
    a, b = (x[index] for index in np.triu_indices(x.size))
    value = in_float64(name, a, b)
    hardest = np.argpartition(np.abs(value / ulp(value, BFLOAT16) % 1 - 0.5), 3000)[:3000]
    return array_of(a[hardest], BFLOAT16), array_of(b[hardest], BFLOAT16)


@each_logaddexp
def test_logaddexp_where_float32_rounds_the_wrong_way(backend, name):
    a, b = hardest_pairs(name)
    expected = correctly_rounded(name, a, b)
    widened = getattr(np, name)(*(as_float64(x).astype(np.float32) for x in (a, b)))
    assert array_of(widened, BFLOAT16).tobytes() != expected.tobytes()
    assert_identical(getattr(backend, name)(a, b), expected)
    assert_identical(getattr(backend, name)(b, a), expected)


@each_dtype
@each_logaddexp
def test_logaddexp_at_every_length(backend, name, dtype):
    sizes = lengths(backend)
    a, b = normal(max(sizes), dtype, 1), normal(max(sizes), dtype, 2)
    expected = getattr(backend, name)(a, b)
    check_logaddexp(name, expected, a, b)
    for size in sizes:
        assert_identical(getattr(backend, name)(a[:size].copy(), b[:size].copy()), expected[:size])


@each_layout
@each_dtype
def test_out_in_every_layout(backend, dtype, layout):
    backend.use_small_chunks()
    a, b = normal((3, 41, 53), dtype, 1), random_bits((3, 41, 53), dtype, 2)
    out = layout(np.zeros(a.shape, dtype))
    assert backend.logaddexp(layout(a), b, out=out) is out
    check_logaddexp("logaddexp", out, a, b)
    assert_surroundings_untouched(out)

    out = layout(np.zeros(a.shape, bool))
    assert backend.isfinite(layout(b), out=out) is out
    assert_identical(out, np.isfinite(as_float64(b)))
    assert_surroundings_untouched(out)


@each_layout
@each_logaddexp
def test_logaddexp_in_place(backend, name, layout):
    """The lanes that are computed a second time must not read what the first pass wrote."""
    backend.use_small_chunks()
    a, b = (x.reshape(50, 60) for x in hardest_pairs(name))
    for position in (0, 1):
        operands = [layout(a), layout(b)]
        getattr(backend, name)(*operands, out=operands[position])
        check_logaddexp(name, operands[position], a, b)


@each_logaddexp
def test_logaddexp_of_any_shapes_and_strides(backend, name):
    @settings(max_examples=backend.scaled(60, 30))
    @given(st.data())
    def run(data):
        shape = data.draw(strategies.shapes(backend.scaled(10_000, 2_000)))
        partial = tuple(data.draw(st.sampled_from([side, 1])) for side in shape)
        partial = partial[data.draw(st.integers(0, len(shape))) :]
        dtype = data.draw(strategies.dtypes)
        a, b = (data.draw(strategies.views(each, dtype)) for each in (shape, partial))
        a, b = (b, a) if data.draw(st.booleans()) else (a, b)
        actual = getattr(backend, name)(a, b)
        assert actual.dtype == dtype
        check_logaddexp(name, actual, a, b)

    run()


@each_dtype
@each_logaddexp
def test_logaddexp_of_two_dtypes_is_float32(backend, name, dtype):
    for other in set(DTYPES) - {dtype}:
        a, b = normal(100, dtype, 1), normal(100, other, 2)
        actual = getattr(backend, name)(a, b)
        assert actual.dtype == FLOAT32
        check_logaddexp(name, actual, a, b)


@each_dtype
@each_logaddexp
@pytest.mark.parametrize("scalar", [0.1, 2, -np.inf])
def test_python_scalar_is_weak(backend, name, dtype, scalar):
    x = normal(100, dtype)
    for actual in (getattr(backend, name)(x, scalar), getattr(backend, name)(scalar, x)):
        assert actual.dtype == dtype
        check_logaddexp(name, actual, x, array_of(scalar, dtype))


@each_dtype
@each_logaddexp
def test_logaddexp_has_the_same_bits_on_every_target(name, dtype, threads):
    a, b = normal(150_000, dtype, 1, scale=5), normal(150_000, dtype, 2, scale=5)
    results = []
    for target in _core.cpu_targets():
        _core.set_cpu_target(target)
        results.append(getattr(halfops, name)(a, b))
    halfops.set_num_threads(1)
    for result in results:
        assert_identical(result, getattr(halfops, name)(a, b))


@each_dtype
@each_predicate
def test_predicates_on_every_kind_of_value(backend, name, dtype):
    if dtype == FLOAT32:
        high = np.arange(1 << 16, dtype=np.uint32) << 16
        x = np.concatenate([high, high | 1, high | 0xFFFF]).view(FLOAT32)
    else:
        x = every_value(dtype)
    with np.errstate(all="raise"):
        actual = getattr(backend, name)(x)
    assert_identical(actual, getattr(np, name)(as_float64(x)))


@each_dtype
@each_predicate
def test_predicates_at_every_length(backend, name, dtype):
    sizes = lengths(backend)
    values = np.random.default_rng(4).choice([1, np.nan, np.inf, -np.inf], max(sizes))
    x = array_of(values, dtype)
    for size in sizes:
        assert_identical(getattr(backend, name)(x[:size].copy()), getattr(np, name)(values[:size]))


def test_no_elements(backend):
    x = np.zeros((3, 0), BFLOAT16)
    assert_identical(backend.logaddexp(x, np.zeros((3, 1), BFLOAT16)), x)
    assert_identical(backend.isnan(x), np.zeros((3, 0), bool))
