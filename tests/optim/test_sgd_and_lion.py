"""What is particular to SGD and Lion. test_both_kinds_of_class.py has what they share."""

import inspect

import numpy as np
import pytest

import halfops
from oracles import as_float64, peer
from training_runs import (
    BF16,
    DeviceRun,
    NumpyRun,
    ReferenceRun,
    TorchRun,
    as_parameters,
    assert_same_bits,
    available,
    random_arrays,
)

SHAPES = [(20,), (3, 37)]
DAMPENED = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
CLOSE = {"rtol": 1e-5, "atol": 1e-6}


@pytest.fixture(params=as_parameters(NumpyRun, TorchRun, DeviceRun))
def start(request):
    return available(request.param)


@pytest.fixture
def torch():
    return peer("torch")


def assert_close(run, reference):
    for actual, expected in zip(run.weights(), reference.weights(), strict=True):
        np.testing.assert_allclose(actual, expected, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"lr": 0.01, "betas": (0.5, 0.7), "weight_decay": 2.0}])
def test_lion_follows_its_formula(start, options):
    known = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0} | options
    lr, (beta1, beta2), decay = known.values()
    run = start("Lion", random_arrays(0, np.float32, [(300,)], 0.1), **options)
    weight, average = as_float64(run.weights()[0]), 0
    for seed in range(1, 9):
        (grad,) = random_arrays(seed, np.float32, [(300,)])
        run.step([grad])
        grad = as_float64(grad)
        weight = weight * (1 - lr * decay) - lr * np.sign(beta1 * average + (1 - beta1) * grad)
        average = beta2 * average + (1 - beta2) * grad
    np.testing.assert_allclose(run.weights()[0], weight, rtol=0, atol=2e-7)
    np.testing.assert_allclose(run.state(0)["exp_avg"], average, rtol=0, atol=2e-7)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_lions_sign_at_the_edges(start, dtype, state_dtype):
    tiny = 2.0**-24 if dtype is np.float16 else 2.0**-130
    grad = np.array([0, -0.0, tiny, -tiny, np.inf, -np.inf, np.nan]).astype(dtype)
    run = start("Lion", [np.ones(7, dtype)], lr=0.5, state_dtype=state_dtype)
    run.step([grad])
    expected = [1, 1, 0.5, 1.5, 0.5, 1.5, np.nan]
    np.testing.assert_array_equal(as_float64(run.weights()[0]), expected)


# 200 steps of 2**-10. A rounding adds a variance of at most 2**-18, so the mean of 2,000 weights
# has a deviation under 0.0007. The momentum falls short of its limit by one step in all.
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "options", "steps"),
    [("SGD", {}, 200), ("SGD", {"lr": 2.0**-11, "momentum": 0.5}, 199), ("Lion", {}, 200)],
)
def test_small_updates_do_not_round_away(kind, options, steps, state_dtype):
    ones = [np.ones(2000, BF16)]
    run = NumpyRun(kind, ones, **{"lr": 2.0**-10, "state_dtype": state_dtype} | options)
    for _ in range(200):
        run.step(ones)
    assert as_float64(run.weights()[0]).mean() == pytest.approx(1 - steps * 2.0**-10, abs=0.003)


def test_sgd_without_momentum_keeps_no_array(start):
    assert start("SGD", [np.ones(3, BF16)]).train([0]).state(0).keys() <= {"step", "stream"}


def test_sgd_takes_torchs_arguments(torch):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(module.SGD).parameters.values()]
        for module in (halfops.torch, torch.optim)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("options", [{"lr": 0.1}, DAMPENED])
@pytest.mark.parametrize("first_steps", [0, 1, 2])
def test_sgds_state_passes_to_and_from_torch(options, first_steps):
    weights = random_arrays(0, np.float32, SHAPES)
    run = ReferenceRun("SGD", weights, **options).train(range(first_steps), np.float32)
    for step, start in enumerate([TorchRun, ReferenceRun, TorchRun], first_steps):
        saved, run = run.save(), start("SGD", run.weights())
        run.load(saved)
        run.train([step], np.float32)
    assert_close(run, ReferenceRun("SGD", weights, **options).train(range(step + 1), np.float32))


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("value", [None, 3.0])
def test_a_buffer_that_was_put_in_place(torch, value, loaded):
    runs = [
        start("SGD", [np.ones(4, np.float32)], **DAMPENED) for start in (TorchRun, ReferenceRun)
    ]
    for run in runs:
        run.optimizer.state[run.params[0]]["momentum_buffer"] = value and torch.full((4,), value)
    if loaded:
        runs[0].load(runs[1].save())
    assert_close(*(run.train(range(2), np.float32) for run in runs))


def test_momentum_that_begins_late_is_not_dampened_at_first():
    weights = random_arrays(0, np.float32, SHAPES)
    runs = [start("SGD", weights, lr=0.1) for start in (TorchRun, ReferenceRun)]
    for run in runs:
        run.train(range(2), np.float32).optimizer.param_groups[0].update(DAMPENED)
    assert_close(*(run.train(range(2, 5), np.float32) for run in runs))


def test_a_scheduler_cycles_the_momentum(torch):
    weights = random_arrays(0, np.float32, SHAPES)
    runs = [start("SGD", weights) for start in (TorchRun, ReferenceRun)]
    for run in runs:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, total_steps=8)
        for step in range(7):
            run.train([step], np.float32)
            scheduler.step()
    assert_close(*runs)


def test_lion_loads_a_state_that_has_only_the_average(torch):
    run = TorchRun("Lion", [np.zeros(2, BF16)])
    group = {"params": [0], "lr": 0.5, "betas": (0.5, 0.5), "weight_decay": 0.0}
    state = {0: {"exp_avg": torch.tensor([-3.0, 3.0], dtype=torch.bfloat16)}}
    run.optimizer.load_state_dict({"state": state, "param_groups": [group]})
    run.step([np.ones(2, BF16)])
    assert run.weights()[0].tolist() == [0.5, -0.5]
    assert run.state(0)["exp_avg"].tolist() == [-1, 2]


def look_up(torch, run, rows, sparse=True):
    run.optimizer.zero_grad()
    found = torch.nn.functional.embedding(torch.tensor(rows), run.params[0], sparse=sparse)
    found.square().sum().backward()
    run.optimizer.step()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    "options", [{"lr": 0.1}, DAMPENED, {"momentum": 0.9, "nesterov": True, "maximize": True}]
)
def test_sparse_gradients_follow_torch_from_its_sparse_buffer(torch, options):
    theirs = ReferenceRun("SGD", random_arrays(0, np.float32, [(5, 3)]), **options)
    look_up(torch, theirs, [0, 0, 4])
    ours = TorchRun("SGD", theirs.weights())
    ours.optimizer.load_state_dict(theirs.optimizer.state_dict())
    for rows in [1, 3, 1], [2], [4, 1]:
        for run in ours, theirs:
            look_up(torch, run, rows)
    assert_close(ours, theirs)
    assert ours.params[0].grad.is_sparse


@pytest.mark.parametrize(
    "options", [{"rounding": "remainder"}, {"weight_decay": 0.1}, {"momentum": 0.9}]
)
def test_sparse_gradients_give_the_bits_of_dense_ones(torch, options):
    runs = [TorchRun("SGD", random_arrays(0, BF16, [(5, 3)]), lr=0.01, **options) for _ in "ds"]
    for rows in [1, 3], [2], [4, 1]:
        for sparse, run in enumerate(runs):
            look_up(torch, run, rows, bool(sparse))
    assert_same_bits(*(run.arrays() for run in runs))


def test_lion_refuses_a_sparse_gradient(torch):
    with pytest.raises(TypeError, match=r"grad is sparse.*SGD or Adagrad"):
        look_up(torch, TorchRun("Lion", [np.ones((2, 2), BF16)]), [1])
