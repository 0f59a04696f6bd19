"""Functions of whole rows, for host and device arrays alike."""

from typing import Any, SupportsIndex

from halfops import _core


def softmax(
    x: object,
    /,
    axis: SupportsIndex = -1,
    *,
    where: object = None,
    out: object = None,
    device: str | None = None,
) -> Any:
    """Return `exp(x) / sum(exp(x))` along an axis, in the dtype of `x`.

    `where` is a bool array that broadcasts to `x`. Places where it is false, and elements of -inf,
    take no part and give 0, even if that is the whole row.
    """
    return _core.rows("softmax", x, axis, where, out, device)


def log_softmax(
    x: object,
    /,
    axis: SupportsIndex = -1,
    *,
    where: object = None,
    out: object = None,
    device: str | None = None,
) -> Any:
    """Return the logarithm of `softmax`, computed directly. Masked places give -inf."""
    return _core.rows("log_softmax", x, axis, where, out, device)
