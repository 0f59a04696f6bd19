"""halfops on a NumPy whose private behaviour has changed.

Each test changes NumPy in a fresh interpreter before halfops is imported.
"""

import pytest

from oracles import peer
from processes import python


def run(change, check, *options):
    code = f"import numpy as np, pytest\n{change}\nimport halfops\nbf = halfops.bfloat16\n{check}"
    result = python(*options, "-c", code)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_nothing_is_amiss_on_this_numpy():
    peer("ml_dtypes")
    assert run("", "import ml_dtypes", "-W", "error") == ""


@pytest.mark.parametrize(
    ("change", "undo"),
    [
        ("del umath.clip, umath._ones_like", "umath.clip = clip"),
        ("umath.clip = print", "umath.clip = clip"),
        ("sys.modules[umath.__name__] = None", ""),
    ],
)
def test_without_the_private_ufuncs_clip_is_float32(change, undo):
    change = f"import sys; from numpy._core import umath; clip = umath.clip; {change}"
    check = f"""{undo}
x = np.array([1, 5], bf)
assert (x + x).dtype == (x @ x).dtype == bf
assert np.clip(x, 2, 3).tolist() == [2, 3] and np.clip(x, 2, 3).dtype == np.float32
"""
    run(change, check, "-W", "error")


# To a loop, a reduction that gives no sign looks like `out += row`.
UNANNOUNCED_SUM = """
def by_rows(x, axis, dtype, out, *rest, real=np.sum):
    if {}:
        return real(x, axis, dtype, out, *rest)
    out = np.zeros_like(x[0]) if out is None else out
    out[...] = 0
    for row in x:
        out += row
    return out
np.sum = by_rows
"""


@pytest.mark.parametrize("still_announced", ["out is None", "out is not None"])
def test_totals_in_bfloat16_are_refused_if_reductions_give_no_sign(still_announced):
    check = """
x = np.ones((1000, 2), bf)
for options in ({"dtype": bf}, {"out": np.empty(2, bf)}):
    with pytest.raises(NotImplementedError, match="reduce without dtype=bfloat16"):
        x.sum(0, **options)
assert x.sum(0).astype(bf).tolist() == [1000, 1000] and x.max(0).tolist() == [1, 1]
x += x
assert (x == 2).all()
"""
    warning = run(UNANNOUNCED_SUM.format(still_announced), check)
    assert "RuntimeWarning: this NumPy does not show halfops which calls are reductions" in warning


def test_dot_is_right_if_its_calls_give_no_sign():
    change = "dot, np.dot = np.dot, lambda a, b, out: out"
    check = """
a, b = np.random.default_rng(0).integers(-2, 3, (2, 30, 30))
assert (dot(a.astype(bf), b.astype(bf)) == a @ b).all()
"""
    run(change, check, "-W", "error")


@pytest.mark.parametrize(
    "registration", ["1 / 0", "False", "warnings.warn('going away', DeprecationWarning)"]
)
def test_ml_dtypes_loads_if_its_casts_cannot_be_added(registration):
    peer("ml_dtypes")
    check = f"""
halfops._core.add_peer_casts = lambda dtype: {registration}
import ml_dtypes
theirs = np.ones(2, ml_dtypes.bfloat16)
with pytest.raises((TypeError, ValueError), match="cast"):
    theirs.astype(bf)
assert halfops.asarray(theirs).view(ml_dtypes.bfloat16).tolist() == [1, 1]
"""
    assert "convert with halfops.asarray(x)" in run("import warnings", check, "-W", "error")


@pytest.mark.parametrize("answer", ["real(kind.__base__)", "real('no such type')"])
def test_swapped_files_open_if_the_scalar_type_cannot_name_them(answer):
    change = f"""
import io, numpy.lib.format
real = np.dtype
np.dtype = lambda kind: {answer} if "Swapped" in repr(kind) else real(kind)
"""
    check = """
np.dtype = real
x, file = np.array([1.5], real(bf).newbyteorder()), io.BytesIO()
assert isinstance(np.sctypeDict[x.dtype.str], real)
np.save(file, x)
file.seek(0)
assert np.load(file).tolist() == [1.5]
"""
    run(change, check, "-W", "error")


def test_values_are_right_if_python_scalars_cannot_be_made_to_defer():
    """Puts NumPy's own rules back, which leaves what a failed probe leaves."""
    change = """
from ctypes import c_void_p, sizeof
def rule(name):
    [dtype] = [each for each in classes if each.__name__ == name]
    slots = c_void_p.from_address(id(dtype) + type.__basicsize__ + 4 * sizeof(c_void_p))
    return c_void_p.from_address(slots.value + 3 * sizeof(c_void_p))
classes = [np.dtype]
for each in classes:
    classes += type.__subclasses__(each)
rules = [rule(f"_Py{name}DType") for name in ("Long", "Float", "Complex")]
saved = [each.value for each in rules]
"""
    check = """
for each, value in zip(rules, saved):
    assert each.value != value
    each.value = value
x = np.full(2, 1.5, bf)
assert np.where([True, False], 0.5, x).tolist() == [0.5, 1.5]
assert (0.5 * x).dtype == np.clip(x, 0.5, 2).dtype == bf and (1j * x).dtype == np.complex64
"""
    run(change, check, "-W", "error")
