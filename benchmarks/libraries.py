"""The libraries that are compared, and the same random data in the array type of each."""

import functools
import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import eigen
import halfops

OURS, TORCH, ML_DTYPES, NUMPY = "halfops", "PyTorch", "ml_dtypes", "NumPy float32"
JAX, NUMKONG, EIGEN, DEEPSPEED = "JAX", "NumKong", "Eigen float32", "DeepSpeed"
SCIPY, TORCHAO = "SciPy float32", "torchao"
BITSANDBYTES = "bitsandbytes"
# Where another call of halfops is the fastest peer.
ASTYPE, NEAREST = "halfops astype", "halfops to nearest"
MODULES = {
    OURS: "halfops",
    ASTYPE: "halfops",
    NEAREST: "halfops",
    TORCH: "torch",
    TORCHAO: "torchao",
    ML_DTYPES: "ml_dtypes",
    NUMPY: "numpy",
    SCIPY: "scipy",
    JAX: "jax",
    NUMKONG: "numkong",
    DEEPSPEED: "deepspeed",
    BITSANDBYTES: "bitsandbytes",
}
# The others use one thread whatever they are given, but for NumPy's matrix products.
THREADED = {OURS, ASTYPE, NEAREST, TORCH, TORCHAO, JAX, DEEPSPEED, BITSANDBYTES}


def installed(library: str) -> bool:
    if library == EIGEN:
        return eigen.is_installed()
    found = importlib.util.find_spec(MODULES[library]) is not None
    return found and (library != DEEPSPEED or deepspeed_adam() is not None)


@functools.cache
def deepspeed_adam() -> Any:
    """A DeepSpeedCPUAdam, which compiles its kernel on first use, or None if that fails."""
    # It runs ninja, which pip puts beside the interpreter.
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    try:
        optimizer = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
        return optimizer([module(TORCH).zeros(1)])
    except Exception as error:
        print(f"DeepSpeed's CPU Adam does not build, and is left out: {error!r}", file=sys.stderr)
        return None


def module(library: str) -> Any:
    return importlib.import_module(MODULES[library])


def flat(n: int) -> tuple[int, ...]:
    return (n,)


def square(n: int) -> tuple[int, ...]:
    """As near to a square as a power of two allows."""
    columns = 1 << (n.bit_length() // 2)
    return (max(1, n // columns), columns)


def rows_of(columns: int) -> Callable[[int], tuple[int, ...]]:
    return lambda n: (max(1, n // columns), columns)


FILLS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": lambda x: x,
    "positive": lambda x: np.abs(x) + 0.01,
    "unit": np.tanh,
    "probability": lambda x: 0.5 + 0.49 * np.tanh(x),
    "half": lambda x: np.roll(x, 1) > 0,
    "NaN": lambda x: np.where(x > 0, np.nan, x),
    "infinite": lambda x: np.where(x > 0, -np.inf, x),
    "subnormal": lambda x: x * np.float32(2.0**-129),
}


@dataclass(frozen=True)
class Operand:
    """An array argument. Its shape, or the list of its shapes, follows from the row's size."""

    shape: Callable[[int], Any] = flat
    dtype: str = "bfloat16"
    fill: str = "normal"
    view: Callable[[Any], Any] | None = None
    is_output: bool = False


@functools.lru_cache(maxsize=4)
def _normal(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(count, np.float32)


@functools.lru_cache(maxsize=12)
def _values(count: int, seed: int, fill: str, dtype: str) -> np.ndarray:
    return FILLS[fill](_normal(count, seed)).astype(_numpy_dtype(dtype))


def _numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(halfops, name, name))


def _to_torch(x: np.ndarray) -> Any:
    """On NumPy's pages, which may be huge ones, and with PyTorch's own alignment."""
    torch = module(TORCH)
    buffer = np.empty(x.nbytes + 64, np.uint8)
    aligned = buffer[-buffer.ctypes.data % 64 :][: x.nbytes]
    aligned[:] = x.reshape(-1).view(np.uint8)
    return torch.from_numpy(aligned).view(getattr(torch, x.dtype.name)).reshape(x.shape)


def _to_ml_dtypes(x: np.ndarray) -> np.ndarray:
    return x.view(getattr(module(ML_DTYPES), x.dtype.name, x.dtype)).copy()


def _to_numkong(x: np.ndarray) -> Any:
    x = x.copy()
    return module(NUMKONG).from_pointer(x.ctypes.data, x.shape, x.dtype.name, owner=x)


_CONVERT: dict[str, Callable[[np.ndarray], Any]] = {
    OURS: np.copy,
    ASTYPE: np.copy,
    NEAREST: np.copy,
    NUMPY: np.copy,
    SCIPY: np.copy,
    TORCH: _to_torch,
    TORCHAO: _to_torch,
    DEEPSPEED: _to_torch,
    BITSANDBYTES: _to_torch,
    ML_DTYPES: _to_ml_dtypes,
    JAX: lambda x: module(JAX).numpy.asarray(_to_ml_dtypes(x)),
    NUMKONG: _to_numkong,
    EIGEN: eigen.Array,
}


def _make(library: str, operand: Operand, shape: tuple[int, ...], seed: int) -> Any:
    is_widened = library in (NUMPY, SCIPY, EIGEN) and operand.dtype != "bool"
    dtype = "float32" if is_widened else operand.dtype
    if operand.is_output:
        values = np.zeros(shape, _numpy_dtype(dtype))
    else:
        values = _values(math.prod(shape), seed, operand.fill, dtype).reshape(shape)
    array = _CONVERT[library](values)
    return operand.view(array) if operand.view else array


def bind(
    library: str, function: Callable[..., Any], operands: tuple[Operand, ...], n: int
) -> Callable[[], Any]:
    """`function` on fresh arrays of that library, as a call without arguments."""
    arguments = []
    for position, operand in enumerate(operands):
        if library == JAX and operand.is_output:
            continue
        shape, seed = operand.shape(n), position % 2
        if isinstance(shape, list):
            arguments.append([_make(library, operand, each, seed) for each in shape])
        else:
            arguments.append(_make(library, operand, shape, seed))
    if library == JAX:
        compiled = module(JAX).jit(function)
        return lambda: compiled(*arguments).block_until_ready()
    return functools.partial(function, *arguments)
