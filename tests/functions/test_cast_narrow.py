"""halfops.cast against gfloat: the narrow formats, saturation, and every rounding mode."""

import functools

import numpy as np
import pytest

import halfops
from halfops import _core
from narrow_oracles import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    EXACT_MODES,
    NARROW,
    each_narrow,
    every_code,
    format_of,
    rounded,
    ties_of,
    value_of,
)
from oracles import assert_same_values, peer
from samples import (
    BFLOAT16,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    assert_surroundings_untouched,
    each_layout,
    every_value,
    lengths,
    normal,
    random_bits,
    smallest_normal,
    special_values,
    ulp,
)


def around(points, source):
    with np.errstate(all="ignore"):
        x = points.astype(source)
        near = [x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)]
    # Sorted by size, so that whole vectors are free of overflow and NaN.
    x = np.concatenate([*near, special_values(source), random_bits(200, source)])
    return x[np.argsort(np.abs(x))]


@functools.cache
def inputs(source, dtype, few):
    if source.itemsize == 1:
        return np.tile(every_code(source), 2)
    if source.itemsize == 2:
        return np.concatenate([special_values(source), every_value(source)[:: 67 if few else 1]])
    return around(ties_of(dtype)[:: 3 if few else 1], source)


@functools.cache
def expected_codes(source, dtype, few, rounding, saturate):
    """The expected values, as indices into the format's own: they are kept for every backend."""
    values = rounded(value_of(inputs(source, dtype, few)), dtype, rounding, saturate)
    return peer("gfloat").encode_ndarray(format_of(dtype), values).astype(np.uint8)


def assert_same_codes(actual, expected):
    """Any NaN stands for any other."""
    differ = actual.view(np.uint8) != expected.view(np.uint8)
    assert_same_values(value_of(actual[differ]), value_of(expected.view(actual.dtype)[differ]))


@each_narrow
@pytest.mark.parametrize(
    "source",
    [FLOAT32, FLOAT64, *(pytest.param(t, marks=pytest.mark.heavy) for t in (BFLOAT16, FLOAT16))],
    ids=str,
)
def test_every_mode_from_a_wide_format(backend, source, dtype):
    few = backend.emulated
    x = inputs(source, dtype, few)
    for rounding in EXACT_MODES:
        for saturate in (False, True):
            with np.errstate(all="raise"):
                actual = backend.cast(x, dtype, rounding=rounding, saturate=saturate)
            assert actual.dtype == dtype
            assert_same_codes(actual, expected_codes(source, dtype, few, rounding, saturate))


@each_narrow
def test_from_every_narrow_format(backend, dtype):
    for source in NARROW:
        x = inputs(source, dtype, False)
        for index, rounding in enumerate(backend.scaled(EXACT_MODES, ["nearest", "up"])):
            saturate = index % 2 == 1
            actual = backend.cast(x, dtype, rounding=rounding, saturate=saturate)
            assert_same_codes(actual, expected_codes(source, dtype, False, rounding, saturate))


@each_narrow
def test_to_every_wide_format(backend, dtype):
    x = np.resize(every_code(dtype), 4099)
    for target in BFLOAT16, FLOAT32, FLOAT64:
        assert_same_values(backend.cast(x, target), value_of(x))
    assert_same_values(backend.cast(x, FLOAT16), rounded(value_of(x), FLOAT16))
    for rounding in "up", "odd":
        actual = backend.cast(x[:256], FLOAT16, rounding=rounding, saturate=True)
        assert_same_values(actual, rounded(value_of(x[:256]), FLOAT16, rounding, True))


@pytest.mark.parametrize("target", DTYPES, ids=str)
@pytest.mark.parametrize("source", [FLOAT32, FLOAT64], ids=str)
def test_wide_formats_saturate_and_take_every_mode(backend, source, target):
    grid = value_of(np.concatenate([special_values(target), random_bits(100, target)]))
    with np.errstate(all="ignore"):
        x = around(np.concatenate([grid, grid + ulp(grid, target) / 2]), source)
    for rounding in EXACT_MODES:
        for saturate in (False, True):
            actual = backend.cast(x, target, rounding=rounding, saturate=saturate)
            assert_same_values(actual, rounded(value_of(x), target, rounding, saturate))


@pytest.mark.parametrize("source", [E5M2, FLOAT32, FLOAT64], ids=str)
def test_float64_saturates_too(backend, source):
    x = np.array([0xFC, 0x3C, 0x7C], np.uint8).view(E5M2)
    x = x if source == E5M2 else value_of(x).astype(source)
    most = np.finfo(FLOAT64).max
    assert backend.cast(x, FLOAT64, saturate=True).tolist() == [-most, 1, most]


@each_narrow
def test_flush(backend, dtype):
    def flushed(values, least):
        return np.where(np.abs(values) < least, np.copysign(0, values), values)

    least = 0 if dtype == E8M0 else format_of(dtype).smallest_normal
    for source in FLOAT16, FLOAT32, FLOAT64:
        x = inputs(source, dtype, True)
        once = rounded(flushed(value_of(x), smallest_normal(source)), dtype, "up")
        actual = backend.cast(x, dtype, rounding="up", flush_subnormals=True)
        assert_same_values(value_of(actual), rounded(flushed(once, least), dtype))
    x = every_code(dtype)
    for target in FLOAT32, FLOAT64:
        expected = flushed(value_of(x), max(least, smallest_normal(target)))
        assert_same_values(backend.cast(x, target, flush_subnormals=True), expected)


@each_narrow
@pytest.mark.parametrize("source", [BFLOAT16, FLOAT64], ids=str)
def test_stochastic_rounding_gives_a_neighbour(backend, source, dtype):
    x = inputs(source, dtype, True)
    for saturate in (False, True):
        options = {"rounding": "stochastic", "seed": 1, "saturate": saturate}
        actual = backend.cast(x, dtype, **options)
        down, up = (rounded(value_of(x), dtype, way, saturate) for way in ("down", "up"))
        is_up = (value_of(actual) == up) | (np.isnan(value_of(actual)) & np.isnan(up))
        assert_same_values(value_of(actual), np.where(is_up, up, down))
        previous = _core.get_cpu_target()
        _core.set_cpu_target("scalar")
        assert actual.tobytes() == halfops.cast(x, dtype, **options).tobytes()
        _core.set_cpu_target(previous)


@each_narrow
def test_stochastic_rounding_is_unbiased(backend, dtype):
    size, values = backend.scaled(20_000, 4096), value_of(every_code(dtype))
    for code, fraction in (0, 0.25), (5, 0.875):
        low, high = values[code : code + 2]
        x = np.full(size, low + fraction * (high - low), FLOAT32)
        moved = value_of(backend.cast(x, dtype, rounding="stochastic", seed=code)) == high
        assert abs(moved.mean() - fraction) < 5 * np.sqrt(fraction * (1 - fraction) / size)


@each_layout
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_layout_does_not_change_the_result(backend, rounding, layout):
    backend.use_small_chunks()
    x = normal((3, 41, 53), FLOAT16)
    expected = halfops.cast(x, E4M3, rounding=rounding, seed=5)
    out = layout(np.zeros(x.shape, E4M3))
    assert backend.cast(layout(x), E4M3, rounding=rounding, seed=5, out=out) is out
    assert out.tobytes() == expected.tobytes()
    assert_surroundings_untouched(out)
    assert_same_values(backend.cast(out, BFLOAT16), value_of(expected))


def test_every_length(backend):
    sizes = lengths(backend)
    x = normal(max(sizes), BFLOAT16, scale=3)
    expected = rounded(value_of(x), E2M1)
    for size in sizes:
        narrow = backend.cast(x[:size].copy(), E2M1)
        np.testing.assert_array_equal(value_of(narrow), expected[:size])
        np.testing.assert_array_equal(backend.cast(narrow, FLOAT32), expected[:size])


def test_thread_count_does_not_change_the_random_bits(threads):
    x = normal(600_000, FLOAT32)
    actual = halfops.cast(x, E4M3, rounding="stochastic", seed=9)
    halfops.set_num_threads(1)
    assert actual.tobytes() == halfops.cast(x, E4M3, rounding="stochastic", seed=9).tobytes()


def test_a_python_number_is_rounded_once():
    assert repr(halfops.cast(1.0625 + 2**-40, E4M3)) == "halfops.float8_e4m3fn(1.1)"
    assert halfops.cast(10**400, E5M2, saturate=True) == 57344


def test_the_unused_bits_of_a_byte_are_ignored(backend):
    x = np.arange(256, dtype=np.uint8)
    assert_same_values(backend.cast(x.view(E2M1), FLOAT32), value_of((x % 16).view(E2M1)))
