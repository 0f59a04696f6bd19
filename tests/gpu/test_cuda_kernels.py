"""Every kernel in the extension's table, compared with the CPU: few enough calls to run under
compute-sanitizer, and large enough to need many blocks."""

import itertools

import numpy as np
import pytest

import halfops
from backends import on_host
from halfops import _core
from int8_oracle import zero_blocks
from oracles import as_float64, assert_same_values
from samples import BFLOAT16, DTYPES, FLOAT32
from training_runs import DeviceRun, NumpyRun, assert_same_bits

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("backend", ["cuda"], indirect=True)]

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


def run_reductions(backend, dtype):
    for view, axis in LAYOUTS.values():
        x = view(sample(backend, dtype))
        for name in "sum", "var", "norm", "logsumexp", "max", "argmin":
            actual, expected = (getattr(module, name)(x, axis) for module in (backend, halfops))
            if name in ("max", "argmin"):
                np.testing.assert_array_equal(actual, expected, strict=True)
            else:
                np.testing.assert_allclose(actual, expected, rtol=2e-5, err_msg=name)
    # A row that is split has a merge of its own, in this module.
    compare_rows(backend, sample(backend, dtype)[1:], 0)


def compare_rows(backend, x, axis):
    def outcomes(module):
        yield from (getattr(module, name)(x, axis) for name in ("softmax", "log_softmax"))
        yield from (
            getattr(module, name)(x, x[:1], axis=axis) for name in ("rms_norm", "layer_norm")
        )
        logits = np.moveaxis(x, axis, -1)
        grad = np.empty_like(logits)
        yield module.cross_entropy(logits, np.full(logits.shape[:-1], 2), grad=grad)
        yield grad

    for actual, expected in zip(outcomes(backend), outcomes(halfops), strict=True):
        if actual.dtype == FLOAT32:
            np.testing.assert_allclose(actual, expected, rtol=2e-5)
        else:
            halfops.testing.assert_max_ulp(actual, expected, 2)  # Each is within one.


def run_rows(backend, dtype):
    for layout in "long rows", "rows", "columns", "few columns":
        view, axis = LAYOUTS[layout]
        compare_rows(backend, view(sample(backend, dtype)), axis)


def run_maps(backend, dtype):
    for layout in "whole", "rows", "strided":
        a, b = (LAYOUTS[layout][0](sample(backend, dtype, seed)) for seed in (0, 1))
        a.flat[::7] = np.nan
        np.testing.assert_array_equal(backend.isnan(a), np.isnan(as_float64(a)))
        calls = [("logaddexp", (a, b), {}), ("logaddexp2", (a, b), {})]
        calls.append(("weighted_sum", ([a, b[..., :1]], [0.3, -2]), {}))
        calls.append(
            ("weighted_sum", ([a, b[..., :1]], [0.3, -2]), {"rounding": "stochastic", "seed": 1})
        )
        for target in *DTYPES, np.float64:
            calls.append(("cast", (a, target), {"rounding": "stochastic", "seed": 1}))
        for name, args, options in calls:
            assert_same_values(*(getattr(m, name)(*args, **options) for m in (backend, halfops)))


def run_narrow(backend, dtype):
    for layout in "rows", "strided":
        x = LAYOUTS[layout][0](sample(backend, dtype))
        for rounding in "nearest", "stochastic":
            options = {"dtype": halfops.float8_e4m3fn, "rounding": rounding, "seed": 1}
            narrow = backend.cast(x, **options)
            assert narrow.tobytes() == halfops.cast(x, **options).tobytes()
        assert_same_values(backend.cast(narrow, dtype), halfops.cast(narrow, dtype))


def run_steps(backend, dtype):
    def updated(module, name, slots, state, remainder, view):
        arrays = [sample(backend, t, seed) for seed, t in enumerate([dtype] * 2 + [state] * slots)]
        arrays += [np.full(arrays[0].size, 77, np.int16)] * remainder
        lists = [np.split(view(x), [1, 8, 2000, 4099]) for x in arrays]
        options = {"remainder": lists.pop()} if remainder else {}
        getattr(module, name)(*lists, step=3, lr=0.1, **options)
        return arrays

    for (name, slots), *case in itertools.product(
        [("adam_step", 2), ("adagrad_step", 1)],
        [BFLOAT16, FLOAT32],
        [False, True] if dtype == BFLOAT16 else [False],
        [lambda x: x, lambda x: x[::-2]],
    ):
        actual, expected = (updated(module, name, slots, *case) for module in (backend, halfops))
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(ours.view(np.uint8), theirs.view(np.uint8))
    run_classes(backend, dtype)


def run_classes(backend, dtype):
    """The rules that have no function of their own."""
    weights = np.split(sample(backend, dtype, 0), [1, 8, 2000, 4099])
    kinds = [("SGD", {}), ("SGD", {"momentum": 0.9, "nesterov": True}), ("Lion", {})]
    if dtype == BFLOAT16:
        kinds += [(kind, options | {"rounding": "remainder"}) for kind, options in kinds[1:]]
    for (kind, options), state in itertools.product(kinds, [BFLOAT16, FLOAT32]):
        runs = [
            start(kind, weights, lr=0.1, state_dtype=state, **options)
            for start in (DeviceRun, NumpyRun)
        ]
        assert_same_bits(*(run.train(range(2), dtype).arrays() for run in runs))


def run_quantize(backend, dtype):
    x = sample(backend, dtype).reshape(-1, 520)
    for scheme, block in ("fp8_e4m3", None), ("fp8_e5m2", (16, 128)), ("nvfp4", None):
        on_gpu = halfops.quantize(halfops.cuda.to_device(x), scheme, block=block)
        actual, expected = on_host(on_gpu), halfops.quantize(x, scheme, block=block)
        assert actual.data.tobytes() == expected.data.tobytes()
        assert actual.scales.tobytes() == expected.scales.tobytes()
        back = halfops.dequantize(on_gpu, dtype).to_numpy()
        assert_same_values(back, halfops.dequantize(expected, dtype))


def run_blocks(backend, dtype):
    def updated(module, remainder, row):
        param, grad = (sample(backend, dtype, seed)[:16640].reshape(-1, row) for seed in (0, 1))
        arrays = [param, grad, zero_blocks(param.shape), zero_blocks(param.shape)]
        options = {"remainder": np.full(param.shape, 77, np.int16)} if remainder else {}
        for step in 1, 2:
            module.adam_step(*arrays, step=step, lr=0.1, **options)
        return [array.tobytes() for array in (*arrays, *options.values())]

    for case in itertools.product([False, True] if dtype == BFLOAT16 else [False], [416, 520]):
        assert updated(backend, *case) == updated(halfops, *case)
    weights = [sample(backend, dtype)[:16640]]
    for kind, options in ("SGD", {"momentum": 0.9}), ("Lion", {}):
        runs = [
            start(kind, weights, lr=0.1, state_dtype="int8", **options)
            for start in (DeviceRun, NumpyRun)
        ]
        assert_same_bits(*(run.train(range(2), dtype).arrays() for run in runs))


CALLS = {"reduce": run_reductions, "rows": run_rows, "map": run_maps, "step": run_steps}
CALLS["narrow"] = run_narrow
CALLS["quantize"] = run_quantize
CALLS["state_blocks"] = run_blocks


@pytest.mark.parametrize("module", sorted({module for module, _, _ in _core.cuda_kernels()}))
def test_every_kernel(backend, module):
    before = _core.cuda_kernels()
    for dtype in DTYPES:
        CALLS[module](backend, dtype)
    idle = set(before) & set(_core.cuda_kernels())
    assert [name for its_module, name, _ in idle if its_module == module] == []
