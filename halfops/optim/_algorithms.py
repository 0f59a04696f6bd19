"""The algorithms of both modules: the state that each keeps, and how it takes a step.

A parameter's state is a dict: "step", the number of steps it has taken; "stream", the seed of its
random bits; and the arrays that `array_dtypes` names.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from halfops._steps import adagrad_step, adam_step
from halfops.optim._options import CHECKS, OWN_OPTIONS, Options

State = dict[str, Any]

PARAM_DTYPES = ("bfloat16", "float16", "float32")
# HO_STREAM_STRIDE. It is odd, so different multiples of it are different streams.
_STREAM_STRIDE = 0x9E3779B97F4A7C15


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
        return {name: CHECKS[name](name, options[name]) for name in self.option_names}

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
