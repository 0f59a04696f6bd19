"""Parameters that are spread over processes, for `halfops.torch`."""

import sys
import traceback
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from halfops.optim._algorithms import State


def is_dtensor(tensor: object) -> bool:
    """There is none until its module, which is slow to import, has been imported."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_flattened(param: object) -> bool:
    """Whether `FullyShardedDataParallel`, the first FSDP, has taken the parameter over."""
    return getattr(param, "_fsdp_flattened", False)


def is_in_sharded_scaler() -> bool:
    """Whether a `ShardedGradScaler` is among the callers. It tells an optimizer in no other way
    than by a deprecated argument."""
    module = sys.modules.get("torch.distributed.fsdp.sharded_grad_scaler")
    return module is not None and any(
        frame.f_code is module.ShardedGradScaler.step.__code__
        and isinstance(frame.f_locals["self"], module.ShardedGradScaler)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class Sharding(NamedTuple):
    """A DTensor's mesh, and the dimensions of it along which ranks hold different elements."""

    mesh: Any
    dims: tuple[int, ...]

    @classmethod
    def of(cls, param: Any) -> "Sharding":
        dims = (dim for dim, how in enumerate(param.placements) if not how.is_replicate())
        return cls(param.device_mesh, tuple(dims))

    def own_shard(self) -> int:
        """Return which shard this rank holds. Replicas of a shard get the same number."""
        index = 0
        for dim in self.dims:
            index = index * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return index

    def groups(self) -> list[Any]:
        return [self.mesh.get_group(dim) for dim in self.dims]


def local_part(param: Any, tensor: Any) -> Any:
    """Return the part of a gradient or a moment that belongs to this rank's part of a parameter."""
    if not is_dtensor(tensor):
        return tensor
    if tensor.placements != param.placements:
        tensor = tensor.redistribute(placements=param.placements)
    local = tensor.to_local()
    # A collective that is still under way returns a wrapper with no memory of its own.
    return local.wait() if hasattr(local, "wait") else local


def local_tensor(tensor: Any) -> Any:
    """Return this rank's part of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def local_state(state: State) -> State:
    """Return this rank's part of each array of a DTensor's state."""
    return {name: local_tensor(value) for name, value in state.items()}


def sum_over(group: Any, value: float, near: torch.device | None) -> float:
    """Return the sum of every rank's value. `near` is a GPU to use if the group needs one."""
    device = "cpu" if "cpu" in dist.get_backend_config(group) else near or "cuda"
    total = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(total, group=group)
    return float(total)
