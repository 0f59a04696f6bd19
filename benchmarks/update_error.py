"""How far the updates of an optimizer with an 8-bit state are from those with a float32 one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import halfops

SIZE, STEPS = 4096, 3000
# Given a generator, each returns a function that draws the gradients of one step.
Draw = Callable[[], np.ndarray]


def even(rng: np.random.Generator) -> Draw:
    """Normal, with scales within a factor of 2."""
    scales = rng.uniform(0.01, 0.02, SIZE)
    return lambda: scales * rng.standard_normal(SIZE)


def wide(rng: np.random.Generator) -> Draw:
    """Heavy tails, and neighbours whose scales differ by up to 10,000 times."""
    scales = 10 ** rng.uniform(-4, 0, SIZE)
    return lambda: scales * rng.standard_t(3, SIZE)


def sparse(rng: np.random.Generator) -> Draw:
    """Each element is present with its own probability, from 0.001 to 1."""
    chances = 10 ** rng.uniform(-3, 0, SIZE)
    return lambda: (rng.random(SIZE) < chances) * rng.standard_normal(SIZE)


# With the most that Adam's error should be.
CASES = {even: 0.04, wide: 0.11, sparse: 0.08}
LARGEST_RATIO = 1.2


class Errors(NamedTuple):
    rms: float  # of the difference, over that of float32's update
    largest: float  # the largest update, over float32's


@functools.cache
def errors(case: Callable[..., Draw], kind: str = "Adam", **options: Any) -> Errors:
    draw, updates = case(np.random.default_rng(0)), np.zeros((2, SIZE), np.float32)
    optimizers = [
        getattr(halfops.optim, kind)([update], lr=1, state_dtype=dtype, **options)
        for update, dtype in zip(updates, ["float32", "int8"], strict=True)
    ]
    difference = total = 0.0
    largest = np.zeros(2)
    for _ in range(STEPS):
        grad, updates[...] = draw().astype(np.float32), 0
        for optimizer in optimizers:
            optimizer.step([grad])
        difference += float(np.square(updates[1] - updates[0]).sum())
        total += float(np.square(updates[0]).sum())
        largest = np.maximum(largest, np.abs(updates).max(axis=1))
    return Errors((difference / total) ** 0.5, largest[1] / largest[0])
