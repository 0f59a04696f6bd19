"""The reductions in float64, and the error that halfops is allowed."""

import numpy as np

from oracles import as_float64, assert_same_values
from samples import FLOAT32, array_of, assert_within, ulp

ACCUMULATING = ["sum", "mean", "var", "std", "norm", "logsumexp"]
SELECTING = ["min", "max", "argmin", "argmax"]
TOLERANCE = 1e-5


def exact_logsumexp(x, **where):
    peak = x.max(where["axis"], keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    result = np.log(np.exp(x - peak).sum(where["axis"], keepdims=True)) + peak
    return result if where["keepdims"] else result.squeeze(where["axis"])


def exact_and_bound(name, x, ddof=0, ord=2, **where):
    """An accumulating reduction in float64, and the error allowed before the final rounding."""
    if name in ("sum", "mean"):
        return getattr(x, name)(**where), TOLERANCE * getattr(np.abs(x), name)(**where)
    if name == "logsumexp":
        exact = exact_logsumexp(x, **where)
        return exact, TOLERANCE * np.maximum(1, np.abs(exact))
    if name != "norm":
        exact = getattr(x, name)(ddof=ddof, **where)
    elif ord == np.inf:
        return np.abs(x).max(**where), 0
    else:
        exact = (np.abs(x) ** ord).sum(**where) ** (1 / ord)
    return exact, TOLERANCE * exact


def exact_selection(name, x, **where):
    """NumPy's result on float64, with -0 moved below +0."""
    ordered = np.where((x == 0) & np.signbit(x), -1e-300, x)
    result = getattr(ordered, name)(**where)
    return result if name.startswith("arg") else np.where(result == -1e-300, -0.0, result)


def check(backend, name, x, axis=None, keepdims=False, dtype=None, **options):
    where = {"axis": axis, "keepdims": keepdims}
    actual = getattr(backend, name)(x, **where, **options, **({"dtype": dtype} if dtype else {}))
    if name in SELECTING:
        assert actual.dtype == (np.int64 if name.startswith("arg") else x.dtype)
        exact = exact_selection(name, as_float64(x), **where)
        assert_same_values(actual.astype(float) if "arg" in name else actual, exact.astype(float))
        return
    assert actual.dtype == (dtype or FLOAT32)
    with np.errstate(all="ignore"):
        exact, bound = exact_and_bound(name, as_float64(x), **where, **options)
        rounded = as_float64(array_of(exact, actual.dtype))
        exact = np.where(np.isinf(rounded), rounded, exact)
        assert_within(actual, exact, bound + ulp(np.abs(exact) + bound, actual.dtype) / 2)
