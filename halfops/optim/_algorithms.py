"""The algorithms of both modules: the state that each keeps, and how it takes a step.

A parameter's state is a dict that has "step", the number of steps it has taken, and the arrays that
`array_dtypes` names.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from halfops import _core
from halfops.optim._actions import Action
from halfops.optim._options import CHECKS, OWN_OPTIONS, Checks, Options

State = dict[str, Any]

PARAM_DTYPES = ("bfloat16", "float16", "float32")
# HO_STREAM_STRIDE. It is odd, so different multiples of it are different streams.
_STREAM_STRIDE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Algorithm:
    """A rule of csrc/core/step_rules.h, with torch's names for its options and its state."""

    rule: str
    # Puts the options in the rule's order.
    rule_options: Callable[[Options], tuple[float, ...]]
    torch_options: tuple[str, ...]
    moments: tuple[str, ...]
    # The name of each, and of the option that asks for it.
    optional_moments: Mapping[str, str] = field(default_factory=dict)
    # Whether a gradient of zero leaves a weight and its state alone, under some options.
    takes_sparse_gradients: bool = False
    # If one of these is not 0, a sparse gradient is made dense. Other weight decay refuses it.
    densifying_options: tuple[str, ...] = ()
    # Whether the states of other libraries have a "step". Ours need it for the random bits.
    others_count_steps: bool = True

    @cached_property
    def option_names(self) -> tuple[str, ...]:
        return self.torch_options + OWN_OPTIONS

    def checked(self, options: Mapping[str, Any], checks: Checks = CHECKS) -> Options:
        """Return this algorithm's options as plain Python values."""
        plain = {name: checks[name](name, options[name]) for name in self.option_names}
        self.check_together(plain)
        return plain

    def check_together(self, options: Options) -> None:
        """Blocks hold Adam's mean over the root of its squares, under one scale. If the root fades
        faster, that ratio has no bound, and one element's would throw the other 31 far off."""
        if options["state_dtype"] == "int8" and self.rule == "adam":
            first, second = betas = options["betas"]
            if first**2 > second:
                raise ValueError(
                    f"betas is {betas!r}; with an int8 state, betas[1] must be at least "
                    "betas[0] ** 2. Raise it, or use state_dtype='bfloat16'"
                )

    @cached_property
    def array_names(self) -> tuple[str, ...]:
        """Every array that a state has under some options."""
        return (*self.moments, *self.optional_moments, "remainder")

    def moment_names(self, options: Options) -> tuple[str, ...]:
        """The moments that a state has under these options."""
        wanted = (name for name, flag in self.optional_moments.items() if options[flag])
        return (*self.moments, *wanted)

    def array_dtypes(
        self, options: Options, param_dtype: str, label: Callable[[], str]
    ) -> dict[str, str]:
        """Return the name and dtype of each array in the state of such a parameter."""
        if param_dtype not in PARAM_DTYPES:
            raise TypeError(
                f"{label()} has dtype {param_dtype}; it must be bfloat16, float16 or float32"
            )
        dtypes = dict.fromkeys(self.moment_names(options), str(options["state_dtype"]))
        if options["rounding"] == "remainder" and param_dtype != "float32":
            if param_dtype == "float16":
                raise TypeError(
                    f"{label()} has dtype float16; with rounding='remainder' it must be "
                    "bfloat16 or float32"
                )
            dtypes["remainder"] = "int16"
        return dtypes

    def prepare(
        self,
        options: Options,
        params: Sequence[object],
        grads: Sequence[object],
        states: Sequence[State],
        steps: Sequence[int],
        streams: int | Sequence[int],
        grad_scale: float,
    ) -> Action:
        """Check an update of parameters that are in one place, and return the action that makes it.

        `steps` count from 1. The counts in the states are the caller's to raise.
        """
        moments = [[state[name] for state in states] for name in self.moments]
        optional = [
            [state[name] for state in states] if options[flag] else None
            for name, flag in self.optional_moments.items()
        ]
        exact = options["rounding"] == "remainder"
        return _core.prepare_step(
            self.rule,
            self.rule_options(options),
            params,
            grads,
            (*moments, *optional),
            [state.get("remainder") for state in states] if exact else None,
            steps,
            streams,
            options["rounding"] != "nearest",
            -grad_scale if options.get("maximize") else grad_scale,
            None,
        )


_SHARED_OPTIONS = ("lr", "eps", "weight_decay", "maximize")
_rates = operator.itemgetter("lr", "weight_decay", "eps")

ADAM = Algorithm(
    "adam",
    lambda options: (*_rates(options), *options["betas"], options["decoupled_weight_decay"], True),
    torch_options=("betas", "amsgrad", "decoupled_weight_decay", *_SHARED_OPTIONS),
    moments=("exp_avg", "exp_avg_sq"),
    optional_moments={"max_exp_avg_sq": "amsgrad"},
)
ADAGRAD = Algorithm(
    "adagrad",
    lambda options: (*_rates(options), options["lr_decay"]),
    torch_options=("lr_decay", "initial_accumulator_value", *_SHARED_OPTIONS),
    moments=("sum",),
    takes_sparse_gradients=True,
)
_SGD_OPTIONS = ("lr", "weight_decay", "momentum", "dampening", "nesterov")
SGD = Algorithm(
    "sgd",
    operator.itemgetter(*_SGD_OPTIONS),
    torch_options=(*_SGD_OPTIONS, "maximize"),
    moments=(),
    optional_moments={"momentum_buffer": "momentum"},
    takes_sparse_gradients=True,
    densifying_options=("momentum", "weight_decay"),
    others_count_steps=False,
)
LION = Algorithm(
    "lion",
    lambda options: (options["lr"], options["weight_decay"], *options["betas"]),
    torch_options=("lr", "betas", "weight_decay"),
    moments=("exp_avg",),
    others_count_steps=False,
)


def check_nesterov(nesterov: Any, momentum: Any, dampening: Any) -> None:
    """As in torch, only a constructor's arguments are held to this: a scheduler may move them."""
    if CHECKS["nesterov"]("nesterov", nesterov) and (momentum == 0 or dampening != 0):
        raise ValueError(
            f"nesterov is True, with momentum={momentum!r} and dampening={dampening!r}; it needs "
            "a momentum above 0 and a dampening of 0"
        )


def initial_value(options: Options, array_name: str) -> float:
    return float(options["initial_accumulator_value"]) if array_name == "sum" else 0


def derive_stream(seed: int, position: int, rank: int = 0, shard: int = 0) -> int:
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
