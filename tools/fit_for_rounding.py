"""Prints the coefficients of csrc/kernels/ufunc/polynomials.h, highest degree first.

An estimate need not be close to its function, only on the same side of every bfloat16 tie. So each
is fitted, by linear programs, to keep the widest margin from the ties, and then tried in float32.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

Values = NDArray[np.float64]
Rounding = Callable[[Values], Values]
LOG2E = float(np.float32(1 / np.log(2)))


def single(x: Values) -> Values:
    return x.astype(np.float32).astype(np.float64)


def horner(coefficients: Values, x: Values, r: Rounding) -> Values:
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = r(total * x + coefficient)
    return total


def reduced(x: Values, factor: float, r: Rounding) -> tuple[Values, Values]:
    """2^n and the rest, for x * factor = n + rest."""
    n = np.rint(x * factor)
    return np.exp2(n), r(x * factor - n)


def exp(c: Values, x: Values, r: Rounding, factor: float = LOG2E) -> Values:
    power, rest = reduced(x, factor, r)
    return power * horner(c, rest, r)


def expit(c: Values, x: Values, r: Rounding, top: Values | float = 1) -> Values:
    power, rest = reduced(x, -LOG2E, r)
    return r(top / r(power * horner(c, rest, r) + 1))


def tanh(c: Values, x: Values, r: Rounding) -> Values:
    power, rest = reduced(np.abs(x), 2 * LOG2E, r)
    less_one = r(horner(c, rest, r) * (rest * power) + r(power - 1))
    return np.copysign(r(less_one / r(less_one + 2)), x)


def log(c: Values, x: Values, r: Rounding) -> Values:
    n = np.floor(np.log2(x / 0.70703125))
    rest = x / np.exp2(n) - 1
    return r(n * c[-1] + r(horner(c[:-1], rest, r) * rest))


def gelu(c: Values, x: Values, r: Rounding) -> Values:
    rest = 4 * np.abs(x) - np.rint(4 * np.abs(x))
    return r(np.maximum(x, 0) - np.abs(x) * horner(c, rest, r))


def powers_of_two(degree: int) -> Values:
    x = np.linspace(-0.5, 0.5, 99)
    return np.polyfit(x, np.exp2(x), degree)


def over_x(function: Callable[[Values], Values], low: float, high: float, degree: int) -> Values:
    x = np.linspace(low, high, 100)
    return np.polyfit(x, function(x) / x, degree)


def normal_tail(piece: int) -> Values:
    rest = np.linspace(-0.5, 0.5, 99)
    tail = special.ndtr(-(piece + rest) / 4)
    return np.polyfit(rest, tail, 3, w=1 / tail)


class Estimate(NamedTuple):
    exact: Callable[[Values], Values]
    model: Callable[[Values, Values, Rounding], Values]
    start: Values
    largest: float
    piece: int | None = None


ESTIMATES = {
    "exp": Estimate(np.exp, exp, powers_of_two(4), 87),
    "log": Estimate(np.log, log, np.r_[over_x(np.log1p, -0.293, 0.415, 5), np.log(2)], np.inf),
    "tanh": Estimate(np.tanh, tanh, over_x(lambda x: np.exp2(x) - 1, -0.5, 0.5, 3), 40),
    "expit": Estimate(special.expit, expit, powers_of_two(4), 87),
    "silu": Estimate(
        lambda x: x * special.expit(x), lambda c, x, r: expit(c, x, r, x), powers_of_two(4), 87
    ),
}


def from_high_half(bits: NDArray[np.uint32], low: int = 0) -> Values:
    return ((bits << 16) + low).astype(np.uint32).view(np.float32).astype(np.float64)


def fit(name: str, estimate: Estimate) -> Values:
    x = from_high_half(np.arange(0x80, 0x7F80, dtype=np.uint32))
    if name != "log":
        x = x[(x >= 2.0**-40) & (x <= estimate.largest)]
        x = np.r_[x, -x]
    if estimate.piece is not None:
        x = x[np.rint(4 * np.abs(x)) == estimate.piece]
    x = x[estimate.exact(x) != 0]
    exact = estimate.exact(x)
    # The ties on both sides of each magnitude, relative to it.
    below = np.abs(exact).astype(np.float32).view(np.uint32) - 0x8000 >> 16
    below -= from_high_half(below, 0x8000) > np.abs(exact)
    low, high = (from_high_half(below + i, 0x8000) / np.abs(exact) - 1 for i in (0, 1))

    def error(c: Values) -> Values:
        return estimate.model(c, x, np.asarray) / exact - 1

    c, unit = estimate.start, 1e-6
    near = (np.minimum(-low, high) < 3e-4) | (x.size < 1000)
    for reach in np.geomspace(3e-2, 1e-5, 12):
        now = error(c)
        steps = np.diag(np.abs(c) * unit)
        slopes = np.array([error(c + step) - now for step in steps]).T[near] / unit
        sides = np.c_[np.r_[slopes, -slopes], np.ones(2 * len(slopes))]
        room = np.r_[(high - now)[near], (now - low)[near]] / unit
        bounds = [(-reach / unit, reach / unit)] * len(c) + [(None, None)]
        *moves, margin = optimize.linprog([0] * len(c) + [-1], sides, room, bounds=bounds).x
        c = c + np.array(moves) @ steps
    c = single(c)
    found = np.abs(estimate.model(c, x, single)).astype(np.float32).view(np.uint32)
    wrong = np.count_nonzero(found + 0x8000 >> 16 != below + 1)
    print(f"{name}: margin {margin * unit:.2g}, {wrong} wrong")
    return c


def show(c: Values) -> None:
    print(", ".join(float(each).hex().replace("0000000p", "p") + "f" for each in c))


if __name__ == "__main__":
    for name, estimate in ESTIMATES.items():
        show(fit(name, estimate))
    pieces = [
        fit(
            f"gelu, piece {i}",
            Estimate(lambda x: x * special.ndtr(x), gelu, normal_tail(i), 6.25, i),
        )
        for i in range(26)
    ]
    for row in np.transpose(pieces):
        show(row)
