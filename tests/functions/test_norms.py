"""halfops.rms_norm and layer_norm, against float64."""

import itertools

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
    full,
    largest,
    normal,
    smallest,
    ulp,
)

EPS = {"rms_norm": 1e-6, "layer_norm": 1e-5}
each_norm = pytest.mark.parametrize("name", EPS)


def check_values(name, actual, x, weight=None, bias=None, *, axis=-1, eps=None, dtype=None):
    """Within 1 ulp. A bias adds an error in proportion to the term that it may cancel."""
    assert actual.dtype == (x.dtype if dtype is None else dtype)
    with np.errstate(all="ignore"):
        term = as_float64(x)
        if name == "layer_norm":
            term = term - term.mean(axis, keepdims=True)
        term = term / np.sqrt(
            (term**2).mean(axis, keepdims=True) + (EPS[name] if eps is None else eps)
        )
        term = term if weight is None else term * as_float64(weight)
        exact = term if bias is None else term + as_float64(bias)
        rounded = as_float64(array_of(exact, actual.dtype))
        relative = 3e-6 if actual.dtype == FLOAT32 or bias is not None else 0
        bound = ulp(exact, actual.dtype) + relative * np.abs(term)
    assert_within(actual, np.where(np.isinf(rounded), rounded, exact), bound)


def check(backend, name, *arrays, **options):
    actual = getattr(backend, name)(*arrays, **options)
    check_values(name, actual, *arrays, **options)
    return actual


def affine(name, shape, dtype):
    """A weight, and a bias if the function takes one."""
    return [normal(shape, dtype, seed) for seed in range(1, 3 if name == "layer_norm" else 2)]


@each_dtype
@each_norm
def test_every_length(backend, name, dtype):
    usual = [*range(1, 35), 63, 64, 65, 576, 2047, 2048, 2049, 4096, 8193, 40_000]
    for length in backend.scaled(usual, [1, 7, 8, 33, 256, 2049, 8200]):
        x = normal((3, length), dtype, length, scale=3, mean=1)
        check(backend, name, x, *affine(name, length, dtype)[: length % 3])


@each_norm
def test_any_shape_strides_axes_and_dtypes(backend, name):
    backend.use_small_chunks()

    @settings(max_examples=backend.scaled(30, 10))
    @given(st.data())
    def run(data):
        shape = data.draw(strategies.shapes(backend.scaled(10_000, 2_000), min_dims=1))
        dtype = data.draw(strategies.dtypes)
        dtypes = st.just(dtype) if data.draw(st.booleans()) else strategies.dtypes
        arrays = [data.draw(strategies.views(shape, dtype))]
        for _ in affine(name, 1, dtype):
            own = [data.draw(st.sampled_from([side, 1])) for side in shape]
            own = own[data.draw(st.integers(0, len(shape))) :]
            arrays.append(data.draw(strategies.views(own, data.draw(dtypes)) | st.none()))
        axis = data.draw(strategies.axes(len(shape)).filter(lambda axis: axis is not None))
        check(backend, name, *arrays, axis=axis, dtype=data.draw(dtypes))

    run()


def test_every_mix_of_dtypes(backend):
    for first, second, result in itertools.product(DTYPES, repeat=3):
        x, weight, bias = normal((3, 64), first), normal(64, second, 1), normal(64, result, 2)
        check(backend, "rms_norm", x, weight, dtype=result)
        check(backend, "layer_norm", x, weight, bias, dtype=result)


@each_dtype
@each_norm
def test_channels_and_groups(backend, name, dtype):
    x = normal(backend.scaled((3, 40, 7, 9), (2, 20, 4, 6)), dtype, mean=2)
    batch, channels, *area = x.shape
    weights = affine(name, (channels, 1, 1), dtype)
    check(backend, name, x, *weights, axis=1)
    check(backend, name, x, *weights, axis=1, dtype=FLOAT32)
    check(backend, name, x, *weights, axis=(0, 2, 3))
    grouped = [array.reshape(4, -1, 1, 1) for array in weights]
    check(backend, name, x.reshape(batch, 4, -1, *area), *grouped, axis=(2, 3, 4))


@each_norm
def test_split_rows(backend, name):
    backend.use_small_chunks()
    shapes = backend.scaled([(300_001, 1), (1 << 19, 1), (263_000, 3)], [(70_000, 1), (2100, 3)])
    for shape, dtype in zip(shapes, [BFLOAT16, FLOAT32, FLOAT16][: len(shapes)], strict=True):
        x = normal(shape, dtype, mean=3)
        weights, out = affine(name, (shape[0], 1), dtype), x.copy()
        getattr(backend, name)(out, *weights, axis=0, out=out)
        check_values(name, out, x, *weights, axis=0)


@each_dtype
def test_an_element_at_or_near_the_mean_loses_nothing(backend, dtype):
    """The rest cancel exactly, though no sum in float32 shows it."""
    backend.use_small_chunks()
    rng = np.random.default_rng(0)
    for half in backend.scaled([50, 2047, 140_000], [50, 20_000]):
        values = as_float64(normal(half, FLOAT16 if dtype == FLOAT32 else dtype, scale=30))
        for small in (0, 2.0**-14):
            x = array_of(rng.permutation([*values, *-values, 0, small]), dtype)
            check(backend, "layer_norm", x, full(1, 1024, dtype))


@each_dtype
def test_a_mean_that_dwarfs_the_spread(backend, dtype):
    for length, mean in itertools.product([33, backend.scaled(50_000, 3000)], [1000, -30_000]):
        x = np.full((3, length), as_float64(array_of(mean, dtype)))
        step = ulp(x[0, 0], dtype)
        x[0, 0] += step
        x[1] += step * np.random.default_rng(0).integers(-2, 3, length)
        check(backend, "layer_norm", array_of(x, dtype), eps=1e-30)


@each_dtype
@each_norm
def test_extreme_values(backend, name, dtype):
    big, tiny = largest(dtype), smallest(dtype)
    spread = np.array([1, -3, 2, 7, 0])
    rows = [spread * scale for scale in (tiny, 100 * tiny, 1e-30, 1e-20, 1e19, 1e30, big / 8)]
    rows += [[big, -big, -big, -big, 0], [big] * 5, [tiny] * 5, [0] * 5, [big, 1, 0, 0, 0]]
    rows += [[value, 1, 2, 3, 4] for value in (np.inf, -np.inf, np.nan)] + [[-np.inf] * 5]
    x = array_of(rows, dtype)
    with np.errstate(all="raise"):
        for repeats, eps in itertools.product((1, 32), (0, 1e-100, 1e-5, 1e30)):
            check(backend, name, np.tile(x, repeats), eps=eps)


@each_dtype
def test_zeros_keep_their_sign(backend, dtype):
    x = array_of([0.0, -0.0, 2, -2, 2, -2, 4, -4, 4, -4] + [0] * 10, dtype)
    expected = array_of(as_float64(x) / 2, dtype)
    assert_identical(backend.rms_norm(x, eps=0), expected)
    assert_identical(backend.layer_norm(x, full(1, -1, dtype), eps=0)[:1], expected[1:2])


@each_dtype
@each_norm
def test_a_row_has_the_same_bits_alone_and_in_any_layout(cpu_target, name, dtype):
    function = getattr(halfops, name)
    for length in (5, 100, 1024):
        x, weights = normal((70, length), dtype, mean=1), affine(name, length, dtype)
        x[3], x[40, 0] = np.nan, largest(dtype)
        alone = np.stack([function(row, *weights) for row in x])
        assert_identical(function(x, *weights), alone)
        assert_identical(function(np.asfortranarray(x), *weights), alone)


@pytest.mark.heavy
@each_norm
def test_long_columns_have_the_bits_of_rows(name):
    for shape in [(9000, 33), (262_200, 17)]:
        x = normal(shape, FLOAT32, mean=1)
        expected = getattr(halfops, name)(x.T.copy()).T
        assert_identical(getattr(halfops, name)(x, axis=0), expected)


@each_layout
def test_out_and_in_place(backend, layout):
    backend.use_small_chunks()
    x = normal((3, 19, 32), BFLOAT16)
    for name, axis in [("rms_norm", 2), ("layer_norm", 1), ("layer_norm", (0, 2))]:
        weights, same = affine(name, x.shape[1:], BFLOAT16), layout(x)
        wider = layout(np.zeros(x.shape, FLOAT32))
        for operand, out in [(x, wider), (same, same)]:
            options = {"axis": axis, "dtype": out.dtype}
            assert getattr(backend, name)(operand, *map(layout, weights), out=out, **options) is out
            check_values(name, out, x, *weights, **options)
            assert_surroundings_untouched(out)


@each_norm
def test_the_other_byte_order(name):
    arrays = [normal((20, 64), FLOAT16), *affine(name, 64, FLOAT32)]
    swapped = [array.astype(array.dtype.newbyteorder()) for array in arrays]
    assert_identical(getattr(halfops, name)(*swapped), getattr(halfops, name)(*arrays))


@each_norm
def test_no_elements(backend, name):
    x = np.zeros((3, 0), BFLOAT16)
    for axis in (0, 1, (0, 1)):
        assert_identical(getattr(backend, name)(x, axis=axis), x)


@each_norm
@pytest.mark.parametrize("shape", [(300_001,), (150, 1000)], ids=str)
def test_same_bits_on_every_target_and_thread_count(name, shape):
    for dtype in (BFLOAT16, FLOAT32):
        x = normal(shape, dtype, mean=1)
        expected = getattr(halfops, name)(x)
        for target, threads in itertools.product(_core.cpu_targets(), (1, 5)):
            _core.set_cpu_target(target)
            halfops.set_num_threads(threads)
            assert_identical(getattr(halfops, name)(x), expected)


X = np.ones((2, 3), BFLOAT16)


@each_norm
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": np.ones(2, BFLOAT16)}, ValueError, r"weight has shape \(2,\).*\(2, 3\)"),
        ({"weight": np.ones(3)}, TypeError, "weight has dtype float64"),
        ({"axis": (1, -1)}, ValueError, "axis 1 is repeated"),
        ({"axis": None}, TypeError, "an int or a tuple of ints"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
        ({"eps": np.nan}, ValueError, "eps is nan"),
        ({"dtype": np.float64}, TypeError, "dtype is .*float64.*must be None, float32"),
        ({"out": np.ones((2, 3), FLOAT32)}, TypeError, "out has dtype float32"),
        ({"weight": X[0], "out": X}, ValueError, "out.*weight"),
    ],
)
def test_bad_arguments(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(halfops, name)(X, **options)
    assert (X == 1).all()
