"""What the classes of `halfops.torch` have in common."""

# mypy: allow-subclassing-any, allow-untyped-decorators

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfops.optim import _algorithms, _clipping, _options, _stored
from halfops.optim._algorithms import State
from halfops.optim._options import Options
from halfops.torch import _shards

# torch's ways of running the same algorithm. They describe an optimizer, not a training run.
_IMPLEMENTATION_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
# Options that the state dicts of older torch releases lack.
_LATER_OPTIONS = ("amsgrad", "maximize", "decoupled_weight_decay")
# Without DLPack's C interface, a tensor that requires a gradient cannot be exported.
_MUST_DETACH = not hasattr(Tensor, "__dlpack_c_exchange_api__")

_Place = tuple[torch.device, _shards.Sharding | None]


@dataclass
class _Batch:
    """The parameters of one group that one kernel call updates."""

    options: Options
    device: torch.device
    sharding: _shards.Sharding | None
    params: list[Any] = field(default_factory=list)
    grads: list[Any] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    states: list[State] = field(default_factory=list)


class Optimizer(torch.optim.Optimizer):
    _algorithm: ClassVar[_algorithms.Algorithm]
    _fixed_options: ClassVar[Options] = {}
    # GradScaler then sets `grad_scale` and `found_inf` for a step, and allows float16 gradients.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, *, shard_group: Any, **options: Any) -> None:
        if shard_group is not None and not isinstance(shard_group, dist.ProcessGroup):
            raise TypeError(
                f"shard_group is {shard_group!r}; it must be None, or a process group that has "
                "this rank"
            )
        self._shard_group = shard_group
        # The version is in each group because ZeRO and distributed checkpoints keep nothing else.
        options["format_version"] = _stored.FORMAT_VERSION
        options["state_dtype"] = self._checked(options)["state_dtype"]
        super().__init__(params, options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shard_group": self._shard_group}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group["state_dtype"] = self._checked(self.defaults | param_group)["state_dtype"]
            self._forget_shard_group(param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. Return what `closure` returns, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not getattr(self, "found_inf", 0):
            loss_scale = getattr(self, "grad_scale", None)
            with torch.no_grad():
                self._update(1.0 if loss_scale is None else 1 / float(loss_scale))
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the options and a copy of the state from halfops' or `torch.optim`'s state dict.

        If it does not fit, the error names the entry, and the optimizer stays as it was.
        """
        _stored.require_keys("state_dict", state_dict, ())
        states: dict[Tensor, State] = {}

        # torch would cast the state to the parameters' dtype, so it is given none. These hooks
        # are the nearest to the load, and the user's own see what they would with torch's classes.
        def withhold(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._read_groups(saved)
            with torch.no_grad():
                states.update(self._read_states(saved, groups))
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def _checked(self, group: Mapping[str, Any]) -> Options:
        for name in "capturable", "differentiable":
            if group.get(name):
                raise ValueError(f"{name} is {group[name]!r}; halfops supports only False")
        _stored.check_version("format_version", group["format_version"])
        return self._algorithm.checked(group)

    @staticmethod
    def _forget_shard_group(group: dict[str, Any]) -> None:
        """ZeRO copies its keyword arguments into each group, and later copies our values back.

        A process group that stayed there would keep both state dicts from being saved.
        """
        if "shard_group" in group:
            group["shard_group"] = None

    def _label(self, position: int, kind: str = "param") -> str:
        """Name the parameter at this position among those of all groups, or its gradient."""
        labels = [
            group["param_names"][i]
            if "param_names" in group
            else f"param_groups[{g}]['params'][{i}]"
            for g, group in enumerate(self.param_groups)
            for i in range(len(group["params"]))
        ]
        return f"{labels[position]}{'.grad' if kind == 'grad' else ''}"

    def _array_dtypes(self, options: Options, param: Tensor, position: int) -> dict[str, str]:
        dtype = _options.dtype_name(param.dtype)
        return self._algorithm.array_dtypes(options, dtype, lambda: self._label(position))

    @torch.compiler.disable
    def _update(self, unscale: float) -> None:
        batches = list(self._batches())
        norm = 0.0
        if any(group["max_grad_norm"] is not None for group in self.param_groups):
            norm = math.sqrt(self._squared_norm(batches)) * unscale
            if not math.isfinite(norm):
                _clipping.warn_of_skipped_step(norm, stacklevel=1)
                return
        for batch in batches:
            self._find_states(batch)
        for batch in batches:
            clip = _clipping.clipping_factor(norm, batch.options["max_grad_norm"])
            self._run(batch, unscale * clip)

    def _batches(self) -> Iterator[_Batch]:
        first = 0
        for group in self.param_groups:
            self._forget_shard_group(group)
            options = self._checked(group)
            batches: dict[_Place, _Batch] = {}
            place: _Place
            last_place = None
            for position, param in enumerate(group["params"], first):
                grad = param.grad
                if grad is None:
                    continue
                if grad.layout is not torch.strided:
                    raise TypeError(
                        f"{self._label(position, 'grad')} is sparse ({grad.layout}); it must be "
                        "dense. Use sparse=False, or give this parameter to torch.optim.SparseAdam"
                    )
                if type(grad) is not Tensor and _shards.is_dtensor(param):
                    place = param.device, _shards.Sharding.of(param)
                    grad = _shards.local_gradient(param, grad)
                else:
                    place = param.device, None
                # Neighbours are nearly always in one place, and comparing is cheaper than hashing.
                if place != last_place:
                    batch = batches.setdefault(place, _Batch(options, *place))
                    last_place = place
                batch.params.append(param)
                batch.grads.append(grad.detach() if _MUST_DETACH else grad)
                batch.positions.append(position)
            first += len(group["params"])
            for batch in batches.values():
                if batch.device.type not in ("cpu", "cuda"):
                    raise ValueError(
                        f"{self._label(batch.positions[0])} is on {batch.device}; it must be on "
                        "the CPU or a CUDA device"
                    )
                yield batch

    def _squared_norm(self, batches: list[_Batch]) -> float:
        """Sum over all shards. A rank of `shard_group` takes part even if it has no gradient."""
        places: dict[_Place, tuple[list[Any], list[int]]] = {}
        for batch in batches:
            grads, positions = places.setdefault((batch.device, batch.sharding), ([], []))
            grads += batch.grads
            positions += batch.positions
        plain = sharded = 0.0
        gpu = next((device for device, _ in places if device.type == "cuda"), None)
        for (_, sharding), (grads, positions) in places.items():
            with _algorithms.Relabelled(self._label, positions):
                total = _clipping.squared_norm(grads)
            if sharding is None:
                plain += total
                continue
            for process_group in sharding.groups():
                total = _shards.sum_over(process_group, total, gpu)
            sharded += total
        if self._shard_group is not None:
            plain = _shards.sum_over(self._shard_group, plain, gpu)
        return plain + sharded

    def _find_states(self, batch: _Batch) -> None:
        """Fill in `batch.states`, after making or adapting those that do not fit the options."""
        moment = self._algorithm.moments[0]
        moment_dtype = getattr(torch, batch.options["state_dtype"])
        keys_by_dtype: dict[torch.dtype, set[str]] = {}
        for position, param in zip(batch.positions, batch.params, strict=True):
            keys = keys_by_dtype.get(param.dtype)
            if keys is None:
                arrays = self._array_dtypes(batch.options, param, position)
                keys = keys_by_dtype[param.dtype] = {*_stored.BITS, *arrays}
            state = self.state[param]
            if state.keys() != keys or state[moment].dtype is not moment_dtype:
                self._complete(state, batch.options, param, position)
            batch.states.append(state)

    def _complete(self, state: State, options: Options, param: Tensor, position: int) -> None:
        """The state may be empty, made for other options, or torch's, put in place by ZeRO."""
        dtypes = self._array_dtypes(options, param, position)
        for name, dtype_name in dtypes.items():
            dtype = getattr(torch, dtype_name)
            if name in state:
                state[name] = state[name].to(dtype)
            else:
                value = _algorithms.initial_value(options, name)
                state[name] = torch.full_like(param, value, dtype=dtype)
        for name in {"max_exp_avg_sq", "remainder"} - dtypes.keys():
            state.pop(name, None)
        state["step"] = int(state.get("step", 0))
        if "stream" not in state:
            by_rank = self._shard_group is not None and not _shards.is_dtensor(param)
            rank = dist.get_rank(self._shard_group) if by_rank else 0
            seed = options["seed"]
            state["stream"] = _algorithms.derive_stream(seed, position=position, rank=rank)

    def _run(self, batch: _Batch, grad_scale: float) -> None:
        params, states = batch.params, batch.states
        if batch.sharding is not None:
            params = [param.to_local() for param in params]
            states = _shards.local_states(states, batch.sharding)
        if _MUST_DETACH:
            params = [param.detach() for param in params]
        with _algorithms.Relabelled(self._label, batch.positions):
            self._algorithm.step(batch.options, params, batch.grads, states, grad_scale)
        for state in batch.states:
            state["step"] += 1
        # The kernel wrote behind autograd's back.
        torch.autograd.graph.increment_version(batch.params)
        if batch.sharding is not None:
            torch.autograd.graph.increment_version(params)

    def _read_groups(self, saved: dict[str, Any]) -> list[dict[str, Any]]:
        _stored.require_keys("state_dict", saved, ("state", "param_groups"))
        _require_length("state_dict['param_groups']", saved["param_groups"], self.param_groups)
        return [
            self._read_group(f"state_dict['param_groups'][{i}]", group, self.param_groups[i])
            for i, group in enumerate(saved["param_groups"])
        ]

    def _read_group(self, label: str, saved: Any, current: dict[str, Any]) -> dict[str, Any]:
        """The saved options replace the current ones; torch's leave halfops' own as they are."""
        _stored.require_keys(label, saved, ("params",))
        needed = self._algorithm.option_names
        if "format_version" in saved or "rounding" in saved:
            _stored.require_keys(label, saved, ("format_version",))
            _stored.check_version(f"{label}['format_version']", saved["format_version"])
        else:
            optional = _options.OWN_OPTIONS + _LATER_OPTIONS
            needed = tuple(name for name in needed if name not in optional)
        _stored.require_keys(label, saved, needed)
        _require_length(f"{label}['params']", saved["params"], current["params"])
        group = {name: current[name] for name in self._algorithm.option_names} | dict(saved)
        for name in _IMPLEMENTATION_OPTIONS:
            if name in current:
                group[name] = current[name]
        group |= {"format_version": _stored.FORMAT_VERSION, **self._fixed_options}
        group["state_dtype"] = self._checked(group)["state_dtype"]
        return group

    def _read_states(
        self, saved: dict[str, Any], groups: list[dict[str, Any]]
    ) -> Iterator[tuple[Tensor, State]]:
        _stored.require_keys("state_dict['state']", saved["state"], ())
        unread = dict(saved["state"])
        position = 0
        for group, as_saved, own in zip(
            groups, saved["param_groups"], self.param_groups, strict=True
        ):
            options = self._checked(group)
            counts = tuple(_stored.BITS) if "format_version" in as_saved else ("step",)
            for key, param in zip(group["params"], own["params"], strict=True):
                # A parameter that has had no gradient yet has no state.
                entry = unread.pop(key, None)
                if entry is not None and entry != {}:
                    dtypes = self._array_dtypes(options, param, position)
                    if "format_version" not in as_saved:
                        dtypes.pop("remainder", None)
                    state = _read_state(
                        f"state_dict['state'][{key!r}]", entry, param, counts, dtypes
                    )
                    self._complete(state, options, param, position)
                    yield param, state
                position += 1
        if unread:
            raise ValueError(
                f"state_dict['state'] has the key {next(iter(unread))!r}; each must be among the "
                "'params' of a group"
            )


def _require_length(label: str, saved: Any, own: list[Any]) -> None:
    if not isinstance(saved, list | tuple):
        raise TypeError(f"{label} is of type {type(saved).__name__}; it must be a list")
    if len(saved) != len(own):
        raise ValueError(
            f"{label} has length {len(saved)}; it must have this optimizer's, {len(own)}"
        )


def _read_state(
    label: str, saved: Any, param: Tensor, counts: tuple[str, ...], dtypes: dict[str, str]
) -> State:
    """Return a copy of one parameter's state, on its device and in its memory format."""
    _stored.require_keys(label, saved, (*counts, *dtypes))
    state: State = {
        name: _stored.read_count(f"{label}[{name!r}]", saved[name], _stored.BITS[name])
        for name in counts
    }
    sharded = _shards.is_dtensor(param)
    for name, dtype in dtypes.items():
        value, where = saved[name], f"{label}[{name!r}]"
        if not isinstance(value, Tensor) or _shards.is_dtensor(value) != sharded:
            raise TypeError(
                f"{where} is of type {type(value).__name__}; it must be a "
                f"{'DTensor' if sharded else 'Tensor'}, like its parameter"
            )
        _stored.check_stored_array(where, value, param.shape, dtype)
        state[name] = torch.empty_like(param, dtype=getattr(torch, dtype)).copy_(value)
    return state
