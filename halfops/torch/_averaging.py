"""An exponential moving average of weights that keeps moving in 16 bits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import swa_utils

from halfops._elementwise import weighted_sum
from halfops.optim._algorithms import derive_stream
from halfops.torch import _shards

_WIDE = (torch.bfloat16, torch.float16, torch.float32)
# Odd, and unrelated to the stride between the streams of parameters.
_UPDATE_STRIDE = 0xD1342543DE82EF95


@torch.no_grad()
def update_averages(
    decay: float, seed: int, averages: Sequence[Any], currents: Sequence[Any], count: Tensor | int
) -> None:
    """The bits follow from `count`, which `AveragedModel` saves, so a run resumes exactly."""
    seed += int(count) * _UPDATE_STRIDE
    for position, (average, current) in enumerate(zip(averages, currents, strict=True)):
        if not (
            average.dtype in _WIDE
            and current.dtype in _WIDE
            and (average.is_cpu or average.is_cuda)
        ):
            swa_utils.get_ema_multi_avg_fn(decay)([average], [current], count)
            continue
        shard = 0
        if _shards.is_dtensor(average):
            shard = _shards.Sharding.of(average).own_shard()
            current = current.redistribute(placements=average.placements)
            torch.autograd.graph.increment_version(average)
        out = _shards.local_tensor(average)
        weighted_sum(
            (out, _shards.local_tensor(current)),
            (decay, 1 - decay),
            rounding="nearest" if average.dtype is torch.float32 else "stochastic",
            seed=derive_stream(seed, position, shard=shard),
            out=out,
        )
