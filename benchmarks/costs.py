"""The costs beside throughput: import, a table's first use, extra memory, overhead per tensor."""

import functools
import subprocess
import sys
from collections.abc import Callable

import numpy as np

import halfops
from harness import Call, best_times
from libraries import TORCH, installed, module

MEMORY_ELEMENTS = 1 << 24
TENSORS = 1000
# Name, unit, the most that it should be, and how to measure it.
Cost = tuple[str, str, float, Callable[[], float]]


def in_fresh_process(code: str) -> float:
    command = [sys.executable, "-c", code]
    return float(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)


def milliseconds_once(setup: str, statement: str) -> float:
    code = f"""
import time, numpy as np
{setup}
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""
    return 1e3 * min(in_fresh_process(code) for _ in range(3))


def extra_megabytes(statement: str) -> float:
    """How far the peak resident memory rises, which counts C's allocations as well as NumPy's."""
    return in_fresh_process(f"""
import numpy as np, halfops

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

x, grad, exp_avg, exp_avg_sq = np.ones((4, 4096, {MEMORY_ELEMENTS // 4096}), halfops.bfloat16)
before = peak()
{statement}
print((peak() - before) / 1024)
""")


def tiny_arrays() -> list[np.ndarray]:
    return [np.ones(8, halfops.bfloat16) for _ in range(TENSORS)]


def bare_step() -> Call:
    return functools.partial(halfops.adam_step, *(tiny_arrays() for _ in range(4)), step=1)


def numpy_step(max_grad_norm: float | None) -> Call:
    optimizer = halfops.optim.AdamW(tiny_arrays(), max_grad_norm=max_grad_norm)
    return functools.partial(optimizer.step, tiny_arrays())


def torch_step(max_grad_norm: float | None) -> Call:
    torch = module(TORCH)
    params = [torch.ones(8, dtype=torch.bfloat16, requires_grad=True) for _ in range(TENSORS)]
    for param in params:
        param.grad = torch.ones_like(param)
    return halfops.torch.AdamW(params, max_grad_norm=max_grad_norm).step


def per_tensor(name: str, make_step: Callable[..., Call], *arguments: object) -> Cost:
    def microseconds() -> float:
        return 1e6 * best_times({"step": make_step(*arguments)}, repeats=9)["step"] / TENSORS

    return f"{name}, per tensor of 8 elements", "µs", 5, microseconds


def first_use(name: str) -> Callable[[], float]:
    setup = "import halfops; x = np.ones(1 << 16, halfops.bfloat16)"
    return functools.partial(milliseconds_once, setup, f"np.{name}(x)")


COSTS: list[Cost] = [
    ("import halfops, after NumPy", "ms", 15, lambda: milliseconds_once("", "import halfops")),
    *((f"first use of np.{name}", "ms", 5, first_use(name)) for name in ("exp", "log", "tanh")),
    per_tensor("adam_step", bare_step),
    per_tensor("halfops.optim.AdamW", numpy_step, None),
    per_tensor("halfops.optim.AdamW with clipping", numpy_step, 1.0),
]
if installed(TORCH):
    COSTS += [
        per_tensor("halfops.torch.AdamW", torch_step, None),
        per_tensor("halfops.torch.AdamW with clipping", torch_step, 1.0),
    ]
if sys.platform == "linux":
    COSTS += [
        (
            f"extra memory of `{call}`, x of 32 MiB",
            "MiB",
            2,
            functools.partial(extra_megabytes, call),
        )
        for call in (
            "halfops.sum(x)",
            "halfops.var(x, 0)",
            "halfops.logsumexp(x.T, 1)",
            "halfops.argmax(x.T)",
            "halfops.adam_step(x, grad, exp_avg, exp_avg_sq, step=1)",
        )
    ]
