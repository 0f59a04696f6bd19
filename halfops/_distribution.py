"""What an array would show if it were sorted, found by counting its elements."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from halfops import _core, _reductions
from halfops._elementwise import cast

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Floats = NDArray[np.float64]
    Integers = NDArray[np.int64]

# Sorting this many elements costs no more time or memory than a table of counts.
_FEW = 1 << 13
# The float32 ranks that are sought in the same passes. Each takes 256 counters.
_RANKS_AT_ONCE = 1 << 11


def _flip(bits: NDArray[Any]) -> NDArray[Any]:
    """Turns a float's bits, as a signed integer, into a key that is ordered as it is, or back."""
    sign = 8 * bits.itemsize - 1
    keys: NDArray[Any] = bits ^ (bits >> sign & (1 << sign) - 1)
    return keys


def _widen(x: NDArray[Any]) -> Floats:
    wide: Floats = cast(x, np.float64).reshape(-1)
    return wide


class Tally:
    """The values in order, with -0 before 0, and how many elements come before each."""

    def __init__(self, size: int, values: Floats, counts: Integers | None = None) -> None:
        is_number = values == values
        keys = _flip(values[is_number].view(np.int64))
        if counts is None:
            keys.sort()
            self._before = np.arange(keys.size + 1)
        else:
            order = keys.argsort(kind="stable")
            keys = keys[order]
            self._before = np.concatenate(([0], counts[is_number][order].cumsum()))
        self._values = _flip(keys).view(np.float64)
        self.size = size

    def has_nan(self) -> bool:
        return bool(self._before[-1] < self.size)

    def extremes(self) -> Floats:
        """The least and the greatest value, or NaN if there is one, or nothing."""
        if self.has_nan():
            return np.array([np.nan])
        return self._values[[0, -1]] if self.size else self._values

    def count_below(self, limits: Floats) -> Integers:
        """How many elements are less than each limit. Every number is less than NaN."""
        return self._before[self._values.searchsorted(limits)]

    def at(self, ranks: Integers) -> Floats:
        """The elements at these places, from 0, in the order of those that are not NaN."""
        return self._values[self._before.searchsorted(ranks, "right") - 1]


class Float32Passes:
    """Answers as a Tally does, by passes over an array with too many values for a table."""

    def __init__(self, x: NDArray[Any]) -> None:
        self._x = x
        self.size = x.size

    def has_nan(self) -> bool:
        return bool(np.isnan(_reductions.max(self._x)))

    def extremes(self) -> Floats:
        return np.array([_reductions.min(self._x), _reductions.max(self._x)], np.float64)

    def count_below(self, limits: Floats) -> Integers:
        bits = cast(limits, np.float32, rounding="up").view(np.int32)
        lowest, highest = _flip(np.array([-np.inf, np.inf], np.float32).view(np.int32))
        keys = _flip(bits).astype(np.int64)
        keys[keys == 0] = -1  # -0 is not less than 0.
        keys[np.isnan(limits)] = highest + 1
        distinct, places = np.unique(np.append(keys, lowest), return_inverse=True)
        below = self._count_keys_below(distinct)
        # Below -inf lie the NaNs that have a sign.
        counts: Integers = below[places[:-1]] - below[0]
        return counts

    def at(self, ranks: Integers) -> Floats:
        """Finds the upper 16 bits of each key in one pass, and 8 more in each of two others."""
        distinct, places = np.unique(ranks, return_inverse=True)
        if 256 * distinct.size > max(self.size, 256 * _RANKS_AT_ONCE):
            return _sorted(self._x).at(ranks)  # There would be more counters than elements.
        starts = np.arange(-1 << 15, 1 << 15, dtype=np.int16)
        counts = _core.count(self._x)[_flip(starts).view(np.uint16)]
        lowest = -0x7F81 << 16 | 0xFFFF  # The key of -inf.
        if counts[starts <= lowest >> 16].any():
            distinct = distinct + self._count_keys_below(np.array([lowest]))[0]
        keys = starts[counts.cumsum().searchsorted(distinct, "right")].astype(np.int64) << 16
        for first in range(0, keys.size, _RANKS_AT_ONCE):
            some = slice(first, first + _RANKS_AT_ONCE)
            for shift in 8, 0:
                limits = (np.unique(keys[some])[:, None] + (np.arange(256) << shift)).reshape(-1)
                below = self._count_keys_below(limits)
                keys[some] = limits[below.searchsorted(distinct[some], "right") - 1]
        return _widen(_flip(keys.astype(np.int32)).view(np.float32))[places].reshape(ranks.shape)

    def _count_keys_below(self, keys: Integers) -> Integers:
        return _core.count(self._x, keys)[:-1].cumsum()


Distribution = Tally | Float32Passes


def _sorted(x: NDArray[Any]) -> Tally:
    return Tally(x.size, _widen(x))


def distribution_of(x: object) -> Distribution:
    """Call it, and the methods of its result, in the standard floating-point mode."""
    array = _core.view_to_count(x)
    if array.size <= _FEW:
        return _sorted(array.reshape(array.shape or 1))
    if array.itemsize == 4:
        return Float32Passes(array)
    counts = _core.count(array)
    codes = np.flatnonzero(counts != 0)
    values = codes.astype(f"u{array.itemsize}").view(array.dtype.type)
    return Tally(array.size, _widen(values), counts[codes])
