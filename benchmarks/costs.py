"""The costs beside throughput: import, first use, memory, overhead per tensor, idle workers."""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

import halfops
from harness import Call, best_times
from int8_state import INT8_COSTS, Cost
from libraries import TORCH, installed, module

MEMORY_ELEMENTS = 1 << 24
TENSORS = 1000
# Its own blocks are zeros that nothing has touched, and so are not resident.
INT8_SETUP = """
optimizer = halfops.optim.Adam([x], state_dtype="int8")
saved = halfops.optim.Adam([x[:1]], state_dtype="int8").state_dict()
saved |= {"state/0/exp_avg": exp_avg, "state/0/exp_avg_sq": exp_avg_sq}
"""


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


def extra_megabytes(statement: str, setup: str = "") -> float:
    """How far the peak resident memory rises, which counts C's allocations as well as NumPy's."""
    return in_fresh_process(f"""
import numpy as np, halfops

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

x, grad, exp_avg, exp_avg_sq = np.ones((4, 4096, {MEMORY_ELEMENTS // 4096}), halfops.bfloat16)
{setup}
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


def idle_milliseconds() -> float:
    """The CPU time of a process in the second after a threaded call."""
    return in_fresh_process("""
import time, numpy as np, halfops
x = np.ones(1 << 22, halfops.bfloat16)
time.sleep(1)  # The workers of BLAS spin for a while after they start.
halfops.logsumexp(x)
start = time.process_time()
time.sleep(1)
print(1e3 * (time.process_time() - start))
""")


def slowdown_of(make_call: Callable[[], Call]) -> float:
    """A neighbour's time straight after a threaded call, over that after the same on one thread."""
    call, x, threads = make_call(), np.ones(1 << 19, halfops.bfloat16), halfops.get_num_threads()
    seconds: dict[int, list[float]] = {1: [], threads: []}
    for _ in range(10):
        for count, samples in seconds.items():
            halfops.set_num_threads(count)
            for _ in range(100):
                halfops.logsumexp(x)
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
    return statistics.median(seconds[threads]) / statistics.median(seconds[1])


def blas_product() -> Call:
    a = np.ones((384, 384), np.float32)
    return lambda: a @ a


def torch_tanh() -> Call:
    x, out = module(TORCH).ones(2, 1 << 19)
    return lambda: module(TORCH).tanh(x, out=out)


COSTS: list[Cost] = [
    ("import halfops, after NumPy", "ms", 15, lambda: milliseconds_once("", "import halfops")),
    *((f"first use of np.{name}", "ms", 5, first_use(name)) for name in ("exp", "log", "tanh")),
    per_tensor("adam_step", bare_step),
    per_tensor("halfops.optim.AdamW", numpy_step, None),
    per_tensor("halfops.optim.AdamW with clipping", numpy_step, 1.0),
    *INT8_COSTS,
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
            "halfops.cross_entropy(y := x.reshape(-1, 1 << 15), np.arange(len(y)), grad=y)",
            "halfops.adam_step(x, grad, exp_avg, exp_avg_sq, step=1)",
        )
    ]
    COSTS += [
        (
            f"memory of {action} an int8 state of 34 MiB",
            "MiB",
            36,
            functools.partial(extra_megabytes, statement, INT8_SETUP),
        )
        for action, statement in (
            ("making and stepping", "halfops.optim.Adam([x], state_dtype='int8').step([grad])"),
            ("converting bfloat16 moments to", "optimizer.load_state_dict(saved)"),
        )
    ]

NEIGHBOURS = {"NumPy's float32 `@`": blas_product} | (
    {"torch.tanh": torch_tanh} if installed(TORCH) else {}
)
COSTS_OF_THREADS: list[Cost] = [
    ("CPU time in the second after a threaded call", "ms", 1, idle_milliseconds),
    *(
        (
            f"time of {name} straight after a threaded call",
            "times",
            1.05,
            functools.partial(slowdown_of, make),
        )
        for name, make in NEIGHBOURS.items()
    ),
]
