"""What a tensor loses on its way to a narrower format."""

import math

import numpy as np

import halfops
from halfops.checkpoint._tensors import FLOAT32, Array


def norm(x: Array, order: float = 2) -> float:
    if x.itemsize < 8:
        return float(halfops.norm(x, ord=order, dtype=np.float64))
    largest = float(np.abs(x).max(initial=0))
    if order == math.inf or not 0 < largest < math.inf:
        return largest
    return largest * float(np.linalg.norm(x.ravel() / largest))  # Squares could overflow.


def ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


class RoundingError:
    """Over the values that are finite before and after. `overflow` counts those that were."""

    def __init__(self) -> None:
        self.largest = self._error = self._size = 0.0
        self.overflow = 0

    @property
    def relative(self) -> float:
        return ratio(self._error, self._size)

    @np.errstate(all="ignore")
    def add(self, exact: Array, rounded: Array) -> None:
        wide = exact.dtype if exact.dtype == np.float64 else FLOAT32
        error = halfops.cast(rounded, wide)
        np.subtract(error, exact if exact.dtype == wide else halfops.cast(exact, wide), out=error)
        if not math.isfinite(largest := norm(error, math.inf)):
            finite = np.isfinite(error)
            self.overflow += int(np.count_nonzero(np.isfinite(exact) & ~finite))
            error, exact = error[finite], exact[finite]
            largest = norm(error, math.inf) if error.size else 0.0
        self.largest = max(self.largest, largest)
        self._error = math.hypot(self._error, norm(error))
        self._size = math.hypot(self._size, norm(exact))
