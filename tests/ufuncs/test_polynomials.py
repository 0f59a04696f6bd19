"""The polynomials that stand in for tables. test_ufunc_values.py and test_special.py check the
tables against multiprecision values; a single value is always looked up."""

import numpy as np
import pytest

import halfops
from halfops import _core
from oracles import as_float64, assert_same_values, peer
from samples import BFLOAT16, every_value, normal

NAMES = ["exp", "log", "tanh", "expit", "silu", "gelu"]


def ufunc_named(name):
    if hasattr(np, name):
        return getattr(np, name)
    peer("scipy")
    return getattr(halfops.special, name)


def looked_up(ufunc, x):
    """Calls this short never use a polynomial."""
    return np.concatenate([ufunc(part) for part in np.array_split(x, -(-x.size // 100))])


@pytest.mark.parametrize("name", NAMES)
def test_each_matches_its_table_on_every_target(cpu_target, name):
    with np.errstate(all="ignore"):
        values = as_float64(looked_up(ufunc_named(name), every_value(BFLOAT16)))
    assert _core.table_polynomial(values) == name
    for place in [0x3F81, 0x4100] if name == "log" else [0, 0x8000, 0x3F81, 0xC0C0]:
        changed = values.copy()
        changed[place] = changed[place] * (1 + 2**-6) or 1
        assert _core.table_polynomial(changed) is None


@pytest.mark.parametrize("name", NAMES)
def test_every_value_among_ordinary_ones(name):
    """Each is alone in its group, so that one that is wrongly taken as ordinary would show."""
    ufunc, x = ufunc_named(name), np.ones((1 << 16, 384), BFLOAT16)
    x[:, 333] = every_value(BFLOAT16)
    with np.errstate(all="ignore"):
        expected = looked_up(ufunc, every_value(BFLOAT16))
        ufunc(x, out=x)
    assert_same_values(x[:, 333], expected)
    assert np.count_nonzero(x != expected[0x3F80]) == np.count_nonzero(expected != expected[0x3F80])


@pytest.mark.parametrize(
    ("ufunc", "value", "error"),
    [
        (np.exp, 89, "overflow"),
        (np.exp, -90, "underflow"),
        (np.log, 0, "divide"),
        (np.log, -1, "invalid"),
    ],
)
def test_one_value_raises_its_exception(ufunc, value, error):
    for place in (0, 700, 4990):
        x = np.abs(normal(5000, BFLOAT16)) + 1
        with np.errstate(all="raise"):
            ufunc(x)
            x[place] = value
            with pytest.raises(FloatingPointError, match=error):
                ufunc(x)
