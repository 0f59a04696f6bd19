"""halfops.adam_step against its formula in float64 and against torch.optim."""

import numpy as np
import pytest

from oracles import as_float64, peer
from samples import BFLOAT16, FLOAT32, assert_identical, assert_within, full, normal

OPTIONS = [
    {},
    {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.01},
    {"betas": (0.0, 0.0), "eps": 0.0},
    {"weight_decay": 0.3, "lr": 0.1},
    {"weight_decay": 0.3, "lr": 0.1, "decoupled_weight_decay": True},
    {"weight_decay": 0.3, "maximize": True},
]
OWN_OPTIONS = [{"bias_correction": False}, {"grad_scale": 0.01, "weight_decay": 0.3}]
each_variant = pytest.mark.parametrize("amsgrad", [False, True], ids=["adam", "amsgrad"])


def exact_step(
    param,
    grad,
    mean,
    square,
    peak=None,
    *,
    step,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.0,
    decoupled_weight_decay=False,
    bias_correction=True,
    maximize=False,
    grad_scale=1.0,
):
    grad = grad * (-grad_scale if maximize else grad_scale)
    if decoupled_weight_decay:
        param = param * (1 - lr * weight_decay)
    else:
        grad = grad + weight_decay * param
    mean = betas[0] * mean + (1 - betas[0]) * grad
    square = betas[1] * square + (1 - betas[1]) * grad**2
    peak = square if peak is None else np.maximum(peak, square)
    first, second = (1 - beta**step if bias_correction else 1 for beta in betas)
    return param - lr * (mean / first) / (np.sqrt(peak / second) + eps), mean, square, peak


@each_variant
@pytest.mark.parametrize("options", OPTIONS + OWN_OPTIONS, ids=str)
def test_formula(backend, options, amsgrad):
    for step in (1, 7, 100_000):
        # Positive values of one magnitude: no sum cancels, so each result has a relative bound.
        param, grad, mean, square, peak = (normal(300, FLOAT32, i, 0.1, 1) for i in range(5))
        if options.get("maximize"):
            grad = -grad
        inputs = [param, grad, mean, square] + [peak] * amsgrad
        exact = exact_step(*map(as_float64, inputs), step=step, **options)
        update = np.abs(exact[0] - param)
        backend.adam_step(
            param,
            grad,
            mean,
            square,
            step=step,
            max_exp_avg_sq=peak if amsgrad else None,
            **options,
        )
        assert_within(param, exact[0], 2.0**-22 * np.abs(exact[0]) + 2.0**-20 * update)
        for actual, wanted in zip(inputs[2:], exact[1 : len(inputs) - 1], strict=True):
            assert_within(actual, wanted, 2.0**-21 * wanted)


@each_variant
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_trajectory_matches_torch(backend, options, amsgrad):
    torch = peer("torch")
    param = normal(300, FLOAT32)
    state = {name: np.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
    peak = {"max_exp_avg_sq": np.zeros_like(param)} if amsgrad else {}
    theirs = torch.tensor(param)
    optimizer = torch.optim.Adam([theirs], amsgrad=amsgrad, **options)
    for step in range(1, 21):
        grad = normal(300, FLOAT32, step)
        theirs.grad = torch.tensor(grad)
        optimizer.step()
        backend.adam_step(param, grad, *state.values(), step=step, **peak, **options)
    np.testing.assert_allclose(param, theirs.numpy(), rtol=2e-6, atol=5e-7)
    for name, array in (state | peak).items():
        np.testing.assert_allclose(array, optimizer.state[theirs][name], rtol=2e-6, atol=5e-7)


def train_on_ones(backend, steps, state_dtype, **options):
    param, grad = full(2000, 1, BFLOAT16), full(2000, 1, BFLOAT16)
    mean, square = np.zeros(2000, state_dtype), np.zeros(2000, state_dtype)
    for step in range(1, steps + 1):
        backend.adam_step(param, grad, mean, square, step=step, **options)
    return as_float64(param), as_float64(square)


def test_small_updates_do_not_round_away(backend):
    steps = backend.scaled(500, 100)
    assert train_on_ones(backend, steps, FLOAT32)[0].mean() == pytest.approx(
        1 - steps * 1e-3, abs=0.005
    )
    assert (train_on_ones(backend, 10, FLOAT32, rounding="nearest")[0] == 1).all()


def test_bfloat16_second_moment_does_not_stick(backend):
    """Rounded to nearest, it stops at 0.25, which it reaches in about 300 steps."""
    steps = backend.scaled(3000, 400)
    assert train_on_ones(backend, steps, BFLOAT16)[1].mean() == pytest.approx(
        1 - 0.999**steps, abs=0.008
    )


def test_gradient_dtype_is_not_assumed(backend):
    param = full(20, 1, BFLOAT16)
    state = np.zeros((2, 20), FLOAT32)
    backend.adam_step(param, full(20, 1, FLOAT32), *state, step=1, lr=0.5, rounding="nearest")
    assert_identical(param, full(20, 0.5, BFLOAT16))


def test_zero_gradient_moves_nothing(backend):
    param = normal(100, BFLOAT16)
    backend.adam_step(param, *np.zeros((3, 100), BFLOAT16), step=1)
    assert_identical(param, normal(100, BFLOAT16))
