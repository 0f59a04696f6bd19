"""histogram and quantile, beside NumPy's of the same values in float64."""

import _thread
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import halfops
from address_space import mostly_aliased
from backends import require_cuda
from halfops import _core
from oracles import as_float64, peer
from samples import (
    BFLOAT16,
    DTYPES,
    FLOAT32,
    LAYOUTS,
    array_of,
    assert_identical,
    each_dtype,
    full,
    normal,
    random_bits,
    smallest,
    special_values,
)

# Few elements are sorted, and more are counted.
FEW, MANY = 1000, 40_003
each_size = pytest.mark.parametrize("size", [FEW, MANY])
QUANTILES = [0, 1, 0.0, 1.0, 0.5, 0.3, [0, 1], [], [[0.999, 0.1], [0.1, 1]], np.linspace(0, 1, 77)]
ESTIMATORS = ["auto", "fd", "rice", "sqrt", "sturges"]


def check_histogram(x, *arguments, source=None):
    given_x = x if source is None else source
    try:
        with np.errstate(all="ignore"):
            counts, edges = np.histogram(as_float64(x), *arguments)
    except ValueError as error:
        with pytest.raises(ValueError, match=str(error)[:15]):
            halfops.histogram(given_x, *arguments)
        return
    actual = halfops.histogram(given_x, *arguments)
    assert_identical(actual[0], counts.astype(np.int64))
    assert actual[1].dtype == np.float64
    np.testing.assert_array_equal(actual[1], edges)


def check_quantile(x, q, source=None):
    with np.errstate(all="ignore"):
        expected = np.quantile(as_float64(x), q)
    actual = halfops.quantile(x if source is None else source, q)
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


def check_both(x, source=None):
    check_histogram(x, 37, source=source)
    check_quantile(x, [0, 0.013, 0.5, 0.75, 1], source)


def without(x, unwanted):
    return x[~unwanted(as_float64(x))]


SAMPLES = {
    "weights": lambda size, dtype: normal(size, dtype, scale=0.02),
    "narrow": lambda size, dtype: normal(size, dtype, scale=0.002, mean=-1),
    "integers": lambda size, dtype: array_of(np.arange(size) % 21 - 10, dtype),
    "runs": lambda size, dtype: np.repeat(normal(size // 50, dtype), 50),
    "constant": lambda size, dtype: full(size, 3, dtype),
    "huge constant": lambda size, dtype: full(size, 6e4 if dtype == np.float16 else 1e30, dtype),
    "subnormal": lambda size, dtype: normal(size, dtype, scale=9 * smallest(dtype)),
    "any bits": random_bits,
    "any number": lambda size, dtype: without(random_bits(size, dtype), np.isnan),
    "special": lambda size, dtype: np.resize(special_values(dtype), size),
    "infinities": lambda size, dtype: np.resize(special_values(dtype)[:-1], size),
}
each_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


@each_dtype
@each_size
@each_sample
def test_histogram(dtype, size, sample):
    x = sample(size, dtype)
    # An estimator asks for more bins than memory holds if most values are tiny beside the range.
    magnitudes = np.abs(as_float64(x))
    is_wide = ((magnitudes > 0) & (magnitudes < 1e-3)).any() and (magnitudes > 100).any()
    for bins in [1, 20, 200, np.int8(3), *ESTIMATORS]:
        for limits in None, (-10, 10), (-1.001, 0), (0, 0.01), (3, 3), (20, 21):
            is_tiny = magnitudes.max() < 1e-3 and limits
            if not isinstance(bins, str) or not (is_tiny or (is_wide and bins == "fd")):
                check_histogram(x, bins, limits)
    on_values = np.sort(as_float64(without(x[:300], np.isnan)))
    for edges in [
        *(np.nextafter(on_values, towards) for towards in (-np.inf, on_values, np.inf)),
        [-np.inf, -1e300, -1e-300, -0.0, 0.0, 1e-300, 1e300, np.inf],
        [-np.inf, -np.inf],
        [np.inf, np.inf],
        [-1, -0.0],
        [0, 0],
        [0, np.nan],
        [-3, 1, 1, 2],
        [1],
        [],
    ]:
        check_histogram(x, edges)


@each_dtype
@each_size
@each_sample
def test_quantile(dtype, size, sample):
    x = sample(size, dtype)
    for q in QUANTILES:
        check_quantile(x, q)


@given(
    st.sampled_from(DTYPES),
    st.lists(st.floats(width=16), min_size=1, max_size=9),
    st.sampled_from([1, 1 << 15]),
    st.floats(0, 1),
    st.integers(1, 50),
)
def test_any_few_values(dtype, values, repeats, q, bins):
    x = np.tile(array_of(values, dtype), repeats)
    check_quantile(x, q)
    check_histogram(x, bins)
    check_histogram(x, bins, (-q, 1))


@each_dtype
@each_size
def test_signs_of_zero(dtype, size):
    for q in 0, 0.0, 0.25, 0.6, 1.0, 1:
        x = full(size, -0.0, dtype)
        assert_identical(halfops.quantile(x, q), np.quantile(as_float64(x), q))
    x[: size // 2] = 0
    assert np.signbit(halfops.quantile(x, [0, 1])).tolist() == [True, False]


@each_size
@pytest.mark.parametrize("bits", [0x7F800001, 0xFF800001])
def test_nan_whose_upper_half_is_that_of_infinity(size, bits):
    x = normal(size, FLOAT32)
    x.view(np.uint32)[7] = bits
    assert np.isnan(halfops.quantile(x, 0.5))
    check_histogram(x, [-np.inf, 0, np.inf])
    check_histogram(x, "auto", (-1, 2))


@pytest.mark.parametrize("count", [1100, 3000])
def test_very_many_quantiles_and_bins(count):
    x = normal(600_000, FLOAT32)
    check_quantile(x, np.random.default_rng(0).random(count))
    check_histogram(x, 100 * count)


@each_dtype
@pytest.mark.parametrize("shape", [(5, 7), (3, 13_001), (13_001, 3), (3, 401, 350)], ids=str)
def test_layouts_and_threads(dtype, shape, threads):
    x = normal(shape, dtype)
    odd = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1)
    swapped = x.byteswap().view(dtype.newbyteorder())
    expected = [*np.histogram(as_float64(x), 37), np.quantile(as_float64(x), [0.1, 0.5])]
    for view in [*(layout(x) for layout in LAYOUTS.values()), odd, swapped]:
        actual = [*halfops.histogram(view, 37), halfops.quantile(view, [0.1, 0.5])]
        for result, wanted in zip(actual, expected, strict=True):
            assert_identical(result, wanted)
    check_both(np.broadcast_to(x[:1], shape))


@each_size
def test_sources(size):
    torch, ml_dtypes = peer("torch"), peer("ml_dtypes")
    x, wide = normal(size, BFLOAT16), normal(size, FLOAT32)
    check_both(x, torch.from_dlpack(halfops.to_dlpack(x)).requires_grad_())
    check_both(x, x.view(ml_dtypes.bfloat16))
    check_both(wide, memoryview(wide))
    check_both(x[:1], x[0])


def test_arguments_of_narrow_types_count_as_float64():
    x = np.arange(1001, dtype=FLOAT32)
    tensor = peer("torch").tensor([0.75], dtype=peer("torch").bfloat16)
    assert halfops.quantile(x, halfops.bfloat16(0.75)) == 750 == halfops.quantile(x, tensor)[0]
    assert halfops.quantile(x, np.array([1], np.int8)) == [1000]
    limits = np.array([1, 2], BFLOAT16)
    assert_identical(halfops.histogram(x, 999, tuple(limits))[1], np.linspace(1, 2, 1000))
    assert halfops.histogram(x, limits)[0] == [2]
    assert halfops.histogram(x, [0, 10**30])[0] == [1001]


def test_elements_of_one_byte_are_counted_by_their_bits(threads):
    codes = np.repeat(
        np.random.default_rng(0).integers(0, 256, 9000, np.uint8), np.arange(9000) % 80
    )
    for view in codes, codes[::-3]:
        assert_identical(_core.count(view.view(bool)), np.bincount(view, minlength=256))


@each_dtype
def test_empty(dtype):
    x = np.zeros((3, 0), dtype)
    for arguments in [(), (4, (2, 3)), ([1, 2, 3],), ("auto",), ("fd", (0, 5))]:
        check_histogram(x, *arguments)
    with pytest.raises(ValueError, match="x is empty"):
        halfops.quantile(x, 0.5)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("histogram", [0], ValueError, "`bins` must be positive"),
        ("histogram", [2.5], TypeError, "`bins` must be an integer"),
        ("histogram", [None], TypeError, "bins is None"),
        ("histogram", [[2, 1]], ValueError, "`bins` must increase"),
        ("histogram", [[[1, 2]]], ValueError, "`bins` must be 1d"),
        ("histogram", [["1", "2"]], TypeError, "bins is"),
        ("histogram", ["scott"], ValueError, "bins is 'scott'; it must be one of 'auto'"),
        ("histogram", [3, (2, 1)], ValueError, "max must be larger than min in range"),
        ("histogram", [3, (0, np.inf)], ValueError, "range of .* is not finite"),
        ("histogram", [3, (0, 1, 2)], ValueError, "range is .* a pair"),
        ("quantile", [1.5], ValueError, r"q is 1.5; .* \[0, 1\]"),
        ("quantile", [[0.5, -1]], ValueError, "q is"),
        ("quantile", [np.nan], ValueError, "q is nan"),
        ("quantile", ["0.5"], TypeError, "q is '0.5'"),
        ("quantile", [None], TypeError, "q is None"),
        ("quantile", [0.5j], TypeError, "q is 0.5j"),
    ],
    ids=str,
)
def test_bad_arguments(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(halfops, name)(normal(9, BFLOAT16), *arguments)


@pytest.mark.parametrize("function", [halfops.histogram, halfops.quantile])
def test_bad_arrays(function):
    for x in np.ones(3), np.ones(3, np.int16), [1.0], np.ma.ones(3, FLOAT32):
        with pytest.raises(TypeError, match=r"^x "):
            function(x, 1)


@pytest.mark.cuda
@pytest.mark.parametrize("function", [halfops.histogram, halfops.quantile])
def test_an_array_on_a_gpu_is_refused(function):
    require_cuda()
    with pytest.raises(ValueError, match=r"x is on a GPU; .* need a host array"):
        function(halfops.cuda.to_device(normal(9, BFLOAT16)), 1)


@each_dtype
@each_size
def test_flush_to_zero_and_errstate_change_nothing(dtype, size):
    torch = peer("torch")
    x = normal(size, dtype, scale=9 * smallest(dtype))
    edges, narrow_edges, wide = [-1e-310, 0, 5e-324, 1], np.sort(x[:9]), as_float64(x)
    expected = [np.histogram(wide, bins)[0] for bins in (7, edges, as_float64(narrow_edges))]
    expected.append(np.quantile(wide, [0.1, 0.7]))
    assert torch.set_flush_denormal(True)
    try:
        with np.errstate(all="raise"):
            actual = [halfops.histogram(x, bins)[0] for bins in (7, edges, narrow_edges)]
            actual.append(halfops.quantile(x, [0.1, 0.7]))
        still_flushing = np.float32(2e-38) / np.float32(4) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    for result, wanted in zip(actual, expected, strict=True):
        assert_identical(result, wanted)


@each_dtype
def test_no_copy(dtype):
    x = np.broadcast_to(normal(4096, dtype), (2048, 4096))
    tracemalloc.start()
    try:
        halfops.histogram(x, "auto")
        halfops.quantile(x, [0.1, 0.5])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 21


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "darwin", reason="uses memfd_create")
def test_counts_beyond_32_bits():
    x = mostly_aliased(2**32 + 10, BFLOAT16)
    x[-4:] = [3, -1, 2, 2]
    assert halfops.histogram(x, 4)[0].tolist() == [1, 2**32 + 6, 0, 3]
    assert halfops.quantile(x, [0, 0.5, 1 - 2**-31, 1]).round(6).tolist() == [-1, 0, 2, 3]


@pytest.mark.parametrize(
    ("dtype", "name", "argument"),
    [(BFLOAT16, "quantile", 0.5), (FLOAT32, "histogram", [0, 1])],
    ids=str,
)
def test_ctrl_c_stops_a_call_that_would_take_days(dtype, name, argument, threads):
    x = np.broadcast_to(normal(4096, dtype), (1 << 38, 4096))
    timer = threading.Timer(0.05, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        getattr(halfops, name)(x, argument)
    timer.join()
