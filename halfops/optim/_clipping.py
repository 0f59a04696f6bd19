"""Clipping by the global norm, for both modules."""

import math
import warnings
from collections.abc import Sequence

from halfops import _core


def squared_norm(grads: Sequence[object]) -> float:
    """Return the sum of the squares of all elements of gradients that are in one place."""
    norms = _core.gradient_norms(tuple(grads))
    if isinstance(norms, _core.DeviceArray):
        norms = norms.to_numpy()
    return math.hypot(*norms.tolist()) ** 2


def clipping_factor(norm: float, limit: float | None) -> float:
    """Return what `torch.nn.utils.clip_grad_norm_` would multiply the gradients by."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


def warn_of_skipped_step(norm: float, stacklevel: int) -> None:
    message = f"the norm of the gradients is {norm}, so the step was skipped"
    warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)
