"""What `halfops.optim` and `halfops.torch` share: options, streams, clipping and stored state.

Options are a dict with torch's names. A parameter's state is a dict too: "step", the number of
steps it has taken; "stream", the seed of its random bits; and the arrays that `array_dtypes` names.
"""

import math
import operator
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from halfops import _core
from halfops._arguments import choice, decay_rates, nonnegative, real
from halfops._steps import adagrad_step, adam_step

Rounding = Literal["stochastic", "remainder", "nearest"]
Options = dict[str, Any]
State = dict[str, Any]

# Every release reads all earlier versions. Raise it when an older release would misread a state.
FORMAT_VERSION = 1

PARAM_DTYPES = ("bfloat16", "float16", "float32")
# The whole numbers in a state, and how many bits each may have.
BITS = {"step": 62, "stream": 64}
# HO_STREAM_STRIDE. It is odd, so different multiples of it are different streams.
_STREAM_STRIDE = 0x9E3779B97F4A7C15


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an int") from None


def _rounding(name: str, value: Any) -> str:
    choices = "stochastic", "remainder", "nearest"
    return choices[choice(name, value, choices)]


def dtype_name(dtype: Any) -> str:
    """Return the bare name of NumPy's or torch's dtype, or of a scalar type."""
    return (dtype.__name__ if isinstance(dtype, type) else str(dtype)).rpartition(".")[2]


def _state_dtype(name: str, value: Any) -> str:
    bare = dtype_name(value)
    if bare not in ("float32", "bfloat16"):
        reason = ", in which the square of a gradient underflows" if bare == "float16" else ""
        raise TypeError(f"{name} is {value!r}{reason}; it must be float32 or bfloat16")
    return bare


def _norm_limit(name: str, value: Any) -> float | None:
    if value is None:
        return None
    limit = math.inf if isinstance(value, float) and value == math.inf else real(name, value)
    if limit <= 0:
        raise ValueError(f"{name} is {value!r}; it must be above 0, or None for no clipping")
    return limit


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "lr": nonnegative,
    "betas": lambda _, betas: decay_rates(betas),
    "eps": nonnegative,
    "weight_decay": nonnegative,
    "lr_decay": nonnegative,
    "initial_accumulator_value": nonnegative,
    "amsgrad": _flag,
    "maximize": _flag,
    "decoupled_weight_decay": _flag,
    "rounding": _rounding,
    "state_dtype": _state_dtype,
    "seed": _integer,
    "max_grad_norm": _norm_limit,
}
OWN_OPTIONS = ("rounding", "state_dtype", "seed", "max_grad_norm")


@dataclass(frozen=True)
class Algorithm:
    kernel: Callable[..., None]
    moments: tuple[str, ...]
    kernel_options: tuple[str, ...]
    state_options: tuple[str, ...]

    @property
    def option_names(self) -> tuple[str, ...]:
        return self.kernel_options + self.state_options + OWN_OPTIONS

    def checked(self, options: Mapping[str, Any]) -> Options:
        """Return this algorithm's options as plain Python values."""
        return {name: _CHECKS[name](name, options[name]) for name in self.option_names}

    def array_dtypes(
        self, options: Options, param_dtype: str, label: Callable[[], str]
    ) -> dict[str, str]:
        """Return the name and dtype of each array in the state of such a parameter."""
        if param_dtype not in PARAM_DTYPES:
            raise TypeError(
                f"{label()} has dtype {param_dtype}; it must be bfloat16, float16 or float32"
            )
        dtypes = dict.fromkeys(self.moments, str(options["state_dtype"]))
        if options.get("amsgrad"):
            dtypes["max_exp_avg_sq"] = options["state_dtype"]
        if options["rounding"] == "remainder" and param_dtype != "float32":
            if param_dtype == "float16":
                raise TypeError(
                    f"{label()} has dtype float16; with rounding='remainder' it must be "
                    "bfloat16 or float32"
                )
            dtypes["remainder"] = "int16"
        return dtypes

    def step(
        self,
        options: Options,
        params: Sequence[object],
        grads: Sequence[object],
        states: Sequence[State],
        grad_scale: float,
    ) -> None:
        """Update parameters that are in one place. Their step counts are the caller's to raise."""
        keywords = {name: options[name] for name in self.kernel_options}
        if options.get("amsgrad"):
            keywords["max_exp_avg_sq"] = [state["max_exp_avg_sq"] for state in states]
        if options["rounding"] == "remainder":
            keywords["remainder"] = [state.get("remainder") for state in states]
        self.kernel(
            params,
            grads,
            *([state[name] for state in states] for name in self.moments),
            step=[state["step"] + 1 for state in states],
            seed=[state["stream"] for state in states],
            rounding="nearest" if options["rounding"] == "nearest" else "stochastic",
            grad_scale=grad_scale,
            **keywords,
        )


ADAM = Algorithm(
    adam_step,
    moments=("exp_avg", "exp_avg_sq"),
    kernel_options=("lr", "betas", "eps", "weight_decay", "maximize", "decoupled_weight_decay"),
    state_options=("amsgrad",),
)
ADAGRAD = Algorithm(
    adagrad_step,
    moments=("sum",),
    kernel_options=("lr", "lr_decay", "eps", "weight_decay", "maximize"),
    state_options=("initial_accumulator_value",),
)


def given_options(arguments: Mapping[str, Any]) -> Options:
    """Return the options among the `locals()` of a constructor."""
    others = "self", "params", "__class__"
    return {name: value for name, value in arguments.items() if name not in others}


def initial_value(options: Options, array_name: str) -> float:
    return float(options["initial_accumulator_value"]) if array_name == "sum" else 0


def derive_stream(seed: int, *, position: int = 0, rank: int = 0, shard: int = 0) -> int:
    """Return a stream that differs for each position under 2**24 and rank and shard under 2**20."""
    return (seed + (position + (rank << 24) + (shard << 44)) * _STREAM_STRIDE) % 2**64


class Relabelled:
    """Puts `label(keys[3], "grad")` where a kernel's refusal says "grad[3]"."""

    def __init__(self, label: Callable[[Any, str], str], keys: Sequence[Any]) -> None:
        self._label, self._keys = label, keys

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and kind in (TypeError, ValueError):
            error.args = (re.sub(r"\b(param|grad)\[(\d+)]", self._rename, str(error)),)

    def _rename(self, match: re.Match[str]) -> str:
        return self._label(self._keys[int(match[2])], match[1])


def squared_norm(grads: Sequence[object]) -> float:
    """Return the sum of the squares of all elements of gradients that are in one place."""
    norms = _core.gradient_norms(tuple(grads))
    if isinstance(norms, _core.DeviceArray):
        norms = norms.to_numpy()
    return math.hypot(*norms.tolist()) ** 2


def clipping_factor(norm: float, limit: float | None) -> float:
    """Return what `torch.nn.utils.clip_grad_norm_` would multiply the gradients by."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


def warn_of_skipped_step(norm: float, stacklevel: int) -> None:
    message = f"the norm of the gradients is {norm}, so the step was skipped"
    warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)


def require_keys(label: str, saved: Any, keys: Collection[str]) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"{label} is of type {type(saved).__name__}; it must be a dict")
    for key in keys:
        if key not in saved:
            raise ValueError(f"{label} has no key {key!r}, which this optimizer needs")


def read_count(label: str, value: Any, bits: int) -> int:
    """Return a stored whole number, which may be a float or an array with one element."""
    try:
        number = value.item() if hasattr(value, "item") else value
        if number == int(number) and 0 <= number < 2**bits:
            return int(number)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise ValueError(f"{label} is {value!r}; it must be a whole number from 0 to 2**{bits} - 1")


def check_version(label: str, value: Any) -> None:
    version = read_count(label, value, 31)
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{label} is {version}; this halfops reads versions 1 to {FORMAT_VERSION}, and a newer "
            "state needs a newer halfops"
        )


def check_stored_array(label: str, array: Any, shape: Sequence[int], dtype: str) -> None:
    """Refuse a stored array that cannot become one of this shape and dtype."""
    if tuple(array.shape) != tuple(shape):
        raise ValueError(
            f"{label} has shape {tuple(array.shape)}; it must have the shape of its parameter, "
            f"{tuple(shape)}"
        )
    found = dtype_name(getattr(array.dtype, "name", array.dtype))
    allowed = ("int16",) if dtype == "int16" else (*PARAM_DTYPES, "float64")
    if found not in allowed:
        raise TypeError(f"{label} has dtype {found}; it must be {' or '.join(allowed)}")
