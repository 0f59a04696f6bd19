"""Hypothesis strategies for shapes, strides and axes."""

import math

import numpy as np
from hypothesis import strategies as st

from samples import DTYPES, normal

dtypes = st.sampled_from(DTYPES)
seeds = st.integers(0, 2**16)


@st.composite
def shapes(draw, max_size, min_dims=0):
    """Up to five axes, of the lengths at which the way to walk an array changes."""
    sides = [1, 2, 3, 5, 8, 15, 16, 17, 31, 33, 63, 64, 65, 130, 257, 1025]
    shape = []
    for _ in range(draw(st.integers(min_dims, 5))):
        room = max_size // math.prod(shape)
        shape.append(draw(st.sampled_from([side for side in sides if side <= room])))
    return tuple(draw(st.permutations(shape)))


@st.composite
def views(draw, shape, dtype, broadcast=True):
    """Random values of `shape`: the axes in any order, stepped, reversed or broadcast."""
    steps = [1, 1, 1, -1, 2, -2] + [0] * broadcast
    steps = [draw(st.sampled_from(steps)) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    extents = [abs(step) * (side - 1) + 1 for side, step in zip(shape, steps, strict=True)]
    base = normal([extents[axis] for axis in order], dtype, draw(seeds))
    base = base.transpose([order.index(axis) for axis in range(len(shape))])
    view = base[(*(slice(None, None, step or 1) for step in steps), ...)]
    return np.broadcast_to(view, shape) if 0 in steps else view


def axis(ndim):
    return st.integers(-ndim, ndim - 1) if ndim else st.nothing()


def axes(ndim):
    """What a reduction's `axis` may be."""
    if ndim == 0:
        return st.sampled_from([None, ()])
    several = st.lists(axis(ndim), unique_by=lambda number: number % ndim).map(tuple)
    return st.one_of(several, axis(ndim), st.none())
