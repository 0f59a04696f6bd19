"""The float32 weights of an optimizer: each tensor, with its remainder if it has one."""

from typing import Any

import torch
from torch import Tensor

from halfops.optim import _masters
from halfops.optim._algorithms import State
from halfops.optim._options import dtype_name
from halfops.torch import _shards


def keys_of(groups: list[dict[str, Any]]) -> list[Any]:
    """Return the parameters' names if they were given any, and otherwise their positions."""
    names = [name for group in groups for name in group.get("param_names", ())]
    if len(set(names)) != len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"two parameters are named {twice!r}; each must have its own name")
    return names or list(range(sum(len(group["params"]) for group in groups)))


def joined(param: Tensor, state: State) -> Tensor:
    master = param.detach().to(torch.float32, copy=True)
    if "remainder" in state and param.dtype is torch.bfloat16:
        local = _shards.local_tensor(master)
        # A state that ZeRO has put in place is in the stored format until the next step.
        remainder = _shards.local_tensor(state["remainder"]).to(local.device, torch.int16)
        local.copy_(_masters.join(torch, local, remainder))
    return master


def check(label: str, value: Any, param: Tensor) -> None:
    sharded = _shards.is_dtensor(value) and not _shards.is_dtensor(param)
    if not isinstance(value, Tensor) or sharded or value.is_meta or value.layout != torch.strided:
        raise TypeError(
            f"{label} is of type {type(value).__name__}; it must be a dense tensor with data, and "
            "a DTensor only if its parameter is one"
        )
    _masters.check_value(label, value.shape, dtype_name(value.dtype), param.shape)


def load(param: Any, state: State, value: Any) -> None:
    if _shards.is_dtensor(value):
        value = value.redistribute(param.device_mesh, param.placements)
    elif _shards.is_dtensor(param):
        value = torch.distributed.tensor.distribute_tensor(
            value.detach(), param.device_mesh, param.placements, src_data_rank=None
        )
    weight = _shards.local_tensor(value).to(param.device, torch.float32)
    if "remainder" in state:
        weight, low = _masters.split(torch, weight)
        _shards.local_tensor(state["remainder"]).copy_(low)
    _shards.local_tensor(param).copy_(weight)
    torch.autograd.graph.increment_version(param)
