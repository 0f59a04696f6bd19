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
from halfops._exchange import asarray
from halfops.optim import _actions, _algorithms, _clipping, _stored
from halfops.optim._algorithms import State
from halfops.optim._options import Options

Params = Iterable[object] | Mapping[str, object]

# Raise it when an older release would misread a state.
FORMAT_VERSION = 1

# The whole numbers in a state, and how many bits each may have.
_BITS = {"step": 62, "stream": 64}
_DTYPES: dict[str, Any] = {"bfloat16": _core.bfloat16, "float32": np.float32, "int16": np.int16}


def _label(key: object, kind: str = "param") -> str:
    return f"{kind}s[{key!r}]"


def _by_key(params: Any) -> dict[Any, object]:
    """Return the parameters by name, or by position."""
    if isinstance(params, Mapping):
        for name in params:
            if not isinstance(name, str):
                raise TypeError(f"params has the key {name!r}; every key must be a str")
        return dict(params)
    if hasattr(params, "shape") or isinstance(params, set) or not isinstance(params, Iterable):
        raise TypeError(
            f"params is of type {type(params).__name__}; it must be a list or a dict of arrays"
        )
    return dict(enumerate(params))


class Optimizer(_clipping.Record):
    _algorithm: ClassVar[_algorithms.Algorithm]
    _fixed_options: ClassVar[Options] = {}

    def __init__(self, params: Params, **options: Any) -> None:
        self._options = self._algorithm.checked(options)
        self._named = isinstance(params, Mapping)
        self._params = _by_key(params)
        keys = list(self._params)
        if not keys:
            raise ValueError("params is empty; it must have at least one array")
        with _algorithms.Relabelled(_label, keys):
            gpu, layouts = _core.describe_parameters(tuple(self._params.values()))
        self._device = f"cuda:{gpu}" if gpu >= 0 else None
        self._layouts = dict(zip(keys, layouts, strict=True))
        self._states = {key: self._first_state(key, position) for position, key in enumerate(keys)}
        self._ensure_record()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._ensure_record()

    @property
    def lr(self) -> float:
        """The learning rate. Set it between steps to follow a schedule."""
        return float(self._options["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        self._options["lr"] = nonnegative("lr", value)

    def step(self, grads: Sequence[object] | Mapping[str, object], /) -> None:
        """Update the parameters in place. `grads` is a list or a dict, as the parameters were.

        A parameter whose gradient is None, or left out of a dict, stays as it is, state and all.
        A step that is refused or interrupted happens whole or not at all.
        """
        keys, present = self._present(grads)
        states = [self._states[key] for key in keys]
        params = [self._params[key] for key in keys]
        steps = [state["step"] + 1 for state in states]
        streams = [state["stream"] for state in states]
        actions = [_actions.for_each(operator.setitem, states, repeat("step"), steps)]
        scale = 1.0
        with _algorithms.Relabelled(_label, keys):
            if (limit := self._options["max_grad_norm"]) is not None:
                norm = math.sqrt(_clipping.squared_norm(present))
                if not math.isfinite(norm):
                    self._skip(norm, stacklevel=2)
                    return
                scale = _clipping.clipping_factor(norm, limit)
                actions.append(self._recording(norm))
            update = self._algorithm.prepare(
                self._options, params, present, states, steps, streams, scale
            )
        _actions.perform([update, *actions])

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return a copy of the options and the state: NumPy arrays, for `np.savez(f, **them)`."""
        saved = {
            "format_version": np.array(FORMAT_VERSION, np.int64),
            "options": np.array(json.dumps(self._options)),
        }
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
        states = {key: self._read_state(state_dict, options, key) for key in self._params}
        known = {f"state/{key}/{name}" for key, state in states.items() for name in state}
        for entry in state_dict:
            if str(entry).startswith("state/") and entry not in known:
                raise ValueError(
                    f"state_dict has the key {entry!r}, for which this optimizer has no place"
                )
        self._options, self._states = options, states

    def _present(self, grads: Any) -> tuple[list[Any], list[object]]:
        """Return the keys that have a gradient, in the parameters' order, and those gradients."""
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
        return keys, [grads[key] for key in keys]

    def _array_dtypes(self, options: Options, key: Any) -> dict[str, str]:
        return self._algorithm.array_dtypes(options, self._layouts[key][1], lambda: _label(key))

    def _new_array(self, key: Any, dtype: str, values: Any) -> object:
        """Return an array beside the parameter; on the host, with its order of axes in memory."""
        if self._device:
            array = np.empty(self._layouts[key][0], _DTYPES[dtype])
        else:
            array = np.empty_like(asarray(self._params[key]), _DTYPES[dtype])
        array[...] = values
        return _core.to_device(array, self._device) if self._device else array

    def _first_state(self, key: Any, position: int) -> State:
        stream = _algorithms.derive_stream(self._options["seed"], position=position)
        state: State = {"step": 0, "stream": stream}
        for name, dtype in self._array_dtypes(self._options, key).items():
            value = _algorithms.initial_value(self._options, name)
            state[name] = self._new_array(key, dtype, value)
        return state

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
                array = np.asarray(saved[entry])
                allowed = ("int16",) if name == "remainder" else _stored.MOMENT_DTYPES
                _stored.check_stored_array(label, array, self._layouts[key][0], allowed)
                state[name] = self._new_array(key, dtypes[name], array)
            else:
                state[name] = _stored.read_count(label, saved[entry], _BITS[name])
        return state
