"""The states of `torch.optim.SGD` and of other libraries' Lion, which count no steps."""

from typing import Any

from torch import Tensor

from halfops.optim._algorithms import Algorithm
from halfops.optim._options import Options


def adopted(algorithm: Algorithm, options: Options, state: Any) -> Any:
    """Return a state with a "step", and with its moment dense or left out.

    SGD does not dampen its first step. So a moment that is there has had one, and the count
    restarts with a moment that is new.
    """
    if algorithm.others_count_steps or not isinstance(state, dict):
        return state
    state = dict(state)
    for name in algorithm.moment_names(options):
        moment = state.pop(name, None)
        if moment is None:
            state["step"] = 0
        else:
            sparse = isinstance(moment, Tensor) and moment.is_sparse
            state[name] = moment.to_dense() if sparse else moment
    return {"step": 1 if state else 0} | state


def is_blank(state: Any) -> bool:
    """Older releases of torch's SGD store None for a buffer that they have not made."""
    return isinstance(state, dict) and all(value is None for value in state.values())
