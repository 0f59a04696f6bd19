"""Compare bfloat16 or float16 results in units in the last place (ulps)."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import halfops

__all__ = ["assert_max_ulp", "ulp_distance"]

_SIGN = 0x8000
# Further than any two numbers are apart: the distance between NaN and a number.
_NAN_DISTANCE = 2**16


def _as_array(x: Any) -> NDArray[Any]:
    is_numpy = isinstance(x, np.ndarray | np.generic)
    array: NDArray[Any] = (
        halfops.asarray(x) if hasattr(x, "__dlpack__") and not is_numpy else np.asarray(x)
    )
    if array.dtype.name == "bfloat16":
        return array.astype(halfops.bfloat16, copy=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _operands(a: Any, b: Any, names: tuple[str, str]) -> tuple[NDArray[Any], NDArray[Any]]:
    arrays = _as_array(a), _as_array(b)
    for name, array in zip(names, arrays, strict=True):
        if array.dtype.type not in (halfops.bfloat16, np.float16):
            raise TypeError(
                f"{name} has dtype {array.dtype}; it must be bfloat16 or float16. "
                "Round a wider reference with astype or halfops.cast first"
            )
    if arrays[0].dtype != arrays[1].dtype:
        raise TypeError(
            f"{names[0]} has dtype {arrays[0].dtype} and {names[1]} has dtype {arrays[1].dtype}; "
            "they must be the same"
        )
    return arrays


def _rank(x: NDArray[Any], flush_subnormals: bool) -> tuple[NDArray[np.int32], NDArray[np.bool]]:
    """The signed number of steps from zero to each value, and where the NaNs are."""
    smallest_normal = 1 << int(np.finfo(x.dtype).nmant)
    bits = x.view(np.uint16)
    size = (bits & (_SIGN - 1)).astype(np.int32)
    is_nan = size > _SIGN - smallest_normal
    if flush_subnormals:
        size = np.maximum(size - (smallest_normal - 1), 0)
    return np.where(bits & _SIGN, -size, size), is_nan


def _distance(a: NDArray[Any], b: NDArray[Any], flush_subnormals: bool) -> NDArray[np.int32]:
    (rank_a, nan_a), (rank_b, nan_b) = _rank(a, flush_subnormals), _rank(b, flush_subnormals)
    return np.where(nan_a | nan_b, np.int32(_NAN_DISTANCE) * (nan_a != nan_b), abs(rank_a - rank_b))


def ulp_distance(a: Any, b: Any, /, *, flush_subnormals: bool = False) -> Any:
    """Return the number of steps between neighbouring values from `a` to `b`, as int32.

    Both are bfloat16 or both float16, and they broadcast. The two zeros are one value, infinity is
    one step past the largest finite value, and NaN is 0 from any NaN and 65536 from any number.
    With `flush_subnormals`, subnormals count as zero, and the smallest normal is one step from it.
    """
    a, b = _operands(a, b, ("a", "b"))
    try:
        np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(
            f"a has shape {a.shape} and b has shape {b.shape}; they must broadcast"
        ) from None
    return _distance(a, b, flush_subnormals)[()]


def _spread(distances: NDArray[np.int32]) -> str:
    """How many distances are 0, 1, 2, 3 to 4, 5 to 8 and so on."""
    counts = np.bincount(distances.ravel(), minlength=_NAN_DISTANCE + 1)
    parts = []
    low = 0
    for high in [0, *(2**power for power in range(16)), _NAN_DISTANCE - 1]:
        if count := counts[low : high + 1].sum():
            parts.append(f"{low} ulp: {count}" if low == high else f"{low}-{high} ulp: {count}")
        low = high + 1
    if counts[_NAN_DISTANCE]:
        parts.append(f"NaN against a number: {counts[_NAN_DISTANCE]}")
    return ", ".join(parts)


def assert_max_ulp(
    actual: Any, expected: Any, /, max_ulp: int = 1, *, flush_subnormals: bool = False
) -> None:
    """Raise AssertionError unless every `ulp_distance` is at most `max_ulp`.

    The shapes must be equal, unless `expected` is a scalar. NaN matches NaN and nothing else.
    """
    __tracebackhide__ = True
    try:
        limit = operator.index(max_ulp)
    except TypeError:
        raise TypeError(f"max_ulp is {max_ulp!r}; it must be an int") from None
    if limit < 0:
        raise ValueError(f"max_ulp is {limit}; it must be 0 or more")
    actual, expected = _operands(actual, expected, ("actual", "expected"))
    if expected.ndim and actual.shape != expected.shape:
        raise AssertionError(
            f"actual has shape {actual.shape}, expected has shape {expected.shape}"
        )
    expected = np.broadcast_to(expected, actual.shape)
    distances = _distance(actual, expected, flush_subnormals)
    count = np.count_nonzero(distances > min(limit, _NAN_DISTANCE - 1))
    if not count:
        return
    index = tuple(map(int, np.unravel_index(distances.argmax(), distances.shape)))
    worst = distances[index]
    lines = [
        f"{count} of {distances.size} {actual.dtype} values are more than {limit} ulp apart",
        f"worst at index {index}: "
        + ("NaN against a number" if worst == _NAN_DISTANCE else f"{worst} ulp"),
    ]
    for name, array in [("actual", actual), ("expected", expected)]:
        lines.append(f"  {name:8} {array.item(index)!r} (0x{array.view(np.uint16)[index]:04x})")
    raise AssertionError("\n".join([*lines, f"distances: {_spread(distances)}"]))
