"""halfops.softmax and log_softmax, against float64."""

import itertools
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import halfops
import strategies
from halfops import _core
from oracles import as_float64
from processes import output_of
from samples import (
    BFLOAT16,
    DTYPES,
    FLOAT32,
    array_of,
    assert_identical,
    assert_surroundings_untouched,
    assert_within,
    each_dtype,
    each_layout,
    full,
    largest,
    lengths,
    normal,
    ulp,
)

each_softmax = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


def exact_log_softmax(x, axis, where):
    x = np.where(where, as_float64(x), -np.inf)
    shifted = x - x.max(axis, keepdims=True)
    others = np.exp(shifted)
    np.put_along_axis(others, x.argmax(axis, keepdims=True), 0, axis)
    return np.where(where, shifted - np.log1p(others.sum(axis, keepdims=True)), -np.inf)


def check_values(name, actual, x, axis=-1, where=True, dtype=None):
    dtype = x.dtype if dtype is None else dtype
    assert actual.dtype == dtype
    with np.errstate(all="ignore"):
        log = exact_log_softmax(x, axis, where)
        exact = np.exp(log) if name == "softmax" else log
        rounded = as_float64(array_of(exact, dtype))
        bound = ulp(exact, dtype) + (dtype == FLOAT32) * 1e-5 * np.abs(exact)
    assert_within(actual, np.where(np.isinf(rounded), rounded, exact), bound)


def check(backend, name, x, axis=-1, **mask):
    check_values(name, getattr(backend, name)(x, axis, **mask), x, axis, **mask)


@each_dtype
@each_softmax
def test_every_length(backend, name, dtype):
    for size in lengths(backend):
        check(backend, name, normal(size, dtype, size, scale=3))


@each_dtype
@each_softmax
def test_rows_and_columns(backend, name, dtype):
    for shape in [(1, 1), (65, 3), (33, 17), (3, 1025), *backend.scaled([(65, 1030)], [])]:
        for scale, mean in [(1, 0), (30, 0), (4, 1000), (4, -1000)]:
            x = normal(shape, dtype, scale=scale, mean=mean)
            check(backend, name, x, 0)
            check(backend, name, x, 1)


@each_softmax
@pytest.mark.parametrize("length", [50_257, 270_000])
def test_long_rows(cpu_target, name, length):
    check(halfops, name, normal((2, length), BFLOAT16, scale=3))


@each_dtype
@each_softmax
def test_rows_about_as_long_as_a_gpu_block_holds(backend, name, dtype):
    """Rising, every batch has a new maximum; falling, the one that is kept has none."""
    for length in (1025, 8192, 8200, 20_000):
        rising = np.linspace(-12, 12, length)
        x = array_of([rising, rising[::-1]], dtype)
        mask = np.random.default_rng(0).random(length + 1) < 0.7
        check(backend, name, x, where=mask[1:] if length == 8200 else mask[:-1])


def split_shapes(backend):
    """Rows along the first axis that are too long to be done whole: one, a few, and columns."""
    backend.use_small_chunks()
    return backend.scaled(
        [(300_001,), (1 << 19, 1), (270_000, 3), (8200, 37)], [(9001,), (70_000, 1), (2100, 37)]
    )


@each_dtype
@each_softmax
def test_split_rows(backend, name, dtype):
    for shape in split_shapes(backend):
        x = normal(shape, dtype, scale=3)
        check(backend, name, x, 0)
        mask = np.random.default_rng(0).random(shape) < 0.5
        mask[: shape[0] // 2] = False
        out = x.copy()[::-1]
        getattr(backend, name)(out, 0, where=mask, out=out)
        check_values(name, out, x[::-1], 0, mask)


@each_softmax
def test_special_values_in_one_piece_of_a_split_row(backend, name):
    masked = 0 if name == "softmax" else -np.inf
    for shape in split_shapes(backend)[::2]:
        x = full(shape, -np.inf, FLOAT32)
        assert_identical(getattr(backend, name)(x, 0), full(shape, masked, FLOAT32))
        for place in (7, shape[0] - 7):
            x = full(shape, -40, FLOAT32)
            x[place] = 0
            check(backend, name, x, 0)
            x[shape[0] // 2] = 0
            check(backend, name, x, 0)
            for value in (np.nan, np.inf):
                x[place], x[1] = value, -np.inf
                expected = full(shape, np.nan, FLOAT32)
                expected[1] = masked
                assert_identical(getattr(backend, name)(x, 0), expected)


@pytest.mark.heavy
@each_softmax
def test_a_split_row_has_the_same_bits_among_few_rows_and_many(name):
    """With many, a task takes a whole row, and with few a segment."""
    columns = normal((8200, 32), BFLOAT16, scale=3)
    many = np.broadcast_to(columns[:, None], (8200, 210, 32))
    assert_identical(getattr(halfops, name)(many, 0)[:, -1], getattr(halfops, name)(columns, 0))


HIDDEN_COPY = """
import resource, numpy as np, halfops
halfops.set_num_threads(2)
x, mask = np.ones(2**25 + 1, halfops.bfloat16), np.ones(2**25 + 1, bool)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for width, axis in [(1, 0), (3, 0), (33, 0), (33, 1), (2**18 - 1, 1), (4097, 0)]:
    view, shown = (a[: a.size // width * width].reshape(-1, width) for a in (x, mask))
    for where in (None, shown):
        halfops.softmax(view, axis, where=where, out=view)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in KiB")
def test_no_row_is_copied_whole():
    assert int(output_of("-c", HIDDEN_COPY)) < 6 << 10


@each_dtype
@each_softmax
def test_a_row_is_not_affected_by_those_computed_with_it(backend, name, dtype):
    for length in (20, 64, 100):
        x = normal((3, 50, length), dtype, scale=3)[:, :45]
        expected = getattr(backend, name)(x)
        check_values(name, expected, x)
        x[:, 5::7], x[:, 6::7, 3] = -np.inf, np.nan
        expected[:, 5::7], expected[:, 6::7] = 0 if name == "softmax" else -np.inf, np.nan
        assert_identical(getattr(backend, name)(x), expected)


@each_softmax
def test_any_shape_strides_axis_and_mask(backend, name):
    @settings(max_examples=backend.scaled(60, 25))
    @given(st.data())
    def run(data):
        shape = data.draw(strategies.shapes(backend.scaled(10_000, 2_000), min_dims=1))
        x = data.draw(strategies.views(shape, data.draw(strategies.dtypes)))
        axis = data.draw(strategies.axis(x.ndim))
        mask_shape = [data.draw(st.sampled_from([side, 1])) for side in shape]
        mask = np.random.default_rng(data.draw(strategies.seeds)).random(mask_shape) < 0.7
        check(backend, name, x, axis, **({"where": mask} if data.draw(st.booleans()) else {}))

    run()


@each_dtype
def test_log_softmax_keeps_the_value_of_a_dominant_term(backend, dtype):
    x = array_of([[0, -gap] for gap in range(1, 100)], dtype)
    check(backend, "log_softmax", x)
    check(backend, "log_softmax", x.T.copy(), 0)


def test_log_softmax_of_a_known_pair(backend):
    assert as_float64(backend.log_softmax(array_of([0, -6], BFLOAT16)))[0] == -0.002471923828125


@each_dtype
@each_softmax
def test_causal_mask_hides_whatever_is_under_it(backend, name, dtype):
    backend.use_small_chunks()
    causal = np.tri(37, dtype=bool)
    for hidden in (np.nan, np.inf, largest(dtype)):
        x = array_of(np.where(causal, as_float64(normal((3, 37, 37), dtype)), hidden), dtype)
        check(backend, name, x, -1, where=causal)
        check(backend, name, x, -2, where=causal)


@each_dtype
@pytest.mark.parametrize(("name", "value"), [("softmax", 0), ("log_softmax", -np.inf)])
def test_fully_masked_row(backend, name, value, dtype):
    for shape, axis in [((2, 3), 1), ((2, 1100), 1), ((40, 20), 0)]:
        actual = getattr(backend, name)(normal(shape, dtype), axis, where=np.zeros(shape, bool))
        assert_identical(actual, full(shape, value, dtype))


@each_dtype
@each_softmax
def test_extreme_values(backend, name, dtype):
    big = largest(dtype)
    rows = [[big, big, 0], [big, -big, 0], [-big, -big, -big], [-np.inf, 1, 2], [np.nan, 1, 2]]
    x = array_of(rows, dtype)
    with np.errstate(all="raise"):
        for repeats in (1, 30):
            check(backend, name, np.tile(x, repeats), 1)
            check(backend, name, np.tile(x, repeats).T.copy(), 0)


@each_layout
@each_softmax
def test_out_and_in_place(backend, name, layout):
    backend.use_small_chunks()
    x = normal((5, 19, 33), BFLOAT16)
    for axis in range(3):
        separate, same = layout(np.zeros_like(x)), layout(x)
        for operand, out in [(x, separate), (same, same)]:
            assert getattr(backend, name)(operand, axis, out=out) is out
            check_values(name, out, x, axis)
            assert_surroundings_untouched(out)


@each_softmax
def test_a_result_of_another_dtype(backend, name):
    backend.use_small_chunks()
    for source, dtype in itertools.permutations(DTYPES, 2):
        x = normal((20, 72), source, scale=3)
        check(backend, name, x, dtype=dtype)
        check(backend, name, x, 0, dtype=dtype)
        check(backend, name, x[:, ::2], dtype=dtype, where=np.tri(20, 36, dtype=bool))
    check(backend, name, normal(backend.scaled(270_000, 9000), BFLOAT16), dtype=FLOAT32)


@each_softmax
def test_no_elements(backend, name):
    x = np.zeros((3, 0), BFLOAT16)
    assert_identical(getattr(backend, name)(x, 0), x)
    assert_identical(getattr(backend, name)(x, 1), x)


@each_softmax
@pytest.mark.parametrize(
    "shape", [(150_000,), (300_001,), (9000, 40), (150, 1000), (30_000, 5)], ids=str
)
def test_same_bits_on_every_target_and_thread_count(name, shape):
    x = normal(shape, FLOAT32, scale=3)
    for axis in range(x.ndim):
        expected = getattr(halfops, name)(x, axis)
        for target in _core.cpu_targets():
            for threads in (1, 2, 5):
                _core.set_cpu_target(target)
                halfops.set_num_threads(threads)
                assert_identical(getattr(halfops, name)(x, axis), expected)
