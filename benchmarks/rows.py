"""What is measured: each row's operands, its call in each library, and its targets."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import eigen
import halfops
import halfops.special
from halfops import _core
from libraries import (
    ASTYPE,
    DEEPSPEED,
    EIGEN,
    JAX,
    ML_DTYPES,
    NEAREST,
    NUMKONG,
    NUMPY,
    OURS,
    TORCH,
    Operand,
    deepspeed_adam,
    installed,
    module,
    square,
)

# A library that is not installed is never called.
torch, jax, numkong = (module(name) if installed(name) else None for name in (TORCH, JAX, NUMKONG))

COPY = "copy"
IN_CACHE, FROM_MEMORY = range(1 << 14, (1 << 18) + 1), range(1 << 24, 1 << 62)
ANY_SIZE = range(1 << 62)
Calls = dict[str, Callable[..., Any]]


@dataclass(frozen=True)
class Target:
    """The least that the peer's time over ours should be."""

    peer: str
    ratio: float
    sizes: tuple[range, ...] = (IN_CACHE, FROM_MEMORY)


@dataclass(frozen=True)
class Row:
    name: str
    operands: tuple[Operand, ...]
    calls: Calls
    targets: tuple[Target, ...] = ()
    # Bytes read and written per element, in a row that memory limits; it is set beside a copy.
    traffic: float = 0
    # The number of elements, in a row that has only one.
    size: int | None = None
    uses_blas: bool = False
    # Whether two threads should take little over half the time, unless memory limits the row.
    scales: bool = True
    # Operands for the libraries that are compared on another dtype.
    other_operands: dict[str, tuple[Operand, ...]] = field(default_factory=dict)
    # Whether each call only sets up, and returns the call that is timed.
    prepares: bool = False
    # The public names that it times, without "halfops.". A test wants a row for each.
    covers: tuple[str, ...] = ()

    def covering(self, *names: str) -> "Row":
        return replace(self, covers=names)


def times(ratios: dict[str, float], *sizes: range) -> tuple[Target, ...]:
    return tuple(Target(peer, ratio, sizes or Target.sizes) for peer, ratio in ratios.items())


STREAMING = times({TORCH: 1.5}, IN_CACHE) + times(
    {TORCH: 1, ML_DTYPES: 1, NUMPY: 1, JAX: 1, NUMKONG: 1, COPY: 0.85}, FROM_MEMORY
)
LEVEL = times({TORCH: 1})
X, OUT = Operand(), Operand(is_output=True)
WIDE, MATRIX = Operand(dtype="float32"), Operand(square)


def on_numpy(function: Callable[..., Any]) -> Calls:
    return {OURS: function, ML_DTYPES: function, NUMPY: function}


def ufunc(name: str) -> Calls:
    """Into an existing array, so that page faults are not timed. JAX can only make a new one."""
    calls = on_numpy(getattr(np, name))
    calls[TORCH] = lambda *arrays: getattr(torch, name)(*arrays[:-1], out=arrays[-1])
    calls[JAX] = lambda *arrays: getattr(jax.numpy, name)(*arrays)
    if name in ("add", "multiply"):
        calls[NUMKONG] = lambda a, b, out: getattr(numkong, name)(a, b, out=out)
    return calls


def cast(dtype: str) -> Calls:
    return {
        OURS: lambda x, out: np.copyto(out, x, "unsafe"),
        ML_DTYPES: lambda x, out: np.copyto(out, x, "unsafe"),
        TORCH: lambda x, out: out.copy_(x),
        JAX: lambda x: x.astype(dtype),
    }


def reduction(name: str, axis: int | None = None) -> Calls:
    dim = {} if axis is None else {"dim": axis}
    in_torch = {
        "max": lambda x: torch.amax(x, **dim),
        "min": lambda x: torch.amin(x, **dim),
        "var": lambda x: torch.var(x, correction=0, **dim),
        "std": lambda x: torch.std(x, correction=0, **dim),
        "norm": lambda x: torch.linalg.vector_norm(x, **dim),
        "logsumexp": lambda x: torch.logsumexp(x, tuple(range(x.ndim)) if axis is None else axis),
    }
    in_numpy = {"norm": lambda x: np.sqrt(np.sum(x * x, axis)), "logsumexp": numpy_logsumexp(axis)}
    in_jax = {
        "norm": lambda x: jax.numpy.linalg.norm(x, axis=axis),
        "logsumexp": lambda x: jax.nn.logsumexp(x, axis),
    }
    calls = on_numpy(in_numpy.get(name, lambda x: getattr(np, name)(x, axis)))
    calls[OURS] = lambda x: getattr(halfops, name)(x, axis)
    calls[TORCH] = in_torch.get(name, lambda x: getattr(torch, name)(x, **dim))
    calls[JAX] = in_jax.get(name, lambda x: getattr(jax.numpy, name)(x, axis))
    if name in ("sum", "min", "max", "argmin", "argmax", "norm"):
        calls[NUMKONG] = lambda x: getattr(numkong, name)(x, axis=axis)
    return calls


def reduction_row(name: str, targets: tuple[Target, ...], traffic: int = 0) -> Row:
    return Row(name, (X,), reduction(name), targets, traffic, covers=(name,))


def numpy_logsumexp(axis: int | None) -> Callable[[np.ndarray], Any]:
    def call(x: np.ndarray) -> Any:
        peak = x.max(axis, keepdims=True)
        return np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak

    return call


def only(calls: Calls, *libraries: str) -> Calls:
    return {library: calls[library] for library in libraries}


def transformer(n: int) -> list[tuple[int, ...]]:
    """The 144 tensors of twelve transformer layers with about `n` weights in all."""
    d = max(1, round(math.sqrt(n / 144)))
    return [(3 * d, d), (3 * d,), (d, d), (4 * d, d), (4 * d,), (d, 4 * d), *[(d,)] * 6] * 12


@functools.cache
def _torch_step() -> Any:
    return torch.tensor(10.0)


def torch_adamw(*tensors: list[Any]) -> None:
    """The kernel behind AdamW(fused=True), without the optimizer's Python."""
    options = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
    steps = [_torch_step()] * len(tensors[0])
    torch._fused_adamw_(*tensors, [], steps, lr=1e-3, weight_decay=0.01, **options)


def deepspeed_adamw(*tensors: list[Any]) -> None:
    """Likewise the kernel behind DeepSpeedCPUAdam, which takes one parameter at a time."""
    optimizer = deepspeed_adam()
    update = optimizer.ds_opt_adam.adam_update
    for each in zip(*tensors, strict=True):
        update(optimizer.opt_id, 10, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, *each)


def our_adamw(*arrays: list[np.ndarray]) -> None:
    halfops.adam_step(*arrays, step=10, weight_decay=0.01, decoupled_weight_decay=True)


def adam(name: str, shapes: Callable[[int], Any], state: str) -> Row:
    """bfloat16 weights, rounded stochastically, beside PyTorch with all in the dtype `state`."""

    def operands(weights: str) -> tuple[Operand, ...]:
        kinds = [(weights, "normal")] * 2 + [(state, "normal"), (state, "positive")]
        return tuple(Operand(shapes, dtype, fill) for dtype, fill in kinds)

    return Row(
        f"Adam, {state} moments, {name}",
        operands("bfloat16"),
        {OURS: our_adamw, TORCH: torch_adamw, DEEPSPEED: deepspeed_adamw},
        # DeepSpeed has vector code for bfloat16 on the other instruction sets.
        STREAMING + times({DEEPSPEED: 4 if _core.get_cpu_target() == "avx2" else 1}, FROM_MEMORY),
        traffic=14 if state == "bfloat16" else 22,
        other_operands={TORCH: operands(state)},
        covers=("adam_step",),
    )


def fused_sgd(param: Any, grad: Any) -> Callable[[], Any]:
    param.requires_grad_().grad = grad
    return torch.optim.SGD([param], momentum=0.9, fused=True).step


def beside_sgd(name: str, **options: float) -> Row:
    """Whole steps with a bfloat16 state, beside PyTorch's fused SGD with momentum in bfloat16."""

    def ours(param: np.ndarray, grad: np.ndarray) -> Callable[[], Any]:
        optimizer = getattr(halfops.optim, name)([param], state_dtype="bfloat16", **options)
        return functools.partial(optimizer.step, [grad])

    calls = {OURS: ours, TORCH: fused_sgd}
    return Row(f"{name}, bfloat16 state", (X, X), calls, LEVEL, traffic=10, prepares=True)


def casts_from(dtype: str) -> list[Row]:
    """halfops.cast beside the dtype's own cast, and its stochastic rounding beside nearest."""
    operands, plain = (Operand(dtype=dtype), OUT), cast("bfloat16")

    def rounded(rounding: Any) -> Callable[..., Any]:
        return lambda x, out: halfops.cast(x, out.dtype, rounding=rounding, seed=1, out=out)

    name = f"halfops.cast from {dtype}"
    nearest = plain | {OURS: rounded("nearest"), ASTYPE: plain[OURS]}
    stochastic = {OURS: rounded("stochastic"), NEAREST: nearest[OURS]}
    return [
        Row(name, operands, nearest, times({ASTYPE: 1, TORCH: 1}), scales=False, covers=("cast",)),
        Row(f"{name}, stochastic", operands, stochastic, times({NEAREST: 1 / 1.25}), scales=False),
    ]


def order_statistic(name: str, argument: Any) -> Row:
    """PyTorch's quantile refuses bfloat16, and its histc would count in it."""
    calls = {
        OURS: lambda x: getattr(halfops, name)(x, argument),
        NUMPY: lambda x: getattr(np, name)(x, argument),
    }
    targets = times({NUMPY: 1}, IN_CACHE) + times({NUMPY: 10}, FROM_MEMORY)
    return Row(name, (X,), calls, targets, covers=(name,))


def beside_eigen(name: str, ours: Callable[..., Any], theirs: Callable[..., Any]) -> Row:
    calls, targets = {OURS: ours, EIGEN: theirs}, times({EIGEN: 1}, ANY_SIZE)
    return Row(f"{name} in [-1, 1]", (Operand(fill="unit"), OUT), calls, targets, size=8192)


def softmax(name: str, axis: int = -1) -> Calls:
    return {
        OURS: lambda x, out: getattr(halfops, name)(x, axis, out=out),
        TORCH: lambda x, out: getattr(torch, name)(x, axis, out=out),
        JAX: lambda x: getattr(jax.nn, name)(x, axis),
    }


def softmax_row(name: str, targets: tuple[Target, ...]) -> Row:
    return Row(name, (MATRIX, replace(OUT, shape=square)), softmax(name), targets, covers=(name,))


EXPIT: Calls = {
    OURS: lambda x, out: halfops.special.expit(x, out),
    TORCH: lambda x, out: torch.sigmoid(x, out=out),
    JAX: lambda x: jax.nn.sigmoid(x),
}
SILU: Calls = {
    OURS: lambda x, out: halfops.special.silu(x, out),
    TORCH: lambda x, out: torch.ops.aten.silu.out(x, out=out),
    JAX: lambda x: jax.nn.silu(x),
}
GELU: Calls = {
    OURS: lambda x, out: halfops.special.gelu(x, out),
    TORCH: lambda x, out: torch.nn.functional.gelu(x, out=out),
    JAX: lambda x: jax.nn.gelu(x, approximate=False),
}
CUMSUM: Calls = {
    OURS: lambda x, out: np.cumsum(x, out=out),
    NUMPY: lambda x, out: np.cumsum(x, out=out),
    TORCH: lambda x, out: torch.cumsum(x, 0, out=out),
}
BLEND: Calls = {
    OURS: lambda a, b, out: halfops.weighted_sum((a, b), (0.7, 0.3), out=out),
    TORCH: lambda a, b, out: torch.lerp(a, b, 0.3, out=out),
    JAX: lambda a, b: 0.7 * a + 0.3 * b,
}
ISINF = ufunc("isinf") | {TORCH: lambda x, out: torch.isinf(x)}
SORT = on_numpy(np.sort) | {TORCH: lambda x: torch.sort(x)}
LOGADDEXP_TARGETS = times({TORCH: 3, ML_DTYPES: 20})
POSITIVE = Operand(fill="positive")

MAIN = [
    Row("add", (X, X, OUT), ufunc("add"), STREAMING, traffic=6),
    Row("multiply", (X, X, OUT), ufunc("multiply"), STREAMING, traffic=6),
    Row("cast from float32", (WIDE, OUT), cast("bfloat16"), STREAMING, 6).covering("bfloat16"),
    Row("cast to float32", (X, replace(OUT, dtype="float32")), cast("float32"), STREAMING, 6),
    *casts_from("float64"),
    Row(
        "weighted_sum of two",
        (X, X, OUT),
        BLEND,
        times({TORCH: 0.8}),
        traffic=6,
        covers=("weighted_sum",),
    ),
    Row("isinf", (X, replace(OUT, dtype="bool")), ISINF, times({TORCH: 1, ML_DTYPES: 4}), 3),
    Row("exp", (X, OUT), ufunc("exp"), times({TORCH: 2.5})),
    Row("log", (POSITIVE, OUT), ufunc("log"), times({TORCH: 2.5})),
    Row("tanh", (X, OUT), ufunc("tanh"), times({TORCH: 2.5})),
    Row("expit", (X, OUT), EXPIT, times({TORCH: 2.5})).covering("special.expit"),
    Row("silu", (X, OUT), SILU, times({TORCH: 2.5})).covering("special.silu"),
    Row("gelu", (X, OUT), GELU, times({TORCH: 2.5})).covering("special.gelu"),
    Row("logaddexp", (X, X, OUT), ufunc("logaddexp"), LOGADDEXP_TARGETS),
    Row("logaddexp2", (X, X, OUT), ufunc("logaddexp2"), LOGADDEXP_TARGETS),
    reduction_row("sum", STREAMING, traffic=2),
    Row("np.sum", (X,), on_numpy(np.sum), times({ML_DTYPES: 15}), traffic=2),
    Row(
        "np.cumsum",
        (X, replace(OUT, dtype="float32")),
        CUMSUM,
        LEVEL,
        scales=False,
        other_operands={TORCH: (X, OUT)},
    ),
    Row("sum over axis 0", (MATRIX,), reduction("sum", 0), times({TORCH: 1.5}), traffic=2),
    reduction_row("max", STREAMING, traffic=2),
    reduction_row("argmax", LEVEL, traffic=2),
    reduction_row("norm", LEVEL, traffic=2),
    reduction_row("var", times({TORCH: 10})),
    reduction_row("logsumexp", times({TORCH: 4})),
    softmax_row("softmax", times({TORCH: 1.5})),
    adam("one tensor", lambda n: [(n,)], "bfloat16"),
    adam("one tensor", lambda n: [(n,)], "float32"),
    adam("144 tensors", transformer, "bfloat16"),
    adam("144 tensors", transformer, "float32"),
    beside_sgd("SGD", momentum=0.9),
    beside_sgd("Lion"),
    beside_eigen("tanh", np.tanh, eigen.tanh),
    beside_eigen("expit", EXPIT[OURS], eigen.logistic),
    order_statistic("histogram", 256),
    order_statistic("quantile", [0.01, 0.5, 0.99]),
    Row("sort", (X,), SORT, times({NUMPY: 2}, ANY_SIZE), size=1 << 20),
]


def small(name: str, ours: Callable[..., Any], count: int, slowdown: float) -> Row:
    """A call on 8 elements, made directly: a wrapper's time would hide the difference."""
    calls = on_numpy(getattr(np, name.rpartition(".")[2])) | {OURS: ours}
    return Row(name, (X,) * count, calls, times({NUMPY: 1 / slowdown}, ANY_SIZE), size=8)


SMALL = [
    small(f"np.{name}", getattr(np, name), getattr(np, name).nin, 1.5)
    for name in ("add", "multiply", "logaddexp", "exp", "tanh", "isinf")
]
SMALL += [small(f"np.{name}", getattr(np, name), 1, 2.5) for name in ("sum", "max")]
SMALL += [
    small(f"halfops.{name}", getattr(halfops, name), 1, 2.5)
    for name in ("sum", "mean", "var", "max", "argmax")
]
