"""Prints the polynomial coefficients of csrc/core/elementary.h, highest degree first."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Function = Callable[[NDArray[np.float64]], NDArray[np.float64]]


def fit(function: Function, low: float, high: float, fixed: list[float], degree: int) -> None:
    """Minimises the largest relative error by Lawson's reweighted least squares.

    The leading coefficients are `fixed`. The others are rounded to float32 one at a time, lowest
    first, and the rest fitted again to make up for it.
    """
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)
    powers = np.vander(x, degree + 1, increasing=True) / function(x)[:, None]
    coefficients = [float(c) for c in fixed]
    while (known := len(coefficients)) <= degree:
        residual = 1 - powers[:, :known] @ coefficients
        weights = np.ones_like(x)
        for _ in range(200):
            root = np.sqrt(weights)
            free = np.linalg.lstsq(powers[:, known:] * root[:, None], residual * root)[0]
            weights *= np.abs(powers[:, known:] @ free - residual)
            weights /= weights.max()
        coefficients.append(float(np.float32(free[0])))
    error = np.abs(powers @ coefficients - 1).max()
    print(f"{function.__name__} on [{low:.3g}, {high:.3g}], relative error {error:.2g}")
    print(", ".join(c.hex().replace("0000000p", "p") + "f" for c in reversed(coefficients)))


if __name__ == "__main__":
    fit(np.exp, -0.3466, 0.3466, [1, 1], 6)
    fit(np.exp, -0.3466, 0.3466, [1], 5)
    fit(np.exp2, -0.5, 0.5, [1], 6)
    fit(np.log1p, 0, 1, [0, 1], 10)
