"""What halfops.optim and halfops.torch have in common, on the CPU and on a GPU."""

import numpy as np
import pytest

from oracles import as_float64
from training_runs import (
    BF16,
    SHAPES,
    DeviceRun,
    NumpyRun,
    ReferenceRun,
    TorchCudaRun,
    TorchRun,
    as_parameters,
    assert_same_bits,
    available,
    random_arrays,
)

KINDS = ["Adam", "AdamW", "Adagrad"]
SMALL = [(20,), (3, 37), (), (0, 4)]
OPTIONS = [
    *((kind, {}) for kind in KINDS),
    *((kind, {"lr": 0.03, "eps": 0.1, "weight_decay": 0.2}) for kind in KINDS),
    *((kind, {"maximize": True, "weight_decay": 0.2}) for kind in KINDS),
    ("Adam", {"betas": (0.5, 0.6), "amsgrad": True}),
    ("Adam", {"weight_decay": 0.2, "decoupled_weight_decay": True}),
    ("AdamW", {"betas": (0.0, 0.5), "amsgrad": True}),
    ("Adagrad", {"lr_decay": 0.3, "initial_accumulator_value": 2.0}),
]
# Adam is blind to the scale of its gradients, unless eps is large.
CLIPPED = [(kind, {"max_grad_norm": limit, "eps": 0.1}) for kind in KINDS for limit in (3.0, 1e6)]
OPTIONS += [
    ("SGD", {}),
    ("SGD", {"lr": 0.003, "weight_decay": 0.2, "maximize": True}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.2, "maximize": True}),
]
CLIPPED += [("SGD", {"max_grad_norm": 3.0, "lr": 0.1, "momentum": 0.9})]
EVERY_KIND = [*KINDS, "SGD", "Lion"]
# What gives a state all its arrays.
FULL_STATE = {"Adam": {"amsgrad": True}, "SGD": {"momentum": 0.9, "dampening": 0.1}}
MODES = [
    {"rounding": rounding, "state_dtype": state_dtype}
    for rounding in ("stochastic", "remainder", "nearest")
    for state_dtype in ("float32", "bfloat16")
]


def describe(value):
    return "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.fixture(params=as_parameters(NumpyRun, TorchRun, DeviceRun, TorchCudaRun))
def start(request):
    return available(request.param)


@pytest.mark.parametrize("start", as_parameters(NumpyRun, TorchRun), indirect=True)
@pytest.mark.parametrize(("kind", "options"), OPTIONS + CLIPPED, ids=describe)
def test_float32_follows_torch(start, kind, options):
    weights = random_arrays(0, np.float32, scale=0.1)
    ours, theirs = (make(kind, weights, **options) for make in (start, ReferenceRun))
    for run in ours, theirs:
        run.train(range(4), np.float32)
        run.step([None, *random_arrays(1, np.float32, SHAPES[1:])])
        run.set_lr(0.004)
        run.train(range(4, 8), np.float32, scale=0.3)
    for i, (actual, expected) in enumerate(zip(ours.weights(), theirs.weights(), strict=True)):
        # Nine steps, each rounded to float32 a few times. A step moves a weight by about 1e-3.
        np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-7)
        for name, value in theirs.state(i).items():
            np.testing.assert_allclose(ours.state(i)[name], value, rtol=1e-5, atol=2e-7)


@pytest.mark.parametrize("start", as_parameters(TorchRun, DeviceRun, TorchCudaRun), indirect=True)
@pytest.mark.parametrize(
    ("kind", "options"),
    OPTIONS
    + [(kind, mode) for kind in EVERY_KIND for mode in MODES]
    + [("SGD", FULL_STATE["SGD"] | mode) for mode in MODES],
    ids=describe,
)
def test_same_bits_as_numpy_on_the_cpu(start, kind, options):
    weights = random_arrays(0, BF16, SMALL) + random_arrays(1, np.float32, [(9,)])
    runs = [make(kind, weights, seed=5, **options) for make in (start, NumpyRun)]
    for step in range(2):
        grads = random_arrays(10 + step, BF16, SMALL) + random_arrays(step, np.float32, [(9,)])
        for run in runs:
            run.step(grads)
    assert_same_bits(*(run.arrays() for run in runs))


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_remainder_has_the_trajectory_of_float32(start, kind, state_dtype):
    options = {"weight_decay": 0.1, "state_dtype": state_dtype, "max_grad_norm": 2.0}
    options |= FULL_STATE.get(kind, {})
    weights = random_arrays(0, BF16, SMALL)
    narrow = start(kind, weights, rounding="remainder", **options)
    wide = start(kind, [weight.astype(np.float32) for weight in weights], **options)
    for step in range(5):
        for run in narrow, wide:
            run.train([step])
        for i, (high, master) in enumerate(zip(narrow.weights(), wide.weights(), strict=True)):
            joined = (high.view(np.int16).astype(np.int32) << 16) + narrow.state(i)["remainder"]
            np.testing.assert_array_equal(joined, master.view(np.int32))


@pytest.mark.parametrize("mode", MODES, ids=describe)
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_resumed_run_equals_an_unbroken_one(start, kind, mode):
    options = {"lr": 0.003, "seed": -7, "max_grad_norm": 5.0, "weight_decay": 0.1, **mode}
    options |= FULL_STATE.get(kind, {})
    unbroken = start(kind, random_arrays(0, BF16, SMALL), **options)
    for step in range(2):
        unbroken.step([None, *random_arrays(step, BF16, SMALL[1:])])
    resumed = start(kind, unbroken.weights())
    resumed.load(unbroken.save())
    assert_same_bits(resumed.train(range(2)).arrays(), unbroken.train(range(2)).arrays())


def test_clipping_is_by_the_global_norm_and_leaves_the_gradients(start):
    shapes = [(300, 301), (2,), (0,), ()]
    grads = random_arrays(1, BF16, shapes[:1]) + random_arrays(2, np.float32, shapes[1:], 200)
    weights = [np.zeros_like(grad) for grad in grads]
    run = start("Adam", weights, betas=(0.0, 0.9), max_grad_norm=2.0)
    run.step(grads)
    norm = np.sqrt(sum(np.sum(as_float64(grad) ** 2) for grad in grads))
    for i, grad in enumerate(grads):
        np.testing.assert_allclose(run.state(i)["exp_avg"], as_float64(grad) * 2 / norm, rtol=1e-5)
    assert_same_bits([run.receive(grad) for grad in run.grads], grads)


def test_a_norm_beyond_float32_still_clips(start):
    run = start("Adam", [np.zeros(4, BF16)], betas=(0.0, 0.9), max_grad_norm=8.0)
    run.step([np.full(4, 2.0**127, BF16)])
    np.testing.assert_allclose(run.state(0)["exp_avg"], 4, rtol=1e-6)


@pytest.mark.parametrize("limit", [1.0, np.inf])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_norm_that_is_not_finite_skips_the_step(start, bad, limit):
    run = start("AdamW", random_arrays(0, BF16, SMALL), max_grad_norm=limit).train([0])
    before = run.arrays()
    grads = random_arrays(1, BF16, SMALL)
    grads[1][2, 5] = bad
    with pytest.warns(RuntimeWarning, match="norm of the gradients is (nan|inf).*skipped"):
        run.step(grads)
    assert_same_bits(run.arrays(), before)


def test_the_norm_and_the_skipped_steps_are_recorded(start):
    unclipped = start("Adam", [np.ones(2, BF16)]).train([0]).optimizer
    run = start("Adam", [np.ones(2, BF16)], max_grad_norm=1.0)
    for optimizer in unclipped, run.optimizer:
        assert (optimizer.grad_norm, optimizer.skipped_steps) == (None, 0)
    for _ in range(3):
        with pytest.warns(RuntimeWarning, match="skipped"):
            run.step([np.array([1, np.inf], BF16)])
    assert (run.optimizer.grad_norm, run.optimizer.skipped_steps) == (np.inf, 3)
    run.step([np.array([3, 4], BF16)])
    assert (run.optimizer.grad_norm, run.optimizer.skipped_steps) == (5, 3)


@pytest.mark.parametrize("limit", [None, 1.0])
def test_no_gradient_no_change(start, limit):
    run = start("AdamW", random_arrays(0, BF16, SMALL), max_grad_norm=limit).train([0])
    before = run.arrays()
    run.step([None] * len(SMALL))
    assert_same_bits(run.arrays(), before)


def test_each_parameter_has_and_keeps_its_own_stream(start):
    ones = np.ones(300, BF16)

    def after_one_step(grads, seed=0):
        run = start("Adam", [ones] * 3, lr=2.0**-9, seed=seed)
        run.step(grads)
        return run.weights()

    together = after_one_step([ones] * 3)
    distinct = {weight.tobytes() for weight in together + after_one_step([ones] * 3, seed=1)}
    assert len(distinct) == 6
    assert_same_bits(after_one_step([None, None, ones]), [ones, ones, together[2]])


def train_on_ones(start, steps, size=256, **options):
    run = start("Adam", [np.ones(size, BF16)], **options)
    run.step([np.ones(size, BF16)])
    for _ in range(steps - 1):
        run.optimizer.step(*([run.grads] if isinstance(run, NumpyRun) else []))
    return run


# A stochastic rounding adds a variance of at most ulp**2 / 4, and the ulp is 2**-8 below 1. Over
# 500 steps and 256 weights that is a deviation of the mean under 0.003.
@pytest.mark.parametrize(
    ("rounding", "mean", "error"),
    [("stochastic", 0.5, 0.01), ("remainder", 0.5, 0), ("nearest", 1, 0)],
)
def test_small_updates_do_not_round_away(start, rounding, mean, error):
    (weights,) = train_on_ones(start, 500, rounding=rounding).weights()
    assert abs(as_float64(weights).mean() - mean) <= error


def test_a_bfloat16_moment_does_not_stick(start):
    squares = train_on_ones(start, 3000, state_dtype="bfloat16").state(0)["exp_avg_sq"]
    assert squares.dtype == BF16
    assert as_float64(squares).mean() == pytest.approx(1 - 0.999**3000, abs=0.01)


def test_float32_gradients_for_bfloat16_weights_of_any_length(start):
    run = start("Adam", [np.ones(20, BF16)], lr=0.5, rounding="nearest")
    run.step([np.ones(20, np.float32)])
    assert_same_bits(run.weights(), [np.full(20, 0.5, BF16)])


def test_moments_stay_float32_on_resume(start):
    saved = start("AdamW", random_arrays(0, BF16, SMALL), rounding="remainder").train([0])
    resumed = start("AdamW", saved.weights())
    resumed.load(saved.save())
    dtypes = {name: value.dtype for name, value in resumed.state(0).items() if value.ndim}
    assert dtypes == {"exp_avg": np.float32, "exp_avg_sq": np.float32, "remainder": np.int16}
    assert_same_bits(resumed.arrays(), saved.arrays())


@pytest.mark.parametrize("start", as_parameters(NumpyRun, TorchRun), indirect=True)
@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("Adam", {"lr": -1}, ValueError, "lr is -1"),
        ("Adam", {"lr": "0.1"}, TypeError, "lr is '0.1'"),
        ("Adam", {"betas": (0.9, 1.0)}, ValueError, "betas is"),
        ("Adam", {"amsgrad": "no"}, TypeError, "amsgrad is 'no'"),
        ("AdamW", {"eps": np.nan}, ValueError, "eps is nan"),
        ("AdamW", {"rounding": "up"}, ValueError, "rounding is 'up'.*'remainder'"),
        ("AdamW", {"state_dtype": np.float16}, TypeError, "state_dtype is .*underflows"),
        ("AdamW", {"state_dtype": None}, TypeError, "state_dtype is None"),
        ("AdamW", {"seed": 1.5}, TypeError, "seed is 1.5"),
        ("AdamW", {"max_grad_norm": 0}, ValueError, "max_grad_norm is 0.*None"),
        ("AdamW", {"max_grad_norm": np.nan}, ValueError, "max_grad_norm is nan"),
        ("Adagrad", {"lr_decay": -1}, ValueError, "lr_decay is -1"),
        ("Adagrad", {"initial_accumulator_value": -1}, ValueError, "initial_accumulator_value"),
        ("SGD", {"momentum": -1}, ValueError, "momentum is -1"),
        ("SGD", {"dampening": "0"}, TypeError, "dampening is '0'"),
        ("SGD", {"nesterov": "no"}, TypeError, "nesterov is 'no'"),
        ("SGD", {"nesterov": True}, ValueError, "nesterov is True, with momentum=0 "),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, ValueError, "dampening=0.1"),
        ("Lion", {"betas": (0.9, 1)}, ValueError, "betas is"),
    ],
)
def test_bad_options(start, kind, options, error, message):
    with pytest.raises(error, match=message):
        start(kind, [np.ones(2, BF16)], **options)


@pytest.mark.parametrize(
    ("dtype", "options"), [(np.float64, {}), (np.float16, {"rounding": "remainder"})]
)
def test_bad_parameter_dtypes(start, dtype, options):
    arrays = [np.ones(2, BF16), np.ones(2, dtype)]
    with pytest.raises(TypeError, match=rf"params('\])?\[1\] has dtype {np.dtype(dtype)}"):
        start("Adam", arrays, **options).step(arrays)
