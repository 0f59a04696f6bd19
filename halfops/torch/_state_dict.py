"""The stored state: what `state_dict` gives, and what `load_state_dict` takes.

A distributed checkpoint is read into the state dict of a new optimizer, and must have all its keys.
So no version may add a key, and each tensor must be able to hold what any earlier version stored.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfops.optim import _options, _stored
from halfops.optim._algorithms import Algorithm, State
from halfops.optim._blocks import in_blocks
from halfops.optim._options import Options
from halfops.torch import _blocks, _foreign, _shards, _state
from halfops.torch._batches import Labels

# Raise it when an older release would misread a state.
FORMAT_VERSION = 2

# torch's ways of running the same algorithm. They describe an optimizer, not a training run.
_IMPLEMENTATION_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
# Options that the state dicts of older torch releases lack.
_LATER_OPTIONS = ("amsgrad", "maximize", "decoupled_weight_decay")

Group = dict[str, Any]


def make_portable(algorithm: Algorithm, groups: list[Group], packed: dict[str, Any]) -> None:
    """Turn what `torch.optim.Optimizer.state_dict` has packed into the stored format."""
    states = packed["state"]
    for group, stored in zip(groups, packed["param_groups"], strict=True):
        stored["format_version"] = FORMAT_VERSION
        state_dtype = _options.dtype_name(group["state_dtype"])
        for param, key in zip(group["params"], stored["params"], strict=True):
            if key not in states:
                continue
            state = _completed(algorithm, group, param, states[key])
            state = _blocks.as_group_asks(algorithm, group, param, state)
            # Neither gloo nor NCCL carries int16, and the first FSDP wants one dtype in a state.
            all_wide = state_dtype == "float32" or (
                "remainder" in state and _shards.is_flattened(param)
            )
            wide = {
                name: state[name].float()
                for name in (algorithm.array_names if all_wide else ("remainder",))
                if state.get(name) is not None and state[name].dtype is not torch.float32
            }
            states[key] = state | wide if wide else state


def _completed(algorithm: Algorithm, group: Group, param: Tensor, state: State) -> State:
    """Return a state with every array that loading will ask for, as the next step would make it.

    Since the parameter's last step, an option may have been set, or ZeRO may have put torch's state
    in place.
    """
    if _foreign.is_blank(state):
        return {}
    state = _state.upgraded(_foreign.adopted(algorithm, group, state))
    wanted = set(algorithm.moment_names(group))
    if group["rounding"] == "remainder" and param.dtype is torch.bfloat16:
        wanted.add("remainder")
    if wanted <= state.keys():
        return state
    options = algorithm.checked(group, _options.SCHEDULED_CHECKS)
    return _state.fitted(algorithm, options, param, state, lambda: "a parameter")


@dataclass
class Reader:
    """Checks a state dict against an optimizer's groups, and changes neither."""

    algorithm: Algorithm
    groups: list[Group]
    fixed_options: Options
    checked: Callable[[Mapping[str, Any]], Options]

    def read_groups(self, saved: dict[str, Any]) -> list[Group]:
        _stored.require_keys("state_dict", saved, ("state", "param_groups"))
        _require_length("state_dict['param_groups']", saved["param_groups"], self.groups)
        return [
            self._read_group(f"state_dict['param_groups'][{i}]", group, self.groups[i])
            for i, group in enumerate(saved["param_groups"])
        ]

    def read_states(self, saved: dict[str, Any], groups: list[Group]) -> dict[Any, Any]:
        """Return a copy of the state, for the groups that `read_groups` gave."""
        _stored.require_keys("state_dict['state']", saved["state"], ())
        unread, states = dict(saved["state"]), {}
        position = 0
        for group, as_saved, own in zip(groups, saved["param_groups"], self.groups, strict=True):
            options = self.checked(group)
            widened = (self.checked(own)["state_dtype"], options["state_dtype"])
            for key, param in zip(group["params"], own["params"], strict=True):
                # A parameter that has had no gradient yet has no state.
                # torch's Adagrad makes one even for integers, which can never have a gradient.
                entry = unread.pop(key, None)
                trainable = param.is_floating_point() or param.is_complex()
                if entry is not None and trainable and not _foreign.is_blank(entry):
                    where = f"state_dict['state'][{key!r}]"
                    label = partial(Labels(self.groups), position)
                    dtypes = _state.array_dtypes(self.algorithm, options, param, label)
                    if "format_version" not in as_saved:
                        dtypes.pop("remainder", None)
                    entry = _foreign.adopted(self.algorithm, options, entry)
                    state = self._read_state(where, entry, options, param, dtypes)
                    if widened == ("bfloat16", "float32"):
                        for moment in self.algorithm.moment_names(options):
                            _refuse_if_rounded(where, entry, moment)
                    states[param] = _state.fitted(self.algorithm, options, param, state, label)
                position += 1
        for key in unread:
            if isinstance(key, int):
                raise ValueError(
                    f"state_dict['state'] has the key {key!r}; each number must be among the "
                    "'params' of a group"
                )
        return states | unread

    def _read_group(self, label: str, saved: Any, current: Group) -> Group:
        """The saved options replace the current ones; torch's leave halfops' own as they are."""
        _stored.require_keys(label, saved, ("params",))
        needed = self.algorithm.option_names
        if "format_version" in saved or "rounding" in saved:
            _stored.require_keys(label, saved, ("format_version",))
            version = saved["format_version"]
            _stored.check_version(f"{label}['format_version']", version, FORMAT_VERSION)
        else:
            optional = _options.OWN_OPTIONS + _LATER_OPTIONS
            needed = tuple(name for name in needed if name not in optional)
        _stored.require_keys(label, saved, needed)
        _require_length(f"{label}['params']", saved["params"], current["params"])
        group = {name: current[name] for name in self.algorithm.option_names} | dict(saved)
        group |= {name: current[name] for name in _IMPLEMENTATION_OPTIONS if name in current}
        group |= {"format_version": FORMAT_VERSION, **self.fixed_options}
        group["state_dtype"] = self.checked(group)["state_dtype"]
        return group

    def _read_state(
        self, label: str, saved: Any, options: Options, param: Tensor, dtypes: dict[str, Any]
    ) -> State:
        """Return a copy of one parameter's state, on its device and in its memory format."""
        _stored.require_keys(label, saved, ("step", *dtypes))
        known = "step", *self.algorithm.array_names
        # Lion's moment has the name of Adam's first, but another encoding.
        if "exp_avg_sq" not in known and in_blocks(saved.get("exp_avg_sq")):
            raise ValueError(
                f"{label} is an int8 state of Adam, which only Adam and AdamW can read; save it "
                "with its group's state_dtype set to float32"
            )
        state = {name: copy.deepcopy(saved[name]) for name in saved if name not in known}
        state["step"] = _state.count_tensor(f"{label}['step']", saved["step"]).clone()
        sharded = _shards.is_dtensor(param)
        arrays = {}
        for name in dtypes:
            value, where = saved[name], f"{label}[{name!r}]"
            if not isinstance(value, Tensor) or _shards.is_dtensor(value) != sharded:
                raise TypeError(
                    f"{where} is of type {type(value).__name__}; it must be a "
                    f"{'DTensor' if sharded else 'Tensor'}, like its parameter"
                )
            # An optimizer of torch's has rounded it, and has moved the weights without it.
            if name == "remainder" and value.dtype is torch.bfloat16:
                continue
            first = saved[next(iter(dtypes))]
            allowed = ("float32", "int16") if name == "remainder" else _stored.moment_dtypes(first)
            _stored.check_stored_array(where, value, param.shape, allowed)
            arrays[name] = value
        copies = _blocks.recoded(self.algorithm, options, param, arrays, dtypes)
        for name, value in arrays.items():
            if name not in copies:
                copies[name] = _blocks.new_array(param, dtypes[name]).copy_(value)
        return state | copies


def _refuse_if_rounded(label: str, saved: State, moment: str) -> None:
    if saved[moment].dtype is torch.bfloat16:
        raise TypeError(
            f"{label}[{moment!r}] has dtype bfloat16, but was saved with state_dtype float32: a "
            "distributed checkpoint is rounded to the dtypes of the optimizer that reads it. Make "
            "this one with state_dtype=torch.float32, and load again"
        )


def _require_length(label: str, saved: Any, own: list[Any]) -> None:
    if not isinstance(saved, list | tuple):
        raise TypeError(f"{label} is of type {type(saved).__name__}; it must be a list")
    if len(saved) != len(own):
        raise ValueError(
            f"{label} has length {len(saved)}; it must have this optimizer's, {len(own)}"
        )
