"""An array that gives no strides has at most 2^57 elements, whatever its dtype.

A length of zero counts as one, so these arrays reach the bound without having any memory.
"""

import types

import pytest
from test_malformed_arrays import Producer, each_layout

import halfops

BOUND = 2**57
each_dtype = pytest.mark.parametrize(
    "dtype", [{"code": 4, "bits": 16}, {"code": 2, "bits": 32}], ids=["bfloat16", "float32"]
)


@each_layout
@each_dtype
@pytest.mark.parametrize("rows", [1, 2**20])
def test_capsule_at_the_bound_and_past_it(layout, dtype, rows):
    def total(columns, **fields):
        return halfops.sum(Producer(layout, ndim=3, shape=(0, rows, columns), **dtype, **fields))

    assert total(BOUND // rows) == 0
    with pytest.raises(ValueError, match="overflow"):
        total(BOUND // rows + 1)
    assert total(BOUND // rows + 1, strides=(0, 0, 0)) == 0


@pytest.mark.parametrize("typestr", ["<V2", "<f4"])
def test_cuda_interface_past_the_bound(typestr):
    interface = {"version": 3, "shape": (0, BOUND + 1), "typestr": typestr, "data": (0, False)}
    with pytest.raises(ValueError, match="overflow"):
        halfops.sum(types.SimpleNamespace(__cuda_array_interface__=interface))
