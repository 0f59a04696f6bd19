"""examples/layers.py, against float64."""

import runpy
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from halfops import _core
from oracles import as_float64
from processes import ROOT
from samples import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    array_of,
    assert_identical,
    assert_within,
    normal,
    ulp,
)

layers = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/layers.py")))
pytestmark = pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)


def check(actual, dtype, exact, terms):
    """Half an ulp for the one rounding, and what float32 may lose of terms of this size."""
    assert actual.dtype == dtype
    assert_within(actual, exact, ulp(exact, dtype) / 2 + 1e-5 * terms)


def image(dtype):
    x = as_float64(normal((2, 3, 9, 12), dtype, scale=100))
    x[0, 0, :4, :4], x[0, 1, :4, :4], x[1, 2, 5, 5], x[1, 0] = -np.inf, -0.0, -np.inf, 60_000
    return array_of(x, dtype)


def batch_norm(channels, dtype):
    weight, bias = normal((2, channels), dtype, seed=1)
    return layers.BatchNorm(weight, bias, np.zeros(channels, FLOAT32), np.ones(channels, FLOAT32))


def test_linear(dtype):
    x, weight, bias = (
        normal((2, 9, 3000), dtype),
        normal((40, 3000), dtype, 1),
        normal(40, dtype, 2),
    )
    x[0, 0, 0], x[0, 1] = -np.inf, -0.0
    wide, transposed = as_float64(x), as_float64(weight).T
    with np.errstate(invalid="ignore"):
        exact, terms = wide @ transposed, abs(wide) @ abs(transposed)
    check(layers.linear(x, weight), dtype, exact, terms)
    check(layers.linear(x, weight, bias), dtype, exact + as_float64(bias), terms + 1)


@pytest.mark.parametrize("shape", [(50, 7), (4, 3, 33), (3, 20, 5, 6), (4, 1, 512, 512)], ids=str)
def test_batch_norm(dtype, shape):
    x, layer = normal(shape, dtype, scale=2, mean=200), batch_norm(shape[1], dtype)
    wide = np.moveaxis(as_float64(x), 1, -1)
    channels = wide.reshape(-1, shape[1])

    def check_normalized(actual, mean, variance):
        term = (wide - mean) / np.sqrt(variance + 1e-5) * as_float64(layer.weight)
        check(np.moveaxis(actual, 1, -1), dtype, term + as_float64(layer.bias), abs(term))

    check_normalized(layer.train(x), channels.mean(0), channels.var(0))
    np.testing.assert_allclose(layer.running_mean, 0.1 * channels.mean(0), 1e-6)
    np.testing.assert_allclose(layer.running_var, 0.9 + 0.1 * channels.var(0, ddof=1), 1e-5)
    layer.running_mean[:] = channels.mean(0)
    check_normalized(layer.infer(x), *map(as_float64, (layer.running_mean, layer.running_var)))


def test_batch_norm_keeps_an_infinity_to_its_channel(dtype):
    x, layer = array_of([[1, -np.inf, -0.0], [3, 0, -0.0]], dtype), batch_norm(3, dtype)
    layer.weight[:], layer.bias[:], layer.eps = 2, 0, 1e-30
    assert_identical(layer.infer(x)[:, :2], array_of([[2, -np.inf], [6, 0]], dtype))
    assert_identical(layer.train(x), array_of([[-2, np.nan, 0], [2, np.nan, 0]], dtype))
    assert np.isnan(layer.infer(x)).tolist() == [[False, True, False]] * 2
    with pytest.raises(ValueError, match="two values"):
        layer.train(x[:1])


@pytest.mark.parametrize(("size", "stride"), [(2, None), (3, 2), (4, 1)])
def test_pooling(dtype, size, stride):
    x, step = image(dtype), stride or size
    height, width = (side - size + 1 for side in x.shape[2:])
    corners = np.ndindex(size, size)
    members = np.array(
        [as_float64(x)[..., i : i + height : step, j : j + width : step] for i, j in corners]
    )
    assert_identical(layers.max_pool2d(x, size, stride), array_of(members.max(0), dtype))
    check(layers.avg_pool2d(x, size, stride), dtype, members.mean(0), abs(members).mean(0))


def test_pooling_a_whole_large_channel(dtype):
    x = normal((1, 1, 1024, 1024), dtype, mean=3)
    check(layers.avg_pool2d(x, 1024), dtype, as_float64(x).mean(keepdims=True), 3)
    assert as_float64(layers.max_pool2d(x, 1024)).item() == as_float64(x).max()


def interpolated(x, factor):
    for axis in (-1, -2):
        side = x.shape[axis]
        places = np.clip((np.arange(side * factor) + 0.5) / factor - 0.5, 0, side - 1)
        low, high = (x.take(f(places).astype(int), axis) for f in (np.floor, np.ceil))
        share = (places % 1).reshape(-1, *[1] * (-1 - axis))
        with np.errstate(invalid="ignore"):
            x = np.where(share == 0, low, (1 - share) * low + share * high)
    return x


@pytest.mark.parametrize("factor", [1, 2, 3, 4])
def test_upscaling(dtype, factor):
    x = image(dtype)
    actual = layers.upscale_bilinear(x, factor)
    exact, terms = (interpolated(wide, factor) for wide in (as_float64(x), abs(as_float64(x))))
    check(actual, dtype, exact, terms)
    assert np.signbit(as_float64(actual[0, 1, 0, 0]))


def test_no_layer_widens_its_input(dtype):
    x, layer = np.ones((4, 4, 128, 128), dtype), batch_norm(4, dtype)
    calls = [
        lambda: layer.train(x),
        lambda: layer.infer(x),
        lambda: layers.max_pool2d(x, 2),
        lambda: layers.avg_pool2d(x, 2),
        lambda: layers.upscale_bilinear(x, 2),
    ]
    # The other targets widen tiles for BLAS, and this input is a single tile.
    if _core.get_cpu_target().startswith("avx"):
        calls.append(lambda: layers.linear(x, x[0, 0, :8], x[0, 0, 0, :8]))
    for call in calls:
        tracemalloc.start()
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak - result.nbytes < 1.5 * x.nbytes
