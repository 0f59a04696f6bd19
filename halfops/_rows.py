"""Functions of whole rows, for host and device arrays alike."""

from typing import Any, SupportsIndex

import numpy as np

from halfops import _arguments, _core

Axes = SupportsIndex | tuple[SupportsIndex, ...]


def softmax(
    x: object,
    /,
    axis: SupportsIndex = -1,
    *,
    where: object = None,
    dtype: object = None,
    out: object = None,
    device: str | None = None,
) -> Any:
    """Return `exp(x) / sum(exp(x))` along an axis, in `dtype` or else that of `x`.

    `where` is a bool array that broadcasts to `x`. Places where it is false, and elements of -inf,
    take no part and give 0, even if that is the whole row.
    """
    return _core.rows("softmax", x, axis, where, None, None, 0.0, dtype, out, device)


def log_softmax(
    x: object,
    /,
    axis: SupportsIndex = -1,
    *,
    where: object = None,
    dtype: object = None,
    out: object = None,
    device: str | None = None,
) -> Any:
    """Return the logarithm of `softmax`, computed directly. Masked places give -inf."""
    return _core.rows("log_softmax", x, axis, where, None, None, 0.0, dtype, out, device)


def rms_norm(
    x: object,
    /,
    weight: object = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    dtype: object = None,
    out: object = None,
    device: str | None = None,
) -> Any:
    """Return `x / sqrt(mean(x**2) + eps) * weight`, with the mean taken along `axis`.

    `weight` broadcasts to `x`, and may have another dtype. The result has `dtype`, or else that of
    `x`, and is rounded to it once.
    """
    eps = _arguments.nonnegative("eps", eps)
    return _core.rows("rms_norm", x, axis, None, weight, None, eps, dtype, out, device)


def layer_norm(
    x: object,
    /,
    weight: object = None,
    bias: object = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    dtype: object = None,
    out: object = None,
    device: str | None = None,
) -> Any:
    """Return `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, with statistics along `axis`.

    `weight` and `bias` broadcast to `x`, and may have other dtypes. The result has `dtype`, or else
    that of `x`, and is rounded to it once.
    """
    eps = _arguments.nonnegative("eps", eps)
    return _core.rows("layer_norm", x, axis, None, weight, bias, eps, dtype, out, device)


def _widened(targets: object) -> object:
    """Return Python's and NumPy's integers as int64, and anything else as it is."""
    if not isinstance(targets, np.ndarray | np.generic | int | list | tuple):
        return targets
    try:
        array = np.asanyarray(targets)
    except ValueError as error:
        raise ValueError("targets is ragged; it must have one class for each row") from error
    integers = array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64)
    return array.astype(np.int64, copy=False) if integers or array.size == 0 else array


def cross_entropy(
    logits: object,
    /,
    targets: object,
    *,
    ignore_index: SupportsIndex = -100,
    grad: object = None,
    grad_scale: float = 1.0,
    device: str | None = None,
) -> Any:
    """Return `-log_softmax(logits)` at each row's target, in float32. Rows lie along the last axis.

    `grad` receives `grad_scale * (softmax(logits) - one_hot(targets))`, and may be `logits` itself.
    A row whose target is `ignore_index` has zeros for its loss and gradient. Any other target that
    is no class raises `ValueError`, before anything is written. On a GPU, its row is NaN instead.
    """
    ignored = _arguments.int64("ignore_index", ignore_index)
    scale = _arguments.float32("grad_scale", grad_scale)
    return _core.cross_entropy(logits, _widened(targets), grad, ignored, scale, device)
