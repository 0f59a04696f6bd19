"""One call of each kind of kernel and plan, compared with the CPU: few enough to run under
compute-sanitizer, and large enough to need many blocks."""

import numpy as np
import pytest

import halfops
from oracles import as_float64, assert_same_values

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("backend", ["cuda"], indirect=True)]

each_dtype = pytest.mark.parametrize("dtype", [halfops.bfloat16, np.float16, np.float32])

# A view of a flat array that ends where the array does, and the axes to reduce.
LAYOUTS = {
    "whole": (lambda x: x[1:], None),
    "long rows": (lambda x: x.reshape(3, -1), 1),
    "rows": (lambda x: x.reshape(-1, 520), 1),
    "short rows": (lambda x: x.reshape(-1, 3), 1),
    "columns": (lambda x: x.reshape(-1, 520), 0),
    "few columns": (lambda x: x.reshape(-1, 3), 0),
    "strided": (lambda x: x.reshape(3, -1, 65)[:, ::-1, ::2], 1),
}


def sample(backend, dtype, seed=0):
    size = 3 * 520 * backend.scaled(201, 13)
    return np.random.default_rng(seed).uniform(1, 5, size).astype(dtype)


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reductions(backend, dtype, layout):
    view, axis = LAYOUTS[layout]
    x = view(sample(backend, dtype))
    for name in "sum", "var", "norm", "logsumexp", "max", "argmin":
        actual, expected = (getattr(module, name)(x, axis) for module in (backend, halfops))
        if name in ("max", "argmin"):
            np.testing.assert_array_equal(actual, expected, strict=True)
        else:
            np.testing.assert_allclose(actual, expected, rtol=2e-5, err_msg=name)


@each_dtype
@pytest.mark.parametrize("layout", ["long rows", "rows", "columns"])
def test_softmax(backend, dtype, layout):
    view, axis = LAYOUTS[layout]
    x = view(sample(backend, dtype))
    for name in "softmax", "log_softmax":
        actual, expected = (getattr(module, name)(x, axis) for module in (backend, halfops))
        if dtype == np.float32:
            np.testing.assert_allclose(actual, expected, rtol=2e-5, err_msg=name)
        else:
            halfops.testing.assert_max_ulp(actual, expected, 2)  # Each is within one.


@each_dtype
@pytest.mark.parametrize("layout", ["whole", "rows", "strided"])
def test_elementwise(backend, dtype, layout):
    a, b = (LAYOUTS[layout][0](sample(backend, dtype, seed)) for seed in (0, 1))
    a.flat[::7] = np.nan
    assert_same_values(backend.logaddexp(a, b), halfops.logaddexp(a, b))
    np.testing.assert_array_equal(backend.isnan(a), np.isnan(as_float64(a)))
    for target in halfops.bfloat16, np.float16, np.float64:
        options = {"rounding": "stochastic", "seed": 1}
        assert_same_values(backend.cast(a, target, **options), halfops.cast(a, target, **options))


@each_dtype
@pytest.mark.parametrize("state", [halfops.bfloat16, np.float32])
def test_adam_step(backend, dtype, state):
    def updated(module):
        arrays = [sample(backend, t, seed) for seed, t in enumerate([dtype, dtype, state, state])]
        module.adam_step(*(np.split(x, [1, 8, 2000, 4099]) for x in arrays), step=3, lr=0.1)
        return arrays

    for actual, expected in zip(updated(backend), updated(halfops), strict=True):
        assert_same_values(actual, expected)
