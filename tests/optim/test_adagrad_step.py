"""halfops.adagrad_step against its formula in float64 and against torch.optim."""

import numpy as np
import pytest

from oracles import as_float64, peer
from samples import BFLOAT16, FLOAT32, assert_within, full, normal

OPTIONS = [
    {},
    {"lr": 0.1, "eps": 0.01},
    {"lr_decay": 0.2},
    {"weight_decay": 0.3, "lr": 0.1},
    {"weight_decay": 0.3, "maximize": True},
]


def exact_step(
    param,
    grad,
    total,
    *,
    step,
    lr=1e-2,
    lr_decay=0.0,
    eps=1e-10,
    weight_decay=0.0,
    maximize=False,
    grad_scale=1.0,
):
    grad = grad * (-grad_scale if maximize else grad_scale) + weight_decay * param
    total = total + grad**2
    return param - lr / (1 + (step - 1) * lr_decay) * grad / (np.sqrt(total) + eps), total


@pytest.mark.parametrize("step", [1, 7])
@pytest.mark.parametrize("options", [*OPTIONS, {"grad_scale": 0.01, "weight_decay": 0.3}], ids=str)
def test_formula(backend, options, step):
    param, grad, total = (normal(300, FLOAT32, seed, scale=0.1, mean=1) for seed in range(3))
    grad *= -1 if options.get("maximize") else 1
    exact_param, exact_total = exact_step(
        *map(as_float64, (param, grad, total)), step=step, **options
    )
    update = np.abs(exact_param - param)
    backend.adagrad_step(param, grad, total, step=step, **options)
    assert_within(param, exact_param, 2.0**-23 * exact_param + 2.0**-20 * update)
    assert_within(total, exact_total, 2.0**-21 * exact_total)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_trajectory_matches_torch(backend, options):
    torch = peer("torch")
    param, total = normal(300, FLOAT32), np.zeros(300, FLOAT32)
    theirs = torch.tensor(param)
    optimizer = torch.optim.Adagrad([theirs], **options)
    for number, grad in enumerate(normal((20, 300), FLOAT32, 1), 1):
        backend.adagrad_step(param, grad, total, step=number, **options)
        theirs.grad = torch.tensor(grad)
        optimizer.step()
    np.testing.assert_allclose(param, theirs.numpy(), rtol=2e-6, atol=5e-7)
    np.testing.assert_allclose(total, optimizer.state[theirs]["sum"], rtol=2e-6)


def test_small_updates_and_increments_do_not_round_away(backend):
    """Rounded to nearest, a weight of 1 and a sum of 256 would both stay where they are."""
    param, grad, total = (full(2000, value, BFLOAT16) for value in (1, 1, 256))
    for step in range(1, 101):
        backend.adagrad_step(param, grad, total, step=step)
    moved = (1e-2 / np.sqrt(np.arange(257, 357))).sum()
    assert as_float64(total).mean() == pytest.approx(356, abs=1.2)
    assert as_float64(param).mean() == pytest.approx(1 - moved, abs=0.002)
