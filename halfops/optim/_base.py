"""What the classes of `halfops.optim` have in common."""

import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from halfops import _core
from halfops._arguments import nonnegative
from halfops._elementwise import cast
from halfops._exchange import asarray
from halfops.optim import _actions, _algorithms, _arrays, _clipping, _groups, _masters, _stored
from halfops.optim._algorithms import State
from halfops.optim._options import Options

Params = Iterable[object] | Mapping[str, object]

# Raise it when an older release would misread a state. One without groups is still version 1.
FORMAT_VERSION = 2

# The whole numbers in a state, and how many bits each may have.
_BITS = {"step": 62, "stream": 64}


def _label(key: object, kind: str = "param") -> str:
    return f"{kind}s[{key!r}]"


class Optimizer(_clipping.Record):
    _algorithm: ClassVar[_algorithms.Algorithm]
    _fixed_options: ClassVar[Options] = {}

    def __init__(self, params: Params, **options: Any) -> None:
        self._options = self._algorithm.checked(options)
        self._params, self._groups = _groups.read_params(params, self._group_option_names())
        keys = list(self._params)
        if not keys:
            raise ValueError("params is empty; it must have at least one array")
        self._named = isinstance(keys[0], str)
        with _algorithms.Relabelled(_label, keys):
            gpu, layouts = _core.describe_parameters(tuple(self._params.values()))
        self._device = f"cuda:{gpu}" if gpu >= 0 else None
        self._layouts = dict(zip(keys, layouts, strict=True))
        by_key = _groups.options_by_key(self._options, self._groups, keys)
        self._states = {key: self._first_state(by_key[key], key, i) for i, key in enumerate(keys)}
        self._ensure_record()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_groups": []} | state)
        self._ensure_record()

    @property
    def lr(self) -> Any:
        """The learning rate. Set it between steps to follow a schedule.

        It is a float; or, if any group has a rate of its own, a tuple with that of each group.
        """
        if any("lr" in group for group in self._groups):
            return tuple(group.get("lr", self._options["lr"]) for group in self._groups)
        return float(self._options["lr"])

    @lr.setter
    def lr(self, value: Any) -> None:
        if not isinstance(self.lr, tuple):
            self._options["lr"] = nonnegative("lr", value)
            return
        if np.shape(value) != (len(self._groups),):
            raise ValueError(
                f"lr is {value!r}; it must have a rate for each of the {len(self._groups)} groups, "
                "since they were given their own"
            )
        rates = [nonnegative(f"lr[{i}]", rate) for i, rate in enumerate(value)]
        self._groups = [
            group | {"lr": rate} for group, rate in zip(self._groups, rates, strict=True)
        ]

    def step(self, grads: Sequence[object] | Mapping[str, object], /) -> None:
        """Update the parameters in place. `grads` is a list or a dict, as the parameters were.

        With groups, it is one for them all. A parameter whose gradient is None, or left out of a
        dict, stays as it is, state and all. A step that is refused or interrupted happens whole or
        not at all.
        """
        present = self._present(grads)
        norm, actions = 0.0, []
        groups = self._in_groups(present)
        if {options["max_grad_norm"] for options, _ in groups} != {None}:
            with _algorithms.Relabelled(_label, list(present)):
                norm = math.sqrt(_clipping.squared_norm(list(present.values())))
            if not math.isfinite(norm):
                self._skip(norm, stacklevel=2)
                return
            actions.append(self._recording(norm))
        updates = []
        for options, keys in groups:
            states = [self._states[key] for key in keys]
            arrays = [self._params[key] for key in keys], [present[key] for key in keys], states
            steps = [state["step"] + 1 for state in states]
            streams = [state["stream"] for state in states]
            scale = _clipping.clipping_factor(norm, options["max_grad_norm"])
            with _algorithms.Relabelled(_label, keys):
                updates.append(self._algorithm.prepare(options, *arrays, steps, streams, scale))
            updates.append(_actions.for_each(operator.setitem, states, repeat("step"), steps))
        _actions.perform([*updates, *actions])

    def float32_params(self) -> Any:
        """Return float32 copies of the weights, each with its remainder if it has one.

        They are NumPy arrays, in a dict if the parameters have names, and otherwise in a list.
        """
        masters = {}
        for key, param in self._params.items():
            masters[key] = self._on_host(cast(param, np.float32))
            if (remainder := self._states[key].get("remainder")) is not None:
                masters[key] = _masters.join(np, masters[key], self._on_host(remainder))
        return masters if self._named else list(masters.values())

    def load_float32_params(self, values: Sequence[object] | Mapping[str, object], /) -> None:
        """Set the weights, and their remainders, from host arrays as `float32_params` gives them.

        A weight without a remainder is rounded to nearest. The moments and the counts stay.
        """
        keys, arrays = list(self._params), []
        for key, value in zip(keys, _masters.pick(values, keys), strict=True):
            try:
                array = np.asarray(value) if isinstance(value, np.generic) else asarray(value)
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"values[{key!r}] is of type {type(value).__name__}; it must be a host array"
                ) from error
            _masters.check_value(
                f"values[{key!r}]", array.shape, array.dtype.name, self._layouts[key][0]
            )
            arrays.append(array)
        with _algorithms.Relabelled(_label, keys):
            _core.describe_parameters(tuple(self._params.values()))
        for key, array in zip(keys, arrays, strict=True):
            weight, state = array.astype(np.float32), self._states[key]
            if "remainder" in state:
                weight, low = _masters.split(np, weight)
                state |= self._new_arrays(key, {"remainder": "int16"}, {"remainder": low})
            source = _core.to_device(weight, self._device) if self._device else weight
            cast(source, self._layouts[key][1], out=self._params[key])

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return a copy of the options and the state: NumPy arrays, for `np.savez(f, **them)`."""
        saved = {
            "format_version": np.array(FORMAT_VERSION if self._groups else 1, np.int64),
            "options": np.array(json.dumps(self._options)),
        }
        if self._groups:
            saved["groups"] = np.array(json.dumps(self._groups))
        for key, state in self._states.items():
            for name, value in state.items():
                if isinstance(value, int):
                    copy = np.array(value, np.uint64)
                else:
                    copy = value.to_numpy() if self._device else value.copy()
                saved[f"state/{key}/{name}"] = copy
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any], /) -> None:
        """Take the options and a copy of the state from `state_dict()`, or from `np.load` of it.

        If it does not fit, the error names the entry, and the optimizer stays as it was.
        """
        _stored.require_keys("state_dict", state_dict, ["format_version"])
        version = state_dict["format_version"]
        _stored.check_version("state_dict['format_version']", version, FORMAT_VERSION)
        options = self._read_options(state_dict)
        groups = _groups.read_stored(state_dict, self._groups, self._group_option_names())
        by_key = _groups.options_by_key(options, groups, self._params)
        states = {key: self._read_state(state_dict, by_key[key], key) for key in self._params}
        known = {f"state/{key}/{name}" for key, state in states.items() for name in state}
        for entry in state_dict:
            if str(entry).startswith("state/") and entry not in known:
                raise ValueError(
                    f"state_dict has the key {entry!r}, for which this optimizer has no place"
                )
        vars(self).update(_options=options, _groups=groups, _states=states)

    def _group_option_names(self) -> list[str]:
        return [name for name in self._algorithm.option_names if name not in self._fixed_options]

    def _in_groups(self, present: dict[Any, object]) -> list[tuple[Options, list[Any]]]:
        """Return each group's options, and those of its keys that have a gradient."""
        return [
            (self._options | group, [key for key in group["params"] if key in present])
            for group in self._groups
        ] or [(self._options, list(present))]

    def _on_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.to_numpy() if self._device else array)

    def _present(self, grads: Any) -> dict[Any, object]:
        """Return the gradients that there are, by key and in the parameters' order."""
        if not isinstance(grads, Mapping if self._named else (list, tuple)):
            kind = "dict" if self._named else "list"
            raise TypeError(
                f"grads is of type {type(grads).__name__}; it must be a {kind}, like params"
            )
        if self._named:
            for key in grads:
                if key not in self._params:
                    raise ValueError(f"grads has the key {key!r}; each must be a key of params")
            keys = [key for key in self._params if key in grads and grads[key] is not None]
        elif len(grads) != len(self._params):
            raise ValueError(
                f"grads has length {len(grads)}; it must have the length of params, "
                f"{len(self._params)}, with None for a parameter that has no gradient"
            )
        else:
            keys = [key for key, grad in enumerate(grads) if grad is not None]
        return {key: grads[key] for key in keys}

    def _array_dtypes(self, options: Options, key: Any) -> dict[str, str]:
        self._algorithm.check_together(options)
        return self._algorithm.array_dtypes(options, self._layouts[key][1], lambda: _label(key))

    def _new_arrays(self, key: Any, dtypes: dict[str, str], values: Mapping[str, Any]) -> State:
        param, shape = self._params[key], self._layouts[key][0]
        return _arrays.beside(self._algorithm, param, shape, self._device, dtypes, values)

    def _first_state(self, options: Options, key: Any, position: int) -> State:
        stream = _algorithms.derive_stream(options["seed"], position=position)
        dtypes = self._array_dtypes(options, key)
        values = {name: _algorithms.initial_value(options, name) for name in dtypes}
        return {"step": 0, "stream": stream} | self._new_arrays(key, dtypes, values)

    def _read_options(self, saved: Mapping[str, Any]) -> Options:
        _stored.require_keys("state_dict", saved, ["options"])
        try:
            options = json.loads(str(saved["options"]))
        except ValueError:
            raise ValueError(
                f"state_dict['options'] is {saved['options']!r}; it must be JSON text"
            ) from None
        _stored.require_keys("state_dict['options']", options, self._algorithm.option_names)
        return self._algorithm.checked(options | self._fixed_options)

    def _read_state(self, saved: Mapping[str, Any], options: Options, key: Any) -> State:
        dtypes = self._array_dtypes(options, key)
        state: State = {}
        for name in "step", "stream", *dtypes:
            entry = f"state/{key}/{name}"
            label = f"state_dict[{entry!r}]"
            _stored.require_keys("state_dict", saved, [entry])
            if name in dtypes:
                state[name] = np.asarray(saved[entry])
                first = state[next(iter(dtypes))]
                allowed = ("int16",) if name == "remainder" else _stored.moment_dtypes(first)
                _stored.check_stored_array(label, state[name], self._layouts[key][0], allowed)
            else:
                state[name] = _stored.read_count(label, saved[entry], _BITS[name])
        return state | self._new_arrays(key, dtypes, state)
