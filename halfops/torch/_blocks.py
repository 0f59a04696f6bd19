"""The 8-bit state of a tensor. That of a DTensor is a DTensor, with the same rows on each rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfops.optim import _algorithms, _blocks
from halfops.optim._algorithms import Algorithm, State
from halfops.optim._options import Options, dtype_name
from halfops.torch import _shards


def suits(param: Tensor) -> bool:
    """It depends on the whole parameter, and so not on the number of ranks."""
    return _blocks.suits(param.shape) and _splits_no_block(param)


def _splits_no_block(param: Any) -> bool:
    return not _shards.is_dtensor(param) or (
        param.ndim > 1
        and all(how.is_replicate() or getattr(how, "dim", None) == 0 for how in param.placements)
    )


def would_split(options: Options, param: Tensor, grad: Tensor) -> bool:
    """Whether the indices of a sparse gradient pick parts of the state's blocks."""
    by_rows = grad.sparse_dim() == 1 and param.ndim > 1
    return options["state_dtype"] == "int8" and not by_rows and suits(param)


def settled(dtypes: dict[str, str], param: Tensor, label: Callable[[], str]) -> dict[str, str]:
    """Return the dtypes that this parameter's state has, when the options ask for `dtypes`."""
    if "int8" not in dtypes.values():
        return dtypes
    if _shards.is_flattened(param):
        raise TypeError(
            f"{label()} belongs to FullyShardedDataParallel, which cannot save an int8 state; use "
            "fully_shard, or state_dtype=torch.bfloat16"
        )
    return dtypes if suits(param) else _blocks.without_blocks(dtypes)


def new_array(param: Any, dtype: torch.dtype) -> Tensor:
    """Return an array for a state: blocks of zeros, or else with no values yet."""
    if dtype is not torch.int8:
        return torch.empty_like(param, dtype=dtype)
    shape = _blocks.shape_for(param.shape)
    if not _shards.is_dtensor(param):
        return torch.zeros(shape, dtype=torch.int8, device=param.device)
    local = torch.zeros(len(param.to_local()), *shape[1:], dtype=torch.int8, device=param.device)
    whole = torch.empty(shape, device="meta")
    return torch.distributed.tensor.DTensor.from_local(
        local, param.device_mesh, param.placements, shape=whole.shape, stride=whole.stride()
    )


def recoded(
    algorithm: Algorithm, options: Options, param: Tensor, old: State, dtypes: dict[str, Any]
) -> State:
    """Return new moments for those that go into blocks or out of them, and for missing blocks."""
    names = _blocks.moments_among(dtypes)
    blocks = {name: old[name] for name in names if _blocks.in_blocks(old.get(name))}
    if not names or dtypes[names[0]] is not torch.int8:
        return _decoded(algorithm, param, blocks, dtypes) if blocks else {}
    new = {name: new_array(param, torch.int8) for name in names if name not in blocks}
    if blocks:
        return new
    values = [old.get(name, _algorithms.initial_value(options, name)) for name in names]
    # Blocks of zero bytes stand for zeros.
    if any(isinstance(value, Tensor) or value for value in values):
        _encode(algorithm, param, values, [_shards.local_part(param, new[name]) for name in names])
    return new


def as_group_asks(algorithm: Algorithm, group: Options, param: Tensor, state: State) -> State:
    """Return a state that is in blocks if the group's `state_dtype` is, which the user can set."""
    asked = dict.fromkeys(
        _blocks.moments_among(algorithm.array_names), dtype_name(group["state_dtype"])
    )
    names = (
        asked if suits(param) and not _shards.is_flattened(param) else _blocks.without_blocks(asked)
    )
    dtypes = {
        name: getattr(torch, dtype) for name, dtype in names.items() if state.get(name) is not None
    }
    new = recoded(algorithm, group, param, state, dtypes)
    return state | new if new else state


def _encode(algorithm: Algorithm, param: Tensor, values: list[Any], targets: list[Tensor]) -> None:
    """It is done where the moments are, so that only the blocks go to another device."""
    shape = _shards.local_part(param, param).shape
    device = next((value.device for value in values if isinstance(value, Tensor)), param.device)
    sources = [
        _shards.local_part(param, value).to(
            device, torch.float32 if value.itemsize > 4 else value.dtype
        )
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=torch.float32, device=device).expand(shape)
        for value in values
    ]
    near = [target.to(device) for target in targets]
    if shape.numel() and device.type != "meta":
        _blocks.convert(algorithm, sources, near)
    for target, filled in zip(targets, near, strict=True):
        target.copy_(filled)


def _decoded(algorithm: Algorithm, param: Tensor, blocks: State, dtypes: dict[str, Any]) -> State:
    if not _splits_no_block(param):
        raise TypeError(
            "the state of a DTensor has dtype int8; with one dimension, or sharded along any but "
            "the first, it must be floating-point"
        )
    new = {name: new_array(param, dtypes[name]) for name in blocks}
    sources = [
        _shards.local_part(param, each).to(param.device).contiguous() for each in blocks.values()
    ]
    if sources[0].numel():
        _blocks.convert(
            algorithm, sources, [_shards.local_part(param, each) for each in new.values()]
        )
    return new
