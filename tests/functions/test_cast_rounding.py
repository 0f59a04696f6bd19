"""halfops.cast, between every pair of dtypes and in every rounding mode."""

import numpy as np
import pytest

import halfops
from halfops import _core
from oracles import as_float64
from samples import (
    BFLOAT16,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    array_of,
    assert_identical,
    assert_surroundings_untouched,
    each_layout,
    every_value,
    full,
    largest,
    lengths,
    normal,
    random_bits,
    smallest,
    smallest_normal,
    special_values,
    ulp,
)

TO_INTEGER = {"nearest": np.rint, "toward_zero": np.trunc, "up": np.ceil, "down": np.floor}
MODES = [*TO_INTEGER, "stochastic"]
ALL_DTYPES = [*DTYPES, FLOAT64]
NARROWING = [(FLOAT32, BFLOAT16), (FLOAT32, FLOAT16), (FLOAT16, BFLOAT16)]
NARROWING += [(FLOAT64, target) for target in DTYPES]

each_source = pytest.mark.parametrize("source", ALL_DTYPES, ids=str)
each_target = pytest.mark.parametrize("target", ALL_DTYPES, ids=str)
each_narrowing = pytest.mark.parametrize(("source", "target"), NARROWING, ids=str)


def flushed(values, dtype):
    return np.where(np.abs(values) < smallest_normal(dtype), np.copysign(0, values), values)


def exact_cast(x, dtype, rounding, flush_subnormals=False):
    with np.errstate(all="ignore"):
        values = flushed(as_float64(x), x.dtype) if flush_subnormals else as_float64(x)
        spacing = ulp(values, dtype)
        # A quotient that underflowed to zero would no longer round away from it.
        steps = values / spacing
        rounded = TO_INTEGER[rounding](np.where(steps == 0, values, steps)) * spacing
        # Only a mode that may move a value away from zero takes a finite one to infinity.
        low = -largest(dtype) if rounding in ("toward_zero", "up") else -np.inf
        high = largest(dtype) if rounding in ("toward_zero", "down") else np.inf
        rounded = np.where(np.isfinite(values), np.clip(rounded, low, high), values)
        return array_of(flushed(rounded, dtype) if flush_subnormals else rounded, dtype)


def hard_inputs(source, target, count):
    """Special and random values, and those at and next to the values and ties of `target`."""
    if source.itemsize == 2:
        x = every_value(source)
        return np.concatenate([special_values(source), x[:: 1 if count > 4000 else 13]])
    with np.errstate(all="ignore"):
        grid = as_float64(np.concatenate([special_values(target), random_bits(count, target)]))
        edges = array_of([grid + step * ulp(grid, target) for step in (-0.5, 0, 0.5)], source)
        edges = [edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)]
    return np.concatenate([*edges, special_values(source), random_bits(count, source)], axis=None)


@each_source
@each_target
@pytest.mark.parametrize("flush", [False, True], ids=["keep", "flush"])
def test_directed_and_nearest_rounding(backend, source, target, flush):
    x = hard_inputs(source, target, backend.scaled(5000, 500))
    for rounding in TO_INTEGER:
        with np.errstate(all="raise"):
            actual = backend.cast(x, target, rounding=rounding, flush_subnormals=flush)
        assert_identical(actual, exact_cast(x, target, rounding, flush))


@each_source
@each_target
@pytest.mark.parametrize("flush", [False, True], ids=["keep", "flush"])
def test_stochastic_rounding_gives_a_neighbour(backend, source, target, flush):
    x = hard_inputs(source, target, backend.scaled(5000, 500))
    options = {"rounding": "stochastic", "seed": 1, "flush_subnormals": flush}
    actual = backend.cast(x, target, **options)
    down, up = (as_float64(exact_cast(x, target, mode, flush)) for mode in ("down", "up"))
    assert_identical(actual, array_of(np.where(as_float64(actual) == up, up, down), target))
    _core.set_cpu_target("scalar")
    assert_identical(actual, halfops.cast(x, target, **options))


@each_narrowing
def test_stochastic_rounding_is_unbiased(backend, source, target):
    size = backend.scaled(40_000, 10_000)
    starts = [1.0, -3.0] + [2 * smallest(target)] * (source.itemsize > 2)
    for seed, start in enumerate(starts):
        for fraction in (0.125, 0.5, 0.75):
            step = np.copysign(ulp(np.float64(start), target), start)
            x = full(size, start + fraction * step, source)
            actual = backend.cast(x, target, rounding="stochastic", seed=seed)
            moved = as_float64(actual) != start
            assert abs(moved.mean() - fraction) < 5 * np.sqrt(fraction * (1 - fraction) / size)


def test_stochastic_choices_are_independent(backend):
    size = 1 << 14
    x = full(size, 1 + 2**-8, FLOAT32)

    def choices(seed):
        rounded = backend.cast(x, BFLOAT16, rounding="stochastic", seed=seed)
        return np.where(as_float64(rounded) > 1, 1, -1)

    first = choices(0)
    np.testing.assert_array_equal(choices(0), first)
    others = [np.roll(first, lag) for lag in (1, 2, 8, 16, 32, 256, 1024, 4096)]
    others += [choices(seed) for seed in (1, 2**32, 2**64 - 1)] + [np.roll(choices(1), 1)]
    for other in others:
        assert abs(first @ other) < 5 * np.sqrt(size)
    assert (choices(None) != choices(None)).any()


@each_layout
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("source", [FLOAT32, FLOAT64], ids=str)
def test_layout_does_not_change_the_result(backend, source, rounding, layout):
    backend.use_small_chunks()
    x = normal((3, 41, 53), source)
    expected = halfops.cast(x, BFLOAT16, rounding=rounding, seed=5)
    assert_identical(backend.cast(layout(x), BFLOAT16, rounding=rounding, seed=5), expected)
    for operand in (x, layout(x)):
        out = layout(np.zeros(x.shape, BFLOAT16))
        assert backend.cast(operand, BFLOAT16, rounding=rounding, seed=5, out=out) is out
        assert_identical(out, expected)
        assert_surroundings_untouched(out)


def test_broadcast_input_is_rounded_afresh_at_each_index(backend):
    x = full((50, 70), 1 + 2**-8, FLOAT32)
    expected = halfops.cast(x, BFLOAT16, rounding="stochastic", seed=3)
    repeated = np.broadcast_to(x[0, :1], x.shape)
    assert_identical(backend.cast(repeated, BFLOAT16, rounding="stochastic", seed=3), expected)


@pytest.mark.parametrize(("source", "target"), [*NARROWING[:4], (BFLOAT16, FLOAT32)], ids=str)
def test_every_length(backend, source, target):
    sizes = lengths(backend)
    x = normal(max(sizes), source)
    nearest = exact_cast(x, target, "nearest")
    stochastic = halfops.cast(x, target, rounding="stochastic", seed=2)
    for size in sizes:
        part = x[:size].copy()
        assert_identical(backend.cast(part, target), nearest[:size])
        actual = backend.cast(part, target, rounding="stochastic", seed=2)
        assert_identical(actual, stochastic[:size])


def test_thread_count_does_not_change_the_random_bits(threads):
    x = normal(600_000, FLOAT32)
    actual = halfops.cast(x, BFLOAT16, rounding="stochastic", seed=9)
    halfops.set_num_threads(1)
    assert_identical(actual, halfops.cast(x, BFLOAT16, rounding="stochastic", seed=9))


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("target", [BFLOAT16, FLOAT16], ids=str)
def test_nan_survives(backend, target, rounding):
    single = np.array([0x7F800001, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF] * 20, np.uint32)
    double = np.array([0x7FF0000000000001, 0x7FFFFFFFFFFFFFFF, 2**64 - 1] * 20, np.uint64)
    for x in (single.view(np.float32), double.view(np.float64)):
        assert np.isnan(as_float64(backend.cast(x, target, rounding=rounding))).all()


def test_float64_is_rounded_once(backend):
    assert as_float64(backend.cast(np.array([1 + 2**-8 + 2**-30]), BFLOAT16)) == 1.0078125
    assert backend.cast(np.array([1 + 2**-11 + 2**-30]), FLOAT16) == 1 + 2**-10


def test_in_place_flush(backend):
    x = special_values(BFLOAT16)
    expected = exact_cast(x, BFLOAT16, "nearest", flush_subnormals=True)
    backend.cast(x, BFLOAT16, flush_subnormals=True, out=x)
    assert_identical(x, expected)


@pytest.mark.parametrize("dtype", [halfops.bfloat16, "halfops.bfloat16", np.float16, "float32"])
def test_any_spelling_of_a_dtype(dtype):
    assert_identical(halfops.cast(np.ones(3), dtype), full(3, 1, np.dtype(dtype)))


def test_same_dtype_gives_a_copy():
    x = normal(5, BFLOAT16)
    assert not np.shares_memory(halfops.cast(x, BFLOAT16), x)
