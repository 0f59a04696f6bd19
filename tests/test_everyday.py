"""Everyday NumPy, SciPy and pandas calls, each on bfloat16, float16 and float64.

float64 gives the values. The dtypes must be those that float16 gets, with bfloat16 in its place,
or for a call that accumulates, those that float32 gets. The inputs are exact in all of them.
"""

import copy
import io
import json
import math
import pickle
import statistics
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import recfunctions
from oracles import as_float64, peer

from halfops import bfloat16

# Each call that falls short, by its cause. docs/numpy.md has a row for each cause.
EXCEPTIONS = {}
CAUSES = {call: cause for cause, calls in EXCEPTIONS.items() for call in calls}


def read_calls():
    calls = {}
    for line in Path(__file__).with_name("everyday_calls.txt").read_text().splitlines():
        if line in ("[float16]", "[float32]"):
            dtype = np.dtype(line.strip("[]")).type
        elif line and not line.startswith("#"):
            calls[line] = dtype
    return calls


CALLS = read_calls()


def evaluate(call, dtype):
    rng = np.random.default_rng(1)
    eighths = np.delete(np.arange(-31, 32), 31) / 8
    x, y, p, a, b = (rng.permutation(eighths)[:size] for size in (12, 12, 12, 16, 16))
    long = rng.integers(4, 12, 3000) / 8
    arrays = {"x": x, "y": y, "p": abs(p), "n": np.where(np.arange(12) % 4 == 1, np.nan, x)}
    arrays |= {"a": a.reshape(4, 4), "b": b.reshape(4, 4), "long": long, "tall": long.reshape(-1, 2)}
    names = {name: array.astype(dtype) for name, array in arrays.items()}
    names |= {"T": dtype, "c": np.arange(12) % 3 == 0, "np": np, "recfunctions": recfunctions}
    names |= {module.__name__: module for module in (copy, io, json, math, pickle, statistics)}
    if "scipy." in call:
        names["scipy"] = peer("scipy")
    if "pd." in call:
        names["pd"] = peer("pandas")
    result = eval(call, names)
    return [np.asarray(part) for part in (result if isinstance(result, tuple | list) else [result])]


def marked(call):
    marks = [pytest.mark.xfail(reason=CAUSES[call], strict=True)] if call in CAUSES else []
    return pytest.param(call, marks=marks)


@pytest.mark.parametrize("call", list(map(marked, CALLS)))
def test_call(call):
    results = evaluate(call, bfloat16)
    with warnings.catch_warnings(action="ignore"):
        models, doubles = evaluate(call, CALLS[call]), evaluate(call, np.float64)
    for result, model, double in zip(results, models, doubles, strict=True):
        assert result.dtype == (bfloat16 if model.dtype == np.float16 else model.dtype)
        if double.dtype.kind not in "fc":
            np.testing.assert_array_equal(result, double, strict=True)
            continue
        assert result.shape == double.shape
        # Two ulps, since some calls round more than once.
        values = as_float64(result) if result.dtype == bfloat16 else result
        np.testing.assert_allclose(values, double, rtol=2**-6)


def test_there_are_enough_calls():
    assert len(CALLS.keys() - CAUSES.keys()) >= 250
    assert CAUSES.keys() <= CALLS.keys()
