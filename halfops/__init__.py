"""bfloat16 for NumPy, with reductions and optimizer steps on vector units, threads and CUDA."""

from halfops import _dtype, _runtime
from halfops._core import bfloat16
from halfops._runtime import get_num_threads, set_num_threads
from halfops._tabulate import tabulate

__version__ = "0.1.0"

__all__ = [
    "bfloat16",
    "get_num_threads",
    "set_num_threads",
    "tabulate",
]

_dtype.register()
_runtime.apply_environment()
