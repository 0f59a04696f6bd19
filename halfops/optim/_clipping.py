"""Clipping by the global norm, for both modules."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from halfops import _core
from halfops.optim._actions import Action


def squared_norm(grads: Sequence[object]) -> float:
    """Return the sum of the squares of all elements of gradients that are in one place."""
    norms = _core.gradient_norms(tuple(grads))
    if isinstance(norms, _core.DeviceArray):
        norms = norms.to_numpy()
    return math.hypot(*norms.tolist()) ** 2


def clipping_factor(norm: float, limit: float | None) -> float:
    """Return what `torch.nn.utils.clip_grad_norm_` would multiply the gradients by."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


class Record:
    """What an optimizer remembers of clipping. It is pickled, but is in no state dict."""

    _grad_norm: float | None
    _skipped_steps: int

    @property
    def grad_norm(self) -> float | None:
        """The last norm of the gradients that `max_grad_norm` saw, before clipping, or None."""
        return self._grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps `max_grad_norm` has skipped because that norm was not finite."""
        return self._skipped_steps

    def _ensure_record(self) -> None:
        """The defaults are not the class's, where they would shadow a proxy's `__getattr__`."""
        vars(self).update({"_grad_norm": None, "_skipped_steps": 0} | vars(self))

    def _record(self) -> dict[str, Any]:
        return {"_grad_norm": self._grad_norm, "_skipped_steps": self._skipped_steps}

    def _recording(self, norm: float) -> Action:
        return partial(vars(self).update, _grad_norm=norm)

    def _skip(self, norm: float, stacklevel: int) -> None:
        vars(self).update(_grad_norm=norm, _skipped_steps=self._skipped_steps + 1)
        message = f"the norm of the gradients is {norm}, so the step was skipped"
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)
