"""A function that only reads its input takes a narrow one as the bfloat16 of the same values."""

import tracemalloc

import numpy as np
import pytest

import halfops
from calls import REDUCTIONS
from narrow_oracles import E2M1, E4M3, E5M2, E8M0, each_narrow, every_code, finite_codes, value_of
from samples import BFLOAT16, FLOAT16, FLOAT32, array_of, assert_identical, each_layout, normal


def widened(x):
    return array_of(value_of(x), BFLOAT16)


def assert_alike(function, *arrays, **options):
    """On whole numbers and the like, where the order of a sum does not matter."""
    actual = function(*arrays, **options)
    expected = function(*(widened(x) if x.itemsize == 1 else x for x in arrays), **options)
    for ours, theirs in zip(
        *(r if type(r) is tuple else [r] for r in (actual, expected)), strict=True
    ):
        assert_identical(np.asarray(ours), np.asarray(theirs))


@each_narrow
def test_elementwise_functions(cpu_target, dtype):
    x = np.resize(every_code(dtype), 4200)
    for name in "isnan", "isinf", "isfinite":
        np.testing.assert_array_equal(getattr(halfops, name)(x), getattr(np, name)(value_of(x)))
    for other in x[::-1], finite_codes(4200, E5M2), normal(4200, FLOAT16), normal(1, BFLOAT16):
        assert_alike(halfops.logaddexp, x, other)
        assert_alike(halfops.logaddexp2, other, x)
        assert_alike(lambda *arrays: halfops.weighted_sum(arrays * 3, range(6)), x, other)
    assert_alike(lambda x: halfops.logaddexp(x, 0.3), x)
    assert_alike(lambda x: halfops.weighted_sum([x], [0.3], rounding="stochastic", seed=1), x)


@each_narrow
def test_row_functions(dtype):
    def gradient(x):
        grad = np.empty(x.shape, BFLOAT16)
        return halfops.cross_entropy(x, np.arange(len(x)), grad=grad), grad

    whole = finite_codes((40, 96), dtype)
    for x in whole, whole[:, ::2], np.asfortranarray(whole):
        for function in halfops.softmax, halfops.log_softmax, gradient:
            assert_alike(function, x)
        assert_alike(halfops.rms_norm, x, x[0])
        assert_alike(halfops.layer_norm, x, normal(1, FLOAT32), x[0], axis=0, dtype=FLOAT16)


@each_narrow
def test_reductions_of_every_value(cpu_target, dtype):
    for x in finite_codes((3, 500), dtype), every_code(dtype).reshape(-1, 2):
        for name in REDUCTIONS:
            assert_alike(getattr(halfops, name), x, axis=1)


@each_layout
@pytest.mark.parametrize("shape", [(70_001,), (3, 9001), (300, 290), (9001, 3), (5, 7, 33)])
def test_reductions_in_any_layout(layout, shape):
    x = layout(finite_codes(shape, E2M1))
    values = value_of(x)
    for axis in None, *range(x.ndim):
        lowest = (values - 0.1 * np.signbit(values)).argmin(axis)  # -0 is below +0.
        np.testing.assert_array_equal(halfops.argmin(x, axis), lowest)
        for name in "sum", "max":
            expected = getattr(np, name)(values, axis)
            np.testing.assert_array_equal(getattr(halfops, name)(x, axis), expected)
        np.testing.assert_allclose(halfops.var(x, axis), values.var(axis), rtol=1e-5)


@each_layout
@pytest.mark.parametrize(
    "shape", [(1, 5000, 1), (1, 70, 90), (90, 70, 2), (3, 4, 5), (40, 800, 50)]
)
def test_matmul(layout, shape):
    rows, depth, columns = shape
    a, b = layout(finite_codes((rows, depth), E2M1)), finite_codes((depth, columns), E2M1, seed=1)
    exact = value_of(a) @ value_of(b)
    assert_identical(halfops.matmul(a, layout(b)), array_of(exact, BFLOAT16))
    assert_identical(halfops.matmul(a, widened(b), dtype=FLOAT32), exact.astype(FLOAT32))
    wide = value_of(b).astype(FLOAT32)
    assert_identical(halfops.matmul(wide.T, a.T), exact.T.astype(FLOAT32))


@each_narrow
def test_matmul_reads_every_finite_value(cpu_target, dtype):
    for rows in 1, 40:
        x = finite_codes((rows, 64), dtype)
        actual = halfops.matmul(x, np.eye(64, dtype=FLOAT16))
        np.testing.assert_array_equal(actual, value_of(x).astype(FLOAT32), strict=True)


@each_narrow
@pytest.mark.parametrize("size", [100, 20_000])
def test_order_statistics(dtype, size):
    x = finite_codes(2 * size, dtype, most=1e4)[::2]
    q = [0, 0.1, 0.5, 1]
    np.testing.assert_array_equal(halfops.quantile(x, q), np.quantile(value_of(x), q))
    for ours, theirs in zip(halfops.histogram(x, 7), np.histogram(value_of(x), 7), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


READERS = {
    "sum": halfops.sum,
    "max": lambda x, **options: halfops.max(x, 0, **options),
    "isnan": halfops.isnan,
    "logaddexp": lambda x, **options: halfops.logaddexp(x, 1.0, **options),
}
ON_HOST = {
    "weighted_sum": lambda x: halfops.weighted_sum([x, x], [1, 2]),
    "matmul": lambda x: halfops.matmul(x, x[0]),
    "quantile": lambda x: halfops.quantile(x, 0.5),
    "histogram": lambda x: halfops.histogram(x)[0],
}


@pytest.mark.parametrize("name", [*READERS, *ON_HOST])
def test_the_input_is_not_copied(name):
    x = np.ones((1024, 1024), E4M3)
    function = (READERS | ON_HOST)[name]
    function(x[:16])
    tracemalloc.start()
    try:
        result = function(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes < x.nbytes / 4


@pytest.mark.parametrize("name", READERS)
def test_a_gpu_needs_a_cast_first(name):
    with pytest.raises(TypeError, match=r"has dtype float8_e8m0fnu, .* cast it first"):
        READERS[name](np.ones((2, 2), E8M0), device="cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_device_array_needs_a_cast_first(backend):
    x = halfops.cuda.to_device(np.ones((2, 2), E4M3))
    assert x.dtype == x.to_numpy().dtype == E4M3
    for function in *READERS.values(), ON_HOST["weighted_sum"]:
        with pytest.raises(TypeError, match="cast it first"):
            function(x)
    assert halfops.sum(halfops.cast(x, BFLOAT16)).item() == 4


def test_only_a_cast_writes_a_narrow_format():
    x = np.ones((2, 2), E4M3)
    for function in halfops.sum, lambda x, **options: halfops.matmul(x, x, **options):
        with pytest.raises(TypeError, match=r"dtype is .*float8_e4m3fn"):
            function(x, dtype=E4M3)
    with pytest.raises(TypeError, match="out has dtype float8_e4m3fn; it must be bfloat16"):
        halfops.logaddexp(x, x, out=x)
    with pytest.raises(TypeError, match="param has dtype float8_e4m3fn"):
        halfops.adagrad_step(x, widened(x), widened(x), step=1)
