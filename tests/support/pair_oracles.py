"""What the two-argument ufuncs must give for bfloat16 operands. Nothing here calls halfops."""

import math
from fractions import Fraction

import mpmath
import numpy as np

from oracles import bf16_round

ARITHMETIC = ["add", "subtract", "multiply", "divide", "logaddexp", "logaddexp2"]
ROUNDED = ["power", "hypot", "arctan2", "fmod", "remainder", "floor_divide", "divmod"]
EXACT = ["maximum", "minimum", "fmax", "fmin", "copysign", "heaviside", "nextafter"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
NAMES = ARITHMETIC + ROUNDED + EXACT + COMPARISONS + LOGICAL

# Enough to tell arctan2(a, b) from a / b when that is 2^-134.
PRECISION = 400


def _log_of_sum(a, b, base):
    larger = max(a, b)
    if a == b and base == 2:
        return larger + 1
    if abs(a - b) > 1000:
        return larger
    return larger + mpmath.log1p(mpmath.power(base, -abs(a - b))) / mpmath.log(base)


_PRECISE = {
    "logaddexp": lambda a, b: _log_of_sum(a, b, mpmath.e),
    "logaddexp2": lambda a, b: _log_of_sum(a, b, 2),
    "power": mpmath.power,
    "hypot": lambda a, b: mpmath.sqrt(a * a + b * b),
    "arctan2": mpmath.atan2,
}


def round_precise(value):
    """An mpmath number rounded once to bfloat16, as a float. Its last 20 bits are not trusted."""
    if value == 0 or not mpmath.isfinite(value):
        return float(value)
    with mpmath.workprec(mpmath.mp.prec - 20):
        magnitude = abs(+value)
    exponent = max(mpmath.frexp(magnitude)[1] - 8, -133)
    rounded = mpmath.ldexp(mpmath.nint(mpmath.ldexp(magnitude, -exponent)), exponent)
    return math.copysign(math.inf if rounded >= 2**128 else float(rounded), mpmath.sign(value))


def is_near_tie(values, error):
    """Whether float64 values with this absolute error could round to either of two neighbours."""
    with np.errstate(all="ignore"):
        return bf16_round(values - error) < bf16_round(values + error)


def float64_function(name):
    # np.power takes a square root for a scalar 0.5, which differs at -inf and -0.
    return np.float_power if name == "power" else getattr(np._core.umath, name)


def _extremum(name, a, b):
    zeros = (a == 0) & (b == 0)
    signed_zero = a + b if "max" in name else -(-a - b)
    return np.where(zeros, signed_zero, getattr(np, name)(a, b))


def _next_after(a, b):
    nudged = np.nextafter(a, b)
    stepped = np.where(b > a, bf16_round(nudged, np.ceil), bf16_round(nudged, np.floor))
    return np.where(np.isinf(a) & np.isfinite(nudged), np.copysign(255 * 2.0**120, a), stepped)


def _floor_divide(a, b):
    result = np.floor_divide(a, b)
    # Past this, float64 may be off by one, which matters only beside a tie.
    large = (np.abs(result) > 2**40) & is_near_tie(result, np.abs(result) * 2.0**-45)
    for i in np.flatnonzero(large):
        result[i] = Fraction(a[i]) // Fraction(b[i])
    return result


def expected(name, a, b):
    """A tuple of each output's values, for one-dimensional float64 arrays of bfloat16 values."""
    with np.errstate(all="ignore"):
        if name == "divmod":
            return expected("floor_divide", a, b) + expected("remainder", a, b)
        if name in COMPARISONS + LOGICAL:
            return (getattr(np, name)(a, b),)
        if name in ("maximum", "minimum", "fmax", "fmin"):
            return (_extremum(name, a, b),)
        function = {"nextafter": _next_after, "floor_divide": _floor_divide}.get(name)
        values = (function or float64_function(name))(a, b)
        result = bf16_round(values)
        if name in _PRECISE:
            # A logarithm of a sum can cancel against the larger operand.
            scale = np.abs(values) + (np.abs(np.maximum(a, b)) if name.startswith("log") else 0)
            with mpmath.workprec(PRECISION):
                for i in np.flatnonzero(is_near_tie(values, scale * 2.0**-42)):
                    result[i] = round_precise(_PRECISE[name](mpmath.mpf(a[i]), mpmath.mpf(b[i])))
        return (result,)
