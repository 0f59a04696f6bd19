"""The public names that no main row times. Each should be level with every peer."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import halfops
from libraries import ML_DTYPES, NUMPY, OURS, SCIPY, TORCH, Operand, installed, module
from rows import (
    ANY_SIZE,
    LEVEL,
    MATRIX,
    OUT,
    POSITIVE,
    WIDE,
    Calls,
    Row,
    X,
    casts_from,
    reduction,
    softmax_row,
    times,
    torch,
    ufunc,
)

scipy = module(SCIPY) if installed(SCIPY) else None
Call = Callable[[], Any]


def level(name: str, operands: tuple[Operand, ...], calls: Calls, **options: Any) -> Row:
    targets = times({library: 1 for library in calls if library != OURS}, ANY_SIZE)
    return Row(name, operands, calls, targets, scales=False, covers=(name,), **options)


def elementwise(name: str) -> Row:
    function, calls = getattr(halfops, name), ufunc(name)
    if getattr(np, name).nin == 2:
        return level(name, (X, X, OUT), calls | {OURS: lambda a, b, out: function(a, b, out=out)})
    calls[OURS] = lambda x, out: function(x, out=out)
    calls[TORCH] = lambda x, out: getattr(torch, name)(x)
    return level(name, (X, replace(OUT, dtype="bool")), calls)


def special(name: str, x: Operand, in_torch: bool) -> Row:
    """Beside SciPy, and beside PyTorch if it has the function for bfloat16."""
    calls: Calls = {
        OURS: lambda x, out: getattr(halfops.special, name)(x, out),
        SCIPY: lambda x, out: getattr(scipy.special, name)(x, out=out),
    }
    if name == "softplus":
        calls[TORCH] = lambda x, out: torch.nn.functional.softplus(x, out=out)
    elif in_torch:
        calls[TORCH] = lambda x, out: getattr(torch.special, name)(x, out=out)
    return level(f"special.{name}", (x, OUT), calls)


def torch_step(make: Callable[..., Any], param: Any, grad: Any) -> Call:
    param.requires_grad_().grad = grad
    return make([param]).step


def fused_step(name: str) -> Callable[..., Call]:
    """PyTorch has no Lion. Its SGD with momentum moves as many bytes."""
    name = "SGD" if name == "Lion" else name
    return lambda *pair: torch_step(with_state(torch.optim, name, fused=True), *pair)


def with_state(classes: Any, name: str, **options: Any) -> Callable[..., Any]:
    momentum = {"momentum": 0.9} if name == "SGD" else {}
    return functools.partial(getattr(classes, name), **momentum, **options)


def optimizers(name: str) -> list[Row]:
    """With float32 state, beside PyTorch's fused step, which needs float32 throughout for that."""

    def on_arrays(param: np.ndarray, grad: np.ndarray) -> Call:
        return functools.partial(with_state(halfops.optim, name)([param]).step, [grad])

    def on_tensors(*arrays: np.ndarray) -> Call:
        tensors = (torch.from_dlpack(halfops.to_dlpack(array)) for array in arrays)
        return torch_step(with_state(halfops.torch, name), *tensors)

    kinds = {"optim": on_arrays} | ({"torch": on_tensors} if torch else {})
    options = {"prepares": True, "other_operands": {TORCH: (WIDE, WIDE)}}
    return [
        level(f"{kind}.{name}", (X, X), {OURS: ours, TORCH: fused_step(name)}, **options)
        for kind, ours in kinds.items()
    ]


def averaging(classes: Any, average: Any, current: Any) -> Call:
    return functools.partial(classes.get_ema_multi_avg_fn(), [average], [current], 1)


def our_averaging(*arrays: np.ndarray) -> Call:
    return averaging(halfops.torch, *(torch.from_dlpack(halfops.to_dlpack(x)) for x in arrays))


def fused_adagrad(param: Any, grad: Any, state_sum: Any) -> Call:
    """The kernel behind Adagrad(fused=True), without the optimizer's Python."""
    options = {"lr": 0.01, "lr_decay": 0.0, "weight_decay": 0.0, "eps": 1e-10, "maximize": False}
    tensors = [param], [grad], [state_sum], [torch.tensor(10.0)]
    return functools.partial(torch._fused_adagrad_, *tensors, **options)


def exchanged(name: str, ours: Callable[..., Any], theirs: Callable[..., Any]) -> Row:
    """A call whose time does not depend on the size, beside the same exchange of float32."""
    return level(name, (X,), {OURS: ours, NUMPY: theirs}, prepares=True, size=8)


def viewed_by(view: Callable[..., Any]) -> Callable[..., Call]:
    return lambda x: functools.partial(view, torch.from_dlpack(halfops.to_dlpack(x)))


def table_in_numpy(x: np.ndarray) -> np.ndarray:
    every_value = np.arange(1 << 16, dtype=np.uint16).view(x.dtype)
    return np.cbrt(every_value.astype(np.float64)).astype(x.dtype)


ADAGRAD: Calls = {
    OURS: lambda *arrays: functools.partial(halfops.adagrad_step, *arrays, step=10),
    TORCH: fused_adagrad,
}
# The first and the third operand of a row hold the same values.
TWICE = (X, Operand(lambda n: (1,)), X)
ASSERT_MAX_ULP: Calls = {
    OURS: lambda a, _, b: halfops.testing.assert_max_ulp(a, b),
    NUMPY: lambda a, _, b: np.testing.assert_array_max_ulp(a, b),
    TORCH: lambda a, _, b: torch.testing.assert_close(a, b),
}
ULP_DISTANCE: Calls = {
    OURS: lambda a, b: halfops.testing.ulp_distance(a, b),
    NUMPY: lambda a, b: np.testing.assert_array_max_ulp(a, b, np.inf),  # It returns the distances.
}
# Each makes a product and checks it against the one in float64.
ASSERT_MATMUL: Calls = {
    OURS: lambda a, b: halfops.testing.assert_matmul(a @ b.T, a, b.T),
    NUMPY: lambda a, b: np.testing.assert_allclose(a @ b.T, a.astype(float) @ b.T, atol=0.01),
}
TABULATE: Calls = {OURS: lambda x: halfops.tabulate(np.cbrt), ML_DTYPES: table_in_numpy}
BESSEL = ["k0", "k0e", "k1", "k1e", "j0", "j1", "y0", "y1"]

MINOR = [
    *(level(name, (X,), reduction(name)) for name in ("min", "argmin", "mean", "std")),
    *map(elementwise, ("isinf", "isnan", "isfinite", "logaddexp", "logaddexp2")),
    softmax_row("log_softmax", LEVEL),
    *casts_from("float32"),
    *(special(name, X, True) for name in ("erf", "erfc", "softplus", "i0", "i0e", "i1", "i1e")),
    *(special(name, POSITIVE, name not in BESSEL) for name in ("gammaln", "digamma", *BESSEL)),
    special("logit", Operand(fill="probability"), True),
    level("tabulate", (X,), TABULATE, size=1 << 16),
    level("adagrad_step", (X, X, POSITIVE), ADAGRAD, prepares=True),
    *(row for name in ("Adam", "AdamW", "Adagrad", "SGD", "Lion") for row in optimizers(name)),
    level("testing.assert_max_ulp", TWICE, ASSERT_MAX_ULP),
    Row(
        "testing.assert_matmul",
        (MATRIX, MATRIX),
        ASSERT_MATMUL,
        times({NUMPY: 1}, ANY_SIZE),
        scales=False,
        uses_blas=True,
        covers=("testing.assert_matmul",),
    ),
    level("testing.ulp_distance", (X, X), ULP_DISTANCE),
]
if torch:
    EMA: Calls = {OURS: our_averaging, TORCH: functools.partial(averaging, torch.optim.swa_utils)}
    MINOR += [
        level("torch.get_ema_multi_avg_fn", (X, X), EMA, prepares=True),
        exchanged("asarray", viewed_by(halfops.asarray), viewed_by(torch.Tensor.numpy)),
        exchanged(
            "to_dlpack",
            lambda x: lambda: torch.from_dlpack(halfops.to_dlpack(x)),
            lambda x: lambda: torch.from_dlpack(x),
        ),
    ]
