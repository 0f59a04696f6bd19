"""The parameters that have a gradient, sorted by what one kernel call can update."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfops.optim import _algorithms, _clipping
from halfops.optim._algorithms import Algorithm
from halfops.optim._options import Options
from halfops.torch import _blocks, _shards


@dataclass
class Labels:
    """Names the parameter at a position among those of all groups, or its gradient."""

    groups: list[dict[str, Any]]

    def __call__(self, position: int, kind: str = "param") -> str:
        suffix = ".grad" if kind == "grad" else ""
        for g, group in enumerate(self.groups):
            if position < len(group["params"]):
                if "param_names" in group:
                    return f"{group['param_names'][position]}{suffix}"
                return f"param_groups[{g}]['params'][{position}]{suffix}"
            position -= len(group["params"])
        raise IndexError(position)


def first_position(groups: list[dict[str, Any]], index: int) -> int:
    return sum(len(group["params"]) for group in groups[:index])


@dataclass
class Batch:
    """Parameters of one group in one place. One with a sparse gradient is alone."""

    options: Options
    device: torch.device
    sharding: _shards.Sharding | None
    params: list[Any] = field(default_factory=list)
    # Plain and dense: this rank's part of a DTensor, or the values of a sparse tensor.
    grads: list[Any] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # The index of those values in the parameter.
    rows: tuple[Tensor, ...] | None = None


def batches_of(
    algorithm: Algorithm, options: Options, params: list[Any], first: int, labels: Labels
) -> Iterator[Batch]:
    """Sort one group's parameters, the first of which has this position."""
    batches: dict[object, Batch] = {}
    last_place = None
    for position, param in enumerate(params, first):
        grad = param.grad
        if grad is None:
            continue
        if grad.layout is not torch.strided:
            _check_sparse(algorithm, options, grad, labels(position, "grad"))
            dense = any(options[name] for name in algorithm.densifying_options)
            batches[position] = _sparse_batch(options, param, grad, position, dense)
            continue
        sharding = None
        if type(grad) is not Tensor and _shards.is_dtensor(param):
            sharding = _shards.Sharding.of(param)
            grad = _shards.local_part(param, grad)
        elif grad.is_neg() or grad._is_zerotensor():
            # Autograd leaves such lazy gradients, as for torch.sgn.
            grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad)
        # Neighbours are nearly always in one place, and comparing is cheaper than hashing.
        place = param.is_cpu or param.device, sharding
        if place != last_place:
            batch = batches.setdefault(place, Batch(options, param.device, sharding))
            last_place = place
        batch.params.append(param)
        batch.grads.append(grad)
        batch.positions.append(position)
    for batch in batches.values():
        if batch.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"{labels(batch.positions[0])} is on {batch.device}; it must be on the CPU or a "
                "CUDA device"
            )
        yield batch


def _check_sparse(algorithm: Algorithm, options: Options, grad: Tensor, label: str) -> None:
    if not algorithm.takes_sparse_gradients:
        advice = "it must be dense. Use sparse=False, or give this parameter to SGD or Adagrad"
    elif grad.layout is not torch.sparse_coo:
        advice = "it must be dense or torch.sparse_coo"
    elif options["weight_decay"] != 0 and "weight_decay" not in algorithm.densifying_options:
        advice = f"with weight_decay={options['weight_decay']} it must be dense"
    else:
        return
    raise TypeError(f"{label} is sparse ({grad.layout}); {advice}")


def _sparse_batch(
    options: Options, param: Tensor, grad: Tensor, position: int, dense: bool
) -> Batch:
    # A row that is used often would stop growing if its gradients were summed in 16 bits.
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32)).coalesce()
    if dense or not grad.sparse_dim() or _blocks.would_split(options, param, grad):
        return Batch(options, param.device, None, [param], [grad.to_dense()], [position])
    rows = tuple(grad.indices())
    return Batch(options, param.device, None, [param], [grad.values()], [position], rows)


def squared_norm(batches: list[Batch], shard_group: Any, labels: Labels) -> float:
    """Sum over all shards. A rank of `shard_group` takes part even if it has no gradient."""
    places: dict[tuple[torch.device, _shards.Sharding | None], tuple[list[Any], list[int]]] = {}
    for batch in batches:
        grads, positions = places.setdefault((batch.device, batch.sharding), ([], []))
        grads += batch.grads
        positions += batch.positions
    plain = sharded = 0.0
    gpu = next((device for device, _ in places if device.type == "cuda"), None)
    for (_, sharding), (grads, positions) in places.items():
        with _algorithms.Relabelled(labels, positions):
            total = _clipping.squared_norm(grads)
        if sharding is None:
            plain += total
            continue
        for process_group in sharding.groups():
            total = _shards.sum_over(process_group, total, gpu)
        sharded += total
    if shard_group is not None:
        plain = _shards.sum_over(shard_group, plain, gpu)
    return plain + sharded
