"""One parameter's state: "step", a tensor as in `torch.optim`, and its algorithm's arrays."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfops.optim import _algorithms, _options, _stored
from halfops.optim._algorithms import Algorithm, State
from halfops.optim._blocks import stored_shape
from halfops.optim._options import Options
from halfops.torch import _blocks


def count_tensor(label: str, value: Any) -> Tensor:
    """Return a "step": the value itself if it will do. torch's float32 stops at 2**24."""
    count = _stored.read_count(label, value, 53)
    dtype = torch.float32 if count < 2**24 else torch.float64
    if type(value) is Tensor and value.is_cpu and value.dtype is dtype and value.ndim == 0:
        return value
    return torch.tensor(count, dtype=dtype, device="cpu")


def upgraded(state: State) -> State:
    """In version 1 "step" is an int, and "stream" holds what follows from the seed."""
    if "step" not in state or (isinstance(state["step"], Tensor) and "stream" not in state):
        return state
    kept = {name: value for name, value in state.items() if name != "stream"}
    return kept | {"step": count_tensor("step", state["step"])}


def array_dtypes(
    algorithm: Algorithm, options: Options, param: Tensor, label: Callable[[], str]
) -> dict[str, Any]:
    names = algorithm.array_dtypes(options, _options.dtype_name(param.dtype), label)
    return {
        name: getattr(torch, dtype) for name, dtype in _blocks.settled(names, param, label).items()
    }


def fitted(
    algorithm: Algorithm, options: Options, param: Tensor, state: State, label: Callable[[], str]
) -> State:
    """Return a new state that suits the options and the parameter, and shares the arrays that do.

    The old one may be empty, made for other options, moved to another device, or a stored one that
    ZeRO or a distributed checkpoint has put in place. Entries of the user's own are kept.
    """
    step = count_tensor(f"the step count of {label()}", state.get("step", 0))
    dropped = "stream", *algorithm.array_names
    dtypes = array_dtypes(algorithm, options, param, label)
    kept = {}
    for name in dtypes:
        old = state.get(name)
        if old is None:
            continue
        # The model can be moved or resized between Adagrad's constructor and its first step.
        if step or (old.device, old.shape) == (param.device, stored_shape(old, param.shape)):
            _stored.check_stored_shape(f"the {name} of {label()}", old, param.shape)
            kept[name] = old
    kept |= _blocks.recoded(algorithm, options, param, kept, dtypes)
    new = {"step": step}
    for name, dtype in dtypes.items():
        if name in kept:
            new[name] = kept[name].to(param.device, dtype)
        else:
            new[name] = torch.full_like(
                param, _algorithms.initial_value(options, name), dtype=dtype
            )
    return new | {name: state[name] for name in state if name not in new and name not in dropped}
