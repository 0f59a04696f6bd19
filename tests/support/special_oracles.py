"""halfops.special's functions in mpmath. Nothing here calls halfops or SciPy.

mpmath needs minutes for all the inputs. So running this file writes a digest of each function's
results to special_digests.json, and the tests compare with that and recompute a sample.
"""

import hashlib
import json
import math
from pathlib import Path

import mpmath as mp
import numpy as np

from oracles import bf16_bits, bf16_value
from pair_oracles import round_precise

DIGESTS = Path(__file__).with_name("special_digests.json")
INF, NAN = math.inf, math.nan


def _clamped(x):
    """Beyond this, whatever grows or decays exponentially has left bfloat16's range."""
    return max(min(x, 300), -300)


def _expit(x):
    return 1 / (1 + mp.exp(-_clamped(x)))


def _logit(x):
    return NAN if not 0 < x <= 1 else INF if x == 1 else mp.log(x / (1 - x))


def _is_pole(x):
    return x < 0 and x == int(x)


def _for_positive(function):
    return lambda x: function(x) if x > 0 else NAN


# The function of finite nonzero values, and its values at -inf, -0, +0 and +inf.
FUNCTIONS = {
    "expit": (_expit, (0, 0.5, 0.5, 1)),
    "logit": (_logit, (NAN, -INF, -INF, NAN)),
    "erf": (lambda x: mp.erf(_clamped(x)), (-1, -0.0, 0, 1)),
    "erfc": (lambda x: mp.erfc(_clamped(x)), (2, 1, 1, 0)),
    "gelu": (lambda x: x * mp.ncdf(_clamped(x)), (-0.0, -0.0, 0, INF)),
    "silu": (lambda x: x * _expit(x), (-0.0, -0.0, 0, INF)),
    "softplus": (
        lambda x: max(x, 0) + mp.log1p(mp.exp(_clamped(-abs(x)))),
        (0, math.log(2), math.log(2), INF),
    ),
    "gammaln": (lambda x: INF if _is_pole(x) else mp.loggamma(x).real, (INF, INF, INF, INF)),
    "digamma": (lambda x: NAN if _is_pole(x) else mp.digamma(x), (NAN, INF, -INF, INF)),
    "i0": (lambda x: mp.besseli(0, _clamped(x)), (INF, 1, 1, INF)),
    "i1": (lambda x: mp.besseli(1, _clamped(x)), (-INF, -0.0, 0, INF)),
    "i0e": (lambda x: mp.besseli(0, abs(x)) * mp.exp(-abs(x)), (0, 1, 1, 0)),
    "i1e": (lambda x: mp.sign(x) * mp.besseli(1, abs(x)) * mp.exp(-abs(x)), (-0.0, -0.0, 0, 0)),
    "k0": (_for_positive(lambda x: mp.besselk(0, _clamped(x))), (NAN, INF, INF, 0)),
    "k1": (_for_positive(lambda x: mp.besselk(1, _clamped(x))), (NAN, INF, INF, 0)),
    "k0e": (_for_positive(lambda x: mp.besselk(0, x) * mp.exp(x)), (NAN, INF, INF, 0)),
    "k1e": (_for_positive(lambda x: mp.besselk(1, x) * mp.exp(x)), (NAN, INF, INF, 0)),
    "j0": (lambda x: mp.besselj(0, abs(x)), (0, 1, 1, 0)),
    "j1": (lambda x: mp.sign(x) * mp.besselj(1, abs(x)), (0, -0.0, 0, 0)),
    "y0": (_for_positive(lambda x: mp.bessely(0, x)), (NAN, -INF, -INF, 0)),
    "y1": (_for_positive(lambda x: mp.bessely(1, x)), (NAN, -INF, -INF, 0)),
}


def value(name, x):
    """The function of one bfloat16 value, rounded to bfloat16."""
    function, limits = FUNCTIONS[name]
    if math.isnan(x):
        return NAN
    if x == 0 or math.isinf(x):
        return limits[[repr(v) for v in (-INF, -0.0, 0.0, INF)].index(repr(x))]
    # Near zero some are x/2 (1 + x^2/8), and x/2 may be a tie.
    tie_prone = abs(x) < 2.0**-120 and name in ("gelu", "silu", "i1", "i1e", "j1")
    with mp.workprec(400 if tie_prone else 80):
        return round_precise(mp.mpf(function(mp.mpf(x))))


def results(name, bits):
    return bf16_value(bf16_bits([value(name, float(x)) for x in bf16_value(bits)]))


def digest(values):
    """Of the float64 values of all 65,536 results, whatever their NaNs' bits."""
    canonical = np.where(np.isnan(values), 0x7FC0, bf16_bits(values))
    return hashlib.sha256(canonical.astype("<u2").tobytes()).hexdigest()


if __name__ == "__main__":
    digests = {name: digest(results(name, np.arange(1 << 16))) for name in FUNCTIONS}
    DIGESTS.write_text(json.dumps(digests, indent=2) + "\n")
