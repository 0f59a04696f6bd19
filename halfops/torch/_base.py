"""What the classes of `halfops.torch` have in common: the methods of `torch.optim.Optimizer`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim.optimizer import ParamsT

from halfops.optim import _actions, _algorithms, _clipping, _options, _stored
from halfops.optim._masters import pick
from halfops.optim._options import Options
from halfops.torch import _batches, _foreign, _in_backward, _masters, _shards, _state, _state_dict
from halfops.torch._state_dict import FORMAT_VERSION
from halfops.torch._step import Step


class Optimizer(torch.optim.Optimizer, _clipping.Record):
    _algorithm: ClassVar[_algorithms.Algorithm]
    _fixed_options: ClassVar[Options] = {}

    def __init__(self, params: ParamsT, *, shard_group: Any, **options: Any) -> None:
        if shard_group is not None and not isinstance(shard_group, dist.ProcessGroup):
            raise TypeError(
                f"shard_group is {shard_group!r}; it must be None, or a process group that has "
                "this rank"
            )
        self._shard_group = shard_group
        self._in_backward = _in_backward.Record()
        self._ensure_record()
        # The version is in each group because ZeRO and distributed checkpoints keep nothing else.
        options["format_version"] = FORMAT_VERSION
        options["state_dtype"] = self._checked(options, _options.CHECKS)["state_dtype"]
        super().__init__(params, options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **self._record(), "_shard_group": self._shard_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_in_backward", _in_backward.Record())
        self._ensure_record()
        for group in self.defaults, *self.param_groups:
            _stored.check_version("format_version", group["format_version"], FORMAT_VERSION)
            group["format_version"] = FORMAT_VERSION
        for param in self._params():
            if param in self.state:
                self.state[param] = _state.upgraded(self.state[param])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group["state_dtype"] = self._checked(self.defaults | param_group)["state_dtype"]
            _forget_shard_group(param_group)
        super().add_param_group(param_group)
        if handle := self._in_backward.handle:
            index = len(self.param_groups) - 1
            try:
                _in_backward.check_group(self.param_groups[index], index)
            except (ValueError, RuntimeError):
                self.param_groups.pop()
                raise
            handle.watch_group(index)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. Return what `closure` returns, if given.

        A step that is refused or interrupted happens whole or not at all.
        """
        if self._in_backward.handle and "found_inf" in vars(self):
            # The scaler would have removed these after the step.
            self.__dict__.pop("grad_scale", None)
            del self.__dict__["found_inf"]
            raise RuntimeError(
                "a gradient scaler cannot be used with step_in_backward, which has already applied "
                "the scaled gradients; train in bfloat16 without one, or use ordinary steps"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not getattr(self, "found_inf", 0):
            loss_scale = getattr(self, "grad_scale", None)
            with torch.no_grad():
                self._update(1.0 if loss_scale is None else 1 / float(loss_scale))
        return loss

    def step_in_backward(self) -> _in_backward.Handle:
        """Make every backward pass a step, which frees each gradient as soon as it is complete.

        The bits are those of `step`. That holds until the handle's `remove()`, or the end of its
        `with` block. `max_grad_norm`, gradient scalers, DDP and the first FSDP are refused.
        """
        if self._in_backward.handle:
            raise RuntimeError("step_in_backward is already on; remove() its handle first")
        if self._shard_group is not None:
            raise ValueError(
                "shard_group is set; with step_in_backward it must be None, since ZeRO and the "
                "first FSDP reduce a gradient only after it would be applied"
            )
        return _in_backward.Handle(self, self._in_backward)

    @torch.no_grad()
    def float32_params(self) -> Any:
        """Return float32 copies of the weights, each with its remainder if it has one.

        They are in a dict if the optimizer was given named parameters, and otherwise in a list.
        """
        keys = _masters.keys_of(self.param_groups)
        masters = [_masters.joined(param, self.state.get(param, {})) for param in self._params()]
        return dict(zip(keys, masters, strict=True)) if isinstance(keys[0], str) else masters

    @torch.no_grad()
    def load_float32_params(self, values: Sequence[Tensor] | Mapping[str, Tensor], /) -> None:
        """Set the weights, and their remainders, from tensors as `float32_params` gives them.

        A weight without a remainder is rounded to nearest. The moments and the counts stay.
        """
        keys, params = _masters.keys_of(self.param_groups), list(self._params())
        tensors = pick(values, keys)
        for key, value, param in zip(keys, tensors, params, strict=True):
            _masters.check(f"values[{key!r}]", value, param)
        states = self._states_for_remainders()
        for param, state in states.items():
            self.state[param].clear()
            self.state[param].update(state)
        for value, param in zip(tensors, params, strict=True):
            _masters.load(param, self.state.get(param, {}), value)

    def state_dict(self) -> dict[str, Any]:
        """Return the options and the state. As in torch, the moments are not copies."""

        def convert(_: object, packed: dict[str, Any]) -> None:
            _state_dict.make_portable(self._algorithm, self.param_groups, packed)

        with self.register_state_dict_post_hook(convert, prepend=True):
            packed: dict[str, Any] = super().state_dict()
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the options and a copy of the state from halfops' or `torch.optim`'s state dict.

        If it does not fit, the error names the entry, and the optimizer stays as it was.
        """
        _stored.require_keys("state_dict", state_dict, ())
        states: dict[Any, Any] = {}

        # torch would cast the state to the parameters' dtype, so it is given none. These hooks
        # are the nearest to the load, and the user's own see what they would with torch's classes.
        def withhold(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            reader = _state_dict.Reader(
                self._algorithm, self.param_groups, self._fixed_options, self._checked
            )
            groups = reader.read_groups(saved)
            with torch.no_grad():
                states.update(reader.read_states(saved, groups))
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a gradient scaler should leave the gradients scaled, and set `grad_scale` and
        `found_inf` for the step. `GradScaler` takes float16 gradients in no other way. But then
        `ShardedGradScaler` tells no other rank of an overflow, and Lightning refuses to clip.
        Under `step_in_backward`, it is how `step` learns of a scaler.
        """
        if self._in_backward.handle:
            return True
        halves = (
            param.grad is not None
            and param.grad.dtype is torch.float16
            and not _shards.is_flattened(param)
            for param in self._params()
        )
        return self._shard_group is None and any(halves) and not _shards.is_in_sharded_scaler()

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _checked(
        self, group: Mapping[str, Any], checks: _options.Checks = _options.SCHEDULED_CHECKS
    ) -> Options:
        for name in "capturable", "differentiable":
            if group.get(name):
                raise ValueError(f"{name} is {group[name]!r}; halfops supports only False")
        _stored.check_version("format_version", group["format_version"], FORMAT_VERSION)
        return self._algorithm.checked(group, checks)

    def _make_states(self) -> None:
        """Make the states before any gradient has come. A frozen layer should cost no memory."""
        for group in self.param_groups:
            options = self._checked(group)
            for param in group["params"]:
                frozen = isinstance(param, Parameter) and not param.requires_grad
                if not (frozen or is_lazy(param) or self.state.get(param)):
                    # A dtype is refused by the step, since it can change until then.
                    with contextlib.suppress(TypeError):
                        self.state[param] = _state.fitted(self._algorithm, options, param, {}, str)

    def _states_for_remainders(self) -> dict[Tensor, _algorithms.State]:
        """Return fitted states for the parameters that have one, or would keep a remainder in one.

        A distributed checkpoint wants a state for every parameter that trains, once any has one.
        """
        states, labels = {}, _batches.Labels(self.param_groups)
        each = [self._checked(group) for group in self.param_groups]
        exact = any(options["rounding"] == "remainder" for options in each)
        for index, options in enumerate(each):
            first = _batches.first_position(self.param_groups, index)
            for position, param in enumerate(self.param_groups[index]["params"], first):
                frozen = isinstance(param, Parameter) and not param.requires_grad
                if (old := self.state.get(param, {})) or (exact and not frozen):
                    old = _foreign.adopted(self._algorithm, options, old)
                    label = partial(labels, position)
                    states[param] = _state.fitted(self._algorithm, options, param, old, label)
        return states

    @torch.compiler.disable
    def _update(self, unscale: float) -> None:
        labels = _batches.Labels(self.param_groups)
        batches: list[_batches.Batch] = []
        first = 0
        for group in self.param_groups:
            _forget_shard_group(group)
            options, params = self._checked(group), group["params"]
            batches += _batches.batches_of(self._algorithm, options, params, first, labels)
            first += len(params)
        norm, recording = 0.0, []
        if any(group["max_grad_norm"] is not None for group in self.param_groups):
            norm = math.sqrt(_batches.squared_norm(batches, self._shard_group, labels)) * unscale
            if not math.isfinite(norm):
                self._skip(norm, stacklevel=1)
                return
            recording = [self._recording(norm)]
        rank = 0 if self._shard_group is None else dist.get_rank(self._shard_group)
        step = Step(self._algorithm, self.state, rank, labels)
        for batch in batches:
            step.add(
                batch, unscale * _clipping.clipping_factor(norm, batch.options["max_grad_norm"])
            )
        step.take(*recording)

    @torch.no_grad()
    def _update_and_free(self, place: tuple[int, int] | None) -> None:
        """Step the parameter at this index of this group, or all that still have a gradient."""
        groups = self.param_groups
        labels = _batches.Labels(groups)
        step = Step(self._algorithm, self.state, 0, labels)
        updated: list[Tensor] = []
        for index in range(len(groups)) if place is None else place[:1]:
            params, first = groups[index]["params"], _batches.first_position(groups, index)
            if place is not None:
                params, first = [params[place[1]]], first + place[1]
            options = self._checked(groups[index])
            for batch in _batches.batches_of(self._algorithm, options, params, first, labels):
                step.add(batch, 1.0)
                updated += batch.params
        step.take(_actions.for_each(Tensor.grad.__set__, updated, repeat(None)))
        # Or a scheduler would warn that it was stepped first.
        self._opt_called = True


def _forget_shard_group(group: dict[str, Any]) -> None:
    """ZeRO copies its keyword arguments into each group, and later copies our values back.

    A process group that stayed there would keep both state dicts from being saved.
    """
    if "shard_group" in group:
        group["shard_group"] = None
