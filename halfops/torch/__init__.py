"""Drop-in replacements for `torch.optim`'s classes that learn in bfloat16, and Lion."""

# Pickles name a class by its module, so the public ones are defined here.

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfops._arguments import real
from halfops.optim import _algorithms, _options
from halfops.torch import _averaging, _base

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Lion", "get_ema_multi_avg_fn"]

# Earlier releases export only DLPack's unversioned capsules, which do not permit writing.
if [int(number) for number in torch.__version__.split(".")[:2]] < [2, 9]:
    raise ImportError(f"PyTorch is version {torch.__version__}; halfops.torch needs 2.9 or later")


class Adam(_base.Optimizer):
    """`torch.optim.Adam` for bfloat16, float16 and float32 parameters, on the CPU or CUDA.

    `rounding`, `state_dtype`, `seed` and `max_grad_norm` are as for `halfops.optim.Adam`, and a
    group may have its own. `shard_group` is the process group whose ranks hold different
    parameters, as under `ZeroRedundancyOptimizer`; DTensors use their mesh instead. `foreach` and
    `fused` change nothing. `capturable` and `differentiable` must be False.
    """

    _algorithm = _algorithms.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        rounding: _options.Rounding = "stochastic",
        state_dtype: torch.dtype | str = torch.float32,
        seed: int = 0,
        max_grad_norm: float | None = None,
        shard_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(params, **_options.given_options(locals()))


class AdamW(Adam):
    """`torch.optim.AdamW`. The last five arguments are as for `Adam`."""

    _fixed_options: ClassVar[_options.Options] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rounding: _options.Rounding = "stochastic",
        state_dtype: torch.dtype | str = torch.float32,
        seed: int = 0,
        max_grad_norm: float | None = None,
        shard_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(params, **_options.given_options(locals()), **self._fixed_options)


class Adagrad(_base.Optimizer):
    """`torch.optim.Adagrad`. The last five arguments are as for `Adam`.

    A sparse gradient touches only the rows that it has. The state is made at once, except that of
    a frozen `Parameter`.
    """

    _algorithm = _algorithms.ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rounding: _options.Rounding = "stochastic",
        state_dtype: torch.dtype | str = torch.float32,
        seed: int = 0,
        max_grad_norm: float | None = None,
        shard_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(params, **_options.given_options(locals()))
        self._make_states()

    def state_dict(self) -> dict[str, Any]:
        """Return the options and the state. As in torch, the moments are not copies."""
        # A distributed checkpoint reads only what is here, and takes a partial state for a whole.
        self._make_states()
        return super().state_dict()

    def share_memory(self) -> None:
        """Move the arrays of the state to shared memory, for processes that train together."""
        self._make_states()
        for state in self.state.values():
            for name in state.keys() & self._algorithm.array_names:
                state[name].share_memory_()


class SGD(_base.Optimizer):
    """`torch.optim.SGD`. The last five arguments are as for `Adam`.

    A sparse gradient touches only the rows that it has, unless momentum or weight decay moves all.
    """

    _algorithm = _algorithms.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        rounding: _options.Rounding = "stochastic",
        state_dtype: torch.dtype | str = torch.float32,
        seed: int = 0,
        max_grad_norm: float | None = None,
        shard_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        _algorithms.check_nesterov(nesterov, momentum, dampening)
        super().__init__(params, **_options.given_options(locals()))


class Lion(_base.Optimizer):
    """`halfops.optim.Lion` for tensors. The last five arguments are as for `Adam`."""

    _algorithm = _algorithms.LION

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        rounding: _options.Rounding = "stochastic",
        state_dtype: torch.dtype | str = torch.float32,
        seed: int = 0,
        max_grad_norm: float | None = None,
        shard_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(params, **_options.given_options(locals()))


def get_ema_multi_avg_fn(decay: float = 0.999, *, seed: int = 0) -> Callable[..., None]:
    """Return a `multi_avg_fn` for `torch.optim.swa_utils.AveragedModel`, as torch's namesake does.

    It rounds 16-bit averages stochastically, so that they do not stall. `seed` fixes the bits.
    """
    rate = real("decay", decay)
    if not 0 <= rate <= 1:
        raise ValueError(f"decay is {decay!r}; it must be from 0 to 1")
    return partial(_averaging.update_averages, rate, _options.CHECKS["seed"]("seed", seed))
